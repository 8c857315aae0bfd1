"""Changes that GKE makes in place: labels, taints, and auto-repair or auto-upgrade.

An update replaces all of a pool's labels or taints. The lease lists the ones that came from the
spec, so only those are ever removed; an adopted pool's own stay.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tpu_pools.decide.leases import PoolLease
from tpu_pools.decide.members import Member
from tpu_pools.decide.snapshot import Pool
from tpu_pools.spec.body import pool_labels, pool_taints
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.live import gke_taint
from tpu_pools.spec.names import FLEET_LABEL, LEASE_ONLY_TAINT, SET_LABEL

_Json = Mapping[str, Any]


def with_declared_keys(
    fleet: FleetSpec, lease: PoolLease, index: int | None, pool: Pool | None = None
) -> PoolLease:
    """Add the keys that the spec declares, and forget old ones once the pool has lost them."""
    labels = set(pool_labels(fleet, lease.set, index))
    taints = {_id(gke_taint(taint)) for taint in pool_taints(fleet, lease.set)}
    if pool:
        labels.update(key for key in lease.labels if key in pool.live.labels)
        taints.update(set(lease.taints).intersection(map(_id, _taints(pool))))
    return replace(lease, labels=tuple(sorted(labels)), taints=tuple(sorted(taints)))


def needed_update(fleet: FleetSpec, member: Member) -> _Json | None:
    """The next change that a pool needs. GKE takes one kind at a time."""
    pool, lease = member.pool, member.lease
    if pool is None:
        return None
    labels = {key: value for key, value in pool.live.labels.items() if key not in lease.labels}
    labels |= pool_labels(fleet, lease.set, member.index)
    if labels != pool.live.labels:
        return {"labels": labels}

    taints = {_id(taint): taint for taint in _taints(pool) if _id(taint) not in lease.taints}
    taints |= {_id(taint): taint for taint in map(gke_taint, pool_taints(fleet, lease.set))}
    found, wanted = _comparable(_taints(pool)), _comparable(taints.values())
    evicts = any(effect == "NO_EXECUTE" for _, _, effect in wanted - found)
    if found != wanted and not (evicts and member.in_use):
        return {"taints": list(taints.values())}

    spec = fleet.sets[lease.set]
    declared = {"autoRepair": spec.auto_repair, "autoUpgrade": spec.auto_upgrade}
    if pool.live.capacity == "flex-start":
        declared["autoRepair"] = None
    current = {key: pool.body.get("management", {}).get(key, False) for key in declared}
    management = current | {key: value for key, value in declared.items() if value is not None}
    return {"management": management} if management != current else None


def abandoning_update(pool: Pool) -> _Json:
    """The next step in letting a pool go. The labels go last: they are what makes it ours."""
    taints = [taint for taint in _taints(pool) if taint["key"] != LEASE_ONLY_TAINT]
    if len(taints) < len(_taints(pool)):
        return {"taints": taints}
    labels = pool.live.labels.items()
    return {"labels": {key: value for key, value in labels if key not in (FLEET_LABEL, SET_LABEL)}}


def _taints(pool: Pool) -> list[_Json]:
    return list(pool.body.get("config", {}).get("taints", ()))


def _id(taint: _Json) -> str:
    return f"{taint['key']}:{taint.get('effect')}"


def _comparable(taints: Iterable[_Json]) -> set[tuple[str, str, str]]:
    return {(taint["key"], taint.get("value", ""), taint.get("effect", "")) for taint in taints}
