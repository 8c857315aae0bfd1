"""Pools that are short of hosts: which have been so for too long, and whether that is an outage.

A slice that is given back may never be had again. So when many are unready together, which says
more of the network or the control plane than of them, none counts as overdue.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from tpu_pools.model.pods import STARTUP_TAINTS, Pod
from tpu_pools.model.reasons import NeverJoined, NoNodes, Outage, Unready, Wording
from tpu_pools.model.snapshot import Node, Pool, is_ready, short_of_hosts
from tpu_pools.model.stored.backoff import Cause, Failure
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.views import PoolView
from tpu_pools.planner.pending.fit import host_of
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.labels import GKE_TAINT_KEYS
from tpu_pools.spec.names import POOL_LABEL

_OUTAGE_SHARE, _OUTAGE_POOLS = 1 / 5, 2
_TIME_TO_BOOT = 600.0
_TIME_TO_JOIN = 60.0
"""How long a new pool's nodes may take to register and turn Ready."""
TIME_TO_START = 900.0
"""How long Ready nodes may take to offer chips and admit pods, as in the cluster autoscaler."""


def with_readiness(lease: PoolLease, pool: Pool, nodes: Sequence[Node], now: float) -> PoolLease:
    """The Lease with the times at which the pool became ready, open to pods, or short of hosts."""
    if pool.running and 0 < lease.facts.hosts <= sum(node.ready for node in nodes):
        lives_on = None if lease.facts.preempted else lease.facts.ready_at
        return lease.having(
            ready_at=lives_on or min(max(node.since for node in nodes), now) or now,
            open_at=None if _has_startup_taint(pool, nodes) else lease.facts.open_at or now,
            unready_since=None,
            preempted=False,
        )
    since = None
    # The clock stands at zero while GKE is at work on the pool, as it is in a repair.
    if pool.status == "RUNNING" and not is_ready(lease, nodes):
        # Rounds can be days apart. If a host has changed since, this is a new spell.
        since = max([lease.facts.unready_since or now, *(min(node.since, now) for node in nodes)])
    taken = bool(lease.facts.ready_at) and pool.running and _lacks_spot_hosts(pool, lease, nodes)
    return lease.having(open_at=None, unready_since=since, preempted=lease.facts.preempted or taken)


def _has_startup_taint(pool: Pool, nodes: Sequence[Node]) -> bool:
    """Whether a node has a taint that an agent such as Cilium may lift: any undeclared one."""
    lasting = {it.key for it in pool.live.taints if not it.key.startswith(STARTUP_TAINTS)}
    return any(
        taint["key"] not in (*lasting, *GKE_TAINT_KEYS) and taint["effect"] != "PreferNoSchedule"
        for node in nodes
        for taint in node.other_taints
    )


def outage(fleet: FleetSpec, pools: Collection[PoolView], now: float) -> Outage | None:
    if sum(not view.ready for view in pools) <= _OUTAGE_POOLS:
        return None
    running = [view for view in pools if view.running and not view.deleting]
    unready = sum(
        _is_down(fleet, view, now) or not all(it.ready or it.starting for it in view.nodes)
        for view in running
        if not (view.ready or _is_preempted(view) or _has_yet_to_join(view))
    )
    is_outage = unready > _OUTAGE_POOLS and unready > _OUTAGE_SHARE * len(running)
    return Outage(unready, len(running)) if is_outage else None


def _is_down(fleet: FleetSpec, view: PoolView, now: float) -> bool:
    if view.ready or view.pool is None or not view.running:
        return False
    return now >= (down_at(fleet, view) or 0)


def down_at(fleet: FleetSpec, view: PoolView) -> float | None:
    """When an unready pool counts as down. Only one never ready or granted gets time to start."""
    lease = view.lease
    if lease.facts.unready_since is None or lease.facts.ready_at or lease.holder:
        return lease.facts.unready_since
    joined = sum(node.ready or node.starting for node in view.nodes) >= lease.facts.hosts
    # GKE calls a pool running once its nodes have joined, and Compute a VM as soon as it boots.
    allowed = TIME_TO_START if joined or lease.parent else _TIME_TO_JOIN
    return lease.facts.unready_since + min(allowed, _replace_after(fleet, view) or 0)


