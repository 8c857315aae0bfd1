"""The fence: a label and a taint that keep a holder's nodes to its own pods."""

from collections.abc import Container, Iterable, Sequence

from tpu_pools.leasing.transitions import holders_pods
from tpu_pools.model.pods import Pod
from tpu_pools.model.snapshot import Node
from tpu_pools.model.stored.hold import Hold
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.spec.names import HOLDER_LABEL, fence_id


def wanted(
    lease: PoolLease, nodes: Iterable[Node], pods: Sequence[Pod], waiting: Container[str]
) -> Hold | None:
    """Whom the pool is to be fenced for. `waiting` has the waiters for its set."""
    use, notice = lease.use, lease.phase.notice
    if use.hold and use.hold.holder:
        return None if use.hold.inherited else use.hold
    if not lease.is_open:
        return None
    # It passes straight from a victim to the winner, whose grant follows when the pods have gone.
    claimants = [node.fence.holder for node in nodes if node.fence and not node.fence.granted]
    for claimant in [notice.claimant] if notice else claimants:
        if claimant in waiting:
            return Hold(holder=claimant)
    # A holder that is only cut off keeps it for its pods.
    is_running = use.may_return and holders_pods(lease, pods)
    return use.former if is_running and use.former and not use.former.inherited else None


def marks(fence: Hold | None) -> tuple[str | None, str | None]:
    """The values of the label and of the taint."""
    label = fence_id(fence.holder) if fence else None
    return label, label if fence and fence.taints else None


def is_up(node: Node, fence: Hold | None) -> bool:
    copies = ((it.granted, it.duration) if it else None for it in (node.fence, fence))
    return (node.fence_label, node.fence_taint) == marks(fence) and next(copies) == next(copies)


def strangers(holder: str, pods: Iterable[Pod]) -> list[Pod]:
    """Those that have not finished, and do not tolerate the holder's fence."""
    taint = HOLDER_LABEL, fence_id(holder), "NoSchedule"
    return [pod for pod in pods if pod.finished is None and not pod.tolerates(*taint)]


def trespassers(lease: PoolLease, pods: Iterable[Pod]) -> list[Pod]:
    """Those of the pods that the pool's fence keeps off, or should have."""
    hold = lease.use.hold
    return strangers(hold.holder, pods) if hold and hold.holder and hold.taints else []
