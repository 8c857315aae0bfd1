"""Caps on chips and on price, with every set at its maximum on its dearest fall-back."""

from collections.abc import Iterator, Mapping
from typing import Annotated

from pydantic import Field

from tpu_policies.rule import fleet_rule, stack_rule
from tpu_policies.settings import NUMBER, Chips, Dollars, Settings, amount, object_of
from tpu_policies.subjects import Fleet
from tpu_policies.totals import count, largest_parts, most_chips, most_per_hour
from tpu_pools.spec.capacity import capacity_type
from tpu_pools.spec.catalogue import generation_name
from tpu_pools.spec.model import Reads
from tpu_pools.spec.values import map_of


class ChipCap(Settings):
    max_chips: Chips | None = Field(default=None, description="The most chips in all.")


class PriceCap(Settings):
    max_usd_per_hour: Dollars | None = Field(default=None, description="The most for an hour.")
    # A stack's own `prices` are not used, or it could price itself under the cap.
    prices: Annotated[
        Mapping[str, Mapping[str, float]],
        Reads(map_of(generation_name, map_of(capacity_type, amount()))),
        object_of({"type": "object", "additionalProperties": NUMBER}),
    ] = Field(default={}, description="USD per chip-hour, by generation and kind of capacity.")


@fleet_rule(ChipCap)
def fleet_max_chips(fleet: Fleet, settings: ChipCap) -> Iterator[str]:
    """A fleet stays within a cap on chips, with every set at its maximum."""
    return _over_chips(fleet, settings)


@fleet_rule(PriceCap)
def fleet_max_price(fleet: Fleet, settings: PriceCap) -> Iterator[str]:
    """A fleet stays within a list price, with every set at its maximum on its dearest capacity."""
    return _over_price(fleet, settings)


@stack_rule(ChipCap)
def stack_max_chips(stack: Fleet, settings: ChipCap) -> Iterator[str]:
    """A stack's fleets and hand-written pools together stay within a cap on chips."""
    return _over_chips(stack, settings)


@stack_rule(PriceCap)
def stack_max_price(stack: Fleet, settings: PriceCap) -> Iterator[str]:
    """A stack's fleets and hand-written pools together stay within a list price."""
    return _over_price(stack, settings)


def _over_chips(fleet: Fleet, settings: ChipCap) -> Iterator[str]:
    if (cap := settings.max_chips) is None:
        return
    parts = [(pools, most_chips(pools)) for pools in fleet.members]
    if (total := sum(chips for _, chips in parts)) > cap:
        yield (
            f"can reach {total:,} chips ({largest_parts(parts, count)}), and the cap is {cap:,};"
            f" lower the maximums by {total - cap:,} chips"
        )


def _over_price(fleet: Fleet, settings: PriceCap) -> Iterator[str]:
    if (cap := settings.max_usd_per_hour) is None:
        return
    parts = [(pools, most_per_hour(pools, settings.prices)) for pools in fleet.members]
    if (total := round(sum(price for _, price in parts), 2)) > cap:
        yield (
            f"can cost {_usd(total)} an hour ({largest_parts(parts, _usd)}), and the cap is"
            f" {_usd(cap)}; lower a maximum, or give the dearest capacity entry a max"
        )


def _usd(price: float) -> str:
    return f"${price:,.2f}"


RULES = (fleet_max_chips, fleet_max_price, stack_max_chips, stack_max_price)
