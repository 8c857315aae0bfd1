"""`returnToPreferred`: one pool at a time gets a successor on a better capacity entry."""

from collections.abc import Iterator
from dataclasses import dataclass

from tpu_pools.model.views import DeclaredSet, PoolView
from tpu_pools.planner.disruption.failed import fault
from tpu_pools.spec.capacity import Offer


@dataclass(frozen=True)
class Move:
    old: PoolView
    new: PoolView

    @property
    def extra(self) -> PoolView:
        """The one of the two that does not count towards the set's target."""
        return self.old if self.new.ready else self.new


def under_way(each: DeclaredSet) -> Move | None:
    if not each.spec.return_to_preferred:
        return None
    sound = {view.name: view for view in each.pools if fault(each, view) is None}
    for new in sound.values():
        old = sound.get(new.lease.applied.supersedes or "")
        if old and new.offer in _better(each, old) and not (new.down or new.cordoned):
            return Move(old, new)
    return None


def wanted(each: DeclaredSet) -> Iterator[tuple[PoolView, Offer]]:
    """Each pool with the open entries that it could move to. Idle pools and the worst go first."""
    movable = (view for view in each.pools if not view.adopting)
    for view in sorted(movable, key=lambda it: (it.in_use, -len(_better(each, it)), it.name)):
        for offer in _better(each, view):
            full = offer.max is not None and sum(v.offer == offer for v in each.pools) >= offer.max
            if not (full or offer.key in each.blocked):
                yield view, offer


def _better(each: DeclaredSet, view: PoolView) -> list[Offer]:
    return list(each.offers[: each.offers.index(view.offer)]) if view.offer else []
