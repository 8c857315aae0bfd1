"""When the fleet's taints on a node have to stay as they are."""

from collections.abc import Set

from tpu_pools.model.reasons import AwaitingRenewal, Reason, TaintRefused
from tpu_pools.model.snapshot import FleetTaint, Node
from tpu_pools.model.stored.backoff import taint_entry
from tpu_pools.model.views import FleetView, PoolView


def patch_obstacle(
    fleet: FleetView, view: PoolView, node: Node, wanted: Set[FleetTaint]
) -> Reason | None:
    if refused := fleet.backoffs(view.lease.set).get(taint_entry(view.name)):
        return TaintRefused(refused)
    is_unsure = fleet.recovering or view.lease.has_unknown_holder
    if FleetTaint.RETURNING in node.taints - wanted and is_unsure:
        # The Lease that was lost may have said that a delete is on its way.
        return AwaitingRenewal()
    return None


def untaint_obstacle(fleet: FleetView, view: PoolView) -> Reason | None:
    found = (patch_obstacle(fleet, view, node, frozenset()) for node in view.nodes if node.taints)
    return next(filter(None, found), None)
