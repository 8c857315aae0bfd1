"""Joins one pool with its Lease, nodes and pods, and brings the Lease up to date."""

from collections.abc import Container, Sequence
from dataclasses import replace

from tpu_pools.leasing import recovery, transitions
from tpu_pools.leasing.transitions import Ttl
from tpu_pools.model.pods import Pod
from tpu_pools.model.reasons import CapacityChanged, Reason, SettingChanged
from tpu_pools.model.snapshot import Node, Pool, is_ready
from tpu_pools.model.stored.pool_lease import Applied, Cooling, PoolLease, State
from tpu_pools.model.stored.record import Record
from tpu_pools.model.views import PoolView
from tpu_pools.planner.adoption import index_of
from tpu_pools.planner.identity import is_for
from tpu_pools.planner.readiness import with_readiness
from tpu_pools.spec.autoscaling import autoscaling_of
from tpu_pools.spec.capacity import Offer
from tpu_pools.spec.drift import label_reasons, recreate_reasons, settings_fingerprint
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.live import budget_of, single_node_body
from tpu_pools.spec.names import AUTOSCALING_LABEL, MADE, SHARED_LABEL, pool_index


def listed_pool(
    record: Record,
    set_name: str,
    pool: Pool,
    stored: PoolLease | None,
    nodes: Sequence[Node],
    pods: Sequence[Pod],
    now: float,
    unanswered: Container[str],
    parent: PoolView | None,
) -> PoolView:
    """The view of a pool that GKE has. A slice of a shared pool has its `parent`'s settings."""
    fleet, ttl = record.spec, Ttl.of(record.last_spec(set_name))
    spec = fleet.sets.get(set_name)
    fits = pool.live.covers if pool.is_shared else pool.live.fits
    offer = next(filter(fits, fleet.offers(set_name) if spec else ()), None)
    adopting = pool.set_in(fleet.fleet) is None
    pool, index = _running_if_whole(pool, nodes), index_of(fleet, set_name, pool)
    budget = offer.budget if offer else budget_of(fleet, pool.live)

    # A pool without our labels is not the one whose delete an old lease of its name records.
    if stored and (stored.is_open or not adopting) and is_for(stored, pool, nodes, unanswered):
        lease = stored
    else:
        lease = _new_lease(fleet, set_name, pool, stored, nodes, now)
    if lease.phase.state == State.RETURNING:
        lease = transitions.undo_return(lease)
    if lease.phase.awaited and not (pool.busy or lease.is_unreadable):
        lease = lease.having(awaited=False)
    lease = recovery.with_fenced_hold(lease, nodes, now)
    if lease.is_open:
        lease = _with_facts(lease, set_name, pool, offer, ttl, now)
        if pool.is_shared:
            lease = lease.having(ready_at=lease.facts.ready_at or (now if pool.running else None))
        else:
            lease = transitions.observe(with_readiness(lease, pool, nodes, now), pods, now, ttl)
            if parent and parent.lease.phase.state == State.DELETING:
                lease = lease.having(condemned=True)  # It was added after its pool's delete began.
    if lease.is_open:
        is_autoscaled = (
            parent.lease.phase.autoscaled if parent else _has_gke_autoscaler(pool, adopting)
        )
        lease = lease.having(autoscaled=is_autoscaled)
        # Grant passes know a pool's reservation and index only from here.
        is_named = pool_index(fleet.fleet, set_name, pool.name) is not None
        lease = lease.having(budget=budget, index=None if is_named else index)

    made = (parent.lease if parent else lease).applied
    return PoolView(
        name=pool.name,
        pool=pool,
        status=pool.status,
        stored=stored,
        lease=lease,
        offer=offer,
        index=index,
        chips=pool.live.shape.chips if pool.live.shape and not pool.is_shared else 0,
        budget=budget,
        nodes=nodes,
        pods=pods,
        ready=pool.running and (pool.is_shared or is_ready(lease, nodes)),
        failure=pool.failure,
        outdated=_outdated(fleet, set_name, pool, lease, made, offer) if spec else (),
        adopting=adopting,
    )


