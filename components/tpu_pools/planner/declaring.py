"""What declaring a fleet does to its record, and when it is refused. Nothing is written here.

A refusal is a mistake in the input, so it is worded where it is found, as those in `spec` are.
"""

import json
from collections.abc import Iterator
from dataclasses import replace

from tpu_pools.errors import FleetError, Problem, SpecError
from tpu_pools.model.plan import Disposition, Options, Plan, SetPlan
from tpu_pools.model.reasons import Frozen, Outdated, Wording
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.model.stored.backoff import Notes, is_invalid
from tpu_pools.model.stored.freeze import Write, against
from tpu_pools.model.stored.record import Record
from tpu_pools.model.views import Budget
from tpu_pools.planner.adoption import adoption_refusal
from tpu_pools.planner.pipeline import plan
from tpu_pools.spec.capacity import left_over
from tpu_pools.spec.cluster_checks import cluster_problems, version_problem
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.pool_set import PoolSet
from tpu_pools.spec.shapes import Shape

_LARGEST_RECORD = 1_040_000
"""A ConfigMap holds 1 MiB."""


def declared(
    snapshot: Snapshot, spec: FleetSpec, token: str, words: Wording, *, take_over: bool
) -> Snapshot:
    """The snapshot as it will be once `spec` is declared: with its new record and notes."""
    old = snapshot.record
    if old and old.token != token and not take_over:
        raise FleetError(
            f"fleet {spec.fleet} on {spec.cluster.path} belongs to another stack. Give this one "
            f"another fleet name. If the other stack's state is lost, take the fleet over with "
            f"`TPU_POOLS_TAKE_OVER={spec.fleet} pulumi up`."
        )
    origin = old.origin if old else None
    record = Record(token=token, spec=spec, removed=_removed(old, spec), origin=origin)
    problems = [*_size_problems(record), *cluster_problems(spec, snapshot.traits)]
    if problems := problems or [*_version_problems(snapshot, spec)]:
        raise SpecError(problems)
    unchanged = _unchanged(old, spec)
    rolling = {name: size for name, size in snapshot.notes.rolling.items() if name in unchanged}
    notes = replace(snapshot.notes.only(unchanged), rolling=rolling)
    after = replace(snapshot, record=record, notes=notes)
    preview = plan(thawed(after), words)
    if problems := [*_adoption_problems(after, spec, preview), *_budget_problems(spec, preview)]:
        raise SpecError(problems)
    return replace(after, notes=_with_backoffs_lifted(after.notes, preview))


def closed(record: Record) -> Record:
    """The record of a fleet that is being destroyed."""
    empty = FleetSpec.parse(record.spec.to_wire() | {"sets": {}}, stored=True)
    return replace(record, spec=empty, removed=_removed(record, empty), closing=True)


def strays(snapshot: Snapshot) -> frozenset[str]:
    """The sets that have pools and are not in the record, which their stack has just written."""
    if (record := snapshot.record) is None:
        return frozenset()
    sets = filter(None, (pool.set_in(record.spec.fleet) for pool in snapshot.pools.values()))
    return frozenset(name for name in sets if not record.knows(name))


def thawed(snapshot: Snapshot) -> Snapshot:
    """The snapshot without its freezes."""
    return replace(snapshot, writer=replace(snapshot.writer, freezes=()))


def freeze_against(
    before: Snapshot, after: Snapshot, words: Wording, options: Options
) -> Frozen | None:
    """The freeze that forbids a write which going from `before` to `after` calls for."""
    if not (freezes := after.writer.frozen(after.now)) or after.record is None:
        return None
    unchanged = _unchanged(before.record, after.record.spec)
    for name, set_plan in plan(thawed(after), words, options).sets.items():
        for write in _writes(set_plan, changed=name not in unchanged or after.record.closing):
            if freeze := against(freezes, name, write):
                return Frozen(freeze)
    return None


def _writes(set_plan: SetPlan, *, changed: bool) -> Iterator[Write]:
    """The kinds of write that a set needs. An unchanged set can put off what only demand asks."""
    growing = set_plan.creates or set_plan.deferred
    follows_demand = set_plan.spec is not None and set_plan.spec.scaling.follows_demand
    if growing and (changed or not follows_demand or set_plan.running < set_plan.target.minimum):
        yield Write.CREATES
    for pool in set_plan.everything:
        if pool.update.changes:
            yield Write.UPDATES
        if pool.disposition is Disposition.ABANDON or pool.reason is None or pool.view.stopping:
            continue
        can_wait = pool.reason.follows_demand or pool.view.is_shared
        if changed or (pool.disposition is Disposition.DELETE and not can_wait):
            yield Write.DELETES
            if isinstance(pool.reason, Outdated):
                yield Write.CREATES


def missing_adoptees(snapshot: Snapshot, spec: FleetSpec) -> Iterator[str]:
    for name, pool_set in spec.sets.items():
        for pool in pool_set.adopt:
            if pool not in snapshot.pools:
                yield f"sets.{name}.adopt: there is no pool {pool}; remove it from the list"


def unknown_forces(snapshot: Snapshot, fleet: str, force: frozenset[str]) -> Iterator[str]:
    known = {*snapshot.record.spec.sets, *snapshot.record.removed} if snapshot.record else set()
    known |= {name for name, pool in snapshot.pools.items() if pool.set_in(fleet)}
    for name in sorted(force - known):
        yield f"TPU_POOLS_FORCE names {name!r}, which is no set or pool of fleet {fleet}"


