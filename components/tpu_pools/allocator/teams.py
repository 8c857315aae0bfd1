"""Decides whether an ask is within its team's guarantee and cap.

Both count the chips that the team holds, and those of its asks that are further ahead in line.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from tpu_pools.allocator.headroom import Need
from tpu_pools.allocator.inventory import Inventory
from tpu_pools.model.asks import Ask, Outcome
from tpu_pools.model.reasons import OverCap
from tpu_pools.model.supply import Bucket, QuotaKey, Slice, Supply


@dataclass(frozen=True)
class Freed:
    """What would come free if some holds ended."""

    buckets: Counter[Bucket] = field(default_factory=Counter)
    chips: Counter[QuotaKey] = field(default_factory=Counter)

    def __add__(self, other: "Freed") -> "Freed":
        return Freed(self.buckets + other.buckets, self.chips + other.chips)


class Teams:
    """Each team's chips by generation, kept up to date as the line is served."""

    def __init__(self, supply: Supply) -> None:
        self._supply = supply
        self.has_quotas = bool(supply.guarantees or supply.caps)
        occupied = (it for it in supply.slices if it.occupant and self.has_quotas)
        self.held = self.freed_by(occupied).chips
        """The chips that each team holds, less those that are being preempted."""
        self.charged = self.held.copy()
        """`held`, plus the chips of the asks that have been served or are waiting."""
        self._leaving = Counter[QuotaKey]()
        self._reclaiming: set[QuotaKey] = set()

    def preempt(self, winner: Outcome, victims: Iterable[Slice]) -> None:
        chips = self.freed_by(victims).chips
        self.held.subtract(chips)
        self.charged.subtract(chips)
        self._leaving += chips
        if not (winner.borrows or winner.ask.kind.sizes_a_set):
            self._reclaiming.add(self.quota_key(winner.ask.team, winner.ask.set))

    def awaits_victims(self, outcome: Outcome, set_name: str) -> bool:
        """Whether a grant now would pass its team's cap, or make a borrower of a winner there."""
        ask = outcome.ask
        if outcome.borrows and self.quota_key(ask.team, set_name) in self._reclaiming:
            return True
        return bool(self._leaving) and self.room_now(ask, set_name) < 0

    def quota_key(self, team: str, set_name: str) -> QuotaKey:
        return team, self._supply.sets[set_name].generation

    def freed_by(self, held: Iterable[Slice]) -> Freed:
        buckets: dict[Bucket, int] = defaultdict(int)
        chips: dict[QuotaKey, int] = defaultdict(int)
        sets = self._supply.sets
        for slice_ in held:
            buckets[bucket := slice_.bucket] += 1
            if slice_.occupant and self.has_quotas:
                chips[slice_.occupant.team, sets[bucket.set].generation] += bucket.chips
        return Freed(Counter(buckets), Counter(chips))

    def guarantee(self, quota: QuotaKey) -> int:
        return self._supply.guarantees.get(quota, 0)

    def has_guarantee(self, ask: Ask) -> bool:
        return self.has_quotas and self.guarantee(self.quota_key(ask.team, ask.set)) > 0

    def has_borrowed(self, team: str, set_name: str) -> bool:
        """Whether the team holds more than its guarantee, or has none."""
        quota = self.quota_key(team, set_name)
        return not self.guarantee(quota) or self.held[quota] > self.guarantee(quota)

    def borrows(self, ask: Ask) -> bool:
        """Whether the ask would take its team past its guarantee."""
        quota, size = self.quota_key(ask.team, ask.set), self._supply.sets[ask.set].chips
        return self.charged[quota] + ask.need(ask.fits[0]) * size > self.guarantee(quota)

    def room(self, ask: Ask, set_name: str, charged: Counter[QuotaKey] | None = None) -> int:
        """How many more slices of a set the cap allows. It is negative if the team is over."""
        quota = self.quota_key(ask.team, set_name)
        if (cap := self._supply.caps.get(quota)) is None:
            return sys.maxsize
        chips = (self.charged if charged is None else charged)[quota]
        return (cap - chips) // self._supply.sets[set_name].chips

    def room_now(self, ask: Ask, set_name: str) -> int:
        """`room`, counting the victims that have yet to leave."""
        return self.room(ask, set_name, self.charged + self._leaving)

    def allows(self, ask: Ask, need: Need, charged: Counter[QuotaKey] | None = None) -> bool:
        """Whether the need fits under the team's cap."""
        return need.slices <= self.room(ask, need.fit.set, charged)

    def charge(self, ask: Ask, set_name: str, slices: int) -> None:
        if self.has_quotas and not ask.kind.sizes_a_set:
            size = self._supply.sets[set_name].chips
            self.charged[self.quota_key(ask.team, set_name)] += slices * size

    def over_cap(self, ask: Ask) -> OverCap:
        quota = self.quota_key(ask.team, ask.set)
        return OverCap(*quota, self._supply.caps.get(quota, 0))


class AheadInTeam:
    """Borrowers that lack nothing but what their own team holds.

    Their team's later asks wait behind them, though those are within its guarantee. Otherwise a
    team's small jobs could keep its gang from the cap for ever, and a victim could take its slices
    back from its team's urgent job.
    """

    def __init__(self, supply: Supply, inventory: Inventory, teams: Teams) -> None:
        self._supply, self._inventory, self._teams = supply, inventory, teams
        self._chips = Counter[QuotaKey]()
        self._highest: dict[QuotaKey, tuple[int, int]] = {}
        self._freed: dict[tuple[str, bool], Counter[Bucket]] = {}
        self._known: dict[object, bool] = {}

    def add(self, ask: Ask, needs: Iterable[Need]) -> None:
        """Note a borrower, if one of its needs lacks only what its own team holds."""
        quota = self._teams.quota_key(ask.team, ask.set)
        is_capped = self._chips[quota] < self._supply.caps.get(quota, 0)
        if quota in self._highest and not is_capped:
            return
        for need in (it for it in needs if it.slices):
            if self._fits(ask, need, has_notice=True):
                self._highest.setdefault(quota, self._rank(ask))
            if self._fits(ask, need, has_notice=False):
                self._chips[quota] += need.slices * self._supply.sets[need.fit.set].chips
                return

    def holds_back(self, ask: Ask) -> bool:
        """Whether an ask within its guarantee has to wait behind one of those borrowers."""
        teams, rank = self._teams, self._rank(ask)
        if self._highest.get(teams.quota_key(ask.team, ask.set), rank) > rank:
            return True
        need = ask.need(ask.fits[0])
        return bool(self._chips) and teams.room(ask, ask.set, teams.charged + self._chips) < need

    def _rank(self, ask: Ask) -> tuple[int, int]:
        return self._supply.sets[ask.set].priority, ask.priority

    def _fits(self, ask: Ask, need: Need, *, has_notice: bool) -> bool:
        """Whether the need fits in all that its team holds, or in the part that has notice."""
        if (key := (ask.team, has_notice)) not in self._freed:
            own = (it for it in self._supply.slices if it.occupant and it.occupant.team == ask.team)
            found = (it for it in own if it.occupant and it.occupant.has_notice >= has_notice)
            self._freed[key] = Counter(it.bucket for it in found)
        if (query := (key, need, self._inventory.version)) not in self._known:
            self._known[query] = not self._inventory.option_for(need, self._freed[key]).lacking
        return self._known[query]
