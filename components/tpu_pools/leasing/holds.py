"""The first half of a grant pass: which holds have ended.

A job may be renewing or asking again just then. So a hold ends only after a compare-and-swap of
its ask, which either the job or the round loses.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, replace

from tpu_pools.leasing import fences, recovery, transitions
from tpu_pools.leasing.transitions import Ttl
from tpu_pools.model.quotas import Quotas
from tpu_pools.model.snapshot import Snapshot, WatchSpan
from tpu_pools.model.stored.answer import Answer
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.hold import Hold
from tpu_pools.model.stored.journal import EXPIRED, RELEASED
from tpu_pools.model.stored.pool_lease import PoolLease


@dataclass(frozen=True, slots=True)
class Revision:
    """A pool Lease's next value, and what must be confirmed before it is written."""

    lease: PoolLease
    swap: AskLease | None = None
    """The ask to write first."""
    unasked: str | None = None
    """A holder with no ask for this hold. A direct read must confirm that it has no new one."""


def controls(ask: AskLease, hold: Hold) -> bool:
    """Whether the ask controls the hold. One from before it, or from another user, does not."""
    if hold.inherited:
        return not (ask.done or ask.reply)
    return ask.serial >= hold.serial and hold.owner in (None, ask.owner)


def is_grant_to(ask: AskLease, lease: PoolLease) -> bool:
    """Whether the pool was granted for the ask's current generation."""
    hold = lease.use.hold
    return hold is not None and hold.is_new and hold.serial == ask.serial


def by_holder(leases: Iterable[PoolLease]) -> dict[tuple[str, str], list[PoolLease]]:
    """The leased pools' Leases, by set and holder."""
    found = defaultdict(list)
    for lease in leases:
        if holder := lease.holder:
            found[lease.set, holder].append(lease)
    return found


def ask_of(snapshot: Snapshot, lease: PoolLease) -> AskLease | None:
    """The ask that controls the pool's hold, if there is one."""
    hold = lease.use.hold
    ask = snapshot.asks_by_key.get((lease.set, hold.holder, True)) if hold else None
    return ask if ask and hold and controls(ask, hold) else None


def expires(snapshot: Snapshot, lease: PoolLease) -> float:
    """When the hold runs out, unless it is renewed or extended."""
    hold, ask = lease.use.hold, ask_of(snapshot, lease)
    assert hold
    if ask is None:
        return hold.renewed + hold.duration
    is_lapsed = snapshot.now >= ask.expires
    ends = ask.expires if is_lapsed or ask.is_live(snapshot.now) else hold.renewed
    return max(ends, hold.inherited * (hold.renewed + hold.duration))


def revisions(snapshot: Snapshot) -> Iterator[Revision]:
    """The Leases whose holds are to be ended, extended or recovered from a fence."""
    if snapshot.record is None:
        return
    review = _Review(snapshot)
    for pool, lease in review.leases.items():
        revision = review.of(lease) if lease.use.hold and lease.is_open else Revision(lease)
        if revision.lease is not snapshot.leases.get(pool):
            yield revision


def revised(snapshot: Snapshot, confirmed: Iterable[Revision]) -> Snapshot:
    leases = {revision.lease.pool: revision.lease for revision in confirmed}
    return replace(snapshot, leases={**snapshot.leases, **leases}) if leases else snapshot


def as_a_round_would_see(snapshot: Snapshot) -> Snapshot:
    """The snapshot without the holds that the next round will end, for readers."""
    return revised(snapshot, revisions(snapshot))


