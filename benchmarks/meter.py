"""Running a command to its end, and taking its wall time and GKE requests."""

import subprocess
import time
from collections.abc import Callable, Iterator

from tpu_sandbox import Sandbox

Figures = dict[str, float]
Runs = Iterator[tuple[str, Figures]]
"""What a benchmark yields: each run's name and figures, as it ends."""
Start = Callable[[], "subprocess.Popen[str]"]


class BenchmarkError(Exception):
    """The work was not done, so its figures mean nothing."""


def output_of(start: Start) -> str:
    """The output of a command that must succeed."""
    with start() as process:
        output = process.communicate()[0]
    if process.returncode:
        raise BenchmarkError(f"{process.args!r} failed:\n{output}")
    return output


def measure(box: Sandbox, start: Start, *, leaves: int) -> Figures:
    """The figures of a command that must end with `leaves` pools, all of them running."""
    box.gke.clear_log()
    began = time.monotonic()
    output_of(start)
    seconds = time.monotonic() - began
    statuses = [pool["status"] for pool in box.gke.pools().values()]
    if statuses != ["RUNNING"] * leaves:
        running = statuses.count("RUNNING")
        raise BenchmarkError(f"{leaves} pools should run, but {running} of {len(statuses)} do")
    return {"seconds": seconds, "requests": len(box.gke.requests)}
