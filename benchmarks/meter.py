"""Watching a command to its end: wall time, GKE requests, and its processes' memory."""

import re
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from tpu_sandbox import Sandbox

Figures = dict[str, float]
Start = Callable[[], "subprocess.Popen[str]"]

_SAMPLE_EVERY = 0.2
_MB = 1e6


class BenchmarkError(Exception):
    """The work was not done, so its time means nothing."""


def measure(box: Sandbox, start: Start) -> tuple[Figures, str]:
    """The figures of a command that must succeed, and its output."""
    box.gke.clear_log()
    together = largest = 0
    began = time.monotonic()
    with start() as process:
        root = psutil.Process(process.pid)
        while (output := _output(process)) is None:
            now, peaks = zip((0, 0), *_memory(root), strict=True)
            together, largest = max(together, sum(now)), max(largest, *peaks)
    seconds = time.monotonic() - began
    if process.returncode:
        raise BenchmarkError(f"{process.args!r} failed:\n{output}")
    return {
        "seconds": seconds,
        "requests": len(box.gke.requests),
        "megabytes": max(together, largest) / _MB,
        "largest": largest / _MB,
    }, output


def expect_running(box: Sandbox, count: int) -> None:
    statuses = [pool["status"] for pool in box.gke.pools().values()]
    if statuses != ["RUNNING"] * count:
        running = statuses.count("RUNNING")
        raise BenchmarkError(f"{count} pools should run, but {running} of {len(statuses)} do")


def _output(process: "subprocess.Popen[str]") -> str | None:
    try:
        return process.communicate(timeout=_SAMPLE_EVERY)[0]
    except subprocess.TimeoutExpired:
        return None


def _memory(root: psutil.Process) -> list[tuple[int, int]]:
    """Each process's resident bytes, now and at the kernel's high-water mark."""
    found = []
    with suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            with suppress(OSError, KeyError):  # It has just ended.
                status = Path(f"/proc/{process.pid}/status").read_text()
                kilobytes = dict(re.findall(r"(Vm\w+):\s+(\d+) kB", status))
                found.append((1024 * int(kilobytes["VmRSS"]), 1024 * int(kilobytes["VmHWM"])))
    return found
