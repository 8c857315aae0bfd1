"""A plan in words, for previews."""

from collections.abc import Iterator, Sequence

from tpu_pools.leasing.queue import by_number
from tpu_pools.planner.plan import Fate, Plan, SetPlan, Verdict, Why
from tpu_pools.report.outcome import holding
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
        pinned = "pinned" in each.target.why
        if groups or short > 0 or pinned:
            running = sum(verdict.member.running for verdict in each.pools)
            shape = f" ({each.spec.shape.name})" if each.spec else ""
            lines.append(f"{name}{shape}: {running} → {each.target.pools} pools; {each.target.why}")
            lines += (f"  {verb} {_names(pools)}{why}" for (verb, why), pools in groups.items())
        if short > 0:
            reasons = "; ".join([*map(str, each.notes), *each.obstacles])
            lines.append(f"  short of {short}: {reasons or each.frozen}")
    if lines:
        lines.append(_totals(fleet, plan))
    return [*lines, *(f"warning: {warning}" for warning in plan.warnings)]


def _eventual(each: SetPlan) -> int:
    rolling = sum(v.why is Why.OUTDATED and v.fate is Fate.DELETE for v in each.pools)
    staying = sum(
        v.fate in (Fate.KEEP, Fate.RETAIN) and v.why is not Why.FAILED for v in each.pools
    )
    return staying + rolling + len(each.creates) + each.deferred


def _actions(each: SetPlan, now: float) -> Iterator[tuple[str, str, str]]:
    """(pool, verb, the rest of the line)."""
    for new in each.creates:
        yield new.name, "create", f" on {new.offer.key}"
    if each.deferred:
        yield f"{each.deferred} more", "create", " once deletes have made room"
    shrinks = any(v.why in (Why.SURPLUS, Why.SLACK) for v in each.having(Fate.DELETE))
    for verdict in each.pools:
        if action := _action(verdict, now):
            yield verdict.member.name, *action
        elif shrinks and verdict.member.in_use:
            yield verdict.member.name, "keep", f", {holding(verdict, now)}"


def _action(verdict: Verdict, now: float) -> tuple[str, str] | None:
    member = verdict.member
    evicts = f"; forced, evicting {member.lease.user}" if verdict.forced and member.in_use else ""
    if verdict.fate is Fate.RETAIN:
        waits = ", waiting to roll" if verdict.why is Why.OUTDATED else ""
        return "keep", f", {holding(verdict, now)}{waits}: {verdict.reason}"
    if verdict.why is Why.OUTDATED:
        return "roll" if verdict.fate is Fate.DELETE else "outdated", f": {verdict.reason}{evicts}"
    if verdict.fate is Fate.DELETE:
        if verdict.why is Why.FAILED and not member.doomed:
            return "repair", f": {verdict.reason}{evicts}"
        return "delete", evicts if verdict.why in (
            Why.SURPLUS,
            Why.SLACK,
        ) else f": {verdict.reason}{evicts}"
    if verdict.fate is Fate.ABANDON:
        return "abandon", ": the pool stays, without the fleet's labels"
    if member.adopting:
        then = f"; then delete it when idle, since {verdict.reason}" if verdict.why else ""
        return "adopt", f": labels change in place, and no node is re-created{then}"
    if verdict.update:
        return "update", f" in place: {', '.join(verdict.update)}"
    if member.returning:
        return "keep", " after all"
    return ("wait for", "") if member.creating else None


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
        for verdict in each.pools:
            member = verdict.member
            cost = member.chips, price_of(fleet, member)
            before += [cost] * (member.running and not member.adopting)
            stays = verdict.fate is Fate.RETAIN or (
                verdict.fate is Fate.KEEP and not member.outdated
            )
            if stays and verdict.why is not Why.FAILED:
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
