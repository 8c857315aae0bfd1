"""Unanswered creates that may not be repeated, since a bound or a budget has been lowered."""

from collections.abc import Iterator

from tpu_pools.model.reasons import CreateLapsed, Reason
from tpu_pools.model.views import DeclaredSet, FleetView, PoolView
from tpu_pools.planner import bounds
from tpu_pools.planner.disruption.proposal import Proposal
from tpu_pools.spec.capacity import Offer


def propose(fleet: FleetView, set_view: DeclaredSet) -> Iterator[Proposal]:
    for view in set_view.changed:
        if (
            view.pool is None
            and view.offer
            and (limit := _limit_passed(fleet, set_view, view.offer, view))
        ):
            yield Proposal(view, CreateLapsed(limit))


def _limit_passed(
    fleet: FleetView, set_view: DeclaredSet, offer: Offer, view: PoolView
) -> Reason | None:
    if offer.budget and fleet.budgets[offer.budget].free < 0:
        return bounds.budget_full(fleet, offer.budget)
    on_entry = sum(it.offer == offer for it in set_view.pools)
    surge = set_view.spec.surge if view.lease.applied.supersedes else 0
    # The counts include the pool in question.
    return bounds.at_maximum(set_view, offer, set_view.size - 1 - surge, on_entry - 1)
