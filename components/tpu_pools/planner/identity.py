"""Whether a Lease is about the pool that now has its name.

Names are used again, and an order to delete one pool must mean nothing to the next.
"""

from collections.abc import Container, Sequence

from tpu_pools.leasing.recovery import has_return_taint
from tpu_pools.model.snapshot import FleetTaint, Node, Pool
from tpu_pools.model.stored.pool_lease import PoolLease, State


def is_for(lease: PoolLease, pool: Pool, nodes: Sequence[Node], unanswered: Container[str]) -> bool:
    """Whether the Lease is this pool's. `unanswered` names the pools with an unanswered call."""
    named = lease.facts.incarnation and pool.incarnation
    if named and lease.facts.incarnation != pool.incarnation:
        return False
    # A pool that is being created has no delete on its way. Such nodes are its predecessor's.
    is_returning = has_return_taint(nodes) and pool.status != "PROVISIONING"
    if lease.is_open and not lease.facts.incarnation and is_returning:
        return False  # The Lease is from before the pool's return began.
    if lease.phase.state != State.DELETING or named:
        return True
    never_came_up = pool.failure is not None and not (pool.incarnation or nodes)
    return never_came_up or _shows_its_delete(pool, nodes, unanswered)


def _shows_its_delete(pool: Pool, nodes: Sequence[Node], unanswered: Container[str]) -> bool:
    """Whether the pool shows that its delete has begun, for a Lease that names no incarnation."""
    tainted = bool(nodes) and all(FleetTaint.RETURNING in node.taints for node in nodes)
    return tainted or pool.status == "STOPPING" or pool.name in unanswered
