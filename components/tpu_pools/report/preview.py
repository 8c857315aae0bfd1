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
from tpu_pools.report.change import final_size
from tpu_pools.report.phrases import delete_reason, growth_obstacles, holding
from tpu_pools.report.plan_data import Action
from tpu_pools.report.reasons import words
from tpu_pools.spec.body import ClusterTraits, node_pool_body
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import AUTOSCALING_LABEL, by_number
from tpu_pools.spec.values import counted

_NAMES_SHOWN = 4


def describe_sets(plan: Plan, without_change: Plan) -> list[str]:
    """Each set's lines. An action that the plan `without_change` has too is marked as due."""
    lines: list[str] = []
    for name in sorted(plan.sets):
        set_plan, due = plan.sets[name], _due_anyway(without_change, name)
        groups: dict[tuple[str, str], list[str]] = {}
        for pool, verb, why in _lines(set_plan, plan.now):
            why += " [due anyway: demand or drift]" if (pool, verb) in due else ""
            groups.setdefault((verb, why), []).append(pool)
        short = set_plan.target.pools - final_size(set_plan)
        if groups or short > 0 or _is_pinned(set_plan):
            running = sum(pool.view.running for pool in set_plan.pools)
            shape = f" ({set_plan.spec.shape.name})" if set_plan.spec else ""
            basis = words(set_plan.target.basis)
            noun = "slices" if _has_shared_pools(set_plan) else "pools"
            lines.append(f"{name}{shape}: {running} → {set_plan.target.pools} {noun}; {basis}")
            lines += (
                f"  {verb} {_names(pools, set_plan)}{why}" for (verb, why), pools in groups.items()
            )
        if groups and (surge := _surge(set_plan)):
            lines.append(f"  surge: {surge}")
        if short > 0:
            reasons = [words(set_plan.skipped)] if set_plan.skipped else growth_obstacles(set_plan)
            lines.append(f"  short of {short}: {'; '.join(reasons)}")
    return lines


def actions_of(plan: Plan, without_change: Plan) -> list[Action]:
    """An action for each pool that the preview names, and for each deferred create."""
    found = []
    for name, set_plan in sorted(plan.sets.items()):
        pools = {pool.name: pool for pool in set_plan.everything}
        due = _due_anyway(without_change, name)
        growth = Targeted(set_plan.target.pools, set_plan.target.basis)
        # A slice of a shared pool gets its name only as it is created.
        names = (None if it.parent else it.name for it in (*set_plan.new_shared, *set_plan.creates))
        for pool in [*names, *[None] * set_plan.deferred]:
            found.append(Action("create", name, pool, words(growth), growth.kind))
        for pool, verb, rest in _existing_lines(set_plan, plan.now):
            why = pools[pool].reason
            text = rest.strip(" :,;") if why is None or verb == "keep" else words(why)
            # A pool that only waits out its TTL, as it would anyway, may yet get the next job.
            is_routine = (pool, verb) in due and verb == "keep" and why and why.follows_demand
            deletes = _will_be_deleted(pools[pool]) and not is_routine
            kind = why.kind if why else None
            found.append(Action(verb.removesuffix(" for"), name, pool, text, kind, deletes))
    return found


def _due_anyway(plan: Plan, name: str) -> set[tuple[str, str]]:
    set_plan = plan.sets.get(name)
    return {(pool, verb) for pool, verb, _ in _lines(set_plan, plan.now)} if set_plan else set()


def _will_be_deleted(pool: PoolPlan) -> bool:
    """Whether the pool goes: now, once it is free, or when the roll reaches it."""
    stays = pool.disposition is Disposition.ABANDON or isinstance(pool.verdict.waits, RollingOff)
    return pool.disposition is Disposition.DELETE or (pool.reason is not None and not stays)


def for_new_pools_only(old: FleetSpec, new: FleetSpec, plan: Plan) -> Iterator[str]:
    """A line for each set whose change will not reach its existing pools."""
    for name in sorted(old.sets.keys() & new.sets.keys()):
        staying = [it for it in plan.sets[name].pools if it.disposition is not Disposition.DELETE]
        if not staying or all(it.view.outdated for it in staying):
            continue
        bodies = (
            node_pool_body(it, name, 0, new.offers(name)[0], ClusterTraits()) for it in (old, new)
        )
        staying += plan.sets[name].shared
        updated = {kind for pool in staying for kind in pool.update.changes} | {"labels", "taints"}
        if paths := [it for it in _differences(*bodies) if it.partition(".")[0] not in updated]:
            yield f"{name}: {', '.join(paths)} will change on new pools only"


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for key in sorted(old.keys() | new.keys()):
        if key == "config":
            yield from _differences(old[key], new[key])
        elif old.get(key) != new.get(key):
            yield key


def _surge(set_plan: SetPlan) -> str | None:
    outdated = sum(bool(pool.view.outdated) for pool in set_plan.pools)
    moving = sum(bool(new.supersedes) for new in set_plan.creates)
    if set_plan.spec is None or not (pools := max(min(set_plan.spec.max_surge, outdated), moving)):
        return None
    chips = pools * set_plan.spec.shape.chips
    return f"up to {counted(pools)} more ({chips:,} chips) while new pools replace old ones"


def _is_pinned(set_plan: SetPlan) -> bool:
    basis = set_plan.target.basis
    return isinstance(basis, Scaled) and (basis.floor, basis.ceiling) != (None, None)


def _lines(set_plan: SetPlan, now: float) -> Iterator[tuple[str, str, str]]:
    """The pool, the verb and the rest of each of the set's lines."""
    yield from ((new.name, "create", f" on {new.offer.key}, empty") for new in set_plan.new_shared)
    for entry, count in Counter(new.offer.key for new in set_plan.creates if new.parent).items():
        pools = {new.parent for new in set_plan.creates if new.parent and new.offer.key == entry}
        yield counted(count, "slice"), "create", f" on {entry}, in {_names([*pools], set_plan)}"
    for new in (it for it in set_plan.creates if not it.parent):
        successor = f", to take the place of {new.supersedes}" if new.supersedes else ""
        yield new.name, "create", f" on {new.offer.key}{successor}"
    if set_plan.deferred:
        yield f"{set_plan.deferred} more", "create", " once deletes have made room"
    yield from _existing_lines(set_plan, now)


def _existing_lines(set_plan: SetPlan, now: float) -> Iterator[tuple[str, str, str]]:
    shrinks = any(isinstance(pool.reason, Unneeded) for pool in set_plan.having(Disposition.DELETE))
    for pool in (*set_plan.shared, *set_plan.pools):
        if action := _action(pool, now):
            yield pool.name, *action
        elif shrinks and pool.view.in_use and not pool.view.is_shared:
            yield pool.name, "keep", f", {holding(pool, now)}"


def _action(pool: PoolPlan, now: float) -> tuple[str, str] | None:
    view, why, outdated = pool.view, delete_reason(pool), isinstance(pool.reason, Outdated)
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


def _has_shared_pools(set_plan: SetPlan) -> bool:
    return bool(set_plan.shared or (set_plan.spec and set_plan.spec.slices_per_pool > 1))


def _names(pools: Sequence[str], set_plan: SetPlan) -> str:
    pools = sorted(pools, key=by_number)
    if len(pools) <= _NAMES_SHOWN:
        return ", ".join(pools)
    is_slice = any(it.name == pools[0] and it.view.lease.parent for it in set_plan.pools)
    noun = "slices" if is_slice else "pools"
    return f"{len(pools)} {noun} ({pools[0]} … {pools[-1]})"
