"""From the TPU pools on a cluster to the sets that would adopt them as they are."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from tpu_pools.adoption.shape_keys import shape_keys
from tpu_pools.adoption.undeclared import undeclared
from tpu_pools.errors import SpecError
from tpu_pools.gke import reading
from tpu_pools.model.snapshot import Pool
from tpu_pools.planner.adoption import adoption_refusal
from tpu_pools.spec.autoscaling import autoscaling_of, bounds_of
from tpu_pools.spec.body import node_pool_body
from tpu_pools.spec.capacity import ReservationRef
from tpu_pools.spec.cluster import Cluster
from tpu_pools.spec.fields import MAX_POOLS
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.labels import (
    LABELS_WITH_KEYS,
    OPEN_SYSTEM_LABELS,
    read_labels,
    read_resource_labels,
)
from tpu_pools.spec.names import FLEET_LABEL, by_number
from tpu_pools.spec.pool_set import MOST_SLICES_PER_POOL

Json = dict[str, Any]


@dataclass(frozen=True)
class Found:
    """An existing pool, with its number of nodes where that had to be counted."""

    pool: Pool
    nodes: int

    @property
    def slices(self) -> int:
        return self.nodes if self.pool.is_shared else 1

    @property
    def is_scaled(self) -> bool:
        return autoscaling_of(self.pool.body) is not None

    @property
    def is_placeholder(self) -> bool:
        """Whether the pool is empty, and exists only for GKE's autoscaler to fill."""
        return self.is_scaled and not (self.pool.is_shared or self.nodes)

    @property
    def bounds(self) -> tuple[int, int]:
        """The fewest and the most slices that the pool can have."""
        if (autoscaling := autoscaling_of(self.pool.body)) is None:
            return self.slices, self.slices
        scope, least, most = bounds_of(autoscaling)
        if not self.pool.is_shared:
            return min(least, 1), 1
        zones = len(self.pool.live.zones) if scope == "zone" else 1
        return least * zones, max(min(most * zones, MAX_POOLS), self.slices)


@dataclass
class Adoption:
    """The proposed `sets` and `reservations` of a stack's config, and what they omit."""

    sets: dict[str, Json] = field(default_factory=dict)
    reservations: dict[str, Json] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """The reason for each pool that no set adopts."""
    undeclared: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """By set: each setting that a replacement would lack, with the pools that have it."""


def propose(
    fleet: str,
    cluster: Cluster,
    description: reading.Json,
    pools: Iterable[Pool],
    nodes: Mapping[str, int] = {},
) -> Adoption:
    """Group pools into sets. Pools share one if a replacement for one would do for them all."""
    adoption, base = Adoption(), FleetSpec(fleet=fleet, cluster=cluster)
    alike: dict[object, list[Found]] = defaultdict(list)
    chips: dict[str | None, float] = defaultdict(float)
    for pool in sorted(pools, key=lambda it: by_number(it.name)):
        found, live = Found(pool, nodes.get(pool.name, 0)), pool.live
        if why := _refusal(base, found):
            adoption.left_out[pool.name] = why
        elif live.shape:
            source = live.zones, live.capacity, live.reservation, found.is_scaled
            own = pool.is_shared and pool.name, tuple(map(live.labels.get, OPEN_SYSTEM_LABELS))
            alike[live.shape, source, own, json.dumps(_settings(pool))].append(found)
            # Autoscaled pools' maximums may add up to more than the reservation that they share.
            # Only on the project's own can the budget be left to Compute.
            is_own = live.reservation and live.reservation.project == cluster.project
            most = math.inf if found.is_scaled and is_own else found.bounds[1] * live.shape.chips
            for zone in live.zones:
                chips[live.reservation.budget(zone) if live.reservation else None] += most

    for group in alike.values():
        live, aliases = group[0].pool.live, {}
        assert live.shape
        if ref := live.reservation:
            for zone in live.zones:
                share = _reservation(ref, zone, chips[ref.budget(zone)])
                known = (name for name, other in adoption.reservations.items() if other == share)
                alias = next(known, None) or _unused_name(ref.name[:56], adoption.reservations)
                adoption.reservations[alias], aliases[zone] = share, alias
        kind = "reserved" if live.reservation else live.capacity
        name = _unused_name(f"{live.shape.name}-{kind}", adoption.sets)
        adoption.sets[name] = _set_config(group, aliases)
        needless = f"it is empty, and no longer needed: set {name} makes such slices. Delete it"
        adoption.left_out |= {it.pool.name: needless for it in group if it.is_placeholder}
        if lacking := _undeclared(_fleet_of(base, group), [it.pool for it in group], description):
            adoption.undeclared[name] = lacking
    return adoption


