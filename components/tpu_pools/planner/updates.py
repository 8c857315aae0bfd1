"""Changes that GKE makes in place: labels, taints, autoscaling, and auto-repair or auto-upgrade.

An update replaces all of a pool's labels or taints. The lease lists the ones that came from the
spec, so only those are ever removed; an adopted pool's own stay.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tpu_pools.model.plan import Disposition, InPlace, PoolPlan
from tpu_pools.model.reasons import Reason, TaintsDeferred, UpdateFailed
from tpu_pools.model.snapshot import Pool
from tpu_pools.model.stored.backoff import against_update
from tpu_pools.model.stored.freeze import Write
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.views import FleetView, PoolView
from tpu_pools.planner.taints import untaint_obstacle
from tpu_pools.spec.autoscaling import as_label, autoscaling_of, from_label
from tpu_pools.spec.body import node_pool_body, pool_labels, pool_taints, upgrade_exclusion
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.labels import CREATE_TIME_LABELS
from tpu_pools.spec.live import gke_taint, is_exposed_to_upgrades
from tpu_pools.spec.names import (
    ADOPTED,
    AUTOSCALING_LABEL,
    FLEET_LABEL,
    LEASE_ONLY_TAINT,
    SET_LABEL,
    SHARED_LABEL,
)

_Json = Mapping[str, Any]
_NOTHING = InPlace()
_ADOPTION_LABELS = SHARED_LABEL, AUTOSCALING_LABEL


def in_place(
    fleet: FleetView, view: PoolView, disposition: Disposition, slices: Sequence[PoolPlan] = ()
) -> InPlace:
    """The changes that a pool needs. For a shared pool, `slices` are the plans of its VMs."""
    pool, warning = view.pool, None
    if pool is None or pool.unread or disposition is Disposition.DELETE:
        return _NOTHING
    if disposition is Disposition.ABANDON:
        # Nobody would lift the taints afterwards.
        obstacles = (untaint_obstacle(fleet, view), *map(_abandon_obstacle, slices))
        if obstacle := next(filter(None, obstacles), None):
            return InPlace(obstacle=obstacle)
        if pool.parent or not all(map(_is_ready_to_abandon, slices)):
            return _NOTHING
        changes = _abandoning_changes(pool)
    elif view.lease.set in fleet.declared and (pool.running or view.adopting) and not pool.parent:
        # Upkeep goes before the labels, which end an adoption. They keep GKE's autoscaling.
        off = {"autoscaling": {"enabled": False}} if view.lease.phase.autoscaled else {}
        changes = ({} if view.adopting else off) | _upkeep_changes(fleet, view, pool)
        changes |= _needed_changes(fleet.spec, view, pool) | off
        users = (it for it in (view, *(each.view for each in slices)) if it.in_use)
        if _would_evict(pool, changes) and (user := next(users, None)):
            del changes["taints"]
            warning = TaintsDeferred(view.name, user.lease.user)
    else:
        return _NOTHING
    if changes and (frozen := fleet.frozen(view.lease.set, Write.UPDATES)):
        return InPlace(obstacle=frozen, warning=warning)
    if changes and (backoff := against_update(fleet.backoffs(view.lease.set), view.name)):
        return InPlace(obstacle=UpdateFailed(backoff), warning=warning)
    return InPlace(changes, warning=warning)


def with_declared_keys(
    fleet: FleetSpec, lease: PoolLease, index: int | None, pool: Pool | None = None
) -> PoolLease:
    """Add the keys that the spec declares, and forget old ones that a `pool` at rest has lost."""
    labels = set(pool_labels(fleet, lease.set, index))
    taints = {_id(gke_taint(taint)) for taint in pool_taints(fleet, lease.set)}
    labels.update(key for key in lease.applied.labels if pool is None or key in pool.live.labels)
    taints.update(
        key for key in lease.applied.taints if pool is None or key in map(_id, _taints(pool))
    )
    return lease.having(labels=tuple(sorted(labels)), taints=tuple(sorted(taints)))


def _abandon_obstacle(plan: PoolPlan) -> Reason | None:
    is_kept = plan.disposition is Disposition.RETAIN
    return plan.obstacle or plan.verdict.waits or (plan.view.lease.user if is_kept else None)


def _is_ready_to_abandon(plan: PoolPlan) -> bool:
    """Whether nothing is left to do for a slice. One that is being created may yet fail."""
    pool, is_tainted = plan.view.pool, any(node.taints for node in plan.view.nodes)
    is_quiet = pool is not None and not (pool.busy or is_tainted)
    return plan.disposition is Disposition.ABANDON and is_quiet


def _needed_changes(fleet: FleetSpec, view: PoolView, pool: Pool) -> dict[str, Any]:
    """Each kind of setting that is out of date, with its whole new value."""
    lease, changes = view.lease, dict[str, Any]()
    own = {key: it for key, it in pool.live.labels.items() if key not in lease.applied.labels}
    labels = own | pool_labels(fleet, lease.set, view.index)
    if view.adopting:
        labels = {key: value for key, value in labels.items() if key not in _ADOPTION_LABELS}
        labels |= {SHARED_LABEL: ADOPTED} if pool.is_shared else {}
        if autoscaling := autoscaling_of(pool.body):
            labels[AUTOSCALING_LABEL] = as_label(autoscaling)
    # A roll brings these. The old values have to stay, since they are what shows that it is due.
    labels = {key: value for key, value in labels.items() if key not in CREATE_TIME_LABELS}
    labels |= {key: pool.live.labels[key] for key in CREATE_TIME_LABELS if key in pool.live.labels}
    if labels != pool.live.labels:
        changes["labels"] = labels

    taints = {_id(it): it for it in _taints(pool) if _id(it) not in lease.applied.taints}
    taints |= {_id(taint): taint for taint in map(gke_taint, pool_taints(fleet, lease.set))}
    if _comparable(taints.values()) != _comparable(_taints(pool)):
        changes["taints"] = list(taints.values())
    return changes


def _upkeep_changes(fleet: FleetView, view: PoolView, pool: Pool) -> dict[str, Any]:
    """Auto-repair and auto-upgrade as declared. Our defaults apply only during an adoption."""
    spec, traits = fleet.spec.sets[view.lease.set], fleet.snapshot.traits
    upgrades = spec.auto_upgrade
    if upgrades is None and view.adopting and view.offer:
        new = node_pool_body(fleet.spec, view.lease.set, 0, view.offer, traits)
        upgrades = None if is_exposed_to_upgrades(new) else False
    changes: dict[str, Any] = {}
    declared = {"autoRepair": spec.auto_repair, "autoUpgrade": upgrades}
    if pool.live.capacity == "flex-start":
        declared["autoRepair"] = None
    if traits.release_channel and upgrades is not None:
        # A channel refuses `autoUpgrade: false`, and takes an exclusion instead.
        declared["autoUpgrade"] = upgrades or None
        if is_exposed_to_upgrades(pool.body) != upgrades:
            changes["maintenancePolicy"] = upgrade_exclusion(not upgrades)
    current = {key: pool.body.get("management", {}).get(key, False) for key in declared}
    management = current | {key: value for key, value in declared.items() if value is not None}
    if management != current:
        changes["management"] = management
    return changes


def _would_evict(pool: Pool, changes: _Json) -> bool:
    added = _comparable(changes.get("taints", ())) - _comparable(_taints(pool))
    return any(effect == "NO_EXECUTE" for _, _, effect in added)


def _abandoning_changes(pool: Pool) -> dict[str, Any]:
    """The changes that hand a pool back. The labels go last, since they make it ours."""
    taints = [taint for taint in _taints(pool) if taint["key"] != LEASE_ONLY_TAINT]
    ours = FLEET_LABEL, SET_LABEL, *_ADOPTION_LABELS
    before = from_label(pool.live.labels.get(AUTOSCALING_LABEL, ""))
    return {
        **({"autoscaling": before} if before and not autoscaling_of(pool.body) else {}),
        **({"taints": taints} if taints != _taints(pool) else {}),
        "labels": {key: value for key, value in pool.live.labels.items() if key not in ours},
    }


def _taints(pool: Pool) -> list[_Json]:
    return list(pool.body.get("config", {}).get("taints", ()))


def _id(taint: _Json) -> str:
    return f"{taint['key']}:{taint.get('effect')}"


def _comparable(taints: Iterable[_Json]) -> set[tuple[str, str, str]]:
    return {(taint["key"], taint.get("value", ""), taint.get("effect", "")) for taint in taints}
