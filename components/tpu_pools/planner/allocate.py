"""Putting the fleet to the allocator. Rounds and grant passes both do so here."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tpu_pools.allocator.line import assign
from tpu_pools.model.asks import Ask, Assignment, Fit, Outcome
from tpu_pools.model.plan import Target
from tpu_pools.model.reasons import Reason
from tpu_pools.model.stored.freeze import Write
from tpu_pools.model.supply import CapacityEntry, SetSupply, Slice, Supply
from tpu_pools.model.views import DeclaredSet, FleetView, RemovedSet
from tpu_pools.planner import asks, slices
from tpu_pools.planner.disruption import surge
from tpu_pools.planner.pending.asks import PodAsks, of_pods
from tpu_pools.planner.pending.refusals import Refusals
from tpu_pools.planner.pending.requests import RequestFits
from tpu_pools.planner.targets import SetSizer
from tpu_pools.spec.scaling import Load

_LOWEST = -(2**63)


@dataclass(frozen=True)
class Allocation:
    """The allocator's answer, with what the later stages need to read it."""

    assignment: Assignment
    sizing: Mapping[str, SetSizer]
    pairs: Mapping[str, Sequence[surge.Pair]]
    pods: PodAsks
    refusals: Refusals

    @property
    def deadlines(self) -> list[float]:
        return [*self.assignment.deadlines, *self.refusals.deadlines]

    @cached_property
    def left_alone(self) -> dict[str, Reason]:
        return {name: it.failure for name, it in self.sizing.items() if it.failure}

    @cached_property
    def targets(self) -> dict[str, Target]:
        """Of the other declared sets."""
        loose = Counter[str]()
        for ask in (it for it in self.pods.asks if not it.is_gang):
            if (outcome := self.assignment.outcomes[ask.key]).is_demand:
                loose[_sets_of(outcome)[0]] += sum(need.hosts for need in self.pods.asks[ask])
        shares = self.assignment.shares
        return {
            name: it.target(
                shares[name].target, shares[name].load, loose[name] * it.spec.shape.chips_per_host
            )
            for name, it in self.sizing.items()
            if not it.failure
        }

    @cached_property
    def claims(self) -> dict[str, Outcome]:
        """By pool, the ask that counts on it."""
        outcomes = self.assignment.outcomes.values()
        return {it.name: each for each in outcomes for it in (*each.slices, *each.extras)}

    @cached_property
    def pod_outcomes(self) -> dict[str, Outcome]:
        outcomes, asks = self.assignment.outcomes, self.pods.asks
        return {
            it.name: outcomes[ask.key] for ask in asks for need in asks[ask] for it in need.pods
        }

    @cached_property
    def pending(self) -> tuple[dict[str, list[str]], dict[str, Reason]]:
        """The pods that count towards each set, and the reasons why others count towards none."""
        counted = defaultdict(list, {name: [*pods] for name, pods in self.pods.aboard.items()})
        unplaced = dict(self.pods.unplaced)
        for pod, outcome in self.pod_outcomes.items():
            if outcome.why and not outcome.is_demand:
                unplaced[pod] = outcome.why
            else:
                for name in _sets_of(outcome):
                    counted[name].append(pod)
        return counted, unplaced


def allocate(fleet: FleetView, *, judges_pods: bool = False) -> Allocation:
    """With `judges_pods`, those that do not land on the pools that they are given move on."""
    refusals = Refusals(fleet)
    allocation = _allocate(fleet, refusals)
    if judges_pods and refusals.judge(allocation.pods.asks, allocation.assignment):
        return _allocate(fleet, refusals)
    return allocation


