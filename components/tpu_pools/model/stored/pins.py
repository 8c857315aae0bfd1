"""The floors and ceilings that scripts have put on a fleet's sets."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from tpu_pools.model.stored.base import Stored

MOST_BOUNDS = 16
"""On one set."""


@dataclass(frozen=True, slots=True)
class Bound:
    pools: int
    until: float | None = None
    is_ceiling: bool = False
    owner: str | None = None

    @property
    def end(self) -> float:
        return math.inf if self.until is None else self.until


@dataclass(frozen=True, slots=True)
class Pin:
    """The floors and ceilings on one set. The set's bounds outrank both."""

    floors: tuple[tuple[int, float | None], ...] = ()
    """Each with the time at which it lapses. A lower one counts again once a higher one has."""
    ceiling: int | None = None
    bounds: tuple[Bound, ...] = ()
    """All of them, where the two fields above cannot tell. An older release reads only those."""

    @classmethod
    def of(cls, bounds: Iterable[Bound]) -> "Pin":
        kept = _essential(bounds)
        plain = cls(
            tuple((bound.pools, bound.until) for bound in kept if not bound.is_ceiling),
            min((bound.pools for bound in kept if bound.is_ceiling), default=None),
        )
        return plain if plain.parts == kept else replace(plain, bounds=kept)

    @property
    def parts(self) -> tuple[Bound, ...]:
        ceiling = () if self.ceiling is None else (Bound(self.ceiling, is_ceiling=True),)
        return self.bounds or (*(Bound(*floor) for floor in self.floors), *ceiling)

    @property
    def floor(self) -> int | None:
        return max((pools for pools, _ in self.floors), default=None)

    def most(self, low: int, high: int) -> int:
        """The most pools that it allows a set with these bounds."""
        return high if self.ceiling is None else min(max(self.ceiling, low), high)

    def at(self, now: float) -> "Pin":
        """The pin as it stands, without what has lapsed."""
        return Pin.of(bound for bound in self.parts if bound.end > now)

    def without(self, owner: str) -> "Pin":
        return Pin.of(bound for bound in self.parts if bound.owner != owner)

    def plus(self, new: Bound) -> "Pin":
        """A new floor lifts the ceilings below it, and a new ceiling cuts the floors above it."""
        yielding = min if new.is_ceiling else max
        others = (
            old
            if old.is_ceiling == new.is_ceiling
            else replace(old, pools=yielding(old.pools, new.pools))
            for old in self.parts
        )
        return Pin.of([*others, new])


def _essential(bounds: Iterable[Bound]) -> tuple[Bound, ...]:
    """Floors, then ceilings, without those that a tighter one of the same owner outlasts."""

    def tightest_first(bound: Bound) -> tuple[bool, int, float]:
        return bound.is_ceiling, bound.pools if bound.is_ceiling else -bound.pools, -bound.end

    kept: list[Bound] = []
    for bound in sorted(bounds, key=tightest_first):
        alike = (it for it in kept if (it.is_ceiling, it.owner) == (bound.is_ceiling, bound.owner))
        if all(bound.end > other.end for other in alike):
            kept.append(bound)
    return tuple(kept)


@dataclass(frozen=True, kw_only=True)
class Pins(Stored):
    KIND: ClassVar[str] = "pins"
    NEWEST_FORMAT: ClassVar[int] = 1

    sets: Mapping[str, Pin] = field(default_factory=dict)

    def of(self, set_name: str, now: float) -> Pin:
        return self.sets.get(set_name, Pin()).at(now)

    def with_pin(self, set_name: str, pin: Pin) -> "Pins":
        sets = {**self.sets, set_name: pin}
        return replace(self, sets={name: pin for name, pin in sets.items() if pin != Pin()})
