"""Why a waiter has no pools yet, and why its set does not grow, from Kubernetes alone."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from tpu_pools.leasing.availability import Availability
from tpu_pools.leasing.recovery import recovering_until
from tpu_pools.model import reasons
from tpu_pools.model.reasons import Reason
from tpu_pools.model.snapshot import Snapshot, short_of_hosts
from tpu_pools.model.stored.backoff import Notes
from tpu_pools.model.stored.freeze import Freeze, Write, against
from tpu_pools.model.stored.heartbeat import is_autoscaled
from tpu_pools.model.stored.pins import Pin
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.request import SliceRequest

_NAMED = 5


@dataclass(frozen=True, kw_only=True)
class Outlook:
    """What bears on whether one set grows."""

    set: str
    notes: Notes
    pin: Pin
    freezes: Sequence[Freeze]
    is_autoscaled: bool
    obstacles: Sequence[Reason]
    recovering_until: float | None

    @classmethod
    def of(cls, snapshot: Snapshot, set_name: str) -> "Outlook":
        """With the limits that the last round noted."""
        assert snapshot.record
        now, limits = snapshot.now, snapshot.record.spec.limits
        noted = map(reasons.Limit.of, snapshot.notes.obstacles.get(set_name, ()))
        return cls(
            set=set_name,
            notes=snapshot.notes,
            pin=snapshot.pins.of(set_name, now),
            freezes=snapshot.writer.frozen(now),
            is_autoscaled=is_autoscaled(snapshot.heartbeats, now),
            obstacles=list(filter(None, noted)),
            recovering_until=recovering_until(snapshot.leases.values(), limits, now),
        )


def why_waiting(
    seen: Availability, me: SliceRequest, outlook: Outlook, *, briefly: bool = False
) -> Iterator[Reason]:
    """`briefly` tells those far back only their place, so that few answers change with the set."""
    most, place = seen.bounds[1], seen.places.get(me.holder)
    if briefly and place and place >= _NAMED:
        yield reasons.BehindInLine(place + 1, tuple(islice(seen.places, _NAMED)))
        return
    if outlook.recovering_until:
        yield reasons.Recovering(outlook.recovering_until)
    elif seen.serves(me):
        yield reasons.PoolsFree()
    elif me.max > most:
        yield reasons.TooLarge(me.max, most)
    elif seen.quotas and place is None:
        yield seen.quotas.cap_on(me.team, me.set)
    else:
        notices = (lease.phase.notice for lease in seen.leases.values() if lease.phase.notice)
        if deadlines := [it.deadline for it in notices if it.claimant == me.holder]:
            yield reasons.Reclaiming(len(deadlines), max(deadlines))
        if place:
            yield reasons.BehindInLine(place + 1, tuple(islice(seen.places, min(place, _NAMED))))
        has, free = seen.holdings[me.holder], seen.free_by_zone
        if len(free) > 1 and has + free.total() >= me.max > has + max(free.values()):
            yield reasons.ZoneSplit(me.max, max(free.values()), free.total() - max(free.values()))
        yield from why_no_more(seen, outlook)
    yield reasons.Standing(seen.standing)


def why_no_more(seen: Availability, outlook: Outlook) -> Iterator[Reason]:
    """Why the set has no more pools on offer."""
    idle = [it for it in seen.leases.values() if not it.is_held]
    coming = [lease for lease in idle if _is_coming(seen, lease)]
    closed = Counter(filter(None, (_why_closed(seen, it) for it in idle if it not in coming)))
    freeze = against(outlook.freezes, outlook.set, Write.CREATES)
    # A back-off that has lapsed still explains the next try, and the pool that it left.
    retrying = {lease.facts.entry for lease in idle if lease.facts.failure or lease in coming}
    backoffs = outlook.notes.in_force(outlook.set, seen.now, retrying).values()
    blocks: list[Reason] = [
        *([reasons.Frozen(freeze)] if freeze else ()),
        *map(reasons.BackingOff, backoffs),
    ]
    blocks += (it for it in outlook.obstacles if it not in blocks)
    yield from blocks
    yield from (reasons.PoolsClosed(count, why) for why, count in closed.items())

    low, high = seen.bounds
    ceiling = outlook.pin.most(low, high)
    if coming:
        yield reasons.BeingCreated()
    elif len(seen.leases) >= ceiling < high:
        owners = (it.owner for it in outlook.pin.in_effect if it.is_ceiling and it.owner)
        yield reasons.Pinned(ceiling, tuple(dict.fromkeys(owners)))
    elif len(seen.leases) >= high:
        yield from () if reasons.SetFull(high) in blocks else [reasons.SetFull(high)]
    elif not blocks:
        yield reasons.NotAccepted() if outlook.is_autoscaled else reasons.NoAutoscaler()


def _is_coming(seen: Availability, lease: PoolLease) -> bool:
    sound = lease.is_open and lease.accepts_work and lease.facts.unready_since is None
    return sound and not seen.nodes.get(lease.pool) and not lease.facts.dormant


def _why_closed(seen: Availability, lease: PoolLease) -> Reason | None:
    nodes = seen.nodes.get(lease.pool, ())
    if not lease.is_open:
        return reasons.Deleting(lease.phase.reason)
    if lease.why_no_work or not seen.can_take(lease):
        return lease.why_no_work or reasons.Drained()
    return None if seen.is_ready(lease.pool) else short_of_hosts(lease, nodes)
