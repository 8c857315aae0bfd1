"""The fence: a label and a taint that keep a holder's nodes to its own pods."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tpu_pools.leasing.transitions import holders_pods
from tpu_pools.model.pods import Pod
from tpu_pools.model.snapshot import FleetTaint, Node
from tpu_pools.model.stored.hold import Hold
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.spec.names import HOLDER_LABEL, fence_id


def wanted(lease: PoolLease, pods: Sequence[Pod], waiter: str | None) -> Hold | None:
    """The hold that the pool should be fenced for. `waiter` is the job it is set aside for."""
    use = lease.use
    if use.hold and use.hold.holder:
        return None if use.hold.inherited else use.hold
    if not lease.is_open:
        return None
    if waiter:  # This also passes the fence from a victim to the winner, with no gap.
        return Hold(holder=waiter)
    # An expired holder may only be cut off, so its fence stays while its pods run.
    is_running = use.may_return and holders_pods(lease, pods)
    return use.former if is_running and use.former and not use.former.inherited else None


def marks(fence: Hold | None) -> tuple[str | None, str | None]:
    """The values of the fence's label and taint.

    A pool that is only set aside has no label. The waiter's pods would land on it, and two gangs
    that had each started in part could wait for each other for ever.
    """
    value = fence_id(fence.holder) if fence else None
    return value if fence and fence.granted else None, value if fence and fence.taints else None


def opened(node: Node, fence: Hold | None) -> Node:
    """A granted node without its `closed` taint, so that the job need not wait for a round."""
    is_granted = fence is not None and fence.granted
    return replace(node, taints=node.taints - {FleetTaint.CLOSED}) if is_granted else node


def is_up(node: Node, fence: Hold | None) -> bool:
    """Whether the node has this fence's label, taint and copy of the hold."""
    found, due = ((it.granted, it.duration) if it else None for it in (node.fence, fence))
    return (node.fence_label, node.fence_taint) == marks(fence) and found == due


def foreign_pods(holder: str, pods: Iterable[Pod]) -> list[Pod]:
    """The unfinished pods that do not tolerate the holder's fence."""
    taint = HOLDER_LABEL, fence_id(holder), "NoSchedule"
    return [pod for pod in pods if pod.finished is None and not pod.tolerates(*taint)]


def foreign_pods_on(lease: PoolLease, pods: Iterable[Pod]) -> list[Pod]:
    """The foreign pods on a leased pool. There are none if its fence has no taint."""
    hold = lease.use.hold
    return foreign_pods(hold.holder, pods) if hold and hold.holder and hold.taints else []
