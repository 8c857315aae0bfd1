"""A set's `nodePool`: raw GKE fields, put into one spelling, less those that policies judge.

The two outer levels take only the fields listed here. So a field that GKE gains later cannot
change a pool's size or capacity before someone has looked at it.
"""

import math
import re
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from typing import Any

from tpu_pools.spec import values
from tpu_pools.spec.labels import Taint, read_labels, read_resource_labels
from tpu_pools.spec.values import Reader, list_of, map_of, read_all, show

Path = tuple[str, ...]

OPEN_FIELDS: dict[Path, list[str]] = {
    (): """
        config maintenancePolicy management maxPodsConstraint networkConfig nodeDrainConfig
        upgradeSettings version
    """.split(),  # noqa: SIM905
    ("config",): """
        advancedMachineFeatures bootDisk bootDiskKmsKey confidentialNodes consolidationDelay
        containerdConfig diskSizeGb diskType enableConfidentialStorage
        ephemeralStorageLocalSsdConfig fastSocket gcfsConfig gvnic hostMaintenancePolicy imageType
        kubeletConfig labels linuxNodeConfig localNvmeSsdBlockConfig localSsdCount
        localSsdEncryptionMode loggingConfig maxRunDuration metadata minCpuPlatform oauthScopes
        resourceLabels resourceManagerTags sandboxConfig secondaryBootDisks
        secondaryBootDiskUpdateStrategy serviceAccount shieldedInstanceConfig storagePools tags
        taintConfig taints workloadMetadataConfig
    """.split(),  # noqa: SIM905
}

_SHAPE = "the pool's shape; use accelerator, topology or workloadPolicy"
_SIZE = "the number of nodes; use accelerator and scaling"
_CAPACITY = "the pool's capacity; use capacity"
CLOSED_FIELDS: dict[Path, str] = {
    ("name",): "the pool's name; rename the set, or use adopt",
    ("locations",): "the pool's zone; use zone",
    ("initialNodeCount",): _SIZE,
    ("autoscaling",): _SIZE,
    ("bestEffortProvisioning",): _SIZE,
    ("placementPolicy",): _SHAPE,
    ("queuedProvisioning",): _CAPACITY,
    ("config", "machineType"): _SHAPE,
    ("config", "accelerators"): _SHAPE,
    ("config", "spot"): _CAPACITY,
    ("config", "preemptible"): _CAPACITY,
    ("config", "flexStart"): _CAPACITY,
    ("config", "reservationAffinity"): _CAPACITY,
    ("config", "nodeGroup"): _CAPACITY,
    ("config", "soleTenantConfig"): _CAPACITY,
}

_DEEPEST = 12
_strings = map_of(values.text, values.text)
# Fields whose keys are the user's own words, or whose values YAML would misread.
_READERS: dict[Path, Reader[Any]] = {
    ("version",): values.text,
    ("management", "autoRepair"): values.flag,
    ("management", "autoUpgrade"): values.flag,
    ("config", "labels"): read_labels,
    ("config", "resourceLabels"): read_resource_labels,
    ("config", "taints"): lambda value: list(map(str, list_of(Taint.parse)(value))),
    ("config", "oauthScopes"): lambda value: list(list_of(values.text)(value)),
    ("config", "metadata"): _strings,
    ("config", "linuxNodeConfig", "sysctls"): _strings,
    ("config", "resourceManagerTags", "tags"): _strings,
}
# What the body holds as a mapping must stay one, or a merge would replace it whole.
_MAPPINGS = {(), ("config",), ("management",), ("maxPodsConstraint",)}


def read_node_pool(value: object, stored: bool = False) -> dict[str, Any]:
    """The fields in camel case, with whole numbers as ints and taints as `key=value:Effect`."""
    fields: dict[str, Any] = _read((), stored, value)
    return fields


def _read(path: Path, stored: bool, value: object) -> Any:
    if path in CLOSED_FIELDS:
        raise ValueError(f"nodePool may not set {CLOSED_FIELDS[path]}")
    if path and not stored and path[-1] not in OPEN_FIELDS.get(path[:-1], path):
        fix = values.suggest(path[-1], OPEN_FIELDS[path[:-1]])
        if path[-1] in OPEN_FIELDS[("config",)]:
            fix = "move it under config"
        raise ValueError(f"is not a field that nodePool can set; {fix}")
    if value is None:
        raise ValueError("null cannot unset a field; give a value or remove the key")
    if len(path) > _DEEPEST:
        raise ValueError("is nested deeper than any field of a node pool; remove it")
    if path in _READERS:
        return _READERS[path](value)
    if path in _MAPPINGS or isinstance(value, Mapping):
        return _read_fields(path, stored, value)
    if isinstance(value, list | tuple):
        return list(list_of(partial(_read, (*path, "[]"), stored))(value))
    if isinstance(value, bool) or path[-1].startswith("enable"):
        return values.flag(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{show(value)} is not a usable number; give a finite one")
    return values.plain_number(value) if isinstance(value, int | float) else values.text(value)


def _read_fields(path: Path, stored: bool, value: object) -> dict[str, Any]:
    fields = map_of(_camel, lambda item: item)(value)
    readings = (
        (values.segment(k), partial(_read, (*path, k), stored), v) for k, v in fields.items()
    )
    return dict(zip(fields, read_all(readings), strict=True))


def _camel(key: object) -> str:
    """The JSON name of a protobuf field. Google's parsers take either, so both must be judged."""
    return re.sub(r"_+(.)", lambda match: match[1].upper(), values.text(key))


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """`over` laid on `base`, sharing nothing with `over`. Mappings merge; all else replaces."""
    merged = dict(base)
    for key, value in over.items():
        if isinstance(value, Mapping):
            below = merged.get(key)
            merged[key] = merge(below if isinstance(below, Mapping) else {}, value)
        else:
            merged[key] = deepcopy(value)
    return merged
