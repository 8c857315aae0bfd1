"""The floors and ceilings that scripts have put on a fleet's sets."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import ClassVar

from tpu_pools.model.stored.base import Stored

MOST_BOUNDS = 16
"""The most floors and ceilings that one set can have."""


@dataclass(frozen=True, slots=True)
class Bound:
    """One floor or ceiling."""

    pools: int
    until: float | None = None
    is_ceiling: bool = False
    owner: str | None = None
    since: float = field(default=0.0, compare=False)
    """When it was pinned, which is a floor's age in the line."""

    @property
    def end(self) -> float:
        return math.inf if self.until is None else self.until

    def under(self, newer: "Bound") -> "Bound":
        """This bound after a newer one: a floor lifts a ceiling, and a ceiling cuts a floor."""
        if newer.is_ceiling == self.is_ceiling:
            return self
        return replace(self, pools=(min if newer.is_ceiling else max)(self.pools, newer.pools))

    def covers(self, other: "Bound") -> bool:
        """Whether it is the same owner's, as tight and as lasting, so that `other` adds nothing."""
        alike = (self.is_ceiling, self.owner) == (other.is_ceiling, other.owner)
        tight = self.pools <= other.pools if self.is_ceiling else self.pools >= other.pools
        return alike and tight and self.end >= other.end


@dataclass(frozen=True, slots=True)
class Pin:
    """The floors and ceilings on one set. The set's bounds outrank both."""

    bounds: tuple[Bound, ...] = ()
    """The bounds as they were given, oldest first."""

    @property
    def in_effect(self) -> list[Bound]:
        """Each bound as the newer ones leave it."""
        return [reduce(Bound.under, self.bounds[first:]) for first in range(len(self.bounds))]

    @property
    def floor(self) -> int | None:
        return max((it.pools for it in self.in_effect if not it.is_ceiling), default=None)

    @property
    def ceiling(self) -> int | None:
        return min((it.pools for it in self.in_effect if it.is_ceiling), default=None)

    def most(self, low: int, high: int) -> int:
        """The most pools that it allows a set with these bounds."""
        return high if self.ceiling is None else min(max(self.ceiling, low), high)

    def at(self, now: float) -> "Pin":
        """The pin as it stands, without what has lapsed."""
        return Pin(tuple(bound for bound in self.bounds if bound.end > now))

    def without(self, owner: str) -> "Pin":
        return Pin(tuple(bound for bound in self.bounds if bound.owner != owner))

    def plus(self, new: Bound) -> "Pin":
        """The pin with one more bound. Redundant ones are dropped, so scripts can pin in a loop."""
        if any(part.covers(new) for part in self.in_effect):
            return self
        covered = dict(zip(self.bounds, map(new.covers, self.in_effect), strict=True))
        renewed = (it.since for it in covered if covered[it] and it.pools == new.pools)
        new = replace(new, since=min(renewed, default=new.since))
        return Pin((*(it for it in covered if not covered[it]), new))


@dataclass(frozen=True, kw_only=True)
class Pins(Stored):
    KIND: ClassVar[str] = "pins"
    NEWEST_FORMAT: ClassVar[int] = 2

    sets: Mapping[str, Pin] = field(default_factory=dict)

    def of(self, set_name: str, now: float) -> Pin:
        return self.sets.get(set_name, Pin()).at(now)

    def with_pin(self, set_name: str, pin: Pin) -> "Pins":
        sets = {**self.sets, set_name: pin}
        return replace(self, sets={name: pin for name, pin in sets.items() if pin != Pin()})