def _fleet_of(base: FleetSpec, group: Sequence[Found]) -> FleetSpec:
    """A fleet of just these pools, in the set `alone`."""
    live = group[0].pool.live
    chips = sum(it.bounds[1] for it in group) * (live.shape.chips if live.shape else 0)
    own = {it: _reservation(ref, it, chips) for it in live.zones if (ref := live.reservation)}
    sets = {"alone": _set_config(group, {zone: zone for zone in own})}
    return FleetSpec.parse(base.to_wire() | {"sets": sets, "reservations": own})


def _undeclared(
    alone: FleetSpec, group: Sequence[Pool], description: reading.Json
) -> dict[str, list[str]]:
    new = node_pool_body(alone, "alone", 0, alone.offers("alone")[0], reading.traits(description))
    pools = defaultdict(list)
    for pool in group:
        for setting in undeclared(pool.body, new, description):
            pools[setting].append(pool.name)
    return dict(pools)


def _refusal(base: FleetSpec, found: Found) -> str | None:
    """Why no set can adopt the pool, if none can."""
    pool = found.pool
    if not str(pool.body.get("config", {}).get("machineType")).startswith(("ct", "tpu")):
        return "it has no TPUs"
    if owner := pool.live.labels.get(FLEET_LABEL):
        return f"it belongs to fleet {owner}"
    if not pool.running:
        return f"it is {pool.status}, and a set would replace it if it failed; add it once it runs"
    if pool.live.shape is None or not pool.live.zones:
        return "it is not one TPU slice of a known shape"
    try:
        alone = _fleet_of(base, [found])
        return None if found.is_placeholder else adoption_refusal(alone, "alone", pool, found.nodes)
    except SpecError as error:
        problem = error.problems[0]
        return f"no set can describe it: {problem.path.split('.', 2)[-1]}: {problem.message}"


def _set_config(group: Sequence[Found], aliases: Mapping[str, str]) -> Json:
    """The config of the set that adopts a group. `aliases` names its reservation in each zone."""
    first, pools = group[0].pool, [it.pool for it in group]
    live, (least, most) = first.live, map(sum, zip(*(it.bounds for it in group), strict=True))
    assert live.shape
    scaling = {"policy": "demand", "min": least, "max": most}
    capacity: object = {"reservation": aliases[live.zones[0]]} if aliases else live.capacity
    if len(live.zones) > 1:
        scope, _, per_zone = bounds_of(autoscaling_of(first.body) or {})
        limit = {"max": per_zone} if per_zone and scope == "zone" else {}
        capacity = [
            {"reservation": aliases[it]} | limit
            if aliases
            else {"type": live.capacity, "zone": it} | limit
            for it in live.zones
        ]
    keys = {
        **shape_keys(live.shape),
        "slicesPerPool": min(max(most, 2), MOST_SLICES_PER_POOL) if first.is_shared else None,
        "zone": live.zones[0] if len(live.zones) == 1 else None,
        "capacity": capacity,
        "scaling": scaling if group[0].is_scaled else {"policy": "fixed", "size": most},
        "deletionPolicy": "abandon",
        **_settings(first),
        "labels": _common_labels(pools, "labels", read_labels),
        "resourceLabels": _common_labels(pools, "resourceLabels", read_resource_labels),
        "adopt": [it.pool.name for it in group if not it.is_placeholder],
    }
    return {key: value for key, value in keys.items() if value or value is False}


def _settings(pool: Pool) -> Json:
    """The keys of a set that a replacement needs in order to run the same jobs."""
    config, shape = pool.body.get("config", {}), pool.live.shape
    same_name = ("serviceAccount", "diskType", "diskSizeGb", "bootDiskKmsKey")
    keys = {key: config.get(key) for key in same_name if config.get(key) != "default"}
    keys["confidentialStorage"] = config.get("enableConfidentialStorage")
    if not pool.body.get("management", {}).get("autoRepair") and pool.live.capacity != "flex-start":
        keys["autoRepair"] = False
    keys |= {key: pool.live.labels.get(label) for label, key in LABELS_WITH_KEYS.items()}
    keys["taints"] = sorted(map(str, pool.live.taints))
    if shape and shape.multi_host:
        policy = pool.body.get("placementPolicy", {}).get("policyName", "")
        keys["workloadPolicy"] = policy.rpartition("/")[2]
    return keys


def _reservation(ref: ReservationRef, zone: str, chips: float) -> Json:
    """An entry of `reservations`. With infinite chips it leaves the budget to Compute."""
    return {"name": str(ref), "zone": zone} | ({"chips": int(chips)} if chips < math.inf else {})


def _common_labels(
    group: Sequence[Pool], kind: str, read: Callable[[object], object]
) -> dict[str, str]:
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


def _unused_name(stem: str, taken: Mapping[str, object]) -> str:
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(name for name in names if name not in taken)
