"""Surges: a successor is created first, and the old pool goes once that is ready.

`maxSurge` allows that for rolls. `returnToPreferred` does it for pools on a fall-back.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tpu_pools.model.asks import Ask, Fit, Kind
from tpu_pools.model.views import DeclaredSet, PoolView
from tpu_pools.planner.disruption.failed import fault
from tpu_pools.spec.names import by_number


class Pair(NamedTuple):
    """An old pool and the successor that was created for it."""

    old: PoolView
    new: PoolView

    @property
    def extra(self) -> PoolView:
        """The one of the two that does not count towards the set's size."""
        return self.old if self.new.ready and not self.old.in_use else self.new


def pairs(set_view: DeclaredSet) -> list[Pair]:
    """The surges that are under way in a set."""
    if not set_view.spec.surge:
        return []
    sound, found = {view.name: view for view in set_view.pools if fault(set_view, view) is None}, {}
    for new in sound.values():
        old = sound.get(new.lease.applied.supersedes or "")
        is_better = old and (old.outdated or new.lease.facts.entry in _better(set_view, old))
        if old and is_better and not (new.down or new.cordoned or new.outdated):
            found[old] = Pair(old, new)
    # A long job does not keep the surge from outdated pools that have come free.
    idle = (it for it in sound.values() if it.outdated and not (it.in_use or it in found))
    return [it._replace(old=next(idle, it.old)) if it.old.in_use else it for it in found.values()]


def asks(set_view: DeclaredSet, under_way: Sequence[Pair]) -> Iterator[Ask]:
    """Ask for room for the next few successors: of idle pools first, then of the worst placed.

    A pool on an entry that the set no longer has frees no room on the others. So it needs room for
    a successor even if it is to be deleted first.
    """
    spec, paired = set_view.spec, {view for pair in under_way for view in pair}
    asked = Counter[tuple[str, bool]]()
    old = (it for it in set_view.pools if it.outdated or spec.return_to_preferred)
    old = (
        it for it in old if not (it in paired or it.adopting or it.overdue or fault(set_view, it))
    )
    for place, view in enumerate(sorted(old, key=lambda it: _turn(set_view, it))):
        entries, slots = _better(set_view, view), spec.surge - len(under_way)
        has_no_entry = view.offer is None and not view.in_use
        if view.outdated:
            entries += [view.offer.key] if view.offer else []
            slots = max(0, spec.max_surge - len(under_way)) + has_no_entry * spec.max_unavailable
        if entries and asked[kind := (view.lease.facts.entry, bool(view.outdated))] < slots:
            asked[kind] += 1
            fit = Fit(set_view.name, frozenset(entries), only_new=True)
            least = int(has_no_entry and spec.scaling.bounds[0] > 0)
            yield Ask(Kind.SUCCESSOR, view.name, (fit,), least, since=place)


def _turn(set_view: DeclaredSet, view: PoolView) -> tuple[object, ...]:
    return view.in_use, not view.returning, -len(_better(set_view, view)), by_number(view.name)


def _better(set_view: DeclaredSet, view: PoolView) -> list[str]:
    """The entries that the set prefers to the pool's."""
    last = set_view.offers.index(view.offer) if view.offer else len(set_view.offers)
    return [offer.key for offer in set_view.offers[:last]]
