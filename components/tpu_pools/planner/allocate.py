"""Turns the fleet into the allocator's supply and asks, and calls it, for rounds and grants."""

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
    """The allocator's result, with what the later stages need to read it."""

    assignment: Assignment
    sizers: Mapping[str, SetSizer]
    pairs: Mapping[str, Sequence[surge.Pair]]
    pods: PodAsks
    refusals: Refusals

    @property
    def deadlines(self) -> list[float]:
        return [*self.assignment.deadlines, *self.refusals.deadlines]

    @cached_property
    def skipped(self) -> dict[str, Reason]:
        """The sets whose scaling policy failed, with the reason."""
        return {name: it.failure for name, it in self.sizers.items() if it.failure}

    @cached_property
    def targets(self) -> dict[str, Target]:
        """The target of each declared set that is not skipped."""
        ungrouped = Counter[str]()
        for ask in (it for it in self.pods.asks if not it.is_gang):
            if (outcome := self.assignment.outcomes[ask.key]).is_demand:
                ungrouped[_sets_of(outcome)[0]] += sum(need.hosts for need in self.pods.asks[ask])
        return {
            name: sizer.target(self.assignment.shares[name], ungrouped[name])
            for name, sizer in self.sizers.items()
            if not sizer.failure
        }

    @cached_property
    def outcome_by_pool(self) -> dict[str, Outcome]:
        """By pool, the outcome of the ask that counts on it."""
        outcomes = self.assignment.outcomes.values()
        return {it.name: each for each in outcomes for it in (*each.slices, *each.extras)}

    @cached_property
    def pod_outcomes(self) -> dict[str, Outcome]:
        outcomes, asks = self.assignment.outcomes, self.pods.asks
        return {
            it.name: outcomes[ask.key] for ask in asks for need in asks[ask] for it in need.pods
        }

    @cached_property
    def unplaced(self) -> dict[str, Reason]:
        """By pending pod, why it counts towards no set."""
        out = {pod: it.why for pod, it in self.pod_outcomes.items() if it.why and not it.is_demand}
        return self.pods.unplaced | out

    @cached_property
    def pods_by_set(self) -> dict[str, list[str]]:
        """The pending pods that count towards each set."""
        counted = defaultdict(list, {name: [*pods] for name, pods in self.pods.housed.items()})
        for pod, outcome in self.pod_outcomes.items():
            if outcome.is_demand or not outcome.why:
                for name in _sets_of(outcome):
                    counted[name].append(pod)
        return counted


def allocate(fleet: FleetView, *, notes_refusals: bool = False) -> Allocation:
    """Run the allocator. With `notes_refusals`, pods that left their pools unused move on."""
    refusals = Refusals(fleet)
    allocation = _allocate(fleet, refusals)
    if notes_refusals and refusals.note_new(allocation.pods.asks, allocation.assignment):
        return _allocate(fleet, refusals)
    return allocation


def _allocate(fleet: FleetView, refusals: Refusals) -> Allocation:
    pods, spec = of_pods(fleet, refusals), fleet.spec
    sizers, pairs, sets = {}, {}, {}
    every_slice: list[Slice] = []
    every_ask, fitting = list(pods.asks), defaultdict(list)
    for ask in pods.asks:
        for fit in ask.fits:
            fitting[fit.set].append((ask, fit))
    fits = RequestFits(fleet)
    for name, set_view in fleet.declared.items():
        pin = fleet.snapshot.pins.of(name, fleet.now)
        sizer = sizers[name] = SetSizer(set_view.spec, pin, len(set_view.pools))
        load = _highest_load(fleet, set_view, fitting[name], fits.from_elsewhere[name])
        most, pairs[name] = sizer.most(load), surge.pairs(set_view)
        own = list(
            slices.of_declared(fleet, set_view, pairs[name], most, may_preempt=not sizer.failure)
        )
        sets[name] = _declared(fleet, set_view, sizer, most)
        every_slice += own
        every_ask += asks.of_jobs(fleet, set_view, own, fits)
        if not sizer.failure:
            every_ask += (*asks.of_set(set_view, pin), *surge.asks(set_view, pairs[name]))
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
    return Allocation(assign(supply, every_ask), sizers, pairs, pods, refusals)


def _highest_load(
    fleet: FleetView, set_view: DeclaredSet, pods: Sequence[tuple[Ask, Fit]], elsewhere: int
) -> Load:
    """The set's load if it got every ask that it fits."""
    in_use = [view for view in set_view.pools if view.lease.use.pod or view.lease.holder]
    leased, asked = Counter(it.lease.holder for it in in_use if set_view.asks), Counter[str]()
    for request in set_view.asks:
        asked[request.holder] = max(asked[request.holder], request.max, leased[request.holder])
    held = len(in_use) - sum(leased[holder] for holder in asked)
    pending = sum(ask.need(fit) for ask, fit in pods)
    if set_view.spec.job:
        replicas = [(it.index or 0) + 1 for it in in_use] + [ask.replicas for ask, _ in pods]
        pending = max(pending, max(replicas, default=0) - asked.total() - held)
    return Load(asked.total() + elsewhere, held, pending, fleet.now)


def _declared(fleet: FleetView, set_view: DeclaredSet, sizer: SetSizer, most: int) -> SetSupply:
    return SetSupply(
        name=set_view.name,
        chips=set_view.spec.shape.chips,
        generation=set_view.spec.shape.generation,
        most=most,
        policy=sizer.pools,
        entries=[] if sizer.failure else list(_entries(fleet, set_view)),
        priority=set_view.spec.priority,
        follows_demand=set_view.spec.scaling.follows_demand,
        is_indexed=set_view.spec.job is not None,
        is_rolling=set_view.rolling_from > 0,
        can_shrink=not (sizer.failure or fleet.frozen(set_view.name, Write.DELETES)),
    )


def _entries(fleet: FleetView, set_view: DeclaredSet) -> Iterator[CapacityEntry]:
    blocked = set_view.blocked
    for it in set_view.offers:
        refusals = set_view.backoffs[it.key].counted if it.key in set_view.backoffs else 0
        is_shared = bool(it.budget and fleet.budgets[it.budget].others)
        is_open = it.key not in blocked
        yield CapacityEntry(it.key, it.zone, it.budget, it.max, is_open, refusals, is_shared)


def _removed(set_view: RemovedSet) -> SetSupply:
    generation = set_view.last.shape.generation if set_view.last else ""
    return SetSupply(
        name=set_view.name,
        chips=1,
        generation=generation,
        most=0,
        policy=lambda _: 0,
        priority=_LOWEST,
    )


def _sets_of(outcome: Outcome) -> list[str]:
    """The sets that an ask counts towards: its slices', and its first if it lacks any."""
    lacks = [outcome.ask.set] if outcome.lacking or not outcome.slices else []
    return list(dict.fromkeys([*(it.bucket.set for it in outcome.slices), *lacks]))
