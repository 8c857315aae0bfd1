"""The one check on the way to a delete, or to the end of a lease that its holder still wants.

Only this module makes a verdict, and only this module puts a lease into `deleting`, which has to be
stored before the call is sent.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

from tpu_pools.leasing import transitions
from tpu_pools.model import reasons
from tpu_pools.model.plan import Disposition, Verdict
from tpu_pools.model.reasons import Reason, Wording
from tpu_pools.model.stored.backoff import delete_entry, evict_entry, taint_entry
from tpu_pools.model.stored.freeze import Write
from tpu_pools.model.stored.journal import DELETING, EVICTED, PREEMPTED
from tpu_pools.model.stored.pool_lease import Cooling, PoolLease, State
from tpu_pools.model.views import FleetView, PoolView
from tpu_pools.planner.disruption.proposal import Proposal


def guard(
    fleet: FleetView, proposals: Iterable[Proposal], force: Collection[str]
) -> dict[str, Verdict]:
    """A verdict on each proposal, by pool. `force` names the unprotected sets and pools."""
    return {proposal.view.name: _verdict(fleet, proposal, force) for proposal in proposals}


def is_protected(view: PoolView, reason: Reason, force: Collection[str]) -> bool:
    """Whether the pool's job, or the TTL after it, outranks this reason to delete it."""
    if view.deleting or _is_forced(view, force):
        return False
    if view.in_use:
        return True
    if view.lease.use.cooling == Cooling.RELEASED:
        return not reason.is_urgent
    return view.lease.use.cooling == Cooling.NEW and reason.honours_new


def start_delete(
    lease: PoolLease, verdict: Verdict, why: str, now: float, note: str | None = None
) -> PoolLease:
    """Put the Lease into `deleting`. From here on it has no holder, and never opens again."""
    assert verdict.disposition is Disposition.DELETE
    if lease.phase.state != State.DELETING:
        lease = transitions.end(lease, EVICTED, now, now, transitions.Ttl(0, 0), why)
        lease = lease.having(pod=None, cooling=None, cooling_until=None)
    lease = lease.having(state=State.DELETING, reason=why, forced=verdict.forced)
    return lease.calling(DELETING, now, ": ".join(filter(None, [why, note])))


def preempt(lease: PoolLease, verdict: Verdict, now: float, ttl: transitions.Ttl) -> PoolLease:
    """End the hold, and the holder's right to come back. The pool stays."""
    assert verdict.evicts
    notice = lease.phase.notice
    assert notice
    ended = transitions.end(lease, PREEMPTED, now, now, ttl, f"for {notice.claimant}")
    if not (lease.holder or notice.served):  # Only pods hold it, so their job ends now.
        ended = ended.having(ended=now, cooling=Cooling.RELEASED)
    return ended.having(notice=replace(notice, served=True))


def force_replacement(
    lease: PoolLease, incarnation: str | None, words: Wording, now: float, note: str | None
) -> PoolLease:
    """An operator's `replace --force`. It is stored at once, so that any round can finish it."""
    reason = reasons.ReplaceOrdered(forced=True)
    lease = lease.having(incarnation=incarnation or None)
    verdict = Verdict(Disposition.DELETE, reason, forced=True)
    return start_delete(lease, verdict, words(reason), now, note)


def _verdict(fleet: FleetView, proposal: Proposal, force: Collection[str]) -> Verdict:
    view, reason = proposal.view, proposal.reason
    if view.adopting or proposal.waits:
        return Verdict(Disposition.KEEP, reason, waits=proposal.waits)
    if proposal.disposition is not Disposition.ABANDON and (pause := _pause(fleet, view, reason)):
        return Verdict(Disposition.KEEP, reason, waits=pause)
    is_optional = proposal.disposition is not Disposition.ABANDON and not _is_forced(view, force)
    if fleet.recovering and is_optional and view.pool and not view.deleting:
        return Verdict(Disposition.KEEP, reason, waits=fleet.recovering)
    set_view, pod = fleet.declared.get(view.lease.set), view.lease.use.pod
    is_overdue = set_view is not None and fleet.now >= set_view.drain_at(view)
    is_reclaimed = isinstance(reason, reasons.Reclaimed) and _has_had_notice(fleet, view)
    if is_reclaimed or (is_overdue and proposal.evicts and pod and not _is_forced(view, force)):
        backoff = fleet.backoffs(view.lease.set).get(evict_entry(view.name))
        refused = reasons.EvictionRefused(view.name, backoff) if backoff else None
        return Verdict(Disposition.RETAIN, reason, evicts=True, obstacle=refused)
    if proposal.disposition is not Disposition.DELETE:
        return Verdict(proposal.disposition, reason)
    if is_protected(view, reason, force) and not (is_overdue and pod is None):
        return Verdict(Disposition.RETAIN, reason)
    if view.deleting and view.lease.phase.reason:
        reason = reasons.Deleting(view.lease.phase.reason)
    forced = _is_forced(view, force)
    obstacle = _obstacle(fleet, view, forced or view.lease.orders.forced)
    return Verdict(Disposition.DELETE, reason, forced=forced, obstacle=obstacle)


def _has_had_notice(fleet: FleetView, view: PoolView) -> bool:
    notice, allowed = view.lease.phase.notice, fleet.declared[view.lease.set].spec.preemption
    return bool(allowed and notice and fleet.now >= notice.deadline)


def _pause(fleet: FleetView, view: PoolView, reason: Reason) -> Reason | None:
    """What keeps a pool in service, even against force. Nothing stops a delete under way."""
    if view.pool is None or view.deleting:
        return None
    if frozen := fleet.frozen(view.lease.set, Write.DELETES):
        return frozen
    if reason.is_optional:
        return fleet.outage
    if reason.follows_demand and (damage := fleet.snapshot.pins.damage):
        return reasons.Damaged(damage)  # A floor may have kept it.
    return None


def _is_forced(view: PoolView, force: Collection[str]) -> bool:
    return any(it in force for it in (view.name, view.lease.node_pool, view.lease.set))


def _obstacle(fleet: FleetView, view: PoolView, forced: bool) -> Reason | None:
    """Why a delete that has been decided cannot be sent for now."""
    if view.pool is None or view.stopping:
        return None
    if frozen := fleet.frozen(view.lease.set, Write.DELETES):
        return frozen
    backoffs = fleet.backoffs(view.lease.set)
    if backoff := backoffs.get(delete_entry(view.name)):
        return reasons.DeleteFailed(backoff)
    if not forced and (backoff := backoffs.get(taint_entry(view.name))):
        return reasons.TaintRefused(backoff)
    # If a delete was turned away at first, a node and a pod may have appeared since.
    pod = next((pod for pod in view.pods if pod.finished is None), None)
    return reasons.PodLanded(pod.name) if pod and not forced else None
