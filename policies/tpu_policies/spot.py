"""What may run on capacity that Google can take back. A fall-back counts like a first choice."""

import math
from collections.abc import Iterator

from pydantic import Field

from tpu_policies.hand_written import HandWrittenPool
from tpu_policies.rule import fleet_rule, listed, set_rule
from tpu_policies.settings import Chips, Percent, Priority, Settings, Switch
from tpu_policies.subjects import Fleet, Pools
from tpu_policies.totals import count, fewest_slices, largest_parts, most_slices

_WAY_OUT = "remove spot from its capacity"


class Allowed(Settings):
    allowed: Switch = Field(default=True, description="Whether spot may be used at all.")


@set_rule(Allowed)
def spot_allowed(pools: Pools, settings: Allowed) -> Iterator[str]:
    """No set uses spot, unless it is allowed."""
    if not settings.allowed and "spot" in pools.kinds:
        yield f"can run on spot, which is not allowed here; {_WAY_OUT}"


class MaxSlice(Settings):
    max_chips: Chips | None = Field(default=None, description="The most chips in a slice on spot.")


@set_rule(MaxSlice)
def spot_max_slice(pools: Pools, settings: MaxSlice) -> Iterator[str]:
    """No slice of more than `maxChips` can run on spot, where losing one host stops it all."""
    most = settings.max_chips
    if most is not None and "spot" in pools.kinds and pools.shape.chips > most:
        yield (
            f"a {pools.shape.name} slice has {pools.shape.chips:,} chips, and one on spot may have"
            f" {most:,}; use a smaller shape, or {_WAY_OUT}"
        )


class MaxShare(Settings):
    max_percent: Percent = Field(
        default=100, description="Spot's largest share of a fleet's chips."
    )


@fleet_rule(MaxShare)
def spot_max_share(fleet: Fleet, settings: MaxShare) -> Iterator[str]:
    """Spot is at most `maxPercent` of a fleet's chips.

    Spot counts at its most and the rest at its least, so with minimums of 0 any spot is all.
    """
    if settings.max_percent == 100 or not any("spot" in pools.kinds for pools in fleet.members):
        return
    parts, others = [], 0
    for pools in fleet.members:
        parts.append((pools, most_slices(pools, lambda o: o.type == "spot") * pools.shape.chips))
        others += fewest_slices(pools, lambda o: o.type != "spot") * pools.shape.chips
    spot = sum(chips for _, chips in parts)
    if 100 * spot > settings.max_percent * (spot + others):
        yield (
            f"spot can be {math.ceil(1000 * spot / (spot + others)) / 10:g} percent of its chips"
            f" ({spot:,} of {spot + others:,}: {largest_parts(parts, count)}), and the most is"
            f" {settings.max_percent:g}; give a spot entry a max, or raise a minimum that is not"
            " on spot"
        )


class MaxPriority(Settings):
    max_priority: Priority | None = Field(
        default=None, description="The highest priority of a set on spot."
    )


@set_rule(MaxPriority)
def spot_max_priority(pools: Pools, settings: MaxPriority) -> Iterator[str]:
    """No set with a priority above `maxPriority` can run on spot."""
    most = settings.max_priority
    if most is not None and pools.priority > most and "spot" in pools.kinds:
        yield (
            f"has priority {pools.priority}, and spot is for {most} or lower;"
            f" lower its priority, or {_WAY_OUT}"
        )


@set_rule(Settings)
def spot_not_for_jobs(pools: Pools, _: Settings) -> Iterator[str]:
    """No set with `job` can run on spot, as its replicas can use no other pools."""
    if pools.job and "spot" in pools.kinds:
        yield f"is bound to the job {pools.job} and can run on spot; remove job, or {_WAY_OUT}"


@set_rule(Settings)
def spot_not_with_reservation(pools: Pools, _: Settings) -> Iterator[str]:
    """No pool is both spot and reserved. A set may fall back from the one to the other."""
    # A set's capacity entry cannot say both.
    if isinstance(pools, HandWrittenPool) and pools.spot and pools.reservations:
        yield (
            f"is spot and names the reservation {listed(map(str, pools.reservations))};"
            " remove spot or reservationAffinity"
        )
