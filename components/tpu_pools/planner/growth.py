"""Naming the pools to create, as far as bounds and budgets have room for them right now.

Every pool that exists counts, even one on its way out, so deletes go before the creates that need
their room and no bound is ever passed.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tpu_pools.model.snapshot import Snapshot
from tpu_pools.planner.budgets import Budget
from tpu_pools.planner.placement import Placement
from tpu_pools.planner.plan import Fate, NewPool, Verdict, Why
from tpu_pools.planner.selection import LiveSet
from tpu_pools.spec.capacity import Offer
from tpu_pools.spec.names import pool_name
from tpu_pools.spec.values import counted


@dataclass
class Growth:
    creates: list[NewPool] = field(default_factory=list)
    deferred: int = 0
    obstacles: list[str] = field(default_factory=list)
    spare: int = 0
    """Room that is placed but not needed yet, because pools on dropped entries stand in."""


class Room:
    """The chips and names still free in one round. Sets draw on it in order of priority."""

    def __init__(
        self,
        fleet: str,
        snapshot: Snapshot,
        budgets: Mapping[str, Budget],
        verdicts: Sequence[Verdict],
    ) -> None:
        self._fleet = fleet
        self._budgets = budgets
        self._chips = {key: budget.chips - budget.used for key, budget in budgets.items()}
        self._freeing = {verdict.member.budget for verdict in verdicts if _is_leaving(verdict)}
        self._taken = {*snapshot.pools, *(verdict.member.name for verdict in verdicts)}
        # A delete that went unanswered could still hit a new pool of the same name.
        self._haunted = {call.pool for call in snapshot.writer.in_the_air(snapshot.now)}

    def without_stale_repeats(self, live: LiveSet, verdicts: Sequence[Verdict]) -> list[Verdict]:
        """Let an unanswered create lapse if a bound or a budget has since been lowered past it."""
        on_entry = Counter(verdict.member.offer for verdict in verdicts)

        def revised(verdict: Verdict) -> Verdict:
            offer = verdict.member.offer
            if verdict.member.pool or verdict.fate is not Fate.KEEP or offer is None:
                return verdict
            full = _at_bound(live, offer, len(verdicts) - 1, on_entry[offer] - 1)
            if offer.budget and self._chips[offer.budget] < 0:
                full = self._describe(offer.budget)
            return (
                replace(verdict, fate=Fate.DELETE, why=Why.SURPLUS, reason=full)
                if full
                else verdict
            )

        return list(map(revised, verdicts))

    def grow(self, live: LiveSet, placement: Placement, verdicts: Sequence[Verdict]) -> Growth:
        staying = sum(map(_stays, verdicts))
        wanted = placement.new[: max(0, live.target.pools - staying)]
        growth = Growth(spare=len(placement.new) - len(wanted))
        if staying + len(wanted) < live.target.pools:
            growth.obstacles += self._full_entries(live)

        leaving = any(map(_is_leaving, verdicts))
        on_entry = Counter(verdict.member.offer for verdict in verdicts)
        indices = self._free_indices(live, verdicts, growth)
        for offer in wanted:
            if full := _at_bound(live, offer, len(verdicts) + len(growth.creates), on_entry[offer]):
                soon = leaving
            elif offer.budget and self._chips[offer.budget] < live.spec.shape.chips:
                full, soon = self._describe(offer.budget), offer.budget in self._freeing
            elif (index := next(indices, None)) is None:
                soon = leaving or any(self._is_haunted(live, i) for i in range(live.target.pools))
            else:
                name = pool_name(self._fleet, live.name, index)
                growth.creates.append(NewPool(name, index, offer))
                on_entry[offer] += 1
                if offer.budget:
                    self._chips[offer.budget] -= live.spec.shape.chips
                continue
            if soon:
                growth.deferred += 1
            elif full and full not in growth.obstacles:
                growth.obstacles.append(full)
        return growth

    def _free_indices(
        self, live: LiveSet, verdicts: Sequence[Verdict], growth: Growth
    ) -> Iterator[int]:
        ours = {verdict.member.index for verdict in verdicts}
        for index in range(live.target.pools) if live.spec.job else itertools.count():
            name = pool_name(self._fleet, live.name, index)
            if index in ours or name in self._haunted:
                continue
            if name not in self._taken:
                yield index
            elif live.spec.job:
                growth.obstacles.append(f"{name} exists without the fleet's labels")

    def _is_haunted(self, live: LiveSet, index: int) -> bool:
        return pool_name(self._fleet, live.name, index) in self._haunted

    def _full_entries(self, live: LiveSet) -> Iterator[str]:
        yield from live.unusable.values()
        for offer in live.offers:
            if offer.key in live.blocked:
                continue
            if offer.max is not None:
                yield f"{offer.key} is limited to {counted(offer.max)}"
            if offer.budget:
                yield self._describe(offer.budget)

    def _describe(self, key: str) -> str:
        budget = self._budgets[key]
        return f"{key} has a budget of {budget.chips} chips, and the fleet uses {budget.used}"


def _stays(verdict: Verdict) -> bool:
    return verdict.fate is Fate.KEEP or (verdict.fate is Fate.RETAIN and verdict.why is Why.OWED)


def _is_leaving(verdict: Verdict) -> bool:
    return (verdict.fate is Fate.DELETE and not verdict.stuck) or verdict.in_grace


def _at_bound(live: LiveSet, offer: Offer, pools: int, on_entry: int) -> str | None:
    most = live.spec.scaling.bounds[1]
    if pools >= most:
        return f"the set is at its maximum of {counted(most)}, counting retained ones"
    if offer.max is not None and on_entry >= offer.max:
        return f"{offer.key} is at its maximum of {counted(offer.max)}, counting retained ones"
    return None
