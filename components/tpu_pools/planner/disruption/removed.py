"""The pools of sets that are no longer declared."""

from collections.abc import Container, Iterator

from tpu_pools.model.plan import Disposition
from tpu_pools.model.reasons import Abandoned, Removed
from tpu_pools.model.views import FleetView
from tpu_pools.planner.disruption.proposal import Proposal


def propose(fleet: FleetView, owed: Container[str]) -> Iterator[Proposal]:
    """Propose each removed set's pools. `owed` names those whose chips another set needs."""
    for set_view in fleet.removed.values():
        for view in () if set_view.skipped else set_view.pools:
            # An idle failed pool is of no use to anyone, and could get its nodes later and bill.
            worthless = view.deleting or (view.failure and not view.in_use)
            if set_view.is_abandoned and not worthless:
                yield Proposal(view, Abandoned(), disposition=Disposition.ABANDON)
            else:
                yield Proposal(view, Removed(fleet.record.closing, owed=view.name in owed))
