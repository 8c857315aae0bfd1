"""From the TPU pools on a cluster to the sets that would adopt them as they are."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from tpu_pools.cli.shapes import shape_keys
from tpu_pools.cli.undeclared import undeclared
from tpu_pools.errors import SpecError
from tpu_pools.gke import reading
from tpu_pools.model.snapshot import Pool
from tpu_pools.planner.adoption import adoption_refusal
from tpu_pools.spec.body import node_pool_body
from tpu_pools.spec.cluster import Cluster
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.labels import (
    LABELS_WITH_KEYS,
    OPEN_SYSTEM_LABELS,
    read_labels,
    read_resource_labels,
)
from tpu_pools.spec.live import budget_of
from tpu_pools.spec.names import FLEET_LABEL, by_number

Json = dict[str, Any]


@dataclass
class Adoption:
    sets: dict[str, Json] = field(default_factory=dict)
    reservations: dict[str, Json] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """Why, by pool."""
    undeclared: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """By set: each setting that a replacement would lack, with the pools that have it."""


def propose(
    fleet: str, cluster: Cluster, description: reading.Json, pools: Iterable[Pool]
) -> Adoption:
    """Pools share a set if a replacement for one would do for any of them."""
    adoption, base = Adoption(), FleetSpec(fleet=fleet, cluster=cluster)
    alike: dict[object, list[Pool]] = defaultdict(list)
    chips: Counter[str | None] = Counter()
    for pool in sorted(pools, key=lambda pool: by_number(pool.name)):
        if why := _refusal(base, pool):
            adoption.left_out[pool.name] = why
        elif pool.live.shape:
            live = pool.live
            source = live.zones, live.capacity, live.reservation
            read_by_gke = tuple(map(live.labels.get, OPEN_SYSTEM_LABELS))
            alike[live.shape, source, read_by_gke, json.dumps(_settings(pool))].append(pool)
            chips[budget_of(base, live)] += pool.live.shape.chips

    for group in alike.values():
        live, alias = group[0].live, ""
        assert live.shape
        if live.reservation:
            share = _reservation(group[0], chips[budget_of(base, live)])
            known = (name for name, other in adoption.reservations.items() if other == share)
            alias = next(known, None) or _unused(live.reservation.name[:56], adoption.reservations)
            adoption.reservations[alias] = share
        kind = "reserved" if live.reservation else live.capacity
        name = _unused(f"{live.shape.name}-{kind}", adoption.sets)
        adoption.sets[name] = _set(group, alias)
        if lacking := _undeclared(_alone(base, group), group, description):
            adoption.undeclared[name] = lacking
    return adoption


def _alone(base: FleetSpec, group: Sequence[Pool]) -> FleetSpec:
    """A fleet of just these pools, in the set `alone`."""
    config, live = base.to_wire() | {"sets": {"alone": _set(group, "own")}}, group[0].live
    if live.reservation and live.shape:
        config["reservations"] = {"own": _reservation(group[0], live.shape.chips * len(group))}
    return FleetSpec.parse(config)


def _undeclared(
    alone: FleetSpec, group: Sequence[Pool], description: reading.Json
) -> dict[str, list[str]]:
    new = node_pool_body(alone, "alone", 0, alone.offers("alone")[0], reading.traits(description))
    pools = defaultdict(list)
    for pool in group:
        for setting in undeclared(pool.body, new, description):
            pools[setting].append(pool.name)
    return dict(pools)


def _refusal(base: FleetSpec, pool: Pool) -> str | None:
    if not str(pool.body.get("config", {}).get("machineType")).startswith(("ct", "tpu")):
        return "it has no TPUs"
    if owner := pool.live.labels.get(FLEET_LABEL):
        return f"it belongs to fleet {owner}"
    if pool.live.shape is None or not pool.live.zones:
        return "it is not one TPU slice of a known shape"
    if not pool.running:
        return f"it is {pool.status}, and a set would replace it if it failed; add it once it runs"
    try:
        return adoption_refusal(_alone(base, [pool]), "alone", pool)
    except SpecError as error:
        problem = error.problems[0]
        return f"no set can describe it: {problem.path.split('.', 2)[-1]}: {problem.message}"


def _set(group: Sequence[Pool], alias: str) -> Json:
    first, shape = group[0], group[0].live.shape
    assert shape
    keys = {
        **shape_keys(shape),
        "zone": first.live.zones[0],
        "capacity": {"reservation": alias} if first.live.reservation else first.live.capacity,
        "scaling": {"policy": "fixed", "size": len(group)},
        "deletionPolicy": "abandon",
        **_settings(first),
        "labels": _shared(group, "labels", read_labels),
        "resourceLabels": _shared(group, "resourceLabels", read_resource_labels),
        "adopt": [pool.name for pool in group],
    }
    return {key: value for key, value in keys.items() if value or value is False}


def _settings(pool: Pool) -> Json:
    """What a replacement needs in order to run the same jobs."""
    config, shape = pool.body.get("config", {}), pool.live.shape
    same_name = ("serviceAccount", "diskType", "diskSizeGb", "bootDiskKmsKey")
    keys = {key: config.get(key) for key in same_name if config.get(key) != "default"}
    keys["confidentialStorage"] = config.get("enableConfidentialStorage")
    if not pool.body.get("management", {}).get("autoRepair") and pool.live.capacity != "flex-start":
        keys["autoRepair"] = False
    keys |= {key: pool.live.labels.get(label) for label, key in LABELS_WITH_KEYS.items()}
    keys["taints"] = sorted(map(str, pool.live.taints))
    if shape and shape.needs_workload_policy:
        policy = pool.body.get("placementPolicy", {}).get("policyName", "")
        keys["workloadPolicy"] = policy.rpartition("/")[2]
    return keys


def _reservation(pool: Pool, chips: int) -> Json:
    ref = pool.live.reservation
    return {"name": str(ref), "zone": pool.live.zones[0], "chips": chips}


def _shared(group: Sequence[Pool], kind: str, read: Callable[[object], object]) -> dict[str, str]:
    """The labels that all the pools have and that a set may declare. Pools keep the rest too."""
    first, *others = (pool.body["config"].get(kind, {}) for pool in group)
    shared = {}
    for key, value in sorted(first.items()):
        try:
            read({key: value})
        except SpecError:
            continue
        if all(other.get(key) == value for other in others):
            shared[key] = value
    return shared


def _unused(stem: str, taken: Mapping[str, object]) -> str:
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(name for name in names if name not in taken)
