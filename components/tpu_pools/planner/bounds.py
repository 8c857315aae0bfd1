"""Whether a set has room for one more pool.

Every pool that exists counts, even one on its way out, so deletes go before the creates that need
their room. The one exception is a create that hangs: see `DeclaredSet.size`.
"""

from collections.abc import Iterator

from tpu_pools.model.reasons import BudgetFull, EntryFull, EntryLimited, Reason, SetFull
from tpu_pools.model.views import DeclaredSet, FleetView
from tpu_pools.spec.capacity import Offer


def at_maximum(set_view: DeclaredSet, offer: Offer, pools: int, on_entry: int) -> Reason | None:
    """The maximum that forbids one more pool, given the set's count in all and on the entry."""
    most = set_view.spec.scaling.bounds[1]
    if pools >= most:
        return SetFull(most)
    if offer.max is not None and on_entry >= offer.max:
        return EntryFull(offer.key, offer.max)
    return None


def budget_full(fleet: FleetView, key: str) -> BudgetFull:
    return BudgetFull(key, fleet.budgets[key].chips, fleet.budgets[key].used)


def limits_on(fleet: FleetView, set_view: DeclaredSet) -> Iterator[Reason]:
    """The limits that may be keeping a set below its target."""
    yield from set_view.unusable.values()
    if set_view.size >= (most := set_view.spec.scaling.bounds[1]):
        yield SetFull(most)
        return
    for offer in (offer for offer in set_view.offers if offer.key not in set_view.blocked):
        if offer.max is not None:
            yield EntryLimited(offer.key, offer.max)
        if offer.budget:
            yield budget_full(fleet, offer.budget)
