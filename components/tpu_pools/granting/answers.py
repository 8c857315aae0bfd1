"""Each ask's answer: what its holder has, what it has lost, and why it waits."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tpu_pools.granting.waiting import WaitExplainer
from tpu_pools.leasing import fences, holds
from tpu_pools.model import reasons
from tpu_pools.model.asks import Assignment, Outcome
from tpu_pools.model.reasons import Reason, Wording
from tpu_pools.model.snapshot import Node, Snapshot, is_ready
from tpu_pools.model.stored.answer import Answer, HeldSlice, Loss, LossKind, WaitReason
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.journal import PREEMPTED
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.views import DeclaredSet, FleetView
from tpu_pools.planner.bounds import limits_on
from tpu_pools.spec.names import by_number
from tpu_pools.spec.values import clipped


@dataclass(frozen=True, slots=True)
class AskUpdate:
    """A write or a removal of an ask, to be made only if these pools' writes succeed."""

    ask: AskLease
    pools: Sequence[str] = ()
    removes: bool = False


@dataclass
class Answers:
    """Works out answers from the fleet as a pass's grants leave it."""

    snapshot: Snapshot
    leases: Mapping[str, PoolLease]
    nodes: Mapping[str, Sequence[Node]]
    view: Callable[[], FleetView]
    assignment: Assignment
    words: Wording
    swapped: Mapping[str, str]
    """The pools that their holders lose to a foreign pod, with the reason."""
    refused: Mapping[str, str]
    """The pools whose nodes could not be fenced, with the error."""

    def reply(self, ask: AskLease) -> AskUpdate | None:
        """The update of the ask, or None if its answer stands."""
        own = self._own.get((ask.set, ask.holder), [])
        if self.snapshot.record and self.snapshot.record.abandons(ask.set):
            # Its pools are losing their fences, so no job is told of a new one.
            own = [lease for lease in own if lease.pool in (ask.kept or ())]
        outcome = self.assignment.of_job(ask.set, ask.holder)
        if ask.waiter and self._has_discrepancy(ask, own):
            return None
        if ask.waiter:
            answer, entering = self._to_holder(ask, own, outcome)
        else:
            spared = sum(not lease.phase.notice for lease in own)
            slices = granted(outcome, self.leases, self.nodes) if outcome else 0
            answer, entering = Answer(serial=ask.serial, granted=slices), []
            answer = replace(answer, spared=spared if spared < len(own) else None)
        if ask.is_open and not answer.served and self._is_removed(ask.set):
            ask = replace(ask, cancelled=self.words(reasons.SetGone(ask.set)))
        elif outcome and outcome.set != ask.set and not own:
            ask = replace(ask, set=outcome.set)
        elif not entering and ask.answer and ask.answer.is_like(answer):
            return None
        return AskUpdate(ask.answered(answer, self.snapshot.now), entering)

    @cached_property
    def _own(self) -> Mapping[tuple[str, str], list[PoolLease]]:
        return holds.by_holder(self.leases.values())

    @cached_property
    def _waiting(self) -> WaitExplainer:
        fleet = self.view()

        def obstacles(declared: DeclaredSet) -> list[Reason]:
            noted = map(reasons.noted, fleet.notes.obstacles.get(declared.name, ()))
            outcomes = self.assignment.outcomes.values()
            is_short = any(it.demand and it.ask.set == declared.name for it in outcomes)
            return [*filter(None, noted), *(limits_on(fleet, declared) if is_short else ())]

        return WaitExplainer(fleet, self.assignment, obstacles)

    def _has_discrepancy(self, ask: AskLease, own: Sequence[PoolLease]) -> bool:
        """Whether a pool's Lease and its nodes disagree, so that the answer has to wait.

        If only the Lease has gone, the fence brings the hold back. If the nodes have, so may the
        pool, and a job that re-attaches must not be handed it.
        """
        if ask.kept is not None:
            return any(self.nodes.get(pool) for pool in ask.kept if pool not in self.leases)
        bare = (lease.facts for lease in own if not self.nodes.get(lease.pool))
        return any(not it.dormant and it.unready_since is None for it in bare)

    def _is_removed(self, set_name: str) -> bool:
        """Whether the set was removed on purpose. A damaged or restored record may just lack it."""
        record = self.snapshot.record
        if not record or set_name in record.spec.sets or record.damage:
            return False
        return record.knows(set_name) or all(it.set != set_name for it in self.leases.values())

    def _to_holder(
        self, ask: AskLease, own: Sequence[PoolLease], outcome: Outcome | None
    ) -> tuple[Answer, list[str]]:
        """The answer to an `acquire`, and the pools that are new in it."""
        listed = ask.reply.slices if ask.reply else {}
        own = [lease for lease in own if lease.pool not in self.swapped]
        served = len(own) >= ask.max or bool(ask.reply and ask.reply.served)
        new = [it.pool for it in own if it.pool not in listed and holds.is_grant_to(ask, it)]
        unfenced = [pool for pool in new if pool in self.refused]
        why: list[Reason] = [reasons.FenceRefused(it, self.refused[it]) for it in unfenced[:1]]
        if why or not served:
            own, served = [it for it in own if it.pool not in new], served and not ask.is_open
        if not (served or why) and outcome and ask.is_open:
            why += self._waiting.why(outcome, briefly=True)
        alike = defaultdict(list)
        for lease in sorted(own, key=lambda lease: by_number(lease.pool)):
            alike[self._slice(ask, lease)].append(lease.pool)
        answer = Answer(
            serial=ask.serial,
            served=served,
            groups=tuple((held, tuple(pools)) for held, pools in alike.items()),
            losses=self._losses(ask, own) if ask.kept or ask.reply else {},
            waiting=self._wait_reasons(ask, why),
        )
        return answer, [lease.pool for lease in own if lease.pool not in listed]

    def _wait_reasons(self, ask: AskLease, why: Sequence[Reason]) -> tuple[WaitReason, ...]:
        if ask.reply and [it.kind for it in ask.reply.waiting] == [it.kind for it in why]:
            return ask.reply.waiting
        return tuple(WaitReason(it.kind, self.words(it), it.details) for it in why)

    def _slice(self, ask: AskLease, lease: PoolLease) -> HeldSlice:
        nodes, pods = self.snapshot.nodes_of.get(lease.pool, ()), self.snapshot.pods_on(lease.pool)
        node = next((it for it in nodes if it.topology), None)
        strangers = sorted(it.name for it in fences.foreign_pods_on(lease, pods))
        why = lease.why_no_work or next(map(reasons.ForeignPod, strangers), None)
        return HeldSlice(
            hosts=lease.facts.hosts,
            accelerator=node.accelerator if node else "",
            topology=node.topology if node else "",
            dormant=lease.facts.dormant,
            is_new=holds.is_grant_to(ask, lease),
            preempted=lease.facts.preempted,
            has_pods=lease.use.pod is not None,
            draining=not lease.accepts_work,
            trouble=clipped(self.words(why), 400) if why else None,
            deadline=lease.phase.notice.deadline if lease.phase.notice else None,
            parent=lease.parent,
        )

    def _losses(self, ask: AskLease, own: Sequence[PoolLease]) -> dict[str, Loss]:
        """The pools that the ask counts on, and does not hold. The first reason for each stands."""
        held, known = {lease.pool for lease in own}, ask.reply.losses if ask.reply else {}
        lost = {pool: self._loss(ask, pool) for pool in set(ask.kept or ()) - held} | dict(known)
        lost |= {it: Loss(LossKind.SWAPPED, self.swapped[it]) for it in lost.keys() & self.swapped}
        return {pool: loss for pool, loss in sorted(lost.items()) if pool not in held}

    def _loss(self, ask: AskLease, pool: str) -> Loss:
        if (lease := self.leases.get(pool)) is None:
            return Loss(LossKind.LOST, self.words(reasons.PoolGone()))
        former, notice = lease.use.former, lease.phase.notice
        end = former.end if former and former.holder == ask.holder else None
        claimant = notice.claimant if notice else None
        if end and end.kind == PREEMPTED:
            claimant = (end.reason or "").removeprefix("for ")
        deleting = None if lease.is_open else lease.phase.reason
        why = clipped(self.words(reasons.HoldEnded(claimant, deleting, lease.holder)), 400)
        return Loss(LossKind.RECLAIMED if claimant else LossKind.LOST, why)


def granted(
    outcome: Outcome, leases: Mapping[str, PoolLease], nodes: Mapping[str, Sequence[Node]]
) -> int:
    """The ready slices that a request could have now, including those that it is using.

    A pool that is to be deleted counts only as far as the job's minimum needs it, so an elastic job
    is told to shrink. An outdated one does count: a roll is no reason to restart a job.
    """
    least, held = outcome.ask.least, (leases[pool] for pool in outcome.ask.held)
    own = [lease for lease in held if is_ready(lease, nodes.get(lease.pool, ()))]
    kept = sum(lease.phase.outdated or lease.accepts_work for lease in own)
    more = sum(it.ready and not it.occupant for it in (*outcome.slices, *outcome.extras))
    return max(kept + more if kept + more >= least else kept, min(least, len(own)))
