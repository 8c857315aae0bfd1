"""A plan in words, for previews."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tpu_pools.model.plan import Disposition, Plan, PoolPlan, SetPlan
from tpu_pools.model.reasons import (
    Outdated,
    RollingOff,
    Scaled,
    Targeted,
    Unneeded,
    Unready,
    Unusable,
)
from tpu_pools.report.change import eventual
from tpu_pools.report.phrases import holding, in_the_way, wanted_back
from tpu_pools.report.plan_data import Action
from tpu_pools.report.reasons import words
from tpu_pools.spec.body import ClusterTraits, node_pool_body
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import AUTOSCALING_LABEL, by_number
from tpu_pools.spec.values import counted

_NAMES_SHOWN = 4


def describe_sets(plan: Plan, without_change: Plan) -> list[str]:
    """`without_change` is the plan for the record as it stands. What it does too is marked so."""
    lines: list[str] = []
    for name in sorted(plan.sets):
        each, due = plan.sets[name], _due(without_change, name)
        groups: dict[tuple[str, str], list[str]] = {}
        for pool, verb, why in _lines(each, plan.now):
            why += " [due anyway: demand or drift]" if (pool, verb) in due else ""
            groups.setdefault((verb, why), []).append(pool)
        short = each.target.pools - eventual(each)
        if groups or short > 0 or _is_pinned(each):
            running = sum(pool.view.running for pool in each.pools)
            shape = f" ({each.spec.shape.name})" if each.spec else ""
            basis, noun = words(each.target.basis), "slices" if _shares(each) else "pools"
            lines.append(f"{name}{shape}: {running} → {each.target.pools} {noun}; {basis}")
            lines += (
                f"  {verb} {_names(pools, each)}{why}" for (verb, why), pools in groups.items()
            )
        if groups and (surge := _surge(each)):
            lines.append(f"  surge: {surge}")
        if short > 0:
            reasons = [words(each.left_alone)] if each.left_alone else in_the_way(each)
            lines.append(f"  short of {short}: {'; '.join(reasons)}")
    return lines


def actions_of(plan: Plan, without_change: Plan) -> list[Action]:
    """One for each pool that the preview names, and one for each create that is deferred."""
    found = []
    for name, each in sorted(plan.sets.items()):
        pools, due = {pool.name: pool for pool in each.everything}, _due(without_change, name)
        growth = Targeted(each.target.pools, each.target.basis)
        # A slice of a shared pool gets its name only as it is created.
        names = (None if new.parent else new.name for new in (*each.new_shared, *each.creates))
        for pool in [*names, *[None] * each.deferred]:
            found.append(Action("create", name, pool, words(growth), growth.kind))
        for pool, verb, rest in _of_existing(each, plan.now):
            why = pools[pool].reason
            text = rest.strip(" :,;") if why is None or verb == "keep" else words(why)
            # A pool that only waits out its TTL, as it would anyway, may yet get the next job.
            is_routine = (pool, verb) in due and verb == "keep" and why and why.follows_demand
            deletes, kind = _goes(pools[pool]) and not is_routine, why.kind if why else None
            found.append(Action(verb.removesuffix(" for"), name, pool, text, kind, deletes))
    return found


def _due(plan: Plan, name: str) -> set[tuple[str, str]]:
    each = plan.sets.get(name)
    return {(pool, verb) for pool, verb, _ in _lines(each, plan.now)} if each else set()


def _goes(pool: PoolPlan) -> bool:
    """Now, or once it is free or has its turn."""
    stays = pool.disposition is Disposition.ABANDON or isinstance(pool.verdict.waits, RollingOff)
    return pool.disposition is Disposition.DELETE or (pool.reason is not None and not stays)


def for_new_pools_only(old: FleetSpec, new: FleetSpec, plan: Plan) -> Iterator[str]:
    for name in sorted(old.sets.keys() & new.sets.keys()):
        staying = [it for it in plan.sets[name].pools if it.disposition is not Disposition.DELETE]
        if not staying or all(it.view.outdated for it in staying):
            continue
        bodies = (
            node_pool_body(it, name, 0, new.offers(name)[0], ClusterTraits()) for it in (old, new)
        )
        staying += plan.sets[name].shared
        updated = {kind for pool in staying for kind in pool.update.changes} | {"labels", "taints"}
        if paths := [
            path for path in _differences(*bodies) if path.partition(".")[0] not in updated
        ]:
            yield f"{name}: {', '.join(paths)} will change on new pools only"


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for key in sorted(old.keys() | new.keys()):
        if key == "config":
            yield from _differences(old[key], new[key])
        elif old.get(key) != new.get(key):
            yield key


def _surge(each: SetPlan) -> str | None:
    outdated = sum(bool(pool.view.outdated) for pool in each.pools)
    moving = sum(bool(new.supersedes) for new in each.creates)
    if each.spec is None or not (pools := max(min(each.spec.max_surge, outdated), moving)):
        return None
    chips = pools * each.spec.shape.chips
    return f"up to {counted(pools)} more ({chips:,} chips) while new pools replace old ones"


def _is_pinned(each: SetPlan) -> bool:
    basis = each.target.basis
    return isinstance(basis, Scaled) and (basis.floor, basis.ceiling) != (None, None)


def _lines(each: SetPlan, now: float) -> Iterator[tuple[str, str, str]]:
    """(pool, verb, the rest of the line)."""
    yield from ((new.name, "create", f" on {new.offer.key}, empty") for new in each.new_shared)
    for entry, count in Counter(new.offer.key for new in each.creates if new.parent).items():
        pools = {new.parent for new in each.creates if new.parent and new.offer.key == entry}
        yield counted(count, "slice"), "create", f" on {entry}, in {_names([*pools], each)}"
    for new in (it for it in each.creates if not it.parent):
        successor = f", to take the place of {new.supersedes}" if new.supersedes else ""
        yield new.name, "create", f" on {new.offer.key}{successor}"
    if each.deferred:
        yield f"{each.deferred} more", "create", " once deletes have made room"
    yield from _of_existing(each, now)


def _of_existing(each: SetPlan, now: float) -> Iterator[tuple[str, str, str]]:
    shrinks = any(isinstance(pool.reason, Unneeded) for pool in each.having(Disposition.DELETE))
    for pool in (*each.shared, *each.pools):
        if action := _action(pool, now):
            yield pool.name, *action
        elif shrinks and pool.view.in_use and not pool.view.is_shared:
            yield pool.name, "keep", f", {holding(pool, now)}"


def _action(pool: PoolPlan, now: float) -> tuple[str, str] | None:
    view, why, outdated = pool.view, wanted_back(pool), isinstance(pool.reason, Outdated)
    evicts = ""
    if pool.verdict.forced and view.in_use:
        evicts = f"; forced, evicting {words(view.lease.user)}"
    if pool.disposition is Disposition.RETAIN:
        then = "waiting to roll" if outdated else "then delete"
        return "keep", f", {holding(pool, now)}, {then}: {why}"
    if outdated:
        return "roll" if pool.disposition is Disposition.DELETE else "outdated", f": {why}{evicts}"
    if pool.disposition is Disposition.DELETE:
        if isinstance(pool.reason, Unneeded):
            return "delete", evicts
        repairs = isinstance(pool.reason, Unusable | Unready) and not view.deleting
        return "repair" if repairs else "delete", f": {why}{evicts}"
    if pool.disposition is Disposition.ABANDON:
        if view.lease.parent:
            return "abandon", ", with the pool"
        back = ""
        if view.pool and AUTOSCALING_LABEL in view.pool.live.labels:
            back = "; GKE's autoscaling is turned back on"
        return "abandon", f": the pool stays, without the fleet's labels{back}"
    if view.adopting:
        then = f"; then delete it when idle, since {why}" if pool.reason else ""
        if view.lease.parent:
            return "adopt", f", with the pool{then}"
        then += "; GKE's autoscaling is turned off" if "autoscaling" in pool.update.changes else ""
        upkeep = pool.update.changes.keys() & {"management", "maintenancePolicy"}
        what = "labels and upgrade or repair settings" if upkeep else "labels"
        return "adopt", f": {what} change in place, and no node is re-created{then}"
    if pool.verdict.waits:
        return "keep", f" for now: {why}"
    if pool.update.changes:
        return "update", f" in place: {', '.join(pool.update.changes)}"
    if view.returning:
        return "keep", " after all"
    return ("wait for", "") if view.creating else None


def _shares(each: SetPlan) -> bool:
    return bool(each.shared or (each.spec and each.spec.slices_per_pool > 1))


def _names(pools: Sequence[str], each: SetPlan) -> str:
    pools = sorted(pools, key=by_number)
    if len(pools) <= _NAMES_SHOWN:
        return ", ".join(pools)
    noun = (
        "slices"
        if any(it.name == pools[0] and it.view.lease.parent for it in each.pools)
        else "pools"
    )
    return f"{len(pools)} {noun} ({pools[0]} … {pools[-1]})"