def _replace_after(fleet: FleetSpec, view: PoolView) -> float | None:
    spec = fleet.sets.get(view.lease.set)
    return spec.unready_limit(view.pool.live.capacity) if spec and view.pool else None


def late_at(view: PoolView) -> float | None:
    """When the `maxWait` of the pool's capacity entry runs out."""
    since, offer = view.lease.facts.waiting_since, view.offer
    return since + offer.max_wait if since and offer and view.awaits_nodes else None


def with_pod_wait(fleet: FleetSpec, view: PoolView, pending: Sequence[Pod]) -> PoolView:
    """Limit a flex-start pool's wait to its pods', since rounds can be days apart."""
    if not (view.offer and view.lease.facts.dormant and (since := view.lease.facts.waiting_since)):
        return view
    host = host_of(fleet, view)
    own = (it for it in pending if view.name in it.selected(POOL_LABEL) or not host.misfit(it))
    oldest = min((pod.started for pod in own), default=None)
    since = None if oldest is None else max(since, oldest)
    return replace(view, lease=view.lease.having(waiting_since=since))


def no_nodes(view: PoolView, now: float) -> NoNodes | None:
    late = now >= (late_at(view) or math.inf)
    return NoNodes(view.name, view.offer.max_wait) if view.offer and late else None


def overdue_at(fleet: FleetSpec, view: PoolView, calm_since: float | None) -> float | None:
    """When an unready pool is due for replacement.

    Time in an outage does not count, or the last pools to recover would be replaced at once.
    """
    since = view.lease.facts.unready_since
    if since is None or (limit := _replace_after(fleet, view)) is None:
        return None
    if _is_preempted(view):
        return since + limit
    return None if calm_since is None else max(since, calm_since) + limit


def with_health(
    fleet: FleetSpec, view: PoolView, calm_since: float | None, now: float, words: Wording
) -> PoolView:
    """The view with whether the pool is down, overdue or failed.

    A pool that stays preempted, or never gets its nodes, has failed, so its set falls back. Any
    other that stays unready is overdue, and is replaced in its turn.
    """
    lease, failure, overdue = view.lease, view.failure, None
    if not failure and (late := no_nodes(view, now)) and len(fleet.offers(lease.set)) > 1:
        failure = Failure(Cause.STOCKOUT, words(late))
    if not failure and (due := overdue_at(fleet, view, calm_since)) is not None and now >= due:
        short = replace(short_of_hosts(lease, view.nodes), over=_replace_after(fleet, view))
        if _is_preempted(view):
            failure = Failure(Cause.UNREADY, words(short))
        else:
            overdue = Unready(short)
    down, is_unread = _is_down(fleet, view, now), view.pool and view.pool.unread
    if not failure and down and _has_yet_to_join(view) and not is_unread:
        failure, overdue = Failure(Cause.UNREADY, words(NeverJoined(view.name))), None
    if lease.is_open and bool(failure) != bool(lease.facts.failure):
        # The first message stands: what the operation said is fuller than what the pool says later.
        lease = lease.having(failure=str(failure) if failure else None)
    if view.ready and not failure and lease is view.lease:
        return view
    view = replace(view, lease=lease, failure=failure, down=down, overdue=overdue)
    if view.pool is None or not _has_yet_to_join(view) or view.deleting:
        return view
    # A pod could land on it before a taint does, so it is not deleted while it is about to join.
    is_due = now < (lease.facts.waiting_since or lease.last_stamp or now) + _TIME_TO_BOOT
    status = "PROVISIONING" if view.running and not (down or failure) else view.status
    is_coming = status == "PROVISIONING" and is_due and not failure
    return replace(view, status=status, pool=replace(view.pool, busy=is_coming))


def _has_yet_to_join(view: PoolView) -> bool:
    """Whether it is a shared pool's VM that never had a node. Other creates wait for theirs."""
    lease = view.lease
    return lease.parent is not None and not (view.nodes or lease.facts.ready_at or lease.holder)


def _is_preempted(view: PoolView) -> bool:
    return view.pool is not None and _lacks_spot_hosts(view.pool, view.lease, view.nodes)


def _lacks_spot_hosts(pool: Pool, lease: PoolLease, nodes: Sequence[Node]) -> bool:
    return pool.live.capacity == "spot" and len(nodes) < lease.facts.hosts
