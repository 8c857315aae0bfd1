"""Pools beyond their set's target."""

from collections.abc import Iterator

from tpu_pools.model.reasons import DemandDropped, Surplus, Unfit
from tpu_pools.planner.allocate import SetAllocation
from tpu_pools.planner.disruption.proposal import Proposal


def propose(each: SetAllocation) -> Iterator[Proposal]:
    target = each.target
    for rank, view in enumerate(each.ranked):
        if view.name in each.within_target:
            continue
        if rank < target.pools and view.name in each.unfit:
            yield Proposal(view, Unfit())
        else:
            place = (view.index or 0) if each.set.spec.job else rank
            could_serve_again = target.pools <= place < target.limit and not view.outdated
            reason = DemandDropped if could_serve_again else Surplus
            yield Proposal(view, reason(target.pools, target.basis))
