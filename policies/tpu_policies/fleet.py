"""Rules for a fleet as a whole: caps on chips and on price, guarantees, and preemption."""

from collections.abc import Iterator, Mapping
from typing import Annotated

from pydantic import BeforeValidator, Field

from tpu_policies.rule import fleet_rule, stack_rule
from tpu_policies.settings import Chips, Dollars, Seconds, Settings, Switch, amount
from tpu_policies.subjects import Fleet
from tpu_policies.totals import count, largest_parts, most_at_once, most_chips, most_per_hour
from tpu_pools.spec.capacity import capacity_type
from tpu_pools.spec.catalogue import generation_name
from tpu_pools.spec.durations import format_duration
from tpu_pools.spec.values import map_of


class ChipCap(Settings):
    max_chips: Chips | None = Field(default=None, description="The most chips in all.")


class PriceCap(Settings):
    max_usd_per_hour: Dollars | None = Field(default=None, description="The most USD an hour.")
    # A stack's own `prices` are not used, or it could price itself under the cap.
    prices: Annotated[
        Mapping[str, Mapping[str, Dollars]],
        BeforeValidator(map_of(generation_name, map_of(capacity_type, amount()))),
    ] = Field(
        default={},
        description="USD per chip-hour, as `{GENERATION: {CAPACITY: PRICE}}`. The stack's own"
        " `prices` are ignored.",
    )


class PreemptionTerms(Settings):
    allowed: Switch = Field(default=True, description="Whether a set may have `preemption`.")
    min_grace_seconds: Seconds | None = Field(default=None, description="The shortest `grace`.")


@fleet_rule(ChipCap)
def fleet_max_chips(fleet: Fleet, settings: ChipCap) -> Iterator[str]:
    """A fleet has at most `maxChips`, with every set at its maximum."""
    return _over_chips(fleet, settings)


@fleet_rule(PriceCap)
def fleet_max_price(fleet: Fleet, settings: PriceCap) -> Iterator[str]:
    """A fleet costs at most `maxUsdPerHour`, with its most expensive entries filled first."""
    return _over_price(fleet, settings)


@fleet_rule(Settings, "advisory")  # Or it would refuse to shrink a fleet.
def fleet_guarantees_fit(fleet: Fleet, settings: Settings) -> Iterator[str]:
    """The teams' guarantees add up to no more than the sets' maximums and stated budgets allow."""
    if fleet.spec is None:
        return
    teams = fleet.spec.teams.values()
    for generation in sorted({it for team in teams for it in team.guaranteed}):
        promised = sum(team.guaranteed.get(generation, 0) for team in teams)
        if promised > (most := most_at_once(fleet.spec, generation)):
            yield (
                f"guarantees its teams {promised:,} {generation} chips, and can have {most:,};"
                " lower a guarantee, or raise a maximum or a budget"
            )


@fleet_rule(PreemptionTerms)
def fleet_preemption(fleet: Fleet, settings: PreemptionTerms) -> Iterator[str]:
    """Sets have `preemption` only if it is allowed, and with enough `grace`."""
    least = settings.min_grace_seconds or 0
    for name, spec in sorted(fleet.spec.sets.items()) if fleet.spec else ():
        if spec.preemption and not settings.allowed:
            yield f"set {name} has preemption, which is not allowed here; remove it"
        elif spec.preemption and spec.preemption.grace < least:
            grace, shortest = format_duration(spec.preemption.grace), format_duration(least)
            yield f"set {name} has a grace of {grace}; give it {shortest} or more"


@stack_rule(ChipCap)
def stack_max_chips(stack: Fleet, settings: ChipCap) -> Iterator[str]:
    """A stack's fleets and hand-written pools together have at most `maxChips`."""
    return _over_chips(stack, settings)


@stack_rule(PriceCap)
def stack_max_price(stack: Fleet, settings: PriceCap) -> Iterator[str]:
    """A stack's fleets and hand-written pools together cost at most `maxUsdPerHour`."""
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