def _allocate(fleet: FleetView, refusals: Refusals) -> Allocation:
    pods, spec = of_pods(fleet, refusals), fleet.spec
    sizing, pairs, sets = {}, {}, {}
    every_slice: list[Slice] = []
    every_ask, fitting = list(pods.asks), defaultdict(list)
    for ask in pods.asks:
        for fit in ask.fits:
            fitting[fit.set].append((ask, fit))
    fits = RequestFits(fleet)
    for name, each in fleet.declared.items():
        pin = fleet.snapshot.pins.of(name, fleet.now)
        size = sizing[name] = SetSizer(each.spec, pin, len(each.pools))
        load = _utmost_load(fleet, each, fitting[name], fits.from_elsewhere[name])
        most, pairs[name] = size.most(load), surge.pairs(each)
        own = list(slices.of_declared(fleet, each, pairs[name], most, may_preempt=not size.failure))
        sets[name] = _declared(fleet, each, size, most)
        every_slice += own
        every_ask += asks.of_jobs(fleet, each, own, fits)
        if not size.failure:
            every_ask += (*asks.of_set(each, pin), *surge.asks(each, pairs[name]))
    for name, gone in fleet.removed.items():
        sets[name] = _removed(gone)
        every_slice += slices.of_removed(fleet, gone)

    teams = spec.teams.items()
    supply = Supply(
        now=fleet.now,
        sets=sets,
        slices=every_slice,
        budgets={key: budget.chips for key, budget in fleet.budgets.items()},
        guarantees={(name, key): n for name, it in teams for key, n in it.guaranteed.items() if n},
        caps={(name, key): n for name, it in teams for key, n in it.max.items()},
        patience=spec.limits.patience,
        retry_after=spec.limits.retry_after,
        fleet=spec.fleet,
    )
    return Allocation(assign(supply, every_ask), sizing, pairs, pods, refusals)


def _utmost_load(
    fleet: FleetView, each: DeclaredSet, pods: Sequence[tuple[Ask, Fit]], guests: int
) -> Load:
    """The set's load if it got every ask that it fits."""
    in_use = [view for view in each.pools if view.lease.use.pod or view.lease.holder]
    leased, asked = Counter(it.lease.holder for it in in_use if each.requests), Counter[str]()
    for request in each.requests:
        asked[request.holder] = max(asked[request.holder], request.max, leased[request.holder])
    held = len(in_use) - sum(leased[holder] for holder in asked)
    pending = sum(ask.need(fit) for ask, fit in pods)
    if each.spec.job:
        highest = max(
            [0, *((it.index or 0) + 1 for it in in_use), *(it.replicas for it, _ in pods)]
        )
        pending = max(pending, highest - asked.total() - held)
    return Load(asked.total() + guests, held, pending, fleet.now)


def _declared(fleet: FleetView, each: DeclaredSet, sizing: SetSizer, most: int) -> SetSupply:
    return SetSupply(
        name=each.name,
        chips=each.spec.shape.chips,
        generation=each.spec.shape.generation,
        most=most,
        policy=sizing.pools,
        entries=[] if sizing.failure else list(_entries(fleet, each)),
        priority=each.spec.priority,
        follows_demand=each.spec.scaling.follows_demand,
        is_indexed=each.spec.job is not None,
        is_rolling=each.rolling_from > 0,
        can_shrink=not (sizing.failure or fleet.frozen(each.name, Write.DELETES)),
    )


def _entries(fleet: FleetView, each: DeclaredSet) -> Iterator[CapacityEntry]:
    blocked = each.blocked
    for it in each.offers:
        refusals = each.backoffs[it.key].counted if it.key in each.backoffs else 0
        is_shared = bool(it.budget and fleet.budgets[it.budget].others)
        yield CapacityEntry(
            it.key, it.zone, it.budget, it.max, it.key not in blocked, refusals, is_shared
        )


def _removed(each: RemovedSet) -> SetSupply:
    generation = each.last.shape.generation if each.last else ""
    return SetSupply(
        name=each.name, chips=1, generation=generation, most=0, policy=lambda _: 0, priority=_LOWEST
    )


def _sets_of(outcome: Outcome) -> list[str]:
    lacks = [outcome.ask.set] if outcome.lacking or not outcome.slices else []
    return list(dict.fromkeys([*(it.bucket.set for it in outcome.slices), *lacks]))