def _size_problems(record: Record) -> Iterator[Problem]:
    wire = [record.spec.to_wire(), {name: it.to_wire() for name, it in record.removed.items()}]
    if (size := len(json.dumps(wire, separators=(",", ":")))) > _LARGEST_RECORD:
        yield Problem(
            "sets",
            f"the fleet's record would have {size:,} bytes, and Kubernetes stores "
            f"{_LARGEST_RECORD:,}. Shorten the sets' labels and settings, or split the fleet.",
        )


def _version_problems(snapshot: Snapshot, spec: FleetSpec) -> Iterator[Problem]:
    """Check only new versions: a set whose version GKE has withdrawn must be able to shrink."""
    old = snapshot.record.spec.sets if snapshot.record else {}
    for name, pool_set in spec.sets.items():
        is_new = name not in old or old[name].version != pool_set.version
        if is_new and (problem := version_problem(pool_set.version, snapshot.traits)):
            yield Problem(f"sets.{name}.nodePool.version", problem)


def _removed(old: Record | None, spec: FleetSpec) -> dict[str, PoolSet]:
    """The sets that `spec` no longer declares. Raises if a `deletionPolicy` prevents that."""
    known = {**old.removed, **old.spec.sets} if old else {}
    removed = {name: last for name, last in known.items() if name not in spec.sets}
    if guarded := sorted(n for n, last in removed.items() if last.deletion_policy == "prevent"):
        raise FleetError(
            f"deletionPolicy is prevent for {', '.join(guarded)}, so nothing was removed. "
            "Declare the set with deletionPolicy delete or abandon, run `pulumi up`, and try again."
        )
    return removed


def _unchanged(old: Record | None, spec: FleetSpec) -> list[str]:
    return [
        name
        for name, pool_set in spec.sets.items()
        if old
        and name in old.spec.sets
        and old.spec.sets[name].to_wire() == pool_set.to_wire()
        and old.spec.offers(name) == spec.offers(name)
    ]


def _with_backoffs_lifted(notes: Notes, preview: Plan) -> Notes:
    """Let every set that its back-offs hold back try once more.

    The other sets keep theirs: with a script that declares every minute, they would otherwise
    never get past their first capacity entry.
    """
    held_back = {
        name
        for name, set_plan in preview.sets.items()
        if set_plan.running + set_plan.creating + len(set_plan.creates) + set_plan.deferred
        < set_plan.target.pools
        or is_invalid(set_plan.backoffs)
        or (
            set_plan.backoffs and any(it.view.outdated or it.obstacle for it in set_plan.everything)
        )
    }
    pools = (pool for name in sorted(held_back) for pool in preview.sets[name].everything)
    failed = [pool.name for pool in pools if pool.view.failure]
    return replace(notes.only(preview.sets.keys() - held_back), forgiven=tuple(failed))


def _adoption_problems(snapshot: Snapshot, spec: FleetSpec, preview: Plan) -> Iterator[Problem]:
    for name, pool_set in spec.sets.items():
        path = f"sets.{name}.adopt"
        for pool in filter(None, map(snapshot.pools.get, pool_set.adopt)):
            ours = pool.set_in(spec.fleet) == name
            nodes = len(snapshot.nodes_of.get(pool.name, ()))
            if not ours and (refusal := adoption_refusal(spec, name, pool, nodes)):
                yield Problem(
                    path,
                    f"cannot adopt {pool.name}: {refusal}. "
                    "Remove it from the list, or put it in a set that fits.",
                )

        views = [each.view for each in preview.sets[name].pools]
        limits = [("the set", pool_set.scaling.largest[1], views)]
        for offer in spec.offers(name):
            if offer.max is not None:
                limits.append((offer.key, offer.max, [v for v in views if v.offer == offer]))
        for what, most, counted in limits:
            if len(counted) > most and any(view.adopting for view in counted):
                message = f"adopting would give {what} {len(counted)} pools, and its maximum is"
                yield Problem(path, f"{message} {most}. Raise the maximum, or adopt fewer.")


def _budget_problems(spec: FleetSpec, preview: Plan) -> Iterator[Problem]:
    """Refuse minimums that cannot fit their reservations however they are spread."""
    needs: dict[str, tuple[frozenset[str], int]] = {}
    for name, pool_set in spec.sets.items():
        offers = spec.offers(name)
        unreserved = (offer for offer in offers if offer.budget is None)
        pools = left_over(pool_set.scaling.at(preview.now).bounds[0], unreserved)
        for offer in offers:
            budget = preview.budgets[offer.budget] if offer.budget else None
            if budget and (mismatch := _mismatch(budget, pool_set.shape)):
                yield Problem(f"sets.{name}.capacity", f"{offer.key}: {mismatch}; name another")
        if pools > 0 and (keys := frozenset(offer.budget for offer in offers if offer.budget)):
            needs[name] = keys, pools * pool_set.shape.chips

    for group in sorted({keys for keys, _ in needs.values()}, key=sorted):
        chips = {name: chips for name, (keys, chips) in needs.items() if keys <= group}
        budgets = [preview.budgets[key] for key in sorted(group)]
        have = sum(it.chips + spec.wait_for_capacity * (it.others or 0) for it in budgets)
        if sum(chips.values()) > have:
            listed = ", ".join(f"{name} {count}" for name, count in chips.items())
            why = "".join(f" ({budget.problem})" for budget in budgets if budget.problem)
            yield Problem(
                "sets",
                f"the minimums need {sum(chips.values())} chips ({listed}) of "
                f"{' and '.join(sorted(group))}, where the fleet has {have}{why}. "
                "Lower a minimum, add a fall-back capacity, or raise the budget.",
            )


def _mismatch(budget: Budget, shape: Shape) -> str | None:
    if budget.family in (None, shape.family):
        return None
    return (
        f"the reservation is for {budget.family} machines, and the set needs {shape.machine_type}"
    )
