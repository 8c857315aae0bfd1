"""How one pool stands: its phase, whether it bills, and what its operator should know."""

from tpu_pools.model.plan import Disposition, PoolPlan
from tpu_pools.model.reasons import Drained, Outdated, Reclaimed
from tpu_pools.model.views import PoolView
from tpu_pools.report.phrases import delete_reason, holding
from tpu_pools.report.reasons import words
from tpu_pools.spec.names import is_relayed

RUNNING = ("ready", "degraded")


def is_billed(view: PoolView) -> bool:
    """Whether the pool runs and has a Ready node. An empty flex-start pool costs nothing."""
    return phase_of(view) in RUNNING and any(node.ready for node in view.nodes)


def phase_of(view: PoolView) -> str:
    if view.deleting:
        return "deleting"
    if view.failure or view.overdue:
        return "failed"
    if view.creating:
        return "creating"
    return "ready" if view.ready else "degraded"


def reason_and_next_step(pool: PoolPlan, now: float) -> tuple[str | None, str | None]:
    view, lease, why = pool.view, pool.view.lease, delete_reason(pool)
    if pool.disposition is Disposition.RETAIN:
        reason = f"{holding(pool, now)}, and wanted back: {why}"
        if isinstance(pool.reason, Reclaimed):
            return reason, "a round ends its lease then, and evicts its pods"
        if pool.verdict.evicts:
            return reason, "drainAfter has passed, so rounds evict its pods"
        if lease.holder and is_relayed(lease.holder):
            return reason, "wait for its job, or end that in Kubernetes"
        if lease.holder:
            return reason, "wait for its holder, or end the lease with `tpu-pools lease release`"
        if lease.is_held:
            return reason, f"wait for its job, or evict it: `tpu-pools replace {view.name} --force`"
        if pool.reason and pool.reason.follows_demand:
            return f"{holding(pool, now)}; the next job may take it", None
        return reason, "it goes in the first round after that"
    if pool.verdict.obstacle:
        return words(pool.verdict.obstacle), "clear that, then run `tpu-pools reconcile`"
    if pool.disposition is not Disposition.KEEP:
        return why, None if view.stopping else "the next rounds see to it: `tpu-pools reconcile`"
    if view.adopting:
        return "it is named in `adopt`", "run `pulumi up`"
    if lease.orders.drained:
        why = words(lease.why_no_work or Drained())
        return why, f"`tpu-pools replace {view.name}`, or `drain --undo`"
    if pool.reason and not isinstance(pool.reason, Outdated):
        return f"it stays for now: {why}", None
    if view.running and not view.ready:
        return _why_unready(view)
    if view.pool and (said := view.pool.body.get("status")) != view.pool.status:
        return f"GKE says {said}, but all its hosts are there", "if jobs fail, `tpu-pools replace`"
    return (f"outdated: {why}", None) if pool.reason else (None, None)


def _why_unready(view: PoolView) -> tuple[str, str]:
    if view.pool and view.pool.busy:
        return "GKE is at work on it, as in a repair", "wait for GKE"
    maintenance = any(node.maintenance for node in view.nodes)
    why = "it is under GKE's maintenance" if maintenance else "some hosts are not Ready"
    return why, "wait for replaceUnreadyAfter, or `tpu-pools replace`"
