"""Names the pools to create, as far as bounds and budgets have room for them right now.

The allocator counts the room of pools that are being deleted as free. Here a create waits for it.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property

from tpu_pools.model.asks import Kind
from tpu_pools.model.plan import Disposition, NewPool, Options, Verdict, awaits_renewal
from tpu_pools.model.reasons import NameTaken, Reason
from tpu_pools.model.views import DeclaredSet, FleetView, PoolView
from tpu_pools.planner import bounds
from tpu_pools.planner.allocate import Allocation
from tpu_pools.planner.placing import SlicePlacer
from tpu_pools.spec.capacity import Offer
from tpu_pools.spec.names import pool_name


@dataclass
class Growth:
    """The pools to create in one set, and what keeps it from more."""

    creates: list[NewPool] = field(default_factory=list)
    new_shared: list[NewPool] = field(default_factory=list)
    deferred: int = 0
    """How many more creates wait for a delete to make room."""
    obstacles: list[Reason] = field(default_factory=list)


def grow(
    fleet: FleetView, allocation: Allocation, verdicts: Mapping[str, Verdict], options: Options
) -> dict[str, Growth]:
    """Each set's growth. Sets draw on the budgets' free chips in the order of the line."""
    grower = _Grower(fleet, allocation, verdicts, options.adopt)
    for new in allocation.assignment.new:
        if new.bucket.set in allocation.targets:
            grower.create(fleet.declared[new.bucket.set], new.bucket.entry)
    for outcome in allocation.assignment.outcomes.values():
        ask = outcome.ask
        if ask.kind is Kind.SUCCESSOR and outcome.slices and ask.set in allocation.targets:
            grower.surge(fleet.declared[ask.set], outcome.slices[0].bucket.entry, ask.owner)
    return {name: grower.finish(fleet.declared[name]) for name in allocation.targets}


class _Grower:
    def __init__(
        self,
        fleet: FleetView,
        allocation: Allocation,
        verdicts: Mapping[str, Verdict],
        adopts: bool,
    ) -> None:
        self._adopts = adopts
        self._fleet, self._allocation, self._verdicts = fleet, allocation, verdicts
        self._grown = {name: Growth() for name in allocation.targets}
        self._free = Counter({key: budget.free for key, budget in fleet.budgets.items()})
        self._on_entry = cache(lambda name: Counter(it.offer for it in fleet.declared[name].pools))
        self._names = {name: self._unused(fleet.declared[name]) for name in allocation.targets}
        self._placing: dict[str, SlicePlacer] = {}

    def create(self, set_view: DeclaredSet, entry: str) -> None:
        """Add a create on the entry; or defer it, if a delete will make room; or say why not."""
        growth, offer = self._grown[set_view.name], _offer(set_view, entry)
        shrinks = any(view.lease.set == set_view.name for view in self._leaving)
        if full := self._full(set_view, offer, len(self._allocation.pairs[set_view.name])):
            soon = shrinks
        elif offer.budget and self._free[offer.budget] < set_view.spec.shape.chips:
            full = bounds.budget_full(self._fleet, offer.budget)
            soon = any(view.budget == offer.budget for view in self._leaving)
        elif self._add(set_view, offer):
            return
        else:  # Only a job-bound set runs out of names.
            ours, target = (
                {it.index for it in set_view.pools},
                self._allocation.targets[set_view.name],
            )
            own = [
                self._name(set_view, index) for index in range(target.pools) if index not in ours
            ]
            foreign = (it for it in own if it in self._taken and it not in self._unsafe_names)
            growth.obstacles += map(NameTaken, foreign)
            soon = shrinks or not self._unsafe_names.isdisjoint(own)
        if offer.budget:  # What comes free first is not for those behind it.
            self._free[offer.budget] -= set_view.spec.shape.chips * soon
        growth.deferred += soon
        growth.obstacles += [full] if full and not soon else []

    def surge(self, set_view: DeclaredSet, entry: str, old: str) -> None:
        """Add a successor for the pool `old`, if it is due and the surge has room."""
        growth, offer, pairs = (
            self._grown[set_view.name],
            _offer(set_view, entry),
            self._allocation.pairs,
        )
        paired = {view for pair in pairs[set_view.name] for view in pair}
        if is_roll := any(view.outdated for view in set_view.pools if view.name == old):
            is_due = old not in self._verdicts
        else:  # A move can wait until its set is at rest.
            others = [view for view in set_view.pools if view not in paired]
            size = len(others) + len(pairs[set_view.name])
            is_due = size == self._allocation.targets[set_view.name].pools and all(
                view.ready and not (view.outdated or view.name in self._verdicts) for view in others
            )
        surging = len(pairs[set_view.name]) + sum(bool(new.supersedes) for new in growth.creates)
        most = set_view.spec.max_surge if is_roll else set_view.spec.surge
        has_chips = not offer.budget or self._free[offer.budget] >= set_view.spec.shape.chips
        has_room = has_chips and surging < most and not self._full(set_view, offer, most)
        if is_due and has_room and not self._fleet.outage:
            self._add(set_view, offer, old)

    def finish(self, set_view: DeclaredSet) -> Growth:
        growth = self._grown[set_view.name]
        staying = sum(_fills_target(self._verdicts.get(it.name)) for it in set_view.pools)
        coming = staying + len(growth.creates) + growth.deferred
        if coming < self._allocation.targets[set_view.name].pools and not growth.obstacles:
            growth.obstacles += bounds.limits_on(self._fleet, set_view)
        growth.obstacles[:] = dict.fromkeys(growth.obstacles)
        return growth

    def _full(self, set_view: DeclaredSet, offer: Offer, surge: int) -> Reason | None:
        size = set_view.size + len(self._grown[set_view.name].creates) - surge
        return bounds.at_maximum(set_view, offer, size, self._on_entry(set_view.name)[offer])

    def _add(self, set_view: DeclaredSet, offer: Offer, supersedes: str | None = None) -> bool:
        growth, names = self._grown[set_view.name], self._names[set_view.name]
        if set_view.spec.slices_per_pool > 1:
            placing = self._placing.get(set_view.name) or SlicePlacer(
                self._fleet, set_view, names, adopts=self._adopts
            )
            self._placing[set_view.name], growth.new_shared = placing, placing.new_pools
            growth.creates.append(placing.slice_on(offer, supersedes))
        elif unused := next(names, None):
            growth.creates.append(NewPool(*unused, offer, supersedes))
        else:
            return False
        self._on_entry(set_view.name)[offer] += 1
        self._free[offer.budget or ""] -= set_view.spec.shape.chips
        return True

    def _unused(self, set_view: DeclaredSet) -> Iterator[tuple[str, int]]:
        ours, target = (
            {view.index for view in set_view.pools},
            self._allocation.targets[set_view.name],
        )
        for index in range(target.pools) if set_view.spec.job else itertools.count():
            if index not in ours:
                name = self._name(set_view, index)
                if not (name in self._taken or name in self._unsafe_names):
                    yield name, index

    def _name(self, set_view: DeclaredSet, index: int) -> str:
        return pool_name(self._fleet.spec.fleet, set_view.name, index)

    @cached_property
    def _leaving(self) -> list[PoolView]:
        judged = (view for view in self._fleet.pools() if view.name in self._verdicts)
        return [view for view in judged if _is_leaving(view, self._verdicts[view.name])]

    @cached_property
    def _taken(self) -> set[str]:
        return {*self._fleet.snapshot.pools, *(view.name for view in self._fleet.pools())}

    @cached_property
    def _unsafe_names(self) -> set[str]:
        """Names to avoid for now.

        An unanswered delete could still hit a new pool, and nodes that have outlived their pool
        would pass for the new one's.
        """
        snapshot = self._fleet.snapshot
        unanswered = {call.pool for call in snapshot.writer.unanswered_at(snapshot.now)}
        return unanswered | ({node.node_pool for node in snapshot.nodes} - snapshot.pools.keys())


def _offer(set_view: DeclaredSet, entry: str) -> Offer:
    return next(offer for offer in set_view.offers if offer.key == entry)


def _fills_target(verdict: Verdict | None) -> bool:
    if verdict is None or verdict.reason is None:
        return True
    return verdict.disposition is not Disposition.DELETE and verdict.reason.still_counts


def _is_leaving(view: PoolView, verdict: Verdict) -> bool:
    is_deleted = verdict.disposition is Disposition.DELETE and not verdict.obstacle
    return is_deleted or awaits_renewal(view, verdict)
