"""Pools that the allocator has no use for, or whose chips it gives to others."""

from collections.abc import Iterator

from tpu_pools.model.plan import Disposition
from tpu_pools.model.reasons import DemandDropped, Dip, Reason, Surplus, Unfit
from tpu_pools.model.views import DeclaredSet, FleetView
from tpu_pools.planner.allocate import Allocation
from tpu_pools.planner.disruption.proposal import Proposal


def propose(fleet: FleetView, set_view: DeclaredSet, allocation: Allocation) -> Iterator[Proposal]:
    assignment, target = allocation.assignment, allocation.targets[set_view.name]
    share = assignment.shares[set_view.name]
    named = {*assignment.given_up, *assignment.draining, *share.surplus}
    for view in (view for view in set_view.pools if view.name in named) if named else ():
        if reason := assignment.given_up.get(view.name):
            yield Proposal(view, reason)
        elif view.name in assignment.draining and view.budget and not view.adopting:
            # Its chips alone may not make a slice for the other set, so it only takes no new work.
            is_over = fleet.budgets[view.budget].free < 0
            disposition = Disposition.DELETE if is_over else Disposition.RETAIN
            yield Proposal(view, assignment.draining[view.name], disposition)
        elif (place := share.surplus.get(view.name)) is not None:
            why: Reason = Surplus(target.pools, target.basis)
            if place < target.limit and not view.outdated:
                why = Unfit() if place < target.pools else DemandDropped(target.pools, target.basis)
            is_dip = view.name in share.dipping and not view.lease.use.cooling
            yield Proposal(view, why, waits=Dip() if is_dip and why.follows_demand else None)
