"""Which pools fill each set's target, and on which capacity entries its new ones go."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tpu_pools.model.plan import Target
from tpu_pools.model.views import DeclaredSet, FleetView, PoolView
from tpu_pools.planner import moves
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
    unfit: frozenset[str]
    """The idle pools that its pending pods cannot use."""
    move: moves.Move | None


@dataclass(frozen=True)
class Allocation:
    sets: Mapping[str, SetAllocation]
    crowded: frozenset[str]
    """The budgets that have less room left than the new pools placed on them need."""


def allocate(fleet: FleetView, wanted: FleetDemand) -> Allocation:
    moving = {name: moves.under_way(each.set) for name, each in wanted.sets.items()}
    extra = {move.extra for move in moving.values() if move}
    pools = {name: _ranked(each, extra) for name, each in wanted.sets.items()}
    bids = [_bid(each, pools[name]) for name, each in wanted.sets.items()]
    placements = place(bids, _chips_to_share(fleet, wanted, bids, extra))
    sets = {
        name: SetAllocation(
            each.set,
            each.target,
            pools[name],
            _within_target(each, pools[name], placements[name]),
            placements[name],
            each.pending.unfit,
            moving[name],
        )
        for name, each in wanted.sets.items()
    }
    return Allocation(sets, _crowded(fleet, sets.values()))


def _ranked(each: SetDemand, extra: Container[PoolView]) -> list[PoolView]:
    pools = ranked(each.set, {*each.promises.waiters, *each.pending.pools}, each.pending.unfit)
    return [view for view in pools if view not in extra]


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
        keep=_most_to_keep(wanted, pools),
        floor=wanted.floor if each.spec.scaling.follows_demand else wanted.target.pools,
        wishes=wanted.pending.new,
        rolled_out=max(0, each.rolling_from - len(pools)),
    )


def _within_target(
    wanted: SetDemand, pools: Sequence[PoolView], placement: Placement
) -> frozenset[str]:
    placed = {view.name for view in placement.kept}
    # A pool on an entry that the set no longer has stands in for a new one until it is rolled.
    eligible = [v for v in pools if v.name in placed or (not v.offer and _in_range(wanted, v))]
    return frozenset(view.name for view in eligible[: _most_to_keep(wanted, pools)])


def _most_to_keep(wanted: SetDemand, pools: Sequence[PoolView]) -> int:
    """Above its floor, a set's idle pools make way for those that its pending pods can use."""
    target, pending = wanted.target.pools, wanted.pending
    if not (pending.unfit and wanted.set.spec.scaling.follows_demand) or wanted.set.spec.job:
        return target
    needed = sum(view.name not in pending.unfit for view in pools)
    return min(target, max(target - len(pending.new), wanted.floor, needed))


def _in_range(wanted: SetDemand, view: PoolView) -> bool:
    """A job-bound set owns exactly the indices below its target."""
    if wanted.set.spec.job is None:
        return True
    return view.index is not None and view.index < wanted.target.pools


def _chips_to_share(
    fleet: FleetView, wanted: FleetDemand, bids: Iterable[Bid], extra: Container[PoolView]
) -> dict[str, int]:
    """Each budget, less the pools that are in no bid for it and yet cannot be deleted."""
    bidding = {view.name for bid in bids for view in bid.pools}
    chips = {key: budget.chips for key, budget in fleet.budgets.items()}
    left_alone = {*wanted.left_alone, *(it.name for it in fleet.removed.values() if it.left_alone)}
    for view in fleet.pools():
        stays = view.in_use or view in extra or view.lease.set in left_alone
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
