"""The same two faults for each tool, and the pools that are left after its own destroy."""

import time
from collections.abc import Callable

from benchmarks.meter import BenchmarkError, Runs, Start
from benchmarks.sizes import Sizes
from benchmarks.tools import DEFAULT_PARALLELISM, Ours, Terraform, fixed_sets
from tests.soak.killing import kill
from tests.support.waiting import eventually
from tpu_sandbox import Sandbox, Timings

Tool = Ours | Terraform
Fault = Callable[[Sandbox, Tool, int], int]
"""Runs a tool's first `up` into a fault, and counts the creates that it struck."""

# Leaks are counted, not timed, so operations need only outlast the kill.
_TIMINGS = Timings(create=8, delete=1, request=0.1)
_KILL_AFTER = 3.0
_LOST = 0.3


def killed(box: Sandbox, sizes: Sizes) -> Runs:
    return _each_tool(box, sizes.faulty, _kill)


def lost_replies(box: Sandbox, sizes: Sizes) -> Runs:
    return _each_tool(box, sizes.faulty, _lose_replies)


def _each_tool(box: Sandbox, pools: int, fault: Fault) -> Runs:
    """After the fault, each tool is run again and then told to destroy."""
    tools: dict[str, Callable[[], Tool]] = {
        "tpu-pools": lambda: Ours(box).declare(fixed_sets(pools)),
        "Terraform, best": lambda: Terraform(box, pools, pools),
        "Terraform, default": lambda: Terraform(box, pools, DEFAULT_PARALLELISM),
    }
    for name, make in tools.items():
        box.reset()
        box.gke.timings = _TIMINGS
        tool = make()
        if not fault(box, tool, pools):
            raise BenchmarkError(f"the fault struck no create of {name}")
        figures = {"rerun_failed": _fails(tool.up)}
        eventually(lambda: all(p["status"] == "RUNNING" for p in box.gke.pools().values()))
        figures["destroy_failed"] = _fails(tool.destroy)
        yield name, figures | {"pools": pools, "leaked": len(box.gke.pools())}


def _kill(box: Sandbox, tool: Tool, pools: int) -> int:
    first_wave = min(pools, tool.parallelism) if isinstance(tool, Terraform) else pools
    with tool.up() as process:
        try:
            eventually(lambda: len(box.gke.pools()) >= first_wave)
            time.sleep(_KILL_AFTER)
        finally:
            kill(process)
    in_flight = sum(pool["status"] == "PROVISIONING" for pool in box.gke.pools().values())
    tool.recover()
    return in_flight


def _lose_replies(box: Sandbox, tool: Tool, pools: int) -> int:
    """The emulator's dice are seeded, so each tool loses the replies to the same writes in turn."""
    box.gke.lose_replies(_LOST)
    _fails(tool.up)
    box.gke.lose_replies(0)
    return sum(write.status in (0, 503) for write in box.gke.writes())


def _fails(start: Start) -> int:
    with start() as process:
        process.communicate()
    return int(process.returncode != 0)
