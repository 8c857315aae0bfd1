"""What a plan does to a fleet's chips and to its cost."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tpu_pools.model.plan import Disposition, Plan, PoolPlan, SetPlan
from tpu_pools.model.views import Budget
from tpu_pools.planner.budgets import reserved
from tpu_pools.report.plan_data import Change
from tpu_pools.report.pool_phase import is_billed
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.prices import price_per_hour


class _Slice(NamedTuple):
    chips: int
    price: float
    budget: str | None


def change_of(old: FleetSpec, new: FleetSpec, plan: Plan, without_change: Plan) -> Change:
    """The totals now, as `status` shows them, and once the plan has run its course."""
    today = without_change if without_change.fleet else plan
    before = _existing(old, (it for it in today.pools() if not it.view.adopting))
    abandoned = [it for it in plan.pools() if it.disposition is Disposition.ABANDON]

    def after(fleet: FleetSpec) -> tuple[int, float, float]:
        """The final chips and cost, and that cost plus what the fleet gives up but still pays."""
        slices = [it for set_plan in plan.sets.values() for it in _final_slices(fleet, set_plan)]
        own = {key: replace(plan.budgets[key], price=it) for key, _, _, it in reserved(fleet)}
        everything = [*slices, *_existing(fleet, abandoned)]
        paid = {**without_change.budgets, **own}
        for key, was in without_change.budgets.items():
            paid[key] = max(paid[key], replace(was, price=paid[key].price), key=lambda it: it.paid)
        in_all = _cost(everything, paid)
        return sum(it.chips for it in slices), _cost(slices, own), in_all

    chips, own, cost = after(new.model_copy(update={"prices": old.prices}))
    return Change(
        sum(it.chips for it in before),
        chips,
        _cost(before, without_change.budgets),
        cost,
        bills_on=round(cost - own, 2),
        repricing=round(after(new)[2] - cost, 2),
    )


def final_size(set_plan: SetPlan) -> int:
    """How many pools the set will have once the plan has run its course."""
    deleted = (it.reason for it in set_plan.pools if it.disposition is Disposition.DELETE)
    rolling = sum(why.is_replaced and why.still_counts for why in deleted if why)
    kept = (it for it in set_plan.pools if it.disposition in (Disposition.KEEP, Disposition.RETAIN))
    staying = sum(map(_counts_towards_target, kept))
    surge = sum(bool(it.supersedes) for it in set_plan.creates) + len(_superseded(set_plan))
    return staying + rolling + len(set_plan.creates) + set_plan.deferred - surge


def _counts_towards_target(pool: PoolPlan) -> bool:
    return pool.reason is None or pool.reason.still_counts


def _superseded(set_plan: SetPlan) -> set[str]:
    """The pools that stay until their successors are ready, or their jobs are done."""
    staying = [it for it in set_plan.pools if it.disposition is not Disposition.DELETE]
    return {it.name for it in staying} & {it.view.lease.applied.supersedes for it in staying}


def _final_slices(fleet: FleetSpec, set_plan: SetPlan) -> Iterator[_Slice]:
    """The set's final slices. Those that have no create yet are priced on its first entry."""
    count = final_size(set_plan)
    old = _superseded(set_plan) | {it.supersedes for it in set_plan.creates}
    for pool in set_plan.pools:
        stays = pool.disposition is Disposition.RETAIN or (
            pool.disposition is Disposition.KEEP and not pool.view.outdated
        )
        if stays and _counts_towards_target(pool) and pool.name not in old:
            yield from _existing(fleet, [pool], coming=True)
            count -= 1
    if set_plan.spec:
        offers, shape = [new.offer for new in set_plan.creates], set_plan.spec.shape
        for offer in offers + [fleet.offers(set_plan.name)[0]] * (count - len(offers)):
            price = price_per_hour(shape, offer.type, offer.zone, fleet.prices)
            yield _Slice(shape.chips, price or 0, offer.budget)


def _existing(fleet: FleetSpec, pools: Iterable[PoolPlan], *, coming: bool = False) -> list[_Slice]:
    views = (it.view for it in pools if is_billed(it.view) or (coming and not it.view.running))
    return [_Slice(view.chips, view.price(fleet) or 0, view.budget) for view in views]


def _cost(slices: Sequence[_Slice], budgets: Mapping[str, Budget]) -> float:
    used = Counter[str | None]()
    for it in slices:
        used[it.budget] += it.chips
    unused = (max(0, budget.paid - used[key]) * budget.price for key, budget in budgets.items())
    return round(sum((it.price for it in slices), 0.0) + sum(unused), 2)
