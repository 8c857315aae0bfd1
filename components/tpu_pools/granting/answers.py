"""Putting what a holder has, and has lost, into its answer."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tpu_pools.leasing import fences
from tpu_pools.model import reasons
from tpu_pools.model.asks import Outcome
from tpu_pools.model.reasons import Wording
from tpu_pools.model.snapshot import Node, Snapshot, is_ready
from tpu_pools.model.stored.answer import Loss, Slice, Way
from tpu_pools.model.stored.entry import PREEMPTED
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.request import SliceRequest
from tpu_pools.spec.names import by_number
from tpu_pools.spec.values import clipped


def groups(
    snapshot: Snapshot, own: Iterable[PoolLease], words: Wording
) -> tuple[tuple[Slice, tuple[str, ...]], ...]:
    alike = defaultdict(list)
    for lease in sorted(own, key=lambda lease: by_number(lease.pool)):
        alike[_slice(snapshot, lease, words)].append(lease.pool)
    return tuple((each, tuple(pools)) for each, pools in alike.items())


def losses(
    ask: SliceRequest, own: Sequence[PoolLease], leases: Mapping[str, PoolLease], words: Wording
) -> dict[str, Loss]:
    """The pools that the ask counts on, and does not hold. The first reason for each stands."""
    held, known = {lease.pool for lease in own}, ask.reply.losses if ask.reply else {}
    found = {pool: _loss(ask, leases.get(pool), words) for pool in set(ask.kept or ()) - held}
    return {pool: loss for pool, loss in sorted({**found, **known}.items()) if pool not in held}


def granted(
    outcome: Outcome, leases: Mapping[str, PoolLease], nodes: Mapping[str, Sequence[Node]]
) -> int:
    """The ready slices that a request could have now, those that it is using included.

    A pool that is wanted back counts only as far as the job's minimum needs it, so an elastic job
    is told to shrink. An outdated one does count: a roll is no reason to restart a job.
    """
    least, held = outcome.ask.least, (leases[pool] for pool in outcome.ask.held)
    own = [lease for lease in held if is_ready(lease, nodes.get(lease.pool, ()))]
    kept = sum(lease.phase.outdated or lease.accepts_work for lease in own)
    more = sum(it.ready and not it.tenant for it in (*outcome.slices, *outcome.extras))
    return max(kept + more if kept + more >= least else kept, min(least, len(own)))


def _slice(snapshot: Snapshot, lease: PoolLease, words: Wording) -> Slice:
    node = next((it for it in snapshot.nodes_of.get(lease.pool, ()) if it.topology), None)
    strangers = sorted(it.name for it in fences.trespassers(lease, snapshot.pods_on(lease.pool)))
    why = lease.why_no_work or next(map(reasons.Stranger, strangers), None)
    return Slice(
        hosts=lease.facts.hosts,
        accelerator=node.accelerator if node else "",
        topology=node.topology if node else "",
        dormant=lease.facts.dormant,
        is_new=bool(lease.use.hold and lease.use.hold.is_new),
        preempted=lease.facts.preempted,
        has_pods=lease.use.pod is not None,
        draining=not lease.accepts_work,
        trouble=clipped(words(why), 400) if why else None,
        deadline=lease.phase.notice.deadline if lease.phase.notice else None,
    )


def _loss(ask: SliceRequest, lease: PoolLease | None, words: Wording) -> Loss:
    if lease is None:
        return Loss(Way.LOST, words(reasons.PoolGone()))
    former, notice = lease.use.former, lease.phase.notice
    end = former.end if former and former.holder == ask.holder else None
    claimant = notice.claimant if notice else None
    if end and end.kind == PREEMPTED:
        claimant = (end.reason or "").removeprefix("for ")
    why = reasons.HoldEnded(claimant, None if lease.is_open else lease.phase.reason, lease.holder)
    return Loss(Way.RECLAIMED if claimant else Way.LOST, clipped(words(why), 400))
