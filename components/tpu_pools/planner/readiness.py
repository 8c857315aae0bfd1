"""Pools that are short of hosts: which have been so for too long, and whether that is an outage.

A slice that is given back may never be had again. So when many are unready together, which says
more of the network or the control plane than of them, none counts as overdue.
"""

from collections.abc import Collection
from dataclasses import replace

from tpu_pools.model.reasons import Outage, Unready, Wording
from tpu_pools.model.snapshot import short_of_hosts
from tpu_pools.model.stored.backoff import Cause, Failure
from tpu_pools.model.views import PoolView
from tpu_pools.spec.fleet import FleetSpec

_OUTAGE_SHARE, _OUTAGE_POOLS = 1 / 5, 2
_TIME_TO_JOIN = 60.0
"""A new pool's nodes may take this long to register and to offer their chips."""


def outage(fleet: FleetSpec, pools: Collection[PoolView], now: float) -> Outage | None:
    running = [view for view in pools if view.running and not view.deleting]
    unready = sum(
        _is_down(fleet, view, now) or not all(node.ready for node in view.nodes)
        for view in running
        if not (view.ready or _is_preempted(view))
    )
    is_outage = unready > _OUTAGE_POOLS and unready > _OUTAGE_SHARE * len(running)
    return Outage(unready, len(running)) if is_outage else None


def _is_down(fleet: FleetSpec, view: PoolView, now: float) -> bool:
    if view.ready or view.pool is None or not view.running:
        return False
    return now >= (down_at(fleet, view) or 0)


def down_at(fleet: FleetSpec, view: PoolView) -> float | None:
    since = view.lease.unready_since
    return None if since is None else since + min(_TIME_TO_JOIN, patience(fleet, view) or 0)


def patience(fleet: FleetSpec, view: PoolView) -> float | None:
    spec = fleet.sets.get(view.lease.set)
    return spec.patience(view.pool.live.capacity) if spec and view.pool else None


def overdue_at(fleet: FleetSpec, view: PoolView, calm_since: float | None) -> float | None:
    """Time in an outage does not count, or its last pools to recover would be replaced at once."""
    since = view.lease.unready_since
    if since is None or (limit := patience(fleet, view)) is None:
        return None
    if _is_preempted(view):
        return since + limit
    return None if calm_since is None else max(since, calm_since) + limit


def judged(
    fleet: FleetSpec, view: PoolView, calm_since: float | None, now: float, words: Wording
) -> PoolView:
    """A preempted pool has failed, so its set falls back. Any other is replaced in its turn."""
    lease, failure, overdue = view.lease, view.failure, None
    if not failure and (due := overdue_at(fleet, view, calm_since)) is not None and now >= due:
        short = replace(short_of_hosts(lease, view.nodes), over=patience(fleet, view))
        if _is_preempted(view):
            failure = Failure(Cause.UNREADY, words(short))
        else:
            overdue = Unready(short)
    if lease.is_open and bool(failure) != bool(lease.failure):
        # The first message stands: what the operation said is fuller than what the pool says later.
        lease = replace(lease, failure=str(failure) if failure else None)
    if view.ready and lease is view.lease:
        return view
    down = _is_down(fleet, view, now)
    return replace(view, lease=lease, failure=failure, down=down, overdue=overdue)


def _is_preempted(view: PoolView) -> bool:
    spot = view.pool is not None and view.pool.live.capacity == "spot"
    return spot and len(view.nodes) < view.lease.hosts
