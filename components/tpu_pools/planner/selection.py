"""Choosing which of a set's pools stay, and which are wanted back."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tpu_pools.model.stored.backoff import Cause, Note, delete_entry, stops
from tpu_pools.model.stored.pool_lease import Cooling
from tpu_pools.model.stored.request import Request
from tpu_pools.planner.members import Member
from tpu_pools.planner.placement import Claim, Placement
from tpu_pools.planner.plan import Fate, Verdict, Why
from tpu_pools.planner.targets import Target
from tpu_pools.planner.waiting import Promises
from tpu_pools.spec.capacity import Offer
from tpu_pools.spec.pool_set import PoolSet


@dataclass(frozen=True)
class Judge:
    """The one check that every path to a delete goes through."""

    closing: bool
    force: frozenset[str]
    notes: Mapping[str, Mapping[str, Note]]
    """Those in force, by set and entry."""

    def want_back(self, member: Member, why: Why, reason: str) -> Verdict:
        if member.adopting:
            return Verdict(member, Fate.KEEP, why, reason)
        forced = bool({member.name, member.lease.set} & self.force)
        if member.doomed:
            reason = member.lease.reason or reason
        elif not forced and self._protects(member, why):
            return Verdict(member, Fate.RETAIN, why, reason)
        stuck = self._obstacle(member, forced or member.lease.forced)
        return Verdict(member, Fate.DELETE, why, reason, forced=forced, stuck=stuck)

    def _obstacle(self, member: Member, forced: bool) -> str | None:
        if member.pool is None or member.pool.status == "STOPPING":
            return None
        if note := self.notes.get(member.lease.set, {}).get(delete_entry(member.name)):
            verb = "refused" if note.cause == Cause.UNDELETABLE else "could not finish"
            return f"GKE {verb} the delete: {note.message}"
        # If a delete was turned away at first, a node and a pod may have appeared since.
        pod = next((pod for pod in member.pods if pod.finished is None), None)
        return (
            f"held by pod {pod.name}, which landed after the last check"
            if pod and not forced
            else None
        )

    def _protects(self, member: Member, why: Why) -> bool:
        if member.in_use:
            return True
        if member.lease.cooling == Cooling.RELEASED:
            return not (self.closing or why is Why.OWED)
        return member.lease.cooling == Cooling.NEW and why is Why.SLACK


@dataclass(frozen=True)
class LiveSet:
    """A declared set, with what the snapshot says of it."""

    name: str
    spec: PoolSet
    offers: Sequence[Offer]
    members: Sequence[Member]
    requests: Sequence[Request]
    target: Target
    notes: Mapping[str, Note]
    unusable: Mapping[str, str]
    """Entries whose reservation cannot be used, with the reason."""
    promises: Promises
    rolling_from: int
    """How many pools it had when its roll began, if it is rolling."""

    @property
    def stopped(self) -> bool:
        return stops(self.notes.values())

    @property
    def blocked(self) -> frozenset[str]:
        keys = frozenset(offer.key for offer in self.offers)
        return keys if self.stopped else keys & {*self.notes, *self.unusable}


class Selection:
    """One set's pools, ranked from the most worth keeping to the least."""

    def __init__(self, live: LiveSet, judge: Judge) -> None:
        self.live = live
        self._judge = judge
        self._preference = {offer.key: rank for rank, offer in enumerate(live.offers)}
        sound = [member for member in live.members if self._is_sound(member)]
        self._waiters = live.promises.waiters
        self._ranked = sorted(sound, key=self._rank)

    def claim(self) -> Claim:
        live = self.live
        placeable = [m for m in self._ranked if m.offer and self._in_range(m)]
        chips, priority = live.spec.shape.chips, live.spec.priority
        rolled_out = max(0, live.rolling_from - len(self._ranked))
        return Claim(
            live.name,
            priority,
            chips,
            live.target,
            live.offers,
            live.blocked,
            placeable,
            rolled_out,
        )

    def verdicts(self, placement: Placement) -> list[Verdict]:
        """Judge every pool, apart from rolling the outdated ones."""
        placed = {member.name for member in placement.kept}
        # A pool on an entry that the set no longer has stands in for a new one until it is rolled.
        eligible = [
            m for m in self._ranked if m.name in placed or (not m.offer and self._in_range(m))
        ]
        kept = {member.name for member in eligible[: self.live.target.pools]}
        position = {member.name: at for at, member in enumerate(self._ranked)}

        def judged(member: Member) -> Verdict:
            if member.name not in position:
                return self._judge.want_back(member, Why.FAILED, _fault(member))
            if member.name in placement.over_budget:
                verdict = self._judge.want_back(member, Why.OWED, _owed(member))
            elif member.name not in kept:
                verdict = self._surplus(member, position[member.name])
            elif member.name in placement.owed and not member.adopting:
                # Its chips alone would not make a slice for the other set, so it stays, but it
                # takes no new work: otherwise the other set might wait for ever.
                verdict = Verdict(member, Fate.RETAIN, Why.OWED, _owed(member))
            else:
                verdict = Verdict(member)
            return replace(verdict, waiter=self._waiters.get(member.name))

        return [judged(member) for member in self.live.members]

    def _surplus(self, member: Member, position: int) -> Verdict:
        target = self.live.target
        position = position if not self.live.spec.job else member.index or 0
        within = target.pools <= position < target.limit and not member.outdated
        why = Why.SLACK if within else Why.SURPLUS
        return self._judge.want_back(member, why, f"the target is {target.pools} ({target.why})")

    def _is_sound(self, member: Member) -> bool:
        if member.adopting:
            return True
        if member.pool is None and (member.outdated or member.lease.entry in self.live.blocked):
            return False
        return not (member.doomed or member.failure or member.lease.condemned)

    def _in_range(self, member: Member) -> bool:
        """A job-bound set owns exactly the indices below its target."""
        if self.live.spec.job is None:
            return True
        return member.index is not None and member.index < self.live.target.pools

    def _rank(self, member: Member) -> tuple[object, ...]:
        lease = member.lease
        return (
            # Until it is adopted, a pool can stand in for a new one, but displaces none of ours.
            member.adopting,
            not lease.is_held,
            not member.in_use,
            # A choice once made stands, so that rounds do not undo each other.
            member.returning,
            lease.cooling != Cooling.RELEASED,
            member.name not in self._waiters,
            member.closed,
            lease.draining is not None,
            member.pool is None,
            member.creating,
            not member.ready,
            bool(member.outdated),
            lease.cooling is None,
            self._preference.get(lease.entry, len(self._preference)),
            -1 if member.index is None else member.index,
            member.name,
        )


def removed_verdicts(
    members: Sequence[Member], last: PoolSet | None, judge: Judge, crowded: Collection[str]
) -> list[Verdict]:
    """Judge the pools of a removed set. Other sets wait for `crowded` budgets."""
    abandon = last is not None and last.deletion_policy == "abandon"
    reason = "the fleet is being destroyed" if judge.closing else "its set is removed"

    def judged(member: Member) -> Verdict:
        # An idle failed pool is of no use to anyone, and could get its nodes later and bill.
        worthless = member.doomed or (member.failure and not member.in_use)
        if abandon and not worthless:
            return Verdict(member, Fate.ABANDON, Why.REMOVED, "its deletionPolicy is abandon")
        return judge.want_back(
            member, Why.OWED if member.budget in crowded else Why.REMOVED, reason
        )

    return [judged(member) for member in members]


def _fault(member: Member) -> str:
    if member.failure:
        return member.lease.failure or str(member.failure)
    if member.doomed:
        return "it is being deleted"
    return member.lease.shunned or "its create went unanswered"


def _owed(member: Member) -> str:
    return f"its chips are over the budget of {member.budget}, or owed to another set"
