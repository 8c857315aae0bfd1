"""Decides which slices meet a need: the idle ones to take, to create, and to give up for room.

Each ask in turn changes the one inventory, so it sees only what those ahead of it have left.
"""

import sys
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence, Set
from heapq import merge
from itertools import islice

from tpu_pools.allocator.headroom import Headroom, Need, Option
from tpu_pools.model.asks import Fit
from tpu_pools.model.reasons import MakesWay, OverBudget, Reason
from tpu_pools.model.supply import Bucket, CapacityEntry, Slice, Supply, When
from tpu_pools.spec.names import by_number


class Inventory(Headroom):
    """The headroom, with the slices behind its counts."""

    def __init__(self, supply: Supply, asked_for: Set[str]) -> None:
        super().__init__(supply, asked_for)
        self._all = {it.name: it for it in supply.slices}
        self._slices: dict[Bucket, dict[Slice, None]] = {}
        self._zones: dict[str, list[str]] = {}
        self.new: dict[Slice, None] = {}
        self.given_up: dict[Slice, Reason | None] = {}
        self.draining: dict[Slice, Reason] = {}
        self.version = 0
        """A counter that rises with each change."""
        for slice_ in supply.slices:
            self._count(slice_, 1)
        self.add(sorted((it for it in supply.slices if not it.occupant), key=_first_to_take))
        self.protect(name for name, set_ in supply.sets.items() if not set_.can_shrink)

    def protect(self, sets: Iterable[str]) -> None:
        """Keep these sets from giving up any more slices."""
        for name in sets:
            self.raise_floor(name, sys.maxsize)

    def zones(self, set_name: str, held: Sequence[str]) -> Sequence[str]:
        """The zones in which a gang that holds these slices could be."""
        if held:
            return [self._all[held[0]].bucket.zone]
        if set_name not in self._zones:
            declared = (entry.zone for entry in self.sets[set_name].entries)
            others = {it.bucket.zone for it in self._all.values() if it.bucket.set == set_name}
            self._zones[set_name] = list(dict.fromkeys([*declared, *sorted(others)]))
        return self._zones[set_name]

    def fit_budgets(self, minimums: Mapping[str, int]) -> None:
        """Get back under lowered budgets: idle slices go, minimums' last; then others drain."""
        floor, over = self.floor, sorted(key for key in self._budgets if self.chips_left[key] < 0)
        for floors in (floor | Counter(minimums), floor) if over else ():
            self.floor = floors
            for budget in over:
                self._free_chips(None, budget, 0)
        for budget in over:
            self.mark_draining(budget, -self.chips_left[budget], self.sets)

    def add(self, slices: Iterable[Slice]) -> None:
        """Make slices available to the asks that follow."""
        for slice_ in slices:
            self._slices.setdefault(slice_.bucket, {})[slice_] = None
            self.idle[slice_.bucket] += 1
            self.version += 1

    def best_idle(self, option: Option) -> list[Slice]:
        """The idle slices that the option would take."""
        buckets = (self._slices[bucket] for bucket in self.usable(option.need, self.idle))
        return list(islice(merge(*buckets, key=_first_to_take), option.idle))

    def take(self, option: Option) -> list[Slice]:
        """Take the option's idle slices and create its new ones, giving up others for room."""
        taken = self.best_idle(option)
        for slice_ in taken:
            self._remove(slice_)
        for entry, count in option.new:
            name, chips = option.need.fit.set, self.sets[option.need.fit.set].chips
            self._make_room(option.need, entry, count, count * chips, When.NOW)
            bucket = Bucket(name, entry.key, entry.key, entry.zone, entry.budget, chips)
            for _ in range(count):
                self.version += 1
                self.new[new := Slice(f"{name}/new/{self.version}", bucket)] = None
                self._count(new, 1)
                taken.append(new)
        return taken

    def take_surge(self, fit: Fit) -> list[Slice]:
        """Take room for one slice beyond the set's size and maximum, if there is any."""
        before = self.set_room[fit.set], self.size[fit.set]
        self.set_room[fit.set] = 1
        found = self.take(self.option_for(Need(fit, None, 1)))
        self.set_room[fit.set], self.size[fit.set] = before
        for slice_ in found:
            del self.new[slice_]
        return found

    def set_aside(self, need: Need) -> dict[str, int]:
        """Keep room for new slices from later asks. Returns the chips that each budget lacks."""
        name, size, lacking = need.fit.set, self.sets[need.fit.set].chips, {}
        unfit = sum(self.unfit(need, self.idle, When.SOON).values())
        left = most = min(need.slices, self.set_room[name] + unfit)
        kept = 0
        for entry in self.entries(need):
            if (count := min(left, self.entry_room[name, entry.key])) <= 0:
                continue
            kept = min(most, kept + count)
            self._make_room(need, entry, kept, chips := count * size, When.SOON)
            if entry.budget:
                if (free := max(0, self.chips_left[entry.budget])) < chips:
                    lacking[entry.budget], chips = chips - free, free
                self.chips_left[entry.budget] -= chips
            self.entry_room[name, entry.key] -= count
            self.version += 1
            left -= chips // size
        self.set_room[name] -= kept
        return lacking

    def mark_draining(self, budget: str, chips: int, sets: Container[str]) -> None:
        """Mark slices in use in `sets` as draining, so that elastic jobs shrink and free chips."""
        slack = self.size - self.floor - Counter(it.bucket.set for it in self.draining)
        is_over = self.chips_left[budget] < 0
        found = [
            it
            for it in (self._all.values() if sets else ())
            if it.bucket.budget == budget and it.bucket.set in sets
            if not (it in self.draining or it in self.given_up)
            if (it.bucket.deletable is When.SOON if self.is_idle(it) else it.occupant)
        ]
        found.sort(key=lambda it: (it.keep_rank, by_number(it.name)), reverse=True)
        found.sort(key=lambda it: (self.sets[it.bucket.set].priority, not it.bucket.is_marked))
        for slice_ in found:
            if chips > 0 and (slack[slice_.bucket.set] > 0 or is_over):
                self.draining[slice_], chips = OverBudget(budget), chips - slice_.bucket.chips
                slack[slice_.bucket.set] -= 1
                self.version += 1

    def _free_chips(self, need: Need | None, budget: str, chips: int, by: When = When.NOW) -> None:
        """Give up idle slices until `chips` of the budget are free, and none beyond that."""
        if (missing := chips - self.chips_left[budget]) <= 0:
            return
        chosen = Counter[Bucket]()
        donors = self.donors(need, budget, self.idle, by, self.size - self.floor)
        for bucket, count in donors.items():
            if missing > 0 and bucket.chips:
                chosen[bucket] = min(count, -(-missing // bucket.chips))
                missing -= chosen[bucket] * bucket.chips
        for bucket in reversed(chosen):
            spared = max(0, min(chosen[bucket], -missing // bucket.chips))
            missing += spared * bucket.chips
            self._give_up_last(bucket, chosen[bucket] - spared, OverBudget(budget))

    def give_up(self, idle: Slice, why: Reason | None) -> None:
        self._remove(idle)
        self._count(idle, -1)
        if idle in self.new:
            del self.new[idle]
        else:
            self.given_up[idle] = why

    def is_idle(self, slice_: Slice) -> bool:
        return slice_ in self._slices.get(slice_.bucket, ())

    def _make_room(
        self, need: Need, entry: CapacityEntry, slices: int, chips: int, by: When
    ) -> None:
        for bucket, count in self.unfit(need, self.idle, by).items():
            count = min(count, slices - self.set_room[bucket.set])
            if by is When.SOON:  # Nothing is created yet, so the set's floor is only kept idle.
                kept = max(0, count - max(0, self.size[bucket.set] - self.floor[bucket.set]))
                for slice_ in list(islice(self._slices[bucket], kept)):
                    self._remove(slice_)
                count, self.set_room[bucket.set] = count - kept, self.set_room[bucket.set] + kept
            self._give_up_last(bucket, count, MakesWay())
        if entry.budget:
            self._free_chips(need, entry.budget, chips, by)

    def _give_up_last(self, bucket: Bucket, count: int, why: Reason) -> None:
        for slice_ in list(islice(reversed(self._slices[bucket]), max(0, count))):
            self.give_up(slice_, why)

    def _remove(self, idle: Slice) -> None:
        del self._slices[idle.bucket][idle]
        self.idle[idle.bucket] -= 1
        self.version += 1
        if not self.idle[idle.bucket]:
            del self.idle[idle.bucket]

    def _count(self, slice_: Slice, change: int) -> None:
        """Count a slice against the limits, or with a `change` of -1, stop counting it."""
        bucket = slice_.bucket
        self.chips_left[bucket.budget] -= change * bucket.chips
        self.entry_room[bucket.set, bucket.entry] -= change
        if not bucket.is_extra:
            self.set_room[bucket.set] -= change
            self.size[bucket.set] += change * slice_.is_sound


def _first_to_take(slice_: Slice) -> tuple[object, ...]:
    """Unoccupied before victims', ready before coming, existing before new; then by name."""
    is_to_come = slice_.ready_at is None, slice_.index is None
    return bool(slice_.occupant), not slice_.ready, *is_to_come, *by_number(slice_.name)
