"""A plan in words, for previews."""

from collections.abc import Iterator, Sequence

from tpu_pools.leasing.queue import by_number
from tpu_pools.model.plan import Fate, Plan, PoolPlan, SetPlan
from tpu_pools.model.reasons import Outdated, Scaled, Unneeded, Unready, Unusable
from tpu_pools.report.phrases import holding, in_the_way, wanted_back
from tpu_pools.report.reasons import words
from tpu_pools.report.status import price_of
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.prices import PRICES_AS_OF, price_per_hour

_NAMES_SHOWN = 4


def describe(fleet: FleetSpec, plan: Plan, without_change: Plan) -> list[str]:
    """The lines of a preview; none if there is nothing to do or to say.

    `without_change` is the plan for the record as it stands. What it does too is not this change's
    doing, and is marked so.
    """
    lines: list[str] = []
    for name in sorted(plan.sets):
        each, before = plan.sets[name], without_change.sets.get(name)
        due = {(pool, verb) for pool, verb, _ in _actions(before, plan.now)} if before else set()
        groups: dict[tuple[str, str], list[str]] = {}
        for pool, verb, why in _actions(each, plan.now):
            why += " [due anyway: demand or drift]" if (pool, verb) in due else ""
            groups.setdefault((verb, why), []).append(pool)
        short = each.target.pools - _eventual(each)
        if groups or short > 0 or _is_pinned(each):
            running = sum(pool.view.running for pool in each.pools)
            shape = f" ({each.spec.shape.name})" if each.spec else ""
            basis = words(each.target.basis)
            lines.append(f"{name}{shape}: {running} → {each.target.pools} pools; {basis}")
            lines += (f"  {verb} {_names(pools)}{why}" for (verb, why), pools in groups.items())
        if short > 0:
            reasons = [words(each.left_alone)] if each.left_alone else in_the_way(each)
            lines.append(f"  short of {short}: {'; '.join(reasons)}")
    if lines:
        lines.append(_totals(fleet, plan))
    return [*lines, *(f"warning: {words(warning)}" for warning in plan.warnings)]


def _is_pinned(each: SetPlan) -> bool:
    basis = each.target.basis
    return isinstance(basis, Scaled) and (basis.floor, basis.ceiling) != (None, None)


def _eventual(each: SetPlan) -> int:
    rolling = sum(isinstance(p.reason, Outdated | Unready) for p in each.having(Fate.DELETE))
    kept = (*each.having(Fate.KEEP), *each.having(Fate.RETAIN))
    staying = sum(not isinstance(pool.reason, Unusable) for pool in kept)
    return staying + rolling + len(each.creates) + each.deferred


def _actions(each: SetPlan, now: float) -> Iterator[tuple[str, str, str]]:
    """(pool, verb, the rest of the line)."""
    for new in each.creates:
        yield new.name, "create", f" on {new.offer.key}"
    if each.deferred:
        yield f"{each.deferred} more", "create", " once deletes have made room"
    shrinks = any(isinstance(pool.reason, Unneeded) for pool in each.having(Fate.DELETE))
    for pool in each.pools:
        if action := _action(pool, now):
            yield pool.name, *action
        elif shrinks and pool.view.in_use:
            yield pool.name, "keep", f", {holding(pool, now)}"


def _action(pool: PoolPlan, now: float) -> tuple[str, str] | None:
    view, why, outdated = pool.view, wanted_back(pool), isinstance(pool.reason, Outdated)
    evicts = ""
    if pool.verdict.forced and view.in_use:
        evicts = f"; forced, evicting {words(view.lease.user)}"
    if pool.fate is Fate.RETAIN:
        return "keep", f", {holding(pool, now)}{', waiting to roll' if outdated else ''}: {why}"
    if outdated:
        return "roll" if pool.fate is Fate.DELETE else "outdated", f": {why}{evicts}"
    if pool.fate is Fate.DELETE:
        if isinstance(pool.reason, Unneeded):
            return "delete", evicts
        repairs = isinstance(pool.reason, Unusable | Unready) and not view.deleting
        return "repair" if repairs else "delete", f": {why}{evicts}"
    if pool.fate is Fate.ABANDON:
        return "abandon", ": the pool stays, without the fleet's labels"
    if view.adopting:
        then = f"; then delete it when idle, since {why}" if pool.reason else ""
        return "adopt", f": labels change in place, and no node is re-created{then}"
    if pool.verdict.waits:
        return "keep", f" for now: {why}"
    if pool.update.changes:
        return "update", f" in place: {', '.join(pool.update.changes)}"
    if view.returning:
        return "keep", " after all"
    return ("wait for", "") if view.creating else None


def _names(pools: Sequence[str]) -> str:
    pools = sorted(pools, key=by_number)
    if len(pools) <= _NAMES_SHOWN:
        return ", ".join(pools)
    return f"{len(pools)} pools ({pools[0]} … {pools[-1]})"


def _totals(fleet: FleetSpec, plan: Plan) -> str:
    before: list[tuple[int, float | None]] = []
    after: list[tuple[int, float | None]] = []
    for each in plan.sets.values():
        count = _eventual(each)
        for pool in each.pools:
            view = pool.view
            cost = view.chips, price_of(fleet, view)
            before += [cost] * (view.running and not view.adopting)
            stays = pool.fate is Fate.RETAIN or (pool.fate is Fate.KEEP and not view.outdated)
            if stays and not isinstance(pool.reason, Unusable):
                after.append(cost)
                count -= 1
        if each.spec:
            offers = [new.offer for new in each.creates]
            offers += [fleet.offers(each.name)[0]] * (count - len(offers))
            shape = each.spec.shape
            after += [
                (shape.chips, price_per_hour(shape, o.type, o.zone, fleet.prices)) for o in offers
            ]
    chips = [sum(chips for chips, _ in side) for side in (before, after)]
    price = [sum(price or 0 for _, price in side) for side in (before, after)]
    sign = "-" if price[1] < price[0] else "+"
    return (
        f"{chips[0]:,} → {chips[1]:,} chips ({chips[1] - chips[0]:+,}); "
        f"${price[0]:,.2f} → ${price[1]:,.2f} an hour ({sign}${abs(price[1] - price[0]):,.2f}) "
        f"at list prices of {PRICES_AS_OF}"
    )