def unanswered_create(fleet: FleetSpec, lease: PoolLease) -> PoolView:
    """The view of a pool that GKE does not have yet, and whose create may still land."""
    spec = fleet.sets.get(lease.set)
    offers = fleet.offers(lease.set) if spec else ()
    offer = next((offer for offer in offers if offer.key == lease.facts.entry), None)
    # Sending it again with other settings could leave us unsure which of the two had landed.
    current = spec is not None and lease.applied.settings == settings_fingerprint(fleet, lease.set)
    return PoolView(
        name=lease.pool,
        pool=None,
        status="",
        stored=lease,
        lease=lease,
        offer=offer,
        index=pool_index(fleet.fleet, lease.set, lease.pool),
        chips=lease.facts.chips,
        budget=offer.budget if offer else lease.applied.budget,
        outdated=() if current and offer else (SettingChanged(None),),
    )


def _has_gke_autoscaler(pool: Pool, adopting: bool) -> bool:
    """Whether GKE's autoscaler is on, and is ours to turn off."""
    is_taken_over = adopting or pool.is_shared or AUTOSCALING_LABEL in pool.live.labels
    return is_taken_over and autoscaling_of(pool.body) is not None


def _running_if_whole(pool: Pool, nodes: Sequence[Node]) -> Pool:
    """Count a failed pool as running if its hosts are there: GKE can leave it in ERROR for days."""
    shape, was_made = pool.live.shape, pool.live.labels.get(SHARED_LABEL) == MADE
    # A shared pool fails with any one of its VMs, and those are judged one by one.
    has_hosts = (
        (pool.slices or not was_made) if pool.is_shared else shape and len(nodes) >= shape.hosts
    )
    if pool.failure and pool.status != "PROVISIONING" and has_hosts:
        return replace(pool, status="RUNNING", failure=None)
    return pool


def _new_lease(
    fleet: FleetSpec,
    set_name: str,
    pool: Pool,
    stored: PoolLease | None,
    nodes: Sequence[Node],
    now: float,
) -> PoolLease:
    spec = fleet.sets.get(set_name)
    # Adoption re-creates no node, so a pool of the right shape is taken as it is.
    as_it_is = spec and pool.name in spec.adopt and pool.live.shape == spec.shape
    new = recovery.found_without_lease(pool.name, set_name, nodes, fleet.limits, now)
    new = new.having(settings=settings_fingerprint(fleet, set_name) if as_it_is else None)
    return replace(new, origin=stored.origin, restored_at=stored.restored_at) if stored else new


def _with_facts(
    lease: PoolLease, set_name: str, pool: Pool, offer: Offer | None, ttl: Ttl, now: float
) -> PoolLease:
    """The Lease with the facts that jobs and grant passes need of the pool."""
    live = pool.live
    starts_cooling = (
        pool.running and lease.use.cooling == Cooling.NEW and not lease.use.cooling_until
    )
    if (lease.set, lease.parent, lease.is_shared) != (set_name, pool.parent, pool.is_shared):
        lease = replace(lease, set=set_name, parent=pool.parent, is_shared=pool.is_shared)
    return lease.having(
        incarnation=pool.incarnation or lease.facts.incarnation,
        zone=live.zones[0] if live.zones else lease.facts.zone,
        hosts=live.shape.hosts if live.shape else lease.facts.hosts,
        chips=live.shape.chips if live.shape and not pool.is_shared else lease.facts.chips,
        entry=offer.key if offer else lease.facts.entry,
        dormant=pool.running and live.capacity == "flex-start",
        cooling_until=now + ttl.default if starts_cooling else lease.use.cooling_until,
    )


def _outdated(
    fleet: FleetSpec,
    set_name: str,
    pool: Pool,
    lease: PoolLease,
    made: Applied,
    offer: Offer | None,
) -> tuple[Reason, ...]:
    """The differences from the set's spec that only a new pool can mend."""
    if offer is None:
        return (CapacityChanged(lease.facts.entry, fleet.offers(set_name)[0].key),)
    differences = label_reasons(fleet, set_name, pool.live.labels, made.labels)
    # The Lease says what its create asked for. One that was sent for a lost Lease can win instead.
    misshapen = pool.live.shape not in (None, fleet.sets[set_name].shape)
    if misshapen or made.settings != settings_fingerprint(fleet, set_name):
        body = single_node_body(pool.body) if pool.is_shared else pool.body
        differences = recreate_reasons(fleet, set_name, body) + differences
    return tuple(map(SettingChanged, differences))
