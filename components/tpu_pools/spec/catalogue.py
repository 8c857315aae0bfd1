"""The TPU generations. Everything known about a shape follows from one entry here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tpu_pools.spec.values import show, suggest, text


@dataclass(frozen=True)
class Generation:
    """A TPU generation, or one of its variants with other machines."""

    name: str
    prefixes: tuple[str, ...]  # How accelerator names start; the first is Google's own.
    count_per_chip: int  # The number in a name counts cores (2) or chips (1).
    dimensions: int
    gke_accelerator: str
    machine_types: Mapping[int, str] = field(hash=False)  # By chips per host.
    min_gke_version: str
    zones: tuple[str, ...]  # The documented ones. There may be more, so refuse no other.
    max_chips: int
    max_named_chips: int  # Above this, tools disagree on which topology a name means.
    ici_resiliency: bool = False  # On slices of one 4x4x4 cube or more.
    needs_workload_policy: bool = False
    needs_hyperdisk: bool = False
    is_single_host: bool = False


_ALL = (
    Generation(
        name="v4",
        prefixes=("v4",),
        count_per_chip=2,
        dimensions=3,
        gke_accelerator="tpu-v4-podslice",
        machine_types={4: "ct4p-hightpu-4t"},
        min_gke_version="1.26.1-gke.1500",
        zones=("us-central2-b",),
        max_chips=4096,
        max_named_chips=3072,
        ici_resiliency=True,
    ),
    Generation(
        name="v5e",
        prefixes=("v5litepod", "v5e"),
        count_per_chip=1,
        dimensions=2,
        gke_accelerator="tpu-v5-lite-podslice",
        machine_types={1: "ct5lp-hightpu-1t", 4: "ct5lp-hightpu-4t", 8: "ct5lp-hightpu-8t"},
        min_gke_version="1.27.2-gke.2100",
        zones=("europe-west4-b", "us-central1-a", "us-south1-a", "us-west1-c", "us-west4-a"),
        max_chips=256,
        max_named_chips=256,
    ),
    Generation(
        name="v5p",
        prefixes=("v5p",),
        count_per_chip=2,
        dimensions=3,
        gke_accelerator="tpu-v5p-slice",
        machine_types={4: "ct5p-hightpu-4t"},
        min_gke_version="1.28.3-gke.1024000",
        zones=("europe-west4-b", "us-central1-a", "us-east5-a"),
        max_chips=8000,  # GKE's 2,000 TPU nodes a pool bind before the hardware does.
        max_named_chips=6144,
        ici_resiliency=True,
    ),
    Generation(
        name="v6e",
        prefixes=("v6e", "trillium"),
        count_per_chip=1,
        dimensions=2,
        gke_accelerator="tpu-v6e-slice",
        machine_types={1: "ct6e-standard-1t", 4: "ct6e-standard-4t", 8: "ct6e-standard-8t"},
        min_gke_version="1.31.2-gke.1115000",
        zones=(
            "asia-northeast1-b",
            "europe-west4-a",
            "southamerica-west1-a",
            "us-central1-b",
            "us-east1-d",
            "us-east5-a",
            "us-east5-b",
            "us-south1-ai1b",
        ),
        max_chips=256,
        max_named_chips=256,
    ),
    Generation(
        name="tpu7x",
        prefixes=("tpu7x", "7x", "v7x", "ironwood"),
        count_per_chip=2,
        dimensions=3,
        gke_accelerator="tpu7x",
        machine_types={1: "tpu7x-standard-1t", 4: "tpu7x-standard-4t"},
        min_gke_version="1.34.0-gke.2201000",
        zones=("us-central1-ai1a", "us-central1-c"),
        max_chips=8000,
        max_named_chips=6144,
        ici_resiliency=True,
        needs_workload_policy=True,
        needs_hyperdisk=True,
    ),
)

GENERATIONS = {generation.name: generation for generation in _ALL}
_V5E_DEVICE = replace(
    GENERATIONS["v5e"],
    gke_accelerator="tpu-v5-lite-device",
    machine_types={chips: f"ct5l-hightpu-{chips}t" for chips in (1, 4, 8)},
    is_single_host=True,
)
_VARIANTS = (_V5E_DEVICE, replace(GENERATIONS["tpu7x"], machine_types={4: "tpu7x-ultranet-4t"}))
"""A generation's other machines, which a set gets only by naming them."""
BY_PREFIX = {prefix: g for g in _ALL for prefix in (*g.prefixes, g.gke_accelerator)}
BY_PREFIX[_V5E_DEVICE.gke_accelerator] = _V5E_DEVICE
BY_MACHINE_TYPE = {it: g for g in (*_ALL, *_VARIANTS) for it in g.machine_types.values()}


def generation_name(value: object) -> str:
    """Read any spelling of a generation."""
    word = text(value).strip().lower()
    if word not in BY_PREFIX:
        raise ValueError(f"{show(value)} is not a TPU generation; {suggest(word, GENERATIONS)}")
    return BY_PREFIX[word].name
