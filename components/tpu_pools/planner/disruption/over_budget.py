"""Pools whose chips are no longer in their reservation's budget, or go to another set."""

from collections.abc import Iterator

from tpu_pools.model.plan import Fate
from tpu_pools.model.reasons import OverBudget
from tpu_pools.planner.allocate import SetAllocation
from tpu_pools.planner.disruption.proposal import Proposal


def propose(each: SetAllocation) -> Iterator[Proposal]:
    placement = each.placement
    for view in each.ranked:
        if view.budget is None:
            continue
        if view.name in placement.over_budget:
            yield Proposal(view, OverBudget(view.budget))
        elif view.name in placement.owed and view.name in each.within_target and not view.adopting:
            # Its chips alone would not make a slice for the other set, so it stays, but it takes
            # no new work: otherwise the other set might wait for ever.
            yield Proposal(view, OverBudget(view.budget), asks=Fate.RETAIN)
