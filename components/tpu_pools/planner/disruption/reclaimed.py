"""Preemption: pools in use that a waiter, or a set with a higher priority, has a better claim to.

Every round works this out afresh, so a notice lasts only for as long as its reason does.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from tpu_pools.leasing.queue import in_line
from tpu_pools.leasing.transitions import CLOCK_ERROR
from tpu_pools.model.plan import Fate, Verdict
from tpu_pools.model.reasons import DemandDropped, Outdated, OverBudget, Reclaimed, Unready
from tpu_pools.model.stored.request import SliceRequest
from tpu_pools.model.views import DeclaredSet, FleetView, PoolView
from tpu_pools.planner.allocate import Allocation, SetAllocation
from tpu_pools.planner.disruption.proposal import Proposal
from tpu_pools.planner.disruption.victims import Victim, chips_of, choose, victims
from tpu_pools.planner.grow import Growth


def propose(
    fleet: FleetView,
    allocation: Allocation,
    verdicts: Mapping[str, Verdict],
    growth: Mapping[str, Growth],
) -> list[Proposal]:
    if fleet.outage or not any(each.spec.preemption for each in fleet.declared.values()):
        return []
    preemption = _Preemption(fleet, allocation, verdicts, growth)
    for each in allocation.sets.values():
        preemption.serve_line(each)
    return [
        Proposal(view, Reclaimed(claimant, _deadline(fleet, view)), asks=Fate.RETAIN)
        for view, claimant in preemption.taken.items()
    ]


def _deadline(fleet: FleetView, view: PoolView) -> float:
    if view.lease.phase.notice:
        return view.lease.phase.notice.deadline
    terms = fleet.declared[view.lease.set].spec.preemption
    assert terms
    return math.ceil(fleet.now + terms.grace + CLOCK_ERROR)


class _Preemption:
    def __init__(
        self,
        fleet: FleetView,
        allocation: Allocation,
        verdicts: Mapping[str, Verdict],
        growth: Mapping[str, Growth],
    ) -> None:
        self._fleet, self._allocation = fleet, allocation
        self._verdicts, self._growth = verdicts, growth
        self._used = fleet.quotas.used.copy()
        self.taken: dict[PoolView, str] = {}
        """Each with its claimant."""

    def serve_line(self, allocated: SetAllocation) -> None:
        """A gang that cannot be served holds up those behind it."""
        each, growth = allocated.set, self._growth[allocated.set.name]
        supply = Counter(self._supply(each))
        waiters = (
            it for it in each.requests if it.waiter and it.max <= each.spec.scaling.bounds[1]
        )
        for waiter in in_line(waiters):
            if short := self._serve(each, waiter, supply):
                self._from_other_sets(allocated, short, waiter.team)
                return
        coming = len(each.pools) + len(growth.creates) + growth.deferred
        if (slices := allocated.target.need - coming) > 0:
            self._from_other_sets(allocated, {it.zone: slices for it in each.offers}, None)

    def _supply(self, each: DeclaredSet) -> Iterator[str | None]:
        """The zone of each pool that is idle or on its way. None where that is not known yet.

        Once notices are out, another try at an entry that has failed does not withdraw them.
        """
        growth, noticed = (
            self._growth[each.name],
            any(view.lease.phase.notice for view in each.pools),
        )
        failures = self._fleet.notes.failures
        doubted = {it.entry for it in failures if noticed and it.set == each.name}
        creates = (new.offer for new in growth.creates if not new.supersedes)
        yield from (offer.zone for offer in creates if offer.key not in doubted)
        yield from [None] * (0 if doubted else growth.deferred)
        allocated = self._allocation.sets[each.name]
        # A move's two pools are one slice, unless the old one is held or they keep a create out.
        move, size = allocated.move, len(each.pools) + len(growth.creates) + growth.deferred
        is_one = move and not move.old.lease.is_held and size > allocated.target.pools
        extra = move.extra if move and is_one else None
        for view in (view for view in each.pools if view is not extra):
            verdict = self._verdicts.get(view.name, Verdict())
            if verdict.fate is Fate.DELETE and isinstance(verdict.reason, Outdated | Unready):
                yield None
            idle = self._stays(view) and not (view.lease.holder or view.lease.use.pod or view.down)
            if idle and (view.ready or view.lease.facts.entry not in doubted):
                yield view.lease.facts.zone

    def _stays(self, view: PoolView) -> bool:
        verdict = self._verdicts.get(view.name, Verdict())
        idle = verdict.fate is Fate.RETAIN and isinstance(verdict.reason, DemandDropped)
        kept = verdict.fate is Fate.KEEP or idle
        return kept and not (
            view.cordoned or view.deleting or view.failure or view.lease.orders.condemned
        )

    def _serve(
        self, each: DeclaredSet, waiter: SliceRequest, supply: Counter[str | None]
    ) -> dict[str, int]:
        """If the waiter cannot be served, returns what it lacks in each zone that it could use."""
        own = [view.lease.facts.zone for view in each.pools if view.lease.holder == waiter.holder]
        needs, zones = waiter.max - len(own), own[:1] or sorted({it.zone for it in each.offers})
        best = max(zones, key=supply.__getitem__)
        short = {zone: needs - supply[zone] - supply[None] for zone in zones}
        if short[best] > 0:
            ways = {
                zone: pools
                for zone in zones
                if (pools := self._within(each, waiter, zone, short[zone]))
            }
            if not ways:
                return short
            best = min(
                ways, key=lambda zone: sum(not view.lease.phase.notice for view in ways[zone])
            )
            self._take(ways[best], waiter.holder)
            supply[best] += len(ways[best])
        at_hand = max(0, min(needs, supply[best]))
        supply.subtract({best: at_hand, None: max(0, needs - at_hand)})
        return {}

    def _within(
        self, each: DeclaredSet, waiter: SliceRequest, zone: str, short: int
    ) -> frozenset[PoolView]:
        team = self._fleet.spec.team_named(waiter.team)

        def may_take(victim: Victim) -> bool:
            if victim.team == team:
                return victim.priority < waiter.priority
            return victim.team is None or not waiter.borrows

        pools = (
            view
            for view in each.pools
            if view.lease.facts.zone == zone and view.ready and self._stays(view)
            if view.lease.holder != waiter.holder
        )
        found = filter(may_take, victims(self._fleet, each, pools, self.taken))
        return choose(self._fleet, found, team, self._used, lambda it: len(it) >= short)

    def _from_other_sets(
        self, allocated: SetAllocation, short: Mapping[str, int], team: str | None
    ) -> None:
        """Take back what lower sets owe it of one reservation, if that makes up a shortfall."""
        each, growth = allocated.set, self._growth[allocated.set.name]
        entries = [*(it.offer for it in each.pools), *(it.offer for it in growth.creates)]
        room = allocated.target.pools - len(entries) - growth.deferred
        for offer in (offer for offer in each.offers if offer.zone in short):
            slices = short[offer.zone]
            fits = slices <= room and (
                offer.max is None or entries.count(offer) + slices <= offer.max
            )
            if offer.budget and fits and offer.key not in each.blocked:
                chips = (slices + growth.deferred) * each.spec.shape.chips
                if pools := self._owed(each, offer.budget, chips - self._freed(offer.budget), team):
                    self._take(pools, f"set {each.name}")
                    return

    def _freed(self, budget: str) -> int:
        """The chips that a reservation will have free with no preemption."""
        fleet, free = self._fleet, self._fleet.budgets[budget].free
        for name, growth in self._growth.items():
            drawn = sum(new.offer.budget == budget for new in growth.creates)
            free -= drawn * fleet.declared[name].spec.shape.chips
        for view in (view for view in fleet.pools() if view.budget == budget):
            verdict = self._verdicts.get(view.name, Verdict())
            yields = isinstance(verdict.reason, OverBudget) and not view.lease.is_held
            free += view.chips * (yields or verdict.fate is Fate.DELETE)
        return free

    def _owed(
        self, each: DeclaredSet, budget: str, chips: int, team: str | None
    ) -> frozenset[PoolView]:
        debts: dict[str, int] = {}
        found: list[Victim] = []
        for name, other in self._allocation.sets.items():
            if other.set.spec.priority < each.spec.priority:
                held = [it for it in other.ranked if it.budget == budget and it.lease.is_held]
                owed = sum(view.chips for view in held if view.name in other.placement.owed)
                debts[name] = owed - sum(view.chips for view in held if view in self.taken)
                if debts[name] > 0:
                    found += victims(self._fleet, other.set, filter(self._may_go, held), self.taken)

        def is_enough(pools: Collection[PoolView]) -> bool:
            paid = (sum(it.chips for it in pools if it.lease.set == name) for name in debts)
            return sum(map(min, paid, (max(0, debt) for debt in debts.values()))) >= chips

        return choose(self._fleet, found, team, self._used, is_enough)

    def _may_go(self, view: PoolView) -> bool:
        """One that is being forced out needs no notice."""
        return self._verdicts.get(view.name, Verdict()).fate is not Fate.DELETE

    def _take(self, pools: Collection[PoolView], claimant: str) -> None:
        self.taken |= dict.fromkeys(sorted(pools, key=lambda view: view.name), claimant)
        self._used.subtract(chips_of(self._fleet, pools))
