"""Which pools fill each set's target, and on which capacity entries its new ones go."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tpu_pools.model.plan import Target
from tpu_pools.model.views import DeclaredSet, FleetView, PoolView
from tpu_pools.planner.demand import FleetDemand, SetDemand
from tpu_pools.planner.placement import Bid, Placement, place
from tpu_pools.planner.ranking import ranked


@dataclass(frozen=True)
class SetAllocation:
    set: DeclaredSet
    target: Target
    ranked: Sequence[PoolView]
    """Its sound pools, from the most worth keeping to the least."""
    within_target: frozenset[str]
    placement: Placement


@dataclass(frozen=True)
class Allocation:
    sets: Mapping[str, SetAllocation]
    crowded: frozenset[str]
    """The budgets that have less room left than the new pools placed on them need."""


def allocate(fleet: FleetView, wanted: FleetDemand) -> Allocation:
    pools = {name: ranked(each.set, each.promises.waiters) for name, each in wanted.sets.items()}
    bids = [_bid(each, pools[name]) for name, each in wanted.sets.items()]
    placements = place(bids, _chips_to_share(fleet, wanted, bids))
    sets = {
        name: SetAllocation(
            each.set,
            each.target,
            pools[name],
            _within_target(each, pools[name], placements[name]),
            placements[name],
        )
        for name, each in wanted.sets.items()
    }
    return Allocation(sets, _crowded(fleet, sets.values()))


def _bid(wanted: SetDemand, pools: Sequence[PoolView]) -> Bid:
    each = wanted.set
    return Bid(
        set=each.name,
        priority=each.spec.priority,
        chips=each.spec.shape.chips,
        target=wanted.target,
        offers=each.offers,
        blocked=each.blocked,
        pools=[view for view in pools if view.offer and _in_range(wanted, view)],
        rolled_out=max(0, each.rolling_from - len(pools)),
    )


def _within_target(
    wanted: SetDemand, pools: Sequence[PoolView], placement: Placement
) -> frozenset[str]:
    placed = {view.name for view in placement.kept}
    # A pool on an entry that the set no longer has stands in for a new one until it is rolled.
    eligible = [v for v in pools if v.name in placed or (not v.offer and _in_range(wanted, v))]
    return frozenset(view.name for view in eligible[: wanted.target.pools])


def _in_range(wanted: SetDemand, view: PoolView) -> bool:
    """A job-bound set owns exactly the indices below its target."""
    if wanted.set.spec.job is None:
        return True
    return view.index is not None and view.index < wanted.target.pools


def _chips_to_share(fleet: FleetView, wanted: FleetDemand, bids: Iterable[Bid]) -> dict[str, int]:
    """Each budget, less the pools that are in no bid for it and yet cannot be deleted."""
    bidding = {view.name for bid in bids for view in bid.pools}
    chips = {key: budget.chips for key, budget in fleet.budgets.items()}
    for view in fleet.pools():
        stays = view.in_use or view.lease.set in wanted.left_alone
        if stays and view.name not in bidding and view.budget in chips:
            chips[view.budget] -= view.chips
    return chips


def _crowded(fleet: FleetView, sets: Iterable[SetAllocation]) -> frozenset[str]:
    needed: dict[str, int] = {}
    for each in sets:
        for offer in each.placement.new:
            if offer.budget:
                needed[offer.budget] = needed.get(offer.budget, 0) + each.set.spec.shape.chips
    return frozenset(key for key, chips in needed.items() if chips > fleet.budgets[key].free)
