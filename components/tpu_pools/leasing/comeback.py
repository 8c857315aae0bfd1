"""A holder's way back to its pools: after its Lease was deleted or rolled back, and after expiry.

`renewed` only ever rises, and outlasts a release, an expiry and a forced delete. So a Lease with an
earlier one than the holder last wrote has lost that write, and has taken nothing away.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tpu_pools.model.pods import Pod
from tpu_pools.model.snapshot import FleetTaint, Node
from tpu_pools.model.stored.pool_lease import PoolLease, State


def follows(mine: PoolLease, found: PoolLease, now: float) -> bool:
    """Whether `found` is the Lease that the holder last wrote, or a later state of it."""
    return found.renewed >= mine.renewed and not found.is_in_grace(now)


def restored(
    mine: PoolLease,
    found: PoolLease | None,
    known: Iterable[Node],
    nodes: Sequence[Node],
    now: float,
) -> PoolLease | None:
    """What a holder puts in place of a Lease that does not follow its own. None if it may not.

    `known` are the pool's nodes as the holder last saw them, and `nodes` are those of now.
    """
    if now >= mine.expires:
        return None  # Another may have had the pool since, and its Lease has gone too.
    same_nodes = not {node.uid for node in known}.isdisjoint(n.uid for n in nodes if n.fleet)
    going = any(FleetTaint.RETURNING in node.taints for node in nodes)
    if found is None:
        allowed = same_nodes and not going
    elif found.is_unreadable or _has_moved_on(mine, found):
        allowed = False
    else:
        same_pool = mine.incarnation is not None and found.incarnation == mine.incarnation
        if found.state == State.DELETING:
            allowed = same_nodes and not going and (found.is_restored_order or not same_pool)
        else:
            allowed = same_nodes or same_pool or found.holder == mine.holder
    origin = found.origin if found else None
    return replace(mine, origin=origin, grace_until=None) if allowed else None


def _has_moved_on(mine: PoolLease, found: PoolLease) -> bool:
    if found.holder == mine.holder:
        return False
    since = mine.hold.since if mine.hold and found.holder else mine.renewed
    return found.renewed >= since and (found.holder is not None or found.expired_holder is None)


def can_regain(lease: PoolLease, holder: str, pods: Iterable[Pod], now: float) -> bool:
    """Whether the holder's lease has expired, and nobody else has had the pool since.

    Pods do not say whose they are. One that started before the expiry is the holder's.
    """
    if lease.expired_holder != holder or not lease.is_open or lease.is_in_grace(now):
        return False
    started = [pod.started for pod in pods if pod.finished is None]
    return not started or min(started) <= lease.expires
