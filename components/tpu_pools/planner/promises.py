"""Which of a set's pools its waiters can count on, those still being created included."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tpu_pools.leasing.availability import is_on_offer
from tpu_pools.leasing.queue import by_number, promise
from tpu_pools.model.reasons import Reason, ZoneSplit
from tpu_pools.model.stored.request import SliceRequest
from tpu_pools.model.views import DeclaredSet, PoolView


@dataclass(frozen=True)
class Promises:
    waiters: Mapping[str, SliceRequest] = field(default_factory=dict)
    """By pool."""
    stranded: int = 0
    """Pools that look like supply, but lie in another zone than a gang that is short."""
    stalled: Mapping[str, Reason] = field(default_factory=dict)
    """Those gangs, by holder."""


def promises(each: DeclaredSet) -> Promises:
    waiters = {request.holder: request for request in each.requests if request.waiter}
    if not waiters:
        return Promises()
    largest = each.spec.scaling.bounds[1]
    offered = sorted(
        filter(_is_supply, each.pools), key=lambda view: (not view.ready, by_number(view.name))
    )
    held = [view.lease for view in each.pools if view.lease.holder]
    shares = promise(waiters.values(), [view.lease for view in offered], held, largest)
    by_pool = {lease.pool: waiters[holder] for holder, own in shares.items() for lease in own}

    # A holder that wants more is tied to its zone, so more pools elsewhere would not help it.
    tied, unpromised = {lease.holder for lease in held}, len(offered) - len(by_pool)
    split = {
        holder: ZoneSplit(waiters[holder].max, len(own), unpromised)
        for holder, own in shares.items()
        if unpromised and holder not in tied and len(own) < waiters[holder].max <= largest
    }
    return Promises(by_pool, unpromised if split else 0, split)


def _is_supply(view: PoolView) -> bool:
    coming = view.ready or view.creating
    return coming and not view.returning and is_on_offer(view.lease, view.nodes)
