"""Sums over a set's bounds and fall-backs, at their worst."""

from collections.abc import Callable, Iterable, Mapping

from tpu_policies.subjects import Pools, Unreadable, known
from tpu_pools.spec.capacity import Offer, left_over
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.worst_case import dearest_price, worst_case_totals

_NAMED = 5


def most_slices(pools: Pools, on: Callable[[Offer], bool] = lambda _: True) -> int:
    """The most slices that the chosen entries can hold at once."""
    most = pools.bounds[1]
    return most - left_over(most, filter(on, pools.offers))


def fewest_slices(pools: Pools, on: Callable[[Offer], bool]) -> int:
    """The part of the minimum that has nowhere to go but the chosen entries."""
    return left_over(pools.bounds[0], (offer for offer in pools.offers if not on(offer)))


def most_chips(pools: Pools) -> int:
    return most_slices(pools) * pools.shape.chips


def most_at_once(fleet: FleetSpec, generation: str) -> int:
    """The chips of one generation that jobs can have, within the budgets that the stack states."""
    in_all, unbudgeted, budgets = 0, 0, dict[str | None, int]()
    for name, spec in fleet.sets.items():
        if spec.shape.generation == generation:
            most, offers = spec.scaling.largest[1], fleet.offers(name)
            free = (offer for offer in offers if offer.chips is None)
            in_all += (most - left_over(most, offers)) * spec.shape.chips
            unbudgeted += (most - left_over(most, free)) * spec.shape.chips
            budgets |= {offer.budget: offer.chips for offer in offers if offer.chips is not None}
    return min(in_all, unbudgeted + sum(budgets.values()))


def most_per_hour(pools: Pools, prices: Mapping[str, Mapping[str, float]]) -> float:
    """The most USD an hour, with the dearest entries filled first."""
    for offer in pools.offers:
        known(offer.zone, "cluster.location")
        if dearest_price(pools.shape, offer, prices) is None:
            raise Unreadable(
                f"{pools.generation} has no list price; give one in this rule's prices"
            )
    return worst_case_totals(pools.shape, pools.bounds[1], pools.offers, prices)[1]


def largest_parts(parts: Iterable[tuple[Pools, float]], spell: Callable[[float], str]) -> str:
    """The largest contributors to a total, so that the reader knows where to cut."""
    ranked = sorted((part for part in parts if part[1]), key=lambda part: -part[1])
    named = [f"{pools.label} {spell(size)}" for pools, size in ranked[:_NAMED]]
    return ", ".join(named + [f"{len(ranked) - _NAMED} more"] * (len(ranked) > _NAMED))


def count(number: float) -> str:
    return f"{number:,.0f}"
