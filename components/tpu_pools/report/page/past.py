"""The figures that the page shows, worked out from history."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from tpu_pools.model.stored.backoff import Cause
from tpu_pools.model.stored.journal import LEASED, STARTED
from tpu_pools.model.stored.ledger import DAY, Days, HistoryEvent, Ledger, date_of
from tpu_pools.report.timeline import SPOT_PREEMPTED, Span, by_pool, lives, uses
from tpu_pools.report.usage import UsageRow, usage_rows

_HOUR = 3600
_INCIDENTS = {
    SPOT_PREEMPTED: "spot preemption",
    "preempted": "preempted job",
    "expired": "expired lease",
    "evicted": "eviction",
    "vanished": "vanished slice",
}


class Incident(NamedTuple):
    """Events of one kind in one set, each within an hour of the last."""

    kind: str
    events: list[HistoryEvent]


class Day(NamedTuple):
    """The mean and peak chips in use on one day."""

    start: float
    end: float
    mean: float
    peak: int


class Reservation(NamedTuple):
    name: str
    size: int | None
    """The fleet's present share, in chips."""
    days: list[Day]

    @property
    def peak(self) -> int:
        return max(day.peak for day in self.days)

    @property
    def mean(self) -> float:
        length = self.days[-1].end - self.days[0].start
        return sum(day.mean * (day.end - day.start) for day in self.days) / length


