"""Recovering from a restore: the fences on the nodes say which holds the Leases have lost."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tpu_pools.model.snapshot import FleetTaint, Node
from tpu_pools.model.stored.hold import Hold
from tpu_pools.model.stored.pool_lease import Facts, PoolLease, Use
from tpu_pools.model.stored.writer import TIMEOUTS_PER_TURN
from tpu_pools.spec.fleet import Limits


def period(limits: Limits) -> float:
    """How long a recovery lasts: time for holders to reappear, and for a sent delete to land."""
    return max(limits.lease_duration, TIMEOUTS_PER_TURN * limits.request_timeout)


def restored_at(leases: Iterable[PoolLease]) -> float:
    return max((lease.restored_at for lease in leases), default=0.0)


def recovering_until(leases: Iterable[PoolLease], limits: Limits, now: float) -> float | None:
    """When the recovery ends, if one is running. Until then nothing is deleted or newly granted."""
    since = restored_at(leases)
    return since + period(limits) if since and now < since + period(limits) else None


def found_without_lease(
    pool: str, set_name: str, nodes: Sequence[Node], limits: Limits, now: float
) -> PoolLease:
    """A new Lease for a pool that has none. An unknown holder keeps it for a while."""
    wait = period(limits) if has_return_taint(nodes) else limits.lease_duration
    return PoolLease(
        pool=pool,
        set=set_name,
        use=Use(hold=Hold(holder="", reprieve=now + wait)),
        parent=nodes[0].parent if nodes else None,
        facts=Facts(hosts=len(nodes)),
    )


def with_fenced_hold(lease: PoolLease, nodes: Sequence[Node], now: float) -> PoolLease:
    """The Lease with its fence's hold restored, if that is newer than all its own entries.

    If the nodes have gone too, the hold is lost. Only its ask is left, which a job could forge.
    """
    fences = [node.fence for node in nodes if node.fence]
    if not fences or not lease.is_open or has_return_taint(nodes):
        return lease
    newest = max(fences, key=lambda fence: fence.granted)
    if newest.granted <= lease.last_stamp:
        return lease
    hold = replace(newest, is_new=False, reprieve=now + newest.duration)
    lease = lease.having(hold=hold, may_return=False, cooling=None, cooling_until=None)
    return replace(lease, restored_at=now)


def has_return_taint(nodes: Iterable[Node]) -> bool:
    """Whether any of the nodes has the taint of a return."""
    return any(FleetTaint.RETURNING in node.taints for node in nodes)
