"""Sharing one capacity among asks: a reservation's chips among sets, a set's slices among jobs."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Ask(Generic[Key]):
    """All counts are in slices; one slice takes `unit` of the capacity."""

    key: Key
    min: int
    max: int
    in_use: int = 0
    has: int = 0
    """Slices that it has already, idle ones too. Its equals cannot take these."""
    firm: int = 0
    """The part of the minimum that can be met nowhere else. It goes before the other parts."""
    unit: int = 1
    priority: int = 0
    since: float = 0.0
    gang: bool = False
    """Whether less than the minimum is of no use."""


def share(capacity: int, asks: Iterable[Ask[Key]]) -> dict[Key, int]:
    """What is in use stays, then minimums are met, then the rest goes by priority and age."""
    queue = sorted(asks, key=lambda ask: (-ask.priority, ask.since, repr(ask.key)))
    grants = {ask.key: 0 for ask in queue}
    left = max(capacity, 0)

    def top_up(
        group: Iterable[Ask[Key]],
        level: Callable[[Ask[Key]], int],
        *,
        only_what_it_has: bool = False,
    ) -> None:
        nonlocal left
        for ask in group:
            wanted = min(level(ask), ask.has) if only_what_it_has else level(ask)
            more = max(0, min(wanted - grants[ask.key], left // ask.unit))
            reached = grants[ask.key] + more
            if ask.gang and ask.in_use < reached < ask.min:
                continue
            grants[ask.key] = reached
            left -= more * ask.unit

    tiers = [list(tier) for _, tier in groupby(queue, key=lambda ask: ask.priority)]
    top_up(queue, attrgetter("in_use"))
    for level in (attrgetter("firm"), attrgetter("min"), attrgetter("max")):
        for tier in tiers:
            top_up(tier, level, only_what_it_has=True)
            top_up(tier, level)
    return grants