class _Review:
    def __init__(self, snapshot: Snapshot) -> None:
        assert snapshot.record
        self._snapshot, self._record, self._now = snapshot, snapshot.record, snapshot.now
        self.leases = self._recovered()
        limits, restored = self._record.spec.limits, recovery.restored_at(self.leases.values())
        self._is_recovering = recovery.recovering_until(self.leases.values(), limits, self._now)
        self._quotas = Quotas(self._record, list(self.leases.values()))
        self._by_holder = by_holder(self.leases.values())
        self._kept_by: dict[object, Set[str]] = {}
        self._contact = snapshot.watched
        if self._is_recovering and restored > self._contact.since:
            self._contact = WatchSpan(restored, after_outage=True)

    def of(self, lease: PoolLease) -> Revision:
        hold, now = lease.use.hold, self._now
        assert hold
        if not hold.holder:
            return Revision(lease.having(hold=None) if now >= hold.reprieve else lease)
        ask, ends = ask_of(self._snapshot, lease), expires(self._snapshot, lease)
        has_expired = ask is not None and ask.is_void
        if ask and not has_expired and self._is_released(ask, lease):
            at = now if ask.reply else min(ask.serial, now)
            touched = ask.answered(ask.answer or Answer(serial=0.0), now)
            return Revision(self._ended(lease, RELEASED, at, ask.actor), touched)
        if now < ends and not has_expired:
            is_renewed = hold.reprieve and (ask or hold.inherited)
            return Revision(lease.having(hold=replace(hold, reprieve=0.0)) if is_renewed else lease)
        if not has_expired and now < (until := self._extension(hold, ask)):
            return Revision(lease.having(hold=replace(hold, reprieve=until)))
        if ask is None:
            at = ends if hold.inherited else now
            return Revision(self._ended(lease, EXPIRED, at), unasked=hold.holder)
        void = Answer(serial=ask.serial, expired=True, served=True)
        return Revision(self._ended(lease, EXPIRED, min(ends, now)), ask.answered(void, now))

    def _recovered(self) -> Mapping[str, PoolLease]:
        """The Leases, with any hold that only a fence still records put back."""
        snapshot, fleet, leases = self._snapshot, self._record.spec, dict(self._snapshot.leases)
        for pool, nodes in snapshot.fenced.items():
            found = leases.get(pool) or recovery.found_without_lease(
                pool, nodes[0].set, nodes, fleet.limits, self._now
            )
            if (lease := recovery.with_fenced_hold(found, nodes, self._now)) is not found:
                leases[pool] = lease
        return leases

    def _is_released(self, ask: AskLease, lease: PoolLease) -> bool:
        if lease.pool in self._pools_kept(ask):
            return False
        # After a restore, only an ask that has been put back is believed.
        return not self._is_recovering or ask.serial > self._contact.since

    def _pools_kept(self, ask: AskLease) -> Set[str]:
        """The pools that the ask keeps, with any half-written grant that can be completed."""
        if ask.key not in self._kept_by:
            own, wanted = self._by_holder[ask.set, ask.holder], ask.kept
            new = [it for it in own if is_grant_to(ask, it)]
            kept = {it.pool for it in own} - {it.pool for it in new}
            kept = kept if wanted is None else {it.pool for it in own}.intersection(wanted)
            kept |= ask.reply.swapped.keys() if ask.reply and not ask.done else set()
            whole = kept.union(it.pool for it in new)
            is_whole = len(whole) >= ask.max and all(map(self._quotas.is_within_cap, new[:1]))
            is_wanted = ask.wants(self._now) and ask.set in self._record.spec.sets
            unkept = (it.pool for it in new if it.pool not in kept)
            pods = (pod for pool in unkept for pod in self._snapshot.pods_on(pool))
            is_whole &= not fences.foreign_pods(ask.holder, pods)
            self._kept_by[ask.key] = whole if is_wanted and is_whole else kept
        return self._kept_by[ask.key]

    def _extension(self, hold: Hold, ask: AskLease | None) -> float:
        """Until when an overdue hold lasts: until Kubernetes has been reachable for a `duration`.

        A process that has just started cannot know that, so it stores the extension for the next.
        """
        contact, duration = self._contact, ask.duration if ask else hold.duration
        if not (ask or hold.inherited or hold.reprieve):
            return self._now + duration  # Its ask may have been renewed just before it went.
        counts = contact.after_outage or not hold.reprieve
        return max(hold.reprieve, contact.since + duration if counts else 0.0)

    def _ended(self, lease: PoolLease, kind: str, at: float, actor: str | None = None) -> PoolLease:
        ttl, pods = Ttl.of(self._record.last_spec(lease.set)), self._snapshot.pods_on(lease.pool)
        lease = transitions.observe(lease, pods, self._now, ttl)
        ended = transitions.end(lease, kind, at, self._now, ttl, actor=actor)
        return transitions.observe(ended, pods, self._now, ttl)
