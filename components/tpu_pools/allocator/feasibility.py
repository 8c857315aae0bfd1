"""Decides whether an ask that cannot be served now may wait in line and keep others waiting.

It may if it would fit once the holds that it still counts on have ended. It stops counting on a
hold that it has waited on for `limits.patience`.
"""

import math
from bisect import bisect
from collections.abc import Sequence
from functools import cached_property

from tpu_pools.allocator.headroom import Headroom, Need
from tpu_pools.allocator.search import VictimSearch
from tpu_pools.allocator.teams import Freed, Teams
from tpu_pools.allocator.victims import Victims
from tpu_pools.model.asks import Ask, Kind, Outcome
from tpu_pools.model.supply import Slice, Supply, When


class Feasibility:
    def __init__(self, supply: Supply, headroom: Headroom, teams: Teams, victims: Victims) -> None:
        """`headroom` is what the minimums leave: other asks ahead will be served and gone."""
        self._supply, self._headroom, self._teams, self._victims = supply, headroom, teams, victims
        self._used = teams.held.copy()
        self._freed: dict[object, tuple[set[Slice], Freed]] = {}
        self._known: dict[object, bool] = {}

    @cached_property
    def without_stockouts(self) -> "Feasibility":
        return Feasibility(
            self._supply, self._headroom.without_stockouts(), self._teams, self._victims
        )

    def raise_floor(self, set_name: str, floor: int) -> None:
        self._headroom.raise_floor(set_name, floor)
        self._known.clear()

    def is_possible(self, outcome: Outcome, need: Need) -> bool:
        """Whether the limits would allow the need if every hold ended."""
        return self._fits(outcome, need, 0)

    def is_feasible(self, outcome: Outcome, need: Need) -> bool:
        """Whether the need fits beside the holds that its ask no longer counts on to end."""
        if not (lasting := self.lasting(outcome.ask)):
            return self._fits(outcome, need, 0)
        # Most asks fit beside all old holds. That is worked out once for them all.
        old = bisect(self._starts, self._supply.now - self._supply.patience)
        if self._fits(outcome, need, old) or self._fits(outcome, need, lasting):
            return True
        return bool(self._victims.sets) and self._fits_by_preempting(outcome, need, lasting)

    def lasting(self, ask: Ask) -> int:
        """How many of the holds, oldest first, the ask no longer counts on to end.

        It waits `patience` on each. On one that began later than itself, it also waits as long as
        it had waited before. So each wait doubles, and in the end outlasts any stream of jobs.
        """
        now, patience = self._supply.now, self._supply.patience
        if now < ask.since + patience or ask.kind <= Kind.MINIMUM:
            return 0
        return bisect(self._starts, min(now - patience, (now + ask.since) / 2))

    def next_change(self, ask: Ask) -> float:
        """When `lasting` next rises."""
        if ask.kind <= Kind.MINIMUM:
            return math.inf
        later = self._starts[(lasting := self.lasting(ask)) : lasting + 1] or [self._supply.now]
        start = max(ask.since, later[0])
        return start + max(self._supply.patience, start - ask.since)

    @cached_property
    def _holds(self) -> Sequence[Slice]:
        """The occupied slices, oldest hold first."""
        held = (it for it in self._supply.slices if it.occupant)
        return sorted(held, key=lambda it: it.occupant.since if it.occupant else 0)

    @cached_property
    def _starts(self) -> list[float]:
        return [it.occupant.since for it in self._holds if it.occupant]

    def _fits(self, outcome: Outcome, need: Need, lasting: int) -> bool:
        ask = outcome.ask
        if (key := (need, ask.team, lasting, ask.held)) not in self._known:
            freed = self._ending(ask, lasting)[1]
            fits = self._teams.allows(ask, need, self._used - freed.chips)
            self._known[key] = (
                fits and not self._headroom.option_for(need, freed.buckets, When.SOON).lacking
            )
        return self._known[key]

    def _fits_by_preempting(self, outcome: Outcome, need: Need, lasting: int) -> bool:
        ask = outcome.ask
        rank = ask.kind, ask.priority, outcome.borrows
        if (key := (need, ask.team, lasting, ask.held, rank)) not in self._known:
            slices, freed = self._ending(ask, lasting)
            search = VictimSearch(self._teams, self._headroom, ask, need, slices, self._used, freed)
            self._known[key] = self._victims.would_suffice(outcome, search)
        return self._known[key]

    def _ending(self, ask: Ask, lasting: int) -> tuple[set[Slice], Freed]:
        """The slices whose holds the ask still counts on to end, and what that would free."""
        if (key := (lasting, ask.held)) not in self._freed:
            own = set(ask.held)
            slices = {it for it in self._holds[lasting:] if it.name not in own}
            self._freed[key] = slices, self._teams.freed_by(slices)
        return self._freed[key]
