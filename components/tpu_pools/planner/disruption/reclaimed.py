"""Notices of preemption, for the allocator's victims.

Every round works them out afresh, so a notice lasts only for as long as its reason does.
"""

import math
from collections.abc import Iterator, Mapping

from tpu_pools.leasing.transitions import CLOCK_ERROR, holders_pods
from tpu_pools.model.asks import Assignment, Outcome, Status
from tpu_pools.model.plan import Disposition, Verdict
from tpu_pools.model.reasons import Reclaimed, VictimStuck
from tpu_pools.model.views import DeclaredSet, FleetView, PoolView
from tpu_pools.planner.disruption.proposal import Proposal
from tpu_pools.spec.fleet import Limits


def propose(
    fleet: FleetView, assignment: Assignment, verdicts: Mapping[str, Verdict]
) -> Iterator[Proposal]:
    sets = [it for it in fleet.declared.values() if it.spec.preemption and not fleet.outage]
    outcomes = assignment.outcomes.values() if sets else ()
    waiting = {it.ask.owner: it for it in outcomes if it.status < Status.OUT and not it.is_ready}
    for set_view in sets:
        assert set_view.spec.preemption
        deadline = math.ceil(fleet.now + set_view.spec.preemption.grace + CLOCK_ERROR)
        for view in set_view.pools:
            notice, winner = view.lease.phase.notice, assignment.victims.get(view.name)
            claimant = winner.owner if winner else None
            if (
                notice
                and not winner
                and _notice_stands(fleet, set_view, view, waiting.get(notice.claimant))
            ):
                claimant = notice.claimant
            # One that is being forced out needs no notice.
            disposition = verdicts.get(view.name, Verdict()).disposition
            if claimant and disposition is not Disposition.DELETE:
                reason = Reclaimed(claimant, notice.deadline if notice else deadline)
                yield Proposal(view, reason, disposition=Disposition.RETAIN)


def _notice_stands(
    fleet: FleetView, set_view: DeclaredSet, view: PoolView, claimant: Outcome | None
) -> bool:
    """Whether a notice stands with no winner: pods are slow to go, or an entry may fail again."""
    notice, terms = view.lease.phase.notice, set_view.spec.preemption
    if not (claimant and notice and terms):
        return False
    if not view.lease.holder and notice.served:
        return bool(holders_pods(view.lease, view.pods))
    failures = (it for it in fleet.notes.failures if it.retry_at > notice.deadline - terms.grace)
    failing = {(it.set, it.entry) for it in failures}
    coming = (it for it in claimant.slices if it.ready_at is None and not it.occupant)
    may_fail_again = any((it.bucket.set, it.bucket.entry) in failing for it in coming)
    return view.lease.is_held and claimant.status is Status.WHOLE and may_fail_again


def stuck_at(view: PoolView, limits: Limits) -> float:
    """When a victim's pods should have gone, so that another victim is chosen."""
    notice = view.lease.phase.notice
    ends = (pod.ends or 0.0 for pod in view.pods if pod.is_running)
    return max(notice.deadline if notice else 0.0, view.lease.use.ended, *ends) + limits.retry_after


def stuck(view: PoolView, limits: Limits, now: float) -> VictimStuck | None:
    notice = view.lease.phase.notice
    if notice and notice.served and (pods := holders_pods(view.lease, view.pods)):
        return VictimStuck(view.name, pods[0].name) if now >= stuck_at(view, limits) else None
    return None
