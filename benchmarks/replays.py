"""`tpu-pools simulate`: beside a real run of the same jobs, and on public traces."""

import csv
import json
import resource
from pathlib import Path
from typing import Any

from benchmarks.meter import Figures, measure
from benchmarks.probes import SET, SHORT_TRACE
from benchmarks.sizes import Sizes
from benchmarks.speed import Runs
from benchmarks.tools import Ours
from tests.support import specs
from tpu_sandbox import Sandbox, Timings

PEAKS = {"itp-04": 143, "itp-06": 64}
"""The most slices that each trace's jobs use at once, if none waits."""
RESERVATIONS = {"itp-04": 640, "itp-06": 192}
"""Chips, for the scarce replays."""
_NO_MAXIMUM = 500
_SHORT = Timings(create=8, delete=4)


def agreement(box: Sandbox, sizes: Sizes) -> Runs:
    """An autoscaler and a lease for each job, in real time, and then the model of them."""
    box.gke.timings = _SHORT
    declared = specs.demand(0, 4, accelerator="v6e-32", ttlAfterFinished="15s")
    ours = Ours(box).declare({SET: declared})
    measure(box, ours.up)
    with ours.autoscaling():
        real = ours.probed("run_jobs")
    creates = sum(write.method == "POST" for write in box.gke.writes())
    yield "short trace, on the sandbox", _outcome(real | {"creates": creates})

    rows = ["submit,duration,slices", *(",".join(map(str, job)) for job in SHORT_TRACE)]
    (jobs := box.directory / "short.csv").write_text("\n".join(rows))
    times = f"--create-time={_SHORT.create}s", f"--delete-time={_SHORT.delete}s"
    yield "short trace, replayed", _outcome(_simulate(ours, jobs, *times))


def traces(box: Sandbox, sizes: Sizes) -> Runs:
    assert sizes.traces
    ours = Ours(box)

    def replayed(jobs: Path, declared: dict[str, Any]) -> Figures:
        return _outcome(_simulate(ours.declare({SET: declared}), jobs))

    def on_demand(ttl: str, spare: int = 0) -> dict[str, Any]:
        return specs.demand(0, _NO_MAXIMUM, spare, ttlAfterFinished=ttl)

    for name, peak in PEAKS.items():
        jobs = sizes.traces / f"{name}.csv"
        yield f"{name}, fixed at its peak of {peak}", replayed(jobs, specs.fixed(peak))
        yield f"{name}, TTL 0", replayed(jobs, on_demand("0s"))
        yield f"{name}, TTL 5m (the default)", replayed(jobs, on_demand("5m"))
        yield f"{name}, TTL 5m and 2 spares", replayed(jobs, on_demand("5m", spare=2))
    header, *rows = (sizes.traces / "itp-04.csv").read_text().splitlines()
    (tenth := box.directory / "tenth.csv").write_text("\n".join([header, *rows[: len(rows) // 10]]))
    yield "itp-04's first tenth, TTL 5m", replayed(tenth, on_demand("5m"))


def scarce(box: Sandbox, sizes: Sizes) -> Runs:
    """A job of n slices takes one of 8n chips instead, so that four shapes share a reservation."""
    assert sizes.traces
    ours = Ours(box)
    for name, chips in RESERVATIONS.items():
        with (sizes.traces / f"{name}.csv").open() as file:
            rows = [
                (it["submit"], it["duration"], 8 * int(it["slices"])) for it in csv.DictReader(file)
            ]
        lines = (f"{submit},{duration},1,of{size}" for submit, duration, size in rows)
        (jobs := box.directory / "scarce.csv").write_text(
            "\n".join(["submit,duration,slices,set", *lines])
        )
        sets = {
            f"of{size}": specs.demand(
                0, chips // size, accelerator=f"v6e-{size}", capacity={"reservation": "r"}
            )
            for size in sorted({size for *_, size in rows})
        }
        ours.declare(sets, {"reservations": {"r": {"name": "r", "chips": chips}}})
        yield f"{name}, four shapes on {chips} chips", _outcome(_simulate(ours, jobs))


def _simulate(ours: Ours, jobs: Path, *options: str) -> Figures:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    _, output = measure(
        ours.box, lambda: ours.command("simulate", f"--jobs={jobs}", "--json", *options)
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    [run] = json.loads(output)["runs"]
    return run | {"processor": after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime}


def _outcome(run: Figures) -> Figures:
    kept = (
        "used_chip_hours",
        "idle_chip_hours",
        "mean_wait",
        "p95_wait",
        "max_wait",
        "creates",
        "processor",
    )
    return {key: run[key] for key in kept if key in run}
