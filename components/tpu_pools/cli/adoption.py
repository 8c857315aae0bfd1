"""From the TPU pools on a cluster to the sets that would adopt them as they are."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from tpu_pools.cli.shapes import shape_keys
from tpu_pools.cli.undeclared import undeclared
from tpu_pools.errors import PermissionDenied, SpecError
from tpu_pools.gke import groups, reading
from tpu_pools.gke.api import Gke
from tpu_pools.model.snapshot import Pool
from tpu_pools.planner.adoption import adoption_refusal, is_divisible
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
    pool: Pool
    nodes: int

    @property
    def slices(self) -> int:
        return self.nodes if self.pool.is_shared else 1

    @property
    def is_scaled(self) -> bool:
        return autoscaling_of(self.pool.body) is not None

    @property
    def is_needless(self) -> bool:
        """Whether it is only there for GKE's autoscaler to fill."""
        return self.is_scaled and not (self.pool.is_shared or self.nodes)

    @property
    def bounds(self) -> tuple[int, int]:
        """In slices."""
        if (autoscaling := autoscaling_of(self.pool.body)) is None:
            return self.slices, self.slices
        scope, least, most = bounds_of(autoscaling)
        if not self.pool.is_shared:
            return min(least, 1), 1
        zones = len(self.pool.live.zones) if scope == "zone" else 1
        return least * zones, max(min(most * zones, MAX_POOLS), self.slices)


@dataclass
class Adoption:
    sets: dict[str, Json] = field(default_factory=dict)
    reservations: dict[str, Json] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """Why, by pool."""
    undeclared: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """By set: each setting that a replacement would lack, with the pools that have it."""


async def survey(gke: Gke, fleet: str) -> Adoption:
    """Only its instance groups say how many nodes a single-host or an autoscaled pool has."""
    pools, nodes, unread = await gke.pools(lambda _: False), {}, dict[str, str]()
    for pool in [it for it in pools.values() if it.running and FLEET_LABEL not in it.live.labels]:
        # Without `live.shape`, its body says that it has many nodes or zones.
        varies = autoscaling_of(pool.body) or not pool.live.shape
        if not (is_divisible(pool) or (varies and pool.live.shape)):
            continue
        try:
            nodes[pool.name] = len(slices := await groups.slices_of(gke, pool))
        except PermissionDenied as error:
            unread |= {pools.pop(pool.name).name: str(error)} if varies else {}
            continue
        if is_divisible(pool) and (varies or len(slices) > 1):
            pools[pool.name] = groups.shared(pool, slices)[pool.name]
    adoption = propose(fleet, gke.cluster, await gke.describe(), pools.values(), nodes)
    adoption.left_out |= unread
    return adoption


def propose(
    fleet: str,
    cluster: Cluster,
    description: reading.Json,
    pools: Iterable[Pool],
    nodes: Mapping[str, int] = {},
) -> Adoption:
    """Pools share a set if a replacement for one would do for any of them."""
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
            is_open = (
                found.is_scaled and getattr(live.reservation, "project", "") == cluster.project
            )
            for zone in live.zones:
                budget = live.reservation.budget(zone) if live.reservation else None
                chips[budget] += math.inf if is_open else found.bounds[1] * live.shape.chips

    for group in alike.values():
        live, aliases = group[0].pool.live, {}
        assert live.shape
        for zone in live.zones if live.reservation else ():
            assert live.reservation
            share = _reservation(live.reservation, zone, chips[live.reservation.budget(zone)])
            known = (name for name, other in adoption.reservations.items() if other == share)
            alias = next(known, None) or _unused(live.reservation.name[:56], adoption.reservations)
            adoption.reservations[alias], aliases[zone] = share, alias
        kind = "reserved" if live.reservation else live.capacity
        name = _unused(f"{live.shape.name}-{kind}", adoption.sets)
        adoption.sets[name] = _set(group, aliases)
        needless = f"it is empty, and no longer needed: set {name} makes such slices. Delete it"
        adoption.left_out |= {it.pool.name: needless for it in group if it.is_needless}
        if lacking := _undeclared(_alone(base, group), [it.pool for it in group], description):
            adoption.undeclared[name] = lacking
    return adoption


def _alone(base: FleetSpec, group: Sequence[Found]) -> FleetSpec:
    """A fleet of just these pools, in the set `alone`."""
    live = group[0].pool.live
    chips = sum(it.bounds[1] for it in group) * (live.shape.chips if live.shape else 0)
    own = {it: _reservation(ref, it, chips) for it in live.zones if (ref := live.reservation)}
    sets = {"alone": _set(group, {zone: zone for zone in own})}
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
        alone = _alone(base, [found])
        return None if found.is_needless else adoption_refusal(alone, "alone", pool, found.nodes)
    except SpecError as error:
        problem = error.problems[0]
        return f"no set can describe it: {problem.path.split('.', 2)[-1]}: {problem.message}"


def _set(group: Sequence[Found], aliases: Mapping[str, str]) -> Json:
    first, pools = group[0].pool, [it.pool for it in group]
    live, (least, most) = first.live, map(sum, zip(*(it.bounds for it in group), strict=True))
    assert live.shape
    scaling = {"policy": "demand", "min": least, "max": most}
    capacity: object = {"reservation": aliases[live.zones[0]]} if aliases else live.capacity
    if len(live.zones) > 1:
        scope, _, each = bounds_of(autoscaling_of(first.body) or {})
        limit = {"max": each} if each and scope == "zone" else {}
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
        "labels": _shared(pools, "labels", read_labels),
        "resourceLabels": _shared(pools, "resourceLabels", read_resource_labels),
        "adopt": [it.pool.name for it in group if not it.is_needless],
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
    if shape and shape.multi_host:
        policy = pool.body.get("placementPolicy", {}).get("policyName", "")
        keys["workloadPolicy"] = policy.rpartition("/")[2]
    return keys


def _reservation(ref: ReservationRef, zone: str, chips: float) -> Json:
    """Without `chips`, the budget is what Compute has."""
    return {"name": str(ref), "zone": zone} | ({"chips": int(chips)} if chips < math.inf else {})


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
