"""The floors and ceilings that scripts have put on a fleet's sets."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from tpu_pools.model.stored.base import Stored


@dataclass(frozen=True, slots=True)
class Pin:
    """A script's floor and ceiling for one set. The set's bounds outrank both."""

    floors: tuple[tuple[int, float | None], ...] = ()
    """Each with the time at which it lapses. A lower one counts again once a higher one has."""
    ceiling: int | None = None

    @property
    def floor(self) -> int | None:
        return max((pools for pools, _ in self.floors), default=None)

    def at(self, now: float) -> "Pin":
        """The pin as it stands, without the floors that have lapsed."""
        return replace(self, floors=tuple(each for each in self.floors if _end(each[1]) > now))

    def raised_to(self, pools: int, until: float | None) -> "Pin":
        ceiling = None if self.ceiling is None else max(self.ceiling, pools)
        return Pin(_essential((*self.floors, (pools, until))), ceiling)

    def lowered_to(self, pools: int) -> "Pin":
        ceiling = pools if self.ceiling is None else min(self.ceiling, pools)
        return Pin(
            _essential((min(floor, ceiling), until) for floor, until in self.floors), ceiling
        )


def _end(until: float | None) -> float:
    return math.inf if until is None else until


def _essential(floors: Iterable[tuple[int, float | None]]) -> tuple[tuple[int, float | None], ...]:
    """Without the floors that another matches in both size and time."""
    kept: list[tuple[int, float | None]] = []
    for pools, until in sorted(floors, key=lambda floor: (-floor[0], -_end(floor[1]))):
        if not kept or _end(until) > _end(kept[-1][1]):
            kept.append((pools, until))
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
