"""Decides which slices are closed to new pods, so that a controller's next pods go elsewhere.

A job with a lease decides for itself, so its slices are never closed.
"""

from collections import Counter
from collections.abc import Mapping
from functools import cache, cached_property

from tpu_pools.model.plan import Verdict
from tpu_pools.model.pods import Pod
from tpu_pools.model.snapshot import FleetTaint
from tpu_pools.model.views import FleetView, PoolView
from tpu_pools.planner.allocate import Allocation
from tpu_pools.planner.bounds import at_maximum
from tpu_pools.planner.pending.fit import host_of
from tpu_pools.spec.names import is_relayed


class ClosedSlices:
    def __init__(
        self, fleet: FleetView, allocation: Allocation, verdicts: Mapping[str, Verdict]
    ) -> None:
        self._fleet, self._allocation, self._verdicts = fleet, allocation, verdicts
        self._has_better, self._can_make = cache(self._has_better_in), cache(self._can_make_in)

    def is_closed(self, view: PoolView) -> bool:
        hold = view.lease.use.hold
        if view.adopting or not view.nodes or (hold and not is_relayed(hold.holder)):
            return False
        if view.down:  # In an outage, no other slice would be readier.
            is_closed = any(FleetTaint.CLOSED in node.taints for node in view.nodes)
            return is_closed or not self._fleet.outage
        return bool(view.outdated) and not hold and self._has_alternative(view)

    def _has_alternative(self, view: PoolView) -> bool:
        """Whether an outdated slice's next pods could have a good one instead."""
        set_view = self._fleet.declared[view.lease.set]
        is_rolled = (
            set_view.spec.max_unavailable or set_view.spec.max_surge
        ) and not set_view.spec.job
        if not is_rolled or view.name in self._allocation.outcome_by_pool or self._is_needed(view):
            return False
        # An idle one serves the next job before a new one is created.
        is_draining = view.lease.is_held or view.lease.phase.draining is not None
        return self._has_better(set_view.name) or (is_draining and self._can_make(set_view.name))

    def _is_needed(self, view: PoolView) -> bool:
        """Whether a pending pod needs this slice: its kin are on it, or no new one would fit."""
        if any(pod.is_live and pod.kin in self._pending_kin for pod in view.pods):
            return True
        host = host_of(self._fleet.spec, view)
        return any(not host.misfit(pod) for pod in self._unplaced)

    @cached_property
    def _pending_kin(self) -> set[str]:
        return {pod.kin for pod in self._fleet.snapshot.pending.values() if pod.kin}

    @cached_property
    def _unplaced(self) -> list[Pod]:
        unplaced = self._allocation.pods.unplaced
        alike = {pod.template: pod for pod in self._fleet.snapshot.pods if pod.name in unplaced}
        return list(alike.values())

    def _has_better_in(self, set_name: str) -> bool:
        return any(
            it.is_available and not it.outdated for it in self._fleet.declared[set_name].pools
        )

    def _can_make_in(self, set_name: str) -> bool:
        """Whether a good pool is on its way in the set, or there is room to create one."""
        set_view, budgets = self._fleet.declared[set_name], self._fleet.budgets
        coming = (
            it for it in set_view.pools if not (it.ready or it.down or it.failure or it.outdated)
        )
        if any(it.name not in self._verdicts for it in coming):
            return True
        on_entry = Counter(view.offer for view in set_view.pools)
        has_room = (
            not at_maximum(set_view, offer, set_view.size, on_entry[offer])
            and not (offer.budget and budgets[offer.budget].free < set_view.spec.shape.chips)
            for offer in set_view.offers
            if offer.key not in set_view.blocked
        )
        is_below_limit = set_view.size < self._allocation.targets[set_name].limit
        return set_view.spec.scaling.follows_demand and is_below_limit and any(has_room)
