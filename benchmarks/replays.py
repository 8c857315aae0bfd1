"""`tpu-pools simulate` on two public traces of jobs."""

import csv
import itertools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import ideal
from benchmarks.ideal import Job
from benchmarks.meter import Figures, Runs, output_of
from benchmarks.sizes import Sizes
from benchmarks.tools import Ours
from tests.support import specs
from tpu_sandbox import Sandbox


class Trace(NamedTuple):
    peak: int
    """The most slices that its jobs use at once, if none waits."""
    reservation: int
    """Chips, too few for that peak."""


TRACES = {"itp-04": Trace(143, 640), "itp-06": Trace(64, 192)}
_CHIPS_PER_SLICE = 8
_NO_MAXIMUM = 500


def traces(box: Sandbox, sizes: Sizes) -> Runs:
    assert sizes.traces
    ours = Ours(box)
    for name, (peak, reservation) in TRACES.items():
        jobs = _read(sizes.traces / f"{name}.csv", sizes.jobs)
        ours.declare({"all": specs.fixed(peak)})
        yield f"{name}, fixed", _simulate(ours, jobs, _as_gang)
        ours.declare({"all": specs.demand(0, _NO_MAXIMUM, ttlAfterFinished="5m")})
        yield f"{name}, demand", _simulate(ours, jobs, _as_gang)

        budget = {"reservations": {"r": {"name": "r", "chips": reservation}}}
        ours.declare(_set_per_shape(jobs, reservation), budget)
        yield f"{name}, scarce", _simulate(ours, jobs, _as_one_slice)
        waits = ideal.waits(jobs, reservation)
        yield f"{name}, ideal", {"mean_wait": statistics.fmean(waits), "max_wait": max(waits)}


def _read(path: Path, most: int | None) -> list[Job]:
    with path.open() as file:
        return [
            Job(float(row["submit"]), float(row["duration"]), _CHIPS_PER_SLICE * int(row["slices"]))
            for row in itertools.islice(csv.DictReader(file), most)
        ]


def _set_per_shape(jobs: list[Job], reservation: int) -> dict[str, Any]:
    return {
        f"of{chips}": specs.demand(
            0, reservation // chips, accelerator=f"v6e-{chips}", capacity={"reservation": "r"}
        )
        for chips in sorted({job.chips for job in jobs})
    }


def _as_gang(job: Job) -> tuple[int, str]:
    return job.chips // _CHIPS_PER_SLICE, "all"


def _as_one_slice(job: Job) -> tuple[int, str]:
    return 1, f"of{job.chips}"


def _simulate(ours: Ours, jobs: list[Job], ask: Callable[[Job], tuple[int, str]]) -> Figures:
    """Replay the jobs on the declared fleet. `ask` gives a job's slices and its set."""
    path = ours.box.directory / "jobs.csv"
    with path.open("w") as file:
        rows = ((job.submit, job.duration, *ask(job)) for job in jobs)
        csv.writer(file).writerows([("submit", "duration", "slices", "set"), *rows])
    times = f"--create-time={ideal.CREATE}s", f"--delete-time={ideal.DELETE}s"
    output = output_of(lambda: ours.command("simulate", f"--jobs={path}", "--json", *times))
    [run] = json.loads(output)["runs"]
    kept = ("used_chip_hours", "idle_chip_hours", "mean_wait", "max_wait")
    return {key: run[key] for key in kept}
