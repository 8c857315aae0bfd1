"""Gathers the pools to be deleted. A pool gets the first reason that applies to it."""

from collections.abc import Iterator

from tpu_pools.model.views import FleetView
from tpu_pools.planner.allocate import Allocation
from tpu_pools.planner.disruption import failed, lapsed, removed, surplus
from tpu_pools.planner.disruption.proposal import Proposal


def propose(fleet: FleetView, allocation: Allocation) -> list[Proposal]:
    first: dict[str, Proposal] = {}
    for proposal in _every_reason(fleet, allocation):
        first.setdefault(proposal.view.name, proposal)
    return list(first.values())


def _every_reason(fleet: FleetView, allocation: Allocation) -> Iterator[Proposal]:
    yield from removed.propose(fleet, allocation.assignment.given_up)
    for set_view in map(fleet.declared.__getitem__, allocation.targets):
        yield from failed.propose(set_view)
        yield from surplus.propose(fleet, set_view, allocation)
        yield from lapsed.propose(fleet, set_view)
