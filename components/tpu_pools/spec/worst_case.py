"""A set's largest size and cost, for the policy pack and for previews.

Any capacity entry may fail, so any mix of entries can come about, each up to its own `max`.
Reservation budgets are left out: they could only lower a total.
"""

from collections.abc import Iterable, Mapping

from tpu_pools.spec.capacity import Offer
from tpu_pools.spec.pool_set import PoolSet
from tpu_pools.spec.prices import price_per_hour
from tpu_pools.spec.shapes import Shape

Prices = Mapping[str, Mapping[str, float]]


def widest_bounds(spec: PoolSet) -> tuple[int, int]:
    """The bounds of the set's largest window, with a surge added to the maximum."""
    least, most = spec.scaling.largest
    return least, most + min(spec.surge, most)


def worst_case_totals(
    shape: Shape, most: int, offers: Iterable[Offer], prices: Prices
) -> tuple[int, float]:
    """The chips and USD an hour of `most` slices, with the dearest entries filled first."""
    priced = [(dearest_price(shape, offer, prices) or 0.0, offer) for offer in offers]
    left, cost = most, 0.0
    for price, offer in sorted(priced, key=lambda pair: -pair[0]):
        slices = left if offer.max is None else min(left, offer.max)
        left, cost = left - slices, cost + slices * price
    return (most - left) * shape.chips, cost


def dearest_price(shape: Shape, offer: Offer, prices: Prices) -> float | None:
    """USD an hour for one slice. Capacity with no price of its own counts as on demand."""
    own = price_per_hour(shape, offer.type, offer.zone, prices)
    return price_per_hour(shape, "on-demand", offer.zone, prices) if own is None else own
