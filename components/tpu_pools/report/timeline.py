"""From history to each slice's time: when it ran, and whose it was."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tpu_pools.model.stored.entry import ENDS, FINISHED, LEASED, STARTED
from tpu_pools.model.stored.ledger import HistoryEvent

_BEGINS, _GONE = (LEASED, STARTED), ("deleted", "vanished", "abandoned")
_BEFORE_IT_RUNS = ("created", "ready", "adopted", "failed")
SPOT_PREEMPTED = "spot-preempted"


class Span(NamedTuple):
    start: float
    end: float
    first: HistoryEvent
    """What began it, and so names its slice and its holder."""
    ended_by: str | None = None
    """The kind of the event. None if it goes on."""


def by_pool(events: Iterable[HistoryEvent]) -> dict[str, list[HistoryEvent]]:
    """In order of time."""
    found = defaultdict(list)
    for event in sorted(events, key=lambda it: it.time):
        if event.pool:
            found[event.pool].append(event)
    return found


def lives(events: Sequence[HistoryEvent], start: float, end: float) -> Iterator[Span]:
    """When one slice had its hosts. History may begin in the middle of that."""
    up = None if events[0].kind in _BEFORE_IT_RUNS else events[0]._replace(time=start)
    for event in events:
        if up is None and event.kind in ("ready", "adopted", *_BEGINS):
            up = event
        elif up and event.kind in (*_GONE, SPOT_PREEMPTED):
            yield Span(up.time, event.time, up, event.kind)
            up = None
    if up:
        yield Span(up.time, end, up)


def uses(events: Sequence[HistoryEvent], start: float, end: float) -> Iterator[Span]:
    """Whose one slice was. Where jobs share it, that is the lease's, or else the oldest job's."""
    users: dict[str | None, HistoryEvent] = {}
    seen: set[str | None] = set()
    for event in (it for it in events if it.kind in (*_BEGINS, *ENDS, FINISHED)):
        if event.holder not in seen and event.kind not in _BEGINS:  # It began before the history.
            users[event.holder] = event._replace(time=start, waited=None)
        seen.add(event.holder)
    since = start
    for event in events:
        before = _first(users.values())
        if event.kind in _BEGINS:
            users.setdefault(event.holder, event)
        elif event.kind in (*ENDS, FINISHED):
            users.pop(event.holder, None)
        elif event.kind in _GONE:
            users.clear()
        if _first(users.values()) is not before:
            if before:
                yield Span(since, event.time, before, event.kind)
            since = event.time
    if last := _first(users.values()):
        yield Span(since, end, last)


def _first(users: Iterable[HistoryEvent]) -> HistoryEvent | None:
    return min(users, key=lambda it: it.kind in (STARTED, FINISHED), default=None)
