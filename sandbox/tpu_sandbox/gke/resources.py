"""A node's CPU and memory, and what is left for pods once GKE has taken its share."""

import math
import re
from functools import cache

from tpu_sandbox.gke.machines import MACHINES

_GIB_PER_CPU = {"standard": 4, "highmem": 8, "highcpu": 1}
# Each step is a width, and the share of it that GKE keeps.
_CPU_STEPS = ((1, 0.06), (1, 0.01), (2, 0.005), (math.inf, 0.0025))
_MEMORY_STEPS = ((4, 0.25), (4, 0.2), (8, 0.1), (112, 0.06), (math.inf, 0.02))
_EVICTION_THRESHOLD_MIB = 100


@cache
def resources_of(machine_type: str) -> tuple[dict[str, str], dict[str, str]]:
    """The node's capacity, and its allocatable."""
    cpus, gib = _size(machine_type)
    millicores = round(1000 * (cpus - _kept(cpus, _CPU_STEPS)))
    mib = round(1024 * (gib - _kept(gib, _MEMORY_STEPS))) - _EVICTION_THRESHOLD_MIB
    return {"cpu": str(cpus), "memory": f"{gib}Gi"}, {"cpu": f"{millicores}m", "memory": f"{mib}Mi"}


def _size(machine_type: str) -> tuple[int, int]:
    if machine := MACHINES.get(machine_type):
        return machine.cpus, machine.memory_gib
    if parts := re.fullmatch(r"\w+-(standard|highmem|highcpu)-([1-9]\d{0,3})", machine_type):
        return int(parts[2]), int(parts[2]) * _GIB_PER_CPU[parts[1]]
    return 2, 4  # An e2-medium, which is GKE's default.


def _kept(total: float, steps: tuple[tuple[float, float], ...]) -> float:
    kept = 0.0
    for width, share in steps:
        kept += min(total, width) * share
        total -= min(total, width)
    return kept
