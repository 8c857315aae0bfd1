"""The review of a config change, and the wording of its totals."""

from collections.abc import Iterator, Mapping
from typing import Any

from tpu_pools.model.plan import Plan
from tpu_pools.report.change import change_of
from tpu_pools.report.plan_data import Review, Setting, Totals
from tpu_pools.report.preview import actions_of, describe_sets
from tpu_pools.report.reasons import words
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.prices import PRICES_AS_OF
from tpu_pools.spec.worst_case import Prices, widest_bounds, worst_case_totals


def review_of(old: FleetSpec | None, new: FleetSpec, plan: Plan, without_change: Plan) -> Review:
    """The review of a change. `without_change` is the plan for `old`; a new fleet has no `old`."""
    prices = (old or new).prices
    (chips, cost), (new_chips, new_cost) = _worst(old, prices), _worst(new, prices)
    repricing = round(_worst(new, new.prices)[1] - new_cost, 2)
    return Review(
        fleets=(new.fleet,),
        actions=tuple(actions_of(plan, without_change)),
        change=change_of(old or new, new, plan, without_change),
        worst_case=Totals(chips, new_chips, cost, new_cost, repricing),
        settings=tuple(_settings("", old.to_wire() if old else {}, new.to_wire())),
    )


def describe(plan: Plan, without_change: Plan, review: Review) -> list[str]:
    """The lines of a preview; none if there is nothing to do or to say."""
    lines = describe_sets(plan, without_change)
    if lines or _has_changed(review.change) or _has_changed(review.worst_case):
        lines += (totals_line(*it) for it in totals(review))
        lines.append(f"Prices are the stack's own, or list prices of {PRICES_AS_OF}.")
    return [*lines, *(f"warning: {words(warning)}" for warning in plan.warnings)]


def _has_changed(it: Totals) -> bool:
    return bool(it.chips_change or it.cost_change or it.repricing)


def totals(review: Review) -> Iterator[tuple[str, Totals | float]]:
    """The figures worth showing, each with its label."""
    yield "Now", review.change
    if review.change.bills_on:
        yield "Of that, abandoned pools and reservations that bill on", review.change.bills_on
    if review.change.repricing:
        yield "The new `prices`, left out here, add", review.change.repricing
    yield "At worst", review.worst_case
    if review.worst_case.repricing:
        yield "The new `prices`, left out here, add", review.worst_case.repricing


def totals_line(label: str, it: Totals | float) -> str:
    if not isinstance(it, Totals):
        return f"{label}: {_dollars(it)} an hour"
    return (
        f"{label}: {it.chips_before:,} → {it.chips_after:,} chips ({it.chips_change:+,}); "
        f"{_dollars(it.cost_before)} → {_dollars(it.cost_after)} an hour "
        f"({'+' * (it.cost_change >= 0)}{_dollars(it.cost_change)})"
    )


def _dollars(amount: float) -> str:
    return f"{'-' * (amount < 0)}${abs(amount):,.2f}"


def _worst(fleet: FleetSpec | None, prices: Prices) -> tuple[int, float]:
    if fleet is None:
        return 0, 0.0
    parts = [
        worst_case_totals(spec.shape, widest_bounds(spec)[1], fleet.offers(name), prices)
        for name, spec in fleet.sets.items()
    ]
    return sum(chips for chips, _ in parts), round(sum((cost for _, cost in parts), 0.0), 2)


def _settings(path: str, old: Any, new: Any) -> Iterator[Setting]:
    if (old or new) and all(it is None or isinstance(it, Mapping) for it in (old, new)):
        old, new = old or {}, new or {}
        for key in sorted(old.keys() | new.keys()):
            yield from _settings(f"{path}.{key}" if path else key, old.get(key), new.get(key))
    elif old != new:
        yield Setting(path, old, new)
