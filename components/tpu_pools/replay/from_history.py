"""The jobs in the output of `history --json`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import Literal

import msgspec

from tpu_pools.errors import SpecError
from tpu_pools.model.stored.ledger import HistoryEvent
from tpu_pools.replay.job import Job
from tpu_pools.report.timeline import Span, by_pool, uses
from tpu_pools.spec.names import DEFAULT_TEAM
from tpu_pools.spec.values import show

_TOGETHER = 60.0


class _Event(msgspec.Struct):
    """What a replay needs of a `HistoryEvent`, which msgspec would read only from an array."""

    time: float
    kind: str
    set: str | None = None
    pool: str | None = None
    holder: str | None = None
    team: str | None = None
    capacity: str | None = None
    waited: float | None = None


class _History(msgspec.Struct):
    events: list[_Event]
    open: list[_Event] = []
    until: float = 0.0


def jobs_in_history(text: str, path: Path) -> Iterator[Job]:
    """One job, of priority 0, for the slices that a holder got and gave back together.

    A resized lease thus becomes several jobs. Pods that share a slice count once.
    """
    try:
        history = msgspec.json.decode(text, type=_History)
    except (msgspec.DecodeError, RecursionError) as error:
        raise SpecError.at(str(path), f"is not the output of `history --json`: {error}") from None
    events = [HistoryEvent(**msgspec.structs.asdict(it)) for it in (*history.open, *history.events)]
    times = [it.time for it in events] or [0.0]
    start, end, held = min(times), max(history.until, *times), defaultdict(list)
    for span in (it for own in by_pool(events).values() for it in uses(own, start, end)):
        held[span.first.set, span.first.holder].append(span)
    for spans in held.values():
        for gang in (it for began in _together(spans, "start") for it in _together(began, "end")):
            began, first = gang[0].start, gang[0].first
            yield Job(
                place=f"{path}, holder {show(first.holder)}",
                submit=began - ((first.waited or 0) if began == first.time else 0),
                duration=fmean(it.end - it.start for it in gang),
                slices=len(gang),
                set=first.set or "",
                team=first.team or DEFAULT_TEAM,
            )


def _together(spans: Sequence[Span], edge: Literal["start", "end"]) -> list[list[Span]]:
    """Groups of overlapping spans whose `edge` times are within a minute."""
    groups: list[list[Span]] = []
    time = attrgetter(edge)
    for span in sorted(spans, key=time):
        first = groups[-1][0] if groups else None
        if first and time(span) - time(first) <= _TOGETHER and span.start < first.end:
            groups[-1].append(span)
        else:
            groups.append([span])
    return groups
