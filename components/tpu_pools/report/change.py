"""What a plan does to a fleet's chips and to its cost."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tpu_pools.model.plan import Fate, Plan, PoolPlan, SetPlan
from tpu_pools.model.views import Budget, PoolView
from tpu_pools.report.plan_data import Change
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.prices import price_per_hour


class _Slice(NamedTuple):
    chips: int
    price: float
    budget: str | None


def change_of(fleet: FleetSpec, plan: Plan, without_change: Plan) -> Change:
    """A reservation that the fleet starts or stops using bills as before."""
    views = (pool.view for pool in plan.pools())
    before = [_existing(fleet, view) for view in views if view.running and not view.adopting]
    after = [it for each in plan.sets.values() for it in _in_the_end(fleet, each)]
    old, new = without_change.budgets, plan.budgets
    return Change(
        sum(it.chips for it in before),
        sum(it.chips for it in after),
        _cost(before, {**new, **old}),
        _cost(after, {**old, **new}),
    )


def eventual(each: SetPlan) -> int:
    """How many pools the set will have."""
    deleted = (it.reason for it in each.pools if it.fate is Fate.DELETE and it.reason)
    rolling = sum(why.is_replaced and why.still_counts for why in deleted)
    staying = sum(_counts(it) for it in each.pools if it.fate in (Fate.KEEP, Fate.RETAIN))
    surge = sum(bool(it.supersedes) for it in each.creates) + len(_superseded(each))
    return staying + rolling + len(each.creates) + each.deferred - surge


def _counts(pool: PoolPlan) -> bool:
    return pool.reason is None or pool.reason.still_counts


def _superseded(each: SetPlan) -> set[str]:
    """The pools that stay until their successors are ready, or their jobs are done."""
    staying = [it for it in each.pools if it.fate is not Fate.DELETE]
    return {it.name for it in staying} & {it.view.lease.applied.supersedes for it in staying}


def _in_the_end(fleet: FleetSpec, each: SetPlan) -> Iterator[_Slice]:
    count, old = eventual(each), _superseded(each) | {it.supersedes for it in each.creates}
    for pool in each.pools:
        stays = pool.fate is Fate.RETAIN or (pool.fate is Fate.KEEP and not pool.view.outdated)
        if stays and _counts(pool) and pool.name not in old:
            yield _existing(fleet, pool.view)
            count -= 1
    if each.spec:
        offers, shape = [new.offer for new in each.creates], each.spec.shape
        for offer in offers + [fleet.offers(each.name)[0]] * (count - len(offers)):
            price = price_per_hour(shape, offer.type, offer.zone, fleet.prices)
            yield _Slice(shape.chips, price or 0, offer.budget)


def _existing(fleet: FleetSpec, view: PoolView) -> _Slice:
    return _Slice(view.chips, view.price(fleet) or 0, view.budget)


def _cost(slices: Sequence[_Slice], budgets: Mapping[str, Budget]) -> float:
    used = Counter[str | None]()
    for each in slices:
        used[each.budget] += each.chips
    unused = (max(0, budget.chips - used[key]) * budget.price for key, budget in budgets.items())
    return round(sum(each.price for each in slices) + sum(unused), 2)
