"""The pools of sets that are no longer declared."""

from collections.abc import Container, Iterator

from tpu_pools.model.plan import Fate
from tpu_pools.model.reasons import Abandoned, Removed
from tpu_pools.model.views import FleetView, RemovedSet
from tpu_pools.planner.disruption.proposal import Proposal


def propose(fleet: FleetView, crowded: Container[str | None]) -> Iterator[Proposal]:
    """Other sets wait for the `crowded` budgets."""
    for each in fleet.removed.values():
        for view in () if each.left_alone else each.pools:
            # An idle failed pool is of no use to anyone, and could get its nodes later and bill.
            worthless = view.deleting or (view.failure and not view.in_use)
            if _abandons(each) and not worthless:
                yield Proposal(view, Abandoned(), asks=Fate.ABANDON)
            else:
                yield Proposal(view, Removed(fleet.record.closing, owed=view.budget in crowded))


def _abandons(each: RemovedSet) -> bool:
    return each.last is not None and each.last.deletion_policy == "abandon"
