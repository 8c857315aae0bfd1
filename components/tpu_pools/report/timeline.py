"""Each slice's timeline, from history: when it ran, and who used it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tpu_pools.model.stored.backoff import Cause
from tpu_pools.model.stored.journal import ENDS, FINISHED, LEASED, SCALED_DOWN, STARTED
from tpu_pools.model.stored.ledger import HistoryEvent

SPOT_PREEMPTED = Cause.SPOT_PREEMPTED.value
_BEGINS, _ENDS = (LEASED, STARTED), (*ENDS, FINISHED)
_GONE = ("deleted", "vanished", "abandoned")
_DOWN = (*_GONE, SPOT_PREEMPTED, SCALED_DOWN)
_Users = dict[str | None, HistoryEvent]


class Span(NamedTuple):
    start: float
    end: float
    first: HistoryEvent
    """The event that began the span, which names its slice and its holder."""
    ended_by: str | None = None
    """The kind of the event that ended it. None if it is still open."""

    @property
    def chip_seconds(self) -> float:
        return (self.end - self.start) * (self.first.chips or 0)


def by_pool(events: Iterable[HistoryEvent]) -> dict[str, list[HistoryEvent]]:
    """Each slice's events, oldest first."""
    found = defaultdict(list)
    for event in sorted(events, key=lambda it: it.time):
        if event.pool:
            found[event.pool].append(event)
    return found


def lives(events: Sequence[HistoryEvent], start: float, end: float) -> Iterator[Span]:
    """The spans in which one slice had its hosts. History may begin in the middle of one."""
    up = events[0]._replace(time=start) if _was_up(events[0]) else None
    for event in events:
        if up is None and _is_up(event):
            up = event
        elif up and event.kind in _DOWN:
            yield Span(up.time, event.time, up, event.kind)
            up = None
    if up:
        yield Span(up.time, end, up)


def uses(events: Sequence[HistoryEvent], start: float, end: float) -> Iterator[Span]:
    """The spans in which one running slice had a user: its lease, or else its oldest job."""
    users: _Users = {}
    seen: set[str | None] = set()
    for event in (it for it in events if it.kind in (*_BEGINS, *_ENDS)):
        if event.holder not in seen and event.kind in _ENDS:  # It began before the history.
            users[event.holder] = event._replace(time=start, waited=None)
        seen.add(event.holder)
    since, is_up = start, _was_up(events[0])
    user = _main_user(users) if is_up else None
    for event in events:
        _update_users(users, event)
        is_up = _is_up(event) or (is_up and event.kind not in _DOWN)
        if (following := _main_user(users) if is_up else None) is not user:
            if user:
                yield Span(since, event.time, user, event.kind)
            since, user = event.time, following
    if user:
        yield Span(since, end, user)


def open_at(events: Iterable[HistoryEvent], at: float) -> Iterator[HistoryEvent]:
    """For each slice and job that was running at `at`, an opening event moved to that time."""
    for own in by_pool(it for it in events if it.time < at).values():
        users: _Users = {}
        for event in own:
            _update_users(users, event)
        if any(it.ended_by is None for it in lives(own, own[0].time, at)):
            yield own[-1]._replace(time=at, kind="ready", holder=None, team=None, waited=None)
            yield from (it._replace(time=at, waited=None) for it in users.values())


def percentile(ascending: Sequence[float], share: float) -> float:
    """The nearest-rank percentile of sorted waits or lifetimes. `share` is from 0 to 1."""
    return ascending[max(0, math.ceil(share * len(ascending)) - 1)]


def _was_up(first: HistoryEvent) -> bool:
    return first.kind not in ("created", "ready", "adopted", "failed") and not _awaits_nodes(first)


def _is_up(event: HistoryEvent) -> bool:
    return event.kind in ("ready", "adopted", *_BEGINS) and not _awaits_nodes(event)


def _awaits_nodes(event: HistoryEvent) -> bool:
    return event.capacity == "flex-start" and event.kind in (LEASED, "adopted")


def _update_users(users: _Users, event: HistoryEvent) -> None:
    if event.kind in _BEGINS:
        users.setdefault(event.holder, event)
    elif event.kind in _ENDS:
        users.pop(event.holder, None)
    elif event.kind in _GONE:
        users.clear()


def _main_user(users: _Users) -> HistoryEvent | None:
    return min(users.values(), key=lambda it: it.kind in (STARTED, FINISHED), default=None)
