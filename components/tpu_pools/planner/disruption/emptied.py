"""Shared pools that have no slice left. The slices themselves are judged one by one."""

from collections.abc import Iterator, Mapping

from tpu_pools.model.plan import Disposition
from tpu_pools.model.reasons import Abandoned, Emptied, Removed
from tpu_pools.model.views import FleetView, PoolView, SetView
from tpu_pools.planner.disruption.failed import fault
from tpu_pools.planner.disruption.proposal import Proposal
from tpu_pools.planner.grow import Growth


def propose(fleet: FleetView, growth: Mapping[str, Growth]) -> Iterator[Proposal]:
    for name, grown in growth.items():
        set_view, wanted = fleet.declared[name], {new.parent for new in grown.creates}
        for view in _empty(fleet, set_view):
            stays = view.is_adopted and not (view.deleting or view.lease.orders.condemned)
            if not (stays or view.name in wanted):
                yield Proposal(view, fault(set_view, view) or Emptied())
    for gone in (it for it in fleet.removed.values() if not it.skipped):
        empty = _empty(fleet, gone)
        for view in gone.shared:
            is_kept = not view.deleting and (view.is_adopted or view not in empty)
            if gone.is_abandoned and is_kept:
                yield Proposal(view, Abandoned(), disposition=Disposition.ABANDON)
            elif view in empty:
                yield Proposal(view, Removed(fleet.record.closing, owed=False))


def _empty(fleet: FleetView, set_view: SetView) -> list[PoolView]:
    """The shared pools with no slice, counting unanswered creates and nodes in use with no VM."""
    leases = (
        (*(view.lease for view in set_view.pools), *fleet.missing.values())
        if set_view.shared
        else ()
    )
    taken = {lease.parent for lease in leases}
    return [
        it for it in set_view.shared if it.name not in taken and not (it.pool and it.pool.unread)
    ]
