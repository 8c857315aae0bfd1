"""List prices, for estimates. They ignore commitments and discounts, and spot prices move."""

import math
from collections.abc import Mapping
from contextlib import suppress

from tpu_pools.spec.capacity import capacity_type
from tpu_pools.spec.catalogue import generation_name
from tpu_pools.spec.cluster import region_of
from tpu_pools.spec.shapes import Shape
from tpu_pools.spec.values import map_of, show

PRICES_AS_OF = "2026-10-04"

# All in USD per chip-hour.
_ON_DEMAND = {
    "v4": {"us-central2": 3.22},
    "v5e": {"us-central1": 1.20, "europe-west4": 1.56},
    "v5p": {"us-east5": 4.20},
    "v6e": {"us-east1": 2.70, "us-east5": 2.70, "europe-west4": 2.97, "asia-northeast1": 3.24},
    "tpu7x": {"us-central1": 12.00},
}
_SPOT = {
    "v5e": {"us-central1": 0.245, "us-west4": 0.48, "europe-west4": 0.445},
    "v5p": {"us-east5": 1.68, "us-central1": 0.836},
    "v6e": {"us-east1": 0.544, "us-east5": 1.215, "europe-west4": 1.037, "asia-northeast1": 0.944},
}
_FLEX_START = {"v5e": 0.60, "v5p": 2.10, "v6e": 1.35, "tpu7x": 6.00}


def price_per_hour(
    shape: Shape,
    capacity_type: str,
    zone: str,
    overrides: Mapping[str, Mapping[str, float]] | None = None,
) -> float | None:
    """USD for one slice, or None for capacity that has no price.

    A gap is filled on the high side: a region with no figure costs what the generation's dearest
    does, and a reservation, or spot with no figure, costs the on-demand price.
    """
    generation, region = shape.generation, region_of(zone)
    own = (overrides or {}).get(generation, {})
    listed = _ON_DEMAND.get(generation, {})
    on_demand = own.get("on-demand", listed.get(region, max(listed.values(), default=None)))
    if capacity_type in own:
        per_chip: float | None = own[capacity_type]
    elif capacity_type == "flex-start":
        per_chip = _FLEX_START.get(generation)
    elif capacity_type == "spot":
        per_chip = _SPOT.get(generation, {}).get(region, on_demand)
    else:
        per_chip = on_demand
    return None if per_chip is None else round(per_chip * shape.chips, 6)


def chip_price(
    shape: Shape, capacity_type: str, zone: str, overrides: Mapping[str, Mapping[str, float]]
) -> float:
    """USD for one chip-hour, or 0 for capacity that has no price."""
    return round((price_per_hour(shape, capacity_type, zone, overrides) or 0) / shape.chips, 6)


def _price(value: object) -> float:
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            if 0 <= (price := float(value)) < math.inf:
                return price
    raise ValueError(f"{show(value)} is not a price; write USD per chip-hour, such as 1.89")


read_prices = map_of(generation_name, map_of(capacity_type, _price))
