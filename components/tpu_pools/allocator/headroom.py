"""Decides how far a need can be met, from counts of idle slices and of the room under each limit.

The limits are a set's maximum, a capacity entry's maximum and a reservation's budget. Idle slices
that could be deleted to make room count as room. Nothing is taken here: `inventory` does that.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set
from copy import copy
from dataclasses import replace
from typing import NamedTuple

from tpu_pools.model.asks import Fit
from tpu_pools.model.supply import Bucket, CapacityEntry, Supply, When

Buckets = Mapping[Bucket, int]


class Need(NamedTuple):
    """A number of slices of one set, in one zone or in any."""

    fit: Fit
    zone: str | None
    slices: int

    def takes(self, variant: str, zone: str) -> bool:
        """Whether a slice of this variant in this zone will do."""
        variants = self.fit.variants
        return self.zone in (None, zone) and (variants is None or variant in variants)


class Option(NamedTuple):
    """How far a need can be met: from idle slices first, and then from new ones."""

    need: Need
    idle: int
    new: tuple[tuple[CapacityEntry, int], ...]
    lacking: int
    has_room: bool = False
    """Whether the set's maximum would allow more of the slices that are lacking."""


class Headroom:
    """The inventory as counts alone, so that it is cheap to copy and to try an option on."""

    def __init__(self, supply: Supply, asked_for: Set[str]) -> None:
        """`asked_for` names the sets that jobs or pods ask for. Their idle slices go last."""
        self.sets, self._asked_for = supply.sets, asked_for
        self.idle = Counter[Bucket]()
        self.size = Counter[str]()
        """The number of each set's sound slices."""
        self.floor = Counter[str]()
        """No slice is given up that would take its set's size below this."""
        self.set_room = {name: each.most for name, each in supply.sets.items()}
        self.entry_room = Counter[tuple[str, str]]()
        for name, set_ in supply.sets.items():
            for entry in set_.entries:
                self.entry_room[name, entry.key] = sys.maxsize if entry.max is None else entry.max
        self.chips_left = Counter[str | None](dict(supply.budgets.items()))
        """What is left under each set's maximum, each entry's, and each budget."""
        self._budgets = supply.budgets

    def copy(self) -> "Headroom":
        other = copy(self)
        for name in ("idle", "size", "floor", "set_room", "entry_room", "chips_left"):
            setattr(other, name, getattr(self, name).copy())
        return other

    def without_stockouts(self) -> "Headroom":
        """A copy in which GKE refuses nothing, and nobody else uses the reservations."""
        other = self.copy()
        other.sets = {}
        for name, set_ in self.sets.items():
            entries = [replace(it, is_open=it.is_open or it.refusals > 0) for it in set_.entries]
            other.sets[name] = replace(set_, entries=entries)
        shared = {it.budget for each in self.sets.values() for it in each.entries if it.is_shared}
        other.chips_left.update(dict.fromkeys(shared, sys.maxsize))
        return other

    def raise_floor(self, set_name: str, floor: int) -> None:
        self.floor[set_name] = max(floor, self.floor[set_name])

    def option_for(self, need: Need, freed: Buckets | None = None, by: When = When.NOW) -> Option:
        """How far the need could be met by the time `by`, if `freed` were idle too."""
        name, buckets = need.fit.set, self.idle + Counter(freed) if freed else self.idle
        usable = self.usable(need, buckets, by)
        idle = sum(buckets[bucket] for bucket in usable)
        if freed:  # In a set that is over its limits, the first slices to come free are deleted.
            over = (
                -(self.chips_left[it.budget] // it.chips)
                for it in usable
                if it.budget in self._budgets and not by
            )
            idle = max(0, idle - max(0, -self.set_room[name], *over))
        idle = min(idle, need.slices)
        if idle == need.slices:
            return Option(need, idle, (), 0)
        room = self.set_room[name] + sum(self.unfit(need, buckets, by).values())
        if (left := min(need.slices - idle, room)) <= 0:
            return Option(need, idle, (), need.slices - idle)
        size, new, chips, slack = self.sets[name].chips, [], {}, self.size - self.floor
        for entry in self.entries(need):
            count = min(left, self.entry_room[name, entry.key])
            if count > 0 and entry.budget:
                if entry.budget not in chips:
                    donors = self.donors(need, entry.budget, buckets, by, slack)
                    chips[entry.budget] = self.chips_left[entry.budget] + _chips(donors)
                count = max(0, min(count, chips[entry.budget] // size))
                chips[entry.budget] -= count * size
            if count > 0:
                new.append((entry, count))
                left -= count
        lacking = need.slices - idle - sum(count for _, count in new)
        return Option(need, idle, tuple(new), lacking, has_room=left > 0)

    def entries(self, need: Need) -> Iterator[CapacityEntry]:
        """The open capacity entries whose new slices would do, in order of preference."""
        entries = self.sets[need.fit.set].entries
        return (it for it in entries if it.is_open and need.takes(it.key, it.zone))

    def usable(self, need: Need, buckets: Iterable[Bucket], by: When = When.NOW) -> list[Bucket]:
        own = (bucket for bucket in buckets if bucket.set == need.fit.set and not need.fit.only_new)
        return [it for it in own if it.usable <= by and need.takes(it.variant, it.zone)]

    def unfit(self, need: Need, buckets: Buckets, by: When) -> Buckets:
        """The set's idle slices that the need cannot use, and that may go to make room for it.

        A set with no room above its floor stays as it is: the new slices might never come.
        """
        name = need.fit.set
        if need.fit.only_new or self.floor[name] >= self.sets[name].most:
            return {}
        own = (bucket for bucket in buckets if bucket.set == name and bucket.usable is When.NOW)
        others = (it for it in own if it.deletable <= by and not need.takes(it.variant, it.zone))
        return {bucket: buckets[bucket] for bucket in sorted(others, key=self._first_to_go)}

    def donors(
        self, need: Need | None, budget: str, buckets: Buckets, by: When, slack: Counter[str]
    ) -> Buckets:
        """The idle slices that could go to free a budget's chips, in the order they would go.

        `slack` is how many slices each set has above its floor. This uses it up.
        """
        found = {}
        if need:
            own = self.unfit(need, buckets, by)
            found = {bucket: count for bucket, count in own.items() if bucket.budget == budget}
        on_it = (bucket for bucket in buckets if bucket.budget == budget and bucket.deletable <= by)
        on_it = (bucket for bucket in on_it if self.floor[bucket.set] < sys.maxsize)
        for bucket in sorted(on_it, key=self._first_to_go):
            count = buckets[bucket] if bucket.is_extra else min(buckets[bucket], slack[bucket.set])
            if count and not (need and bucket.set == need.fit.set):
                found[bucket] = count
                slack[bucket.set] -= count * (not bucket.is_extra)
        return found

    def _first_to_go(self, bucket: Bucket) -> tuple[object, ...]:
        in_demand = bucket.usable is When.NOW, bucket.set in self._asked_for
        dispensable = not bucket.is_marked, bucket.deletable, not bucket.is_extra
        return *dispensable, *in_demand, self.sets[bucket.set].priority, bucket.chips, bucket


def _chips(buckets: Buckets) -> int:
    return sum(bucket.chips * count for bucket, count in buckets.items())
