"""An ideal fleet on one reservation, to compare the line with. It uses none of the library."""

import heapq
from collections.abc import Iterable
from typing import NamedTuple

CREATE, DELETE = 300, 120


class Job(NamedTuple):
    submit: float
    duration: float
    chips: int


def waits(jobs: Iterable[Job], reservation: int) -> list[float]:
    """Each job's wait for one slice, if jobs are served strictly in order and nothing polls.

    An idle slice stays until the job at the head of the line needs its chips.
    """
    running: list[tuple[float, int]] = []
    idle: list[int] = []
    now, free, found = 0.0, reservation, []
    for job in jobs:
        now = max(now, job.submit)
        while running and (running[0][0] <= now or free + sum(idle) < job.chips):
            end, chips = heapq.heappop(running)
            now = max(now, end)
            idle.append(chips)
        if job.chips in idle:
            idle.remove(job.chips)
            start = now
        else:
            start = now + CREATE + (DELETE if free < job.chips else 0)
            while free < job.chips:
                free += idle.pop(0)
            free -= job.chips
        heapq.heappush(running, (start + job.duration, job.chips))
        found.append(start - job.submit)
    return found
