"""Joining one pool with its lease, nodes and pods."""

from collections.abc import Sequence
from dataclasses import replace

from tpu_pools.leasing import transitions
from tpu_pools.leasing.transitions import Ttl
from tpu_pools.model.pods import Pod
from tpu_pools.model.reasons import CapacityChanged, Reason, SettingChanged, Wording
from tpu_pools.model.snapshot import Node, Pool, is_ready, short_of_hosts
from tpu_pools.model.stored.backoff import Cause, Failure
from tpu_pools.model.stored.pool_lease import Cooling, PoolLease, State
from tpu_pools.model.stored.record import Record
from tpu_pools.model.views import PoolView
from tpu_pools.planner.adoption import index_of
from tpu_pools.spec.capacity import Offer
from tpu_pools.spec.drift import recreate_reasons, settings_fingerprint
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.live import budget_of
from tpu_pools.spec.names import pool_index


def listed_pool(
    record: Record,
    set_name: str,
    pool: Pool,
    stored: PoolLease | None,
    nodes: Sequence[Node],
    pods: Sequence[Pod],
    now: float,
    words: Wording,
) -> PoolView:
    fleet, ttl = record.spec, Ttl.of(record.last_spec(set_name))
    spec = fleet.sets.get(set_name)
    offer = next(filter(pool.live.fits, fleet.offers(set_name) if spec else ()), None)
    adopting = pool.set_in(fleet.fleet) is None

    # A pool without our labels is not the one whose delete an old lease of its name records.
    known = stored if stored and (stored.is_open or not adopting) else None
    lease = known or _new_lease(fleet, set_name, pool, stored, now)
    if lease.state == State.RETURNING:
        lease = transitions.undo_return(lease)
    if lease.awaited and not (pool.busy or lease.is_unreadable):
        lease = replace(lease, awaited=False)
    if lease.is_open:
        lease = _with_readiness(
            _describing(lease, set_name, pool, offer, ttl, now), pool, nodes, now
        )
        lease = transitions.observe(lease, pods, now, ttl)

    failure, patience = pool.failure, spec.replace_unready_after if spec else None
    if (
        patience
        and not failure
        and lease.unready_since is not None
        and now - lease.unready_since >= patience
    ):
        failure = Failure(
            Cause.UNREADY, words(replace(short_of_hosts(lease, nodes), over=patience))
        )
    if lease.is_open and bool(failure) != bool(lease.failure):
        # The first message stands: what the operation said is fuller than what the pool says later.
        lease = replace(lease, failure=str(failure) if failure else None)

    return PoolView(
        name=pool.name,
        pool=pool,
        stored=stored,
        lease=lease,
        offer=offer,
        index=index_of(fleet, set_name, pool),
        chips=pool.live.shape.chips if pool.live.shape else 0,
        budget=offer.budget if offer else budget_of(fleet, pool.live),
        nodes=nodes,
        pods=pods,
        ready=pool.running and is_ready(lease, nodes),
        failure=failure,
        outdated=_outdated(fleet, set_name, pool, lease, offer) if spec else (),
        adopting=adopting,
    )


def unanswered_create(fleet: FleetSpec, lease: PoolLease) -> PoolView:
    spec = fleet.sets.get(lease.set)
    offers = fleet.offers(lease.set) if spec else ()
    offer = next((offer for offer in offers if offer.key == lease.entry), None)
    # Sending it again with other settings could leave us unsure which of the two had landed.
    current = spec is not None and lease.settings == settings_fingerprint(fleet, lease.set)
    return PoolView(
        name=lease.pool,
        pool=None,
        stored=lease,
        lease=lease,
        offer=offer,
        index=pool_index(fleet.fleet, lease.set, lease.pool),
        chips=lease.chips,
        budget=offer.budget if offer else lease.budget,
        outdated=() if current and offer else (SettingChanged(None),),
    )


def _new_lease(
    fleet: FleetSpec, set_name: str, pool: Pool, stored: PoolLease | None, now: float
) -> PoolLease:
    spec = fleet.sets.get(set_name)
    # Adoption re-creates no node, so a pool of the right shape is taken as it is.
    as_it_is = spec and pool.name in spec.adopt and pool.live.shape == spec.shape
    return PoolLease(
        origin=stored.origin if stored else None,
        pool=pool.name,
        set=set_name,
        grace_until=now + fleet.limits.lease_duration,
        settings=settings_fingerprint(fleet, set_name) if as_it_is else None,
    )


def _describing(
    lease: PoolLease, set_name: str, pool: Pool, offer: Offer | None, ttl: Ttl, now: float
) -> PoolLease:
    """With what jobs need to know of the pool."""
    live = pool.live
    starts_cooling = pool.running and lease.cooling == Cooling.NEW and not lease.cooling_until
    return replace(
        lease,
        set=set_name,
        zone=live.zones[0] if live.zones else lease.zone,
        hosts=live.shape.hosts if live.shape else lease.hosts,
        entry=offer.key if offer else lease.entry,
        dormant=pool.running and live.capacity == "flex-start",
        cooling_until=now + ttl.default if starts_cooling else lease.cooling_until,
    )


def _with_readiness(lease: PoolLease, pool: Pool, nodes: Sequence[Node], now: float) -> PoolLease:
    short = pool.running and not is_ready(lease, nodes)
    if short != (lease.unready_since is not None):
        return replace(lease, unready_since=now if short else None)
    if lease.unready_since is None:
        return lease
    # Rounds can be days apart. If a host has changed since, this is a new spell.
    changes = (min(node.since, now) for node in nodes)
    return replace(lease, unready_since=max([lease.unready_since, *changes]))


def _outdated(
    fleet: FleetSpec, set_name: str, pool: Pool, lease: PoolLease, offer: Offer | None
) -> tuple[Reason, ...]:
    if offer is None:
        return (CapacityChanged(lease.entry, fleet.offers(set_name)[0].key),)
    if lease.settings == settings_fingerprint(fleet, set_name):
        return ()
    return tuple(map(SettingChanged, recreate_reasons(fleet, set_name, pool.body)))
