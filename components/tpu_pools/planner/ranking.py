"""Which of a set's pools are most worth keeping."""

from collections.abc import Container, Mapping
from typing import NamedTuple

from tpu_pools.model.stored.pool_lease import Cooling
from tpu_pools.model.views import DeclaredSet, PoolView
from tpu_pools.planner.disruption.failed import fault


class _Rank(NamedTuple):
    """Compared from the top. The pool of which a line is false, or lower, is kept first."""

    not_adopted_yet: bool
    """It can stand in for a new pool, but displaces none of ours."""
    not_held: bool
    not_in_use: bool
    unfit: bool
    returning: bool
    """A choice once made stands, so that rounds do not undo each other."""
    not_just_released: bool
    not_promised: bool
    cordoned: bool
    draining: bool
    unanswered: bool
    creating: bool
    unready: bool
    outdated: bool
    not_cooling: bool
    place_in_capacity_list: int
    pool_index: int
    name: str


def ranked(each: DeclaredSet, promised: Container[str], unfit: Container[str]) -> list[PoolView]:
    """The set's sound pools, from the most worth keeping to the least."""
    places = {offer.key: place for place, offer in enumerate(each.offers)}
    sound = (view for view in each.pools if fault(each, view) is None)
    return sorted(sound, key=lambda view: _rank(view, places, promised, unfit))


def _rank(
    view: PoolView, places: Mapping[str, int], promised: Container[str], unfit: Container[str]
) -> _Rank:
    lease = view.lease
    return _Rank(
        not_adopted_yet=view.adopting,
        not_held=not lease.is_held,
        not_in_use=not view.in_use,
        unfit=view.name in unfit,
        returning=view.returning,
        not_just_released=lease.use.cooling != Cooling.RELEASED,
        not_promised=view.name not in promised,
        cordoned=view.cordoned,
        draining=lease.phase.draining is not None,
        unanswered=view.pool is None,
        creating=view.creating,
        unready=not view.ready,
        outdated=bool(view.outdated),
        not_cooling=lease.use.cooling is None,
        place_in_capacity_list=places.get(lease.facts.entry, len(places)),
        pool_index=-1 if view.index is None else view.index,
        name=view.name,
    )
