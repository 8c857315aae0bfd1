"""Recovering from a restore: the fences on the nodes say which holds the Leases have lost."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tpu_pools.model.snapshot import FleetTaint, Node
from tpu_pools.model.stored.hold import Hold
from tpu_pools.model.stored.pool_lease import Facts, PoolLease, Use
from tpu_pools.model.stored.writer import TIMEOUTS_PER_TURN
from tpu_pools.spec.fleet import Limits


def period(limits: Limits) -> float:
    """Long enough for a holder to show itself, and for a delete that was on its way to arrive."""
    return max(limits.lease_duration, TIMEOUTS_PER_TURN * limits.request_timeout)


def restored_at(leases: Iterable[PoolLease]) -> float:
    return max((lease.restored_at for lease in leases), default=0.0)


def recovering_until(leases: Iterable[PoolLease], limits: Limits, now: float) -> float | None:
    """While the fleet recovers, nothing is deleted or newly granted."""
    since = restored_at(leases)
    return since + period(limits) if since and now < since + period(limits) else None


def found_without_lease(
    pool: str, set_name: str, nodes: Sequence[Node], limits: Limits, now: float
) -> PoolLease:
    """It counts as held for a while, unless a fence names its holder."""
    wait = period(limits) if is_going(nodes) else limits.lease_duration
    return PoolLease(
        pool=pool,
        set=set_name,
        use=Use(hold=Hold(holder="", reprieve=now + wait)),
        parent=nodes[0].parent if nodes else None,
        facts=Facts(hosts=len(nodes)),
    )


def with_fenced_hold(lease: PoolLease, nodes: Sequence[Node], now: float) -> PoolLease:
    """A fence that is newer than all that the Lease knows of counts as the pool's hold."""
    fences = [node.fence for node in nodes if node.fence]
    if not fences or not lease.is_open or is_going(nodes):
        return lease
    newest = max(fences, key=lambda fence: fence.granted)
    if newest.granted <= lease.last_stamp:
        return lease
    hold = replace(newest, is_new=False, reprieve=now + newest.duration)
    lease = lease.having(hold=hold, may_return=False, cooling=None, cooling_until=None)
    return replace(lease, restored_at=now)


def is_going(nodes: Iterable[Node]) -> bool:
    return any(FleetTaint.RETURNING in node.taints for node in nodes)
