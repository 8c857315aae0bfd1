"""What a plan does to a fleet's chips and to its cost."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tpu_pools.model.plan import Disposition, Plan, PoolPlan, SetPlan
from tpu_pools.model.views import Budget
from tpu_pools.planner.budgets import reserved
from tpu_pools.report.plan_data import Change
from tpu_pools.report.status import is_billed
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.prices import price_per_hour


class _Slice(NamedTuple):
    chips: int
    price: float
    budget: str | None


def change_of(old: FleetSpec, new: FleetSpec, plan: Plan, without_change: Plan) -> Change:
    """Before is what `status` shows. What the fleet only gives up bills on."""
    today = without_change if without_change.fleet else plan
    before = _existing(old, (it for it in today.pools() if not it.view.adopting))
    abandoned = [it for it in plan.pools() if it.disposition is Disposition.ABANDON]

    def after(fleet: FleetSpec) -> tuple[int, float, float]:
        """The chips, the fleet's cost, and that with what bills on."""
        slices = [it for each in plan.sets.values() for it in _in_the_end(fleet, each)]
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


def eventual(each: SetPlan) -> int:
    """How many pools the set will have."""
    deleted = (it.reason for it in each.pools if it.disposition is Disposition.DELETE and it.reason)
    rolling = sum(why.is_replaced and why.still_counts for why in deleted)
    staying = sum(
        _counts(it) for it in each.pools if it.disposition in (Disposition.KEEP, Disposition.RETAIN)
    )
    surge = sum(bool(it.supersedes) for it in each.creates) + len(_superseded(each))
    return staying + rolling + len(each.creates) + each.deferred - surge


def _counts(pool: PoolPlan) -> bool:
    return pool.reason is None or pool.reason.still_counts


def _superseded(each: SetPlan) -> set[str]:
    """The pools that stay until their successors are ready, or their jobs are done."""
    staying = [it for it in each.pools if it.disposition is not Disposition.DELETE]
    return {it.name for it in staying} & {it.view.lease.applied.supersedes for it in staying}


def _in_the_end(fleet: FleetSpec, each: SetPlan) -> Iterator[_Slice]:
    count, old = eventual(each), _superseded(each) | {it.supersedes for it in each.creates}
    for pool in each.pools:
        stays = pool.disposition is Disposition.RETAIN or (
            pool.disposition is Disposition.KEEP and not pool.view.outdated
        )
        if stays and _counts(pool) and pool.name not in old:
            yield from _existing(fleet, [pool], coming=True)
            count -= 1
    if each.spec:
        offers, shape = [new.offer for new in each.creates], each.spec.shape
        for offer in offers + [fleet.offers(each.name)[0]] * (count - len(offers)):
            price = price_per_hour(shape, offer.type, offer.zone, fleet.prices)
            yield _Slice(shape.chips, price or 0, offer.budget)


def _existing(fleet: FleetSpec, pools: Iterable[PoolPlan], *, coming: bool = False) -> list[_Slice]:
    views = (it.view for it in pools if is_billed(it.view) or (coming and not it.view.running))
    return [_Slice(view.chips, view.price(fleet) or 0, view.budget) for view in views]


def _cost(slices: Sequence[_Slice], budgets: Mapping[str, Budget]) -> float:
    used = Counter[str | None]()
    for each in slices:
        used[each.budget] += each.chips
    unused = (max(0, budget.paid - used[key]) * budget.price for key, budget in budgets.items())
    return round(sum((each.price for each in slices), 0.0) + sum(unused), 2)
