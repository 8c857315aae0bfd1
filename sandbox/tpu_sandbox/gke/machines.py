"""TPU machine types, and the slice shapes that each can form."""

import math
import re
from typing import NamedTuple

TPU = "google.com/tpu"
ACCELERATOR = "cloud.google.com/gke-tpu-accelerator"
TOPOLOGY = "cloud.google.com/gke-tpu-topology"


class Machine(NamedTuple):
    accelerator: str
    chips: int
    topology: str
    """The topology of one host on its own."""
    cpus: int
    memory_gib: int
    vm_family: str
    max_cubes: int = 0


_V5E, _V6E = "LITE_POD_SLICE_CT5LP", "LITE_POD_SLICE_CT6E"
MACHINES = {
    "ct4p-hightpu-4t": Machine("tpu-v4-podslice", 4, "2x2x1", 240, 407, "POD_SLICE_CT4P", 64),
    "ct5l-hightpu-1t": Machine("tpu-v5-lite-device", 1, "1x1", 24, 48, "LITE_DEVICE_CT5L"),
    "ct5l-hightpu-4t": Machine("tpu-v5-lite-device", 4, "2x2", 112, 192, "LITE_DEVICE_CT5L"),
    "ct5l-hightpu-8t": Machine("tpu-v5-lite-device", 8, "2x4", 224, 384, "LITE_DEVICE_CT5L"),
    "ct5lp-hightpu-1t": Machine("tpu-v5-lite-podslice", 1, "1x1", 24, 48, _V5E),
    "ct5lp-hightpu-4t": Machine("tpu-v5-lite-podslice", 4, "2x2", 112, 192, _V5E),
    "ct5lp-hightpu-8t": Machine("tpu-v5-lite-podslice", 8, "2x4", 224, 384, _V5E),
    "ct5p-hightpu-4t": Machine("tpu-v5p-slice", 4, "2x2x1", 208, 448, "POD_SLICE_CT5P", 140),
    "ct6e-standard-1t": Machine("tpu-v6e-slice", 1, "1x1", 44, 176, _V6E),
    "ct6e-standard-4t": Machine("tpu-v6e-slice", 4, "2x2", 180, 720, _V6E),
    "ct6e-standard-8t": Machine("tpu-v6e-slice", 8, "2x4", 180, 1440, _V6E),
    "tpu7x-standard-1t": Machine("tpu7x", 1, "1x1x1", 56, 240, "POD_SLICE_TPU7X"),
    "tpu7x-standard-4t": Machine("tpu7x", 4, "2x2x1", 224, 960, "POD_SLICE_TPU7X", 144),
    "tpu7x-ultranet-4t": Machine("tpu7x", 4, "2x2x1", 224, 960, "POD_SLICE_TPU7X", 144),
}

_FLAT = {"2x4", "4x4", "4x8", "8x8", "8x16", "16x16"}
_BELOW_A_CUBE = {"2x2x2", "2x2x4", "2x4x4"}


def family(machine_type: str) -> str:
    return machine_type.split("-")[0]


def slice_hosts(machine: Machine, topology: str) -> int | None:
    """The hosts of a multi-host slice, or None if this machine cannot form it."""
    is_networked = machine.chips == 4 and not machine.accelerator.endswith("-device")
    if not is_networked or not re.fullmatch(r"[1-9]\d{0,3}(x[1-9]\d{0,3}){1,2}", topology):
        return None
    sides = [int(side) for side in topology.split("x")]
    chips = math.prod(sides)
    if machine.max_cubes:
        whole_cubes = len(sides) == 3 and not any(side % 4 for side in sides)
        fits = whole_cubes and sides == sorted(sides) and chips <= 64 * machine.max_cubes
        return chips // 4 if fits or topology in _BELOW_A_CUBE else None
    return chips // 4 if topology in _FLAT else None