@dataclass(frozen=True, kw_only=True)
class Past:
    """A fleet's history from `start` to `end`, with the figures derived from it."""

    title: str
    start: float
    end: float
    events: Sequence[HistoryEvent]
    """All events, since those before `start` show how things stood then."""
    sizes: Mapping[str, int]
    """The fleet's share of each reservation, by capacity name."""
    costs: Sequence[UsageRow]
    """One row for each team."""

    @cached_property
    def _pools(self) -> Mapping[str, list[HistoryEvent]]:
        """Each slice's events. One without a capacity gets the next one's, or else the last's."""
        pools = by_pool(self.events)
        for events in pools.values():
            known = next((it for it in reversed(events) if it.capacity), None)
            for place, event in reversed(list(enumerate(events))):
                if event.capacity:
                    known = event
                elif known:
                    events[place] = event._replace(capacity=known.capacity, chips=known.chips)
        return pools

    @cached_property
    def _first_event_at(self) -> float:
        return min((it.time for it in self.events), default=self.start)

    @cached_property
    def _lives(self) -> list[Span]:
        return [
            it for own in self._pools.values() for it in lives(own, self._first_event_at, self.end)
        ]

    @cached_property
    def running(self) -> list[Span]:
        return self._within(self._lives)

    @cached_property
    def used(self) -> list[Span]:
        pools = self._pools.values()
        return self._within(it for own in pools for it in uses(own, self._first_event_at, self.end))

    def _within(self, spans: Iterable[Span]) -> list[Span]:
        cut = (Span(max(it.start, self.start), min(it.end, self.end), *it[2:]) for it in spans)
        return [it for it in cut if it.start < it.end]

    @cached_property
    def incidents(self) -> list[Incident]:
        """The period's incidents, latest first."""
        found: list[Incident] = []
        last: dict[tuple[str | None, str], Incident] = {}
        for event in sorted(self.events, key=lambda it: it.time):
            if event.time >= self.start and (kind := _incident(event)):
                incident = last.get((event.set, kind))
                if incident is None or event.time > incident.events[-1].time + _HOUR:
                    found.append(incident := Incident(kind, []))
                    last[event.set, kind] = incident
                incident.events.append(event)
        return sorted(found, key=lambda it: -it.events[-1].time)

    @property
    def last_day(self) -> Counter[str]:
        """How many incident events of each kind the last 24 hours had."""
        recent = (it for it in self.events if it.time >= self.end - DAY)
        return Counter(filter(None, map(_incident, recent)))

    @cached_property
    def counted_from(self) -> float:
        """When chip sums begin: after the last span from format 1, which gives no chips."""
        ends = (it.end for it in self.used if it.ended_by and not it.first.capacity)
        return min(max(ends, default=self.start), self.end - 1)

    @cached_property
    def waits(self) -> dict[str, list[float]]:
        """Each set's waits, ascending. A job's slices come together, and count once."""
        jobs = {}
        for it in (it for it in self.events if it.kind in (LEASED, STARTED)):
            if it.waited is not None and it.time >= self.start:
                jobs[it.set or "", it.holder, round((it.time - it.waited) / 60)] = it.waited
        found = defaultdict(list)
        for (name, *_), waited in sorted(jobs.items(), key=lambda it: it[1]):
            found[name].append(waited)
        return dict(sorted(found.items()))

    @cached_property
    def spot_lives(self) -> dict[str, tuple[list[float], int]]:
        """For each set, its preempted slices' lifetimes, ascending, and how many slices ran."""
        found = defaultdict(list)
        for it in self._lives:
            if it.first.capacity == "spot" and it.end > self.start:
                found[it.first.set or ""].append(it)
        return {name: (_preempted_lives(own), len(own)) for name, own in sorted(found.items())}

    @cached_property
    def reservations(self) -> list[Reservation]:
        on: dict[str, list[Span]] = {name: [] for name in self.sizes}
        for it in self.used:
            if (name := it.first.capacity or "").startswith("reservation"):
                on.setdefault(name, []).append(it)
        return [
            Reservation(name.rpartition("/")[2], self.sizes.get(name), list(self._days(spans)))
            for name, spans in sorted(on.items())
        ]

    @property
    def unreserved_chip_hours(self) -> float:
        spans = (it for it in self.used if not (it.first.capacity or "").startswith("reservation"))
        return sum(it.chip_seconds for it in spans) / _HOUR

    def _days(self, spans: Sequence[Span]) -> Iterator[Day]:
        first = math.floor(self.counted_from / DAY) + 1
        edges = [self.counted_from, *range(first * DAY, math.ceil(self.end), DAY), self.end]
        by_day = defaultdict(list)
        for (at, chips), (until, _) in pairwise(levels(spans, edges)):
            if at >= edges[0]:
                by_day[at // DAY].append((chips, until - at))
        for start, end in pairwise(edges):
            parts = by_day[start // DAY]
            mean = sum(chips * seconds for chips, seconds in parts) / (end - start)
            yield Day(start, end, mean, max(chips for chips, _ in parts))


def past_of(
    fleet: str, start: float, events: Sequence[HistoryEvent], ledger: Ledger, days: Days
) -> Past:
    """The `Past` since `start`, or since history began. The ledger supplies older holds."""
    times, filled = [it.time for it in events], list(events)
    start = max(start, min(times, default=start))
    end, in_history = max(ledger.at, start + 1, *times), {(it.pool, it.holder) for it in events}
    for name, it in ledger.pools.items():
        if it.rate:
            capacity, chips = it.rate.capacity, it.rate.chips
            seen = HistoryEvent(end, "seen", it.set, name, capacity=capacity, chips=chips)
            users = [(LEASED, it.holder, it.team), *((STARTED, *job[:2]) for job in it.jobs)]
            filled.append(seen)
            filled += (
                seen._replace(time=start, kind=kind, holder=holder, team=team)
                for kind, holder, team in users
                if holder and (name, holder) not in in_history
            )
    sizes = Counter[str]()
    for rate in ledger.reserved:
        sizes[rate.capacity] += rate.chips
    costs = usage_rows(fleet, days, date_of(int(start // DAY)), date_of(int(end // DAY)), ["team"])
    title = f"Fleet {fleet}"
    return Past(title=title, start=start, end=end, events=filled, sizes=sizes, costs=costs)


def levels(spans: Iterable[Span], edges: Iterable[float]) -> list[tuple[float, int]]:
    """The spans' total chips as a step function: (time, chips) at each change and each edge."""
    steps = defaultdict(int, dict.fromkeys(edges, 0))
    for it in spans:
        steps[it.start] += it.first.chips or 0
        steps[it.end] -= it.first.chips or 0
    times = sorted(steps)
    return list(zip(times, accumulate(steps[at] for at in times), strict=True))


def _preempted_lives(spans: Iterable[Span]) -> list[float]:
    return sorted(it.end - it.start for it in spans if it.ended_by == SPOT_PREEMPTED)


def _incident(event: HistoryEvent) -> str | None:
    if event.kind == "failed":
        # The event has no field for the cause, which `Failure` writes ahead of its message.
        return "stockout" if (event.reason or "").startswith(Cause.STOCKOUT) else "failed slice"
    return _INCIDENTS.get(event.kind)
