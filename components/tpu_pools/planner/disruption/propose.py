"""Gathering the pools that are wanted back. A pool gets the first reason that applies to it."""

from collections.abc import Collection, Iterator, Mapping

from tpu_pools.model.plan import Verdict
from tpu_pools.model.views import FleetView
from tpu_pools.planner.allocate import Allocation
from tpu_pools.planner.disruption import (
    failed,
    lapsed,
    outdated,
    over_budget,
    removed,
    superseded,
    surplus,
    unready,
)
from tpu_pools.planner.disruption.proposal import Proposal
from tpu_pools.planner.grow import Growth


def propose(fleet: FleetView, allocation: Allocation) -> list[Proposal]:
    first: dict[str, Proposal] = {}
    for proposal in _every_reason(fleet, allocation):
        first.setdefault(proposal.view.name, proposal)
    return list(first.values())


def _every_reason(fleet: FleetView, allocation: Allocation) -> Iterator[Proposal]:
    yield from removed.propose(fleet, allocation.crowded)
    for each in allocation.sets.values():
        yield from failed.propose(each.set)
        yield from over_budget.propose(each)
        yield from surplus.propose(each)
        yield from superseded.propose(each)
        yield from lapsed.propose(fleet, each.set)


def propose_rolls(
    allocation: Allocation,
    verdicts: Mapping[str, Verdict],
    growth: Mapping[str, Growth],
    force: Collection[str],
) -> list[Proposal]:
    """The replacements that go a few at a time, among the pools that have no verdict yet."""
    return [
        proposal
        for name, each in allocation.sets.items()
        for proposal in (
            *unready.propose(each, verdicts, force),
            *outdated.propose(each, verdicts, growth[name], force),
        )
    ]
