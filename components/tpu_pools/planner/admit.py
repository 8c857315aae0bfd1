"""Decides which calls GKE's limits allow in this round, and builds each pool's step."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tpu_pools.model import reasons
from tpu_pools.model.plan import Disposition, NewPool, Options, PoolPlan, SetPlan
from tpu_pools.model.reasons import Reason, Wording
from tpu_pools.model.steps import Step
from tpu_pools.model.views import FleetView
from tpu_pools.planner.steps import Steps

_MOST_SLICES = 1000
"""The most slices in one call, and the most unanswered ones that the writer Lease can hold."""


@dataclass(frozen=True)
class Admission:
    steps: Sequence[Step]
    held_back: Mapping[str, Reason]
    """The pools whose call is left for a later round."""


def admit(
    fleet: FleetView,
    sets: Iterable[SetPlan],
    words: Wording,
    options: Options,
    at_rest: Mapping[str, PoolPlan],
) -> Admission:
    build = Steps(fleet, words, options)
    line = _in_line([set_plan for set_plan in sets if not set_plan.skipped], at_rest)
    due = [pool for _, pool in line if build.is_due(pool)]
    new = (it for _, it in line if isinstance(it, NewPool) and it.parent and not build.is_due(it))
    held_back: dict[str, Reason] = {it.name: reasons.AwaitingPool(it.parent or "") for it in new}
    allowed, limit = _calls_allowed(fleet)
    held_back |= dict.fromkeys([it.name for it in due if not _is_slice(it)][allowed:], limit)
    # A call on an instance group takes none of GKE's operations or writes.
    unanswered = {call.pool for call in fleet.snapshot.writer.unanswered_at(fleet.now)}
    more = [it.name for it in due if _is_slice(it) and it.name not in unanswered]
    room = max(0, _MOST_SLICES - len(unanswered))
    held_back |= dict.fromkeys(more[room:], reasons.CallsFull(_MOST_SLICES))
    admitted = {it.name for it in due} - held_back.keys()

    steps = []
    for set_plan, pool in line:
        if isinstance(pool, PoolPlan):
            steps.append(build.reconcile(pool, with_call=pool.name in admitted))
        elif pool.name in admitted:
            target = reasons.Targeted(set_plan.target.pools, set_plan.target.basis)
            why = reasons.MovingToPreferred(pool.supersedes) if pool.supersedes else target
            steps.append(build.create(set_plan.name, pool, why))
    steps = [step for step in steps if not step.is_empty]
    kept = {*fleet.missing, *(step.pool for step in steps)}
    steps += (build.forget(lease) for lease in fleet.orphans if lease.pool not in kept)
    return Admission(steps, held_back)


def _is_slice(pool: PoolPlan | NewPool) -> bool:
    """Whether it is one VM of a shared pool."""
    return bool(pool.parent if isinstance(pool, NewPool) else pool.view.lease.parent)


def _in_line(
    sets: Sequence[SetPlan], at_rest: Mapping[str, PoolPlan]
) -> list[tuple[SetPlan, PoolPlan | NewPool]]:
    """Order the pools: deletes, which stop the bill; minimums; other creates; then the rest."""
    minimums: list[tuple[SetPlan, NewPool]] = []
    other_creates: list[tuple[SetPlan, NewPool]] = []
    for set_plan in sets:
        need = set_plan.target.minimum if set_plan.creates else 0
        short = need and max(0, need - set_plan.running - set_plan.creating)
        minimums += ((set_plan, new) for new in (*set_plan.new_shared, *set_plan.creates[:short]))
        other_creates += ((set_plan, new) for new in set_plan.creates[short:])
    every = ((set_plan, pool) for set_plan in sets for pool in set_plan.everything)
    pools = [
        (set_plan, pool) for set_plan, pool in every if pool is not at_rest.get(pool.view.name)
    ]
    deletes = [
        (set_plan, pool) for set_plan, pool in pools if pool.disposition is Disposition.DELETE
    ]
    rest = [
        (set_plan, pool) for set_plan, pool in pools if pool.disposition is not Disposition.DELETE
    ]
    return [*deletes, *minimums, *other_creates, *rest]


def _calls_allowed(fleet: FleetView) -> tuple[int, Reason]:
    """How many calls may be sent now, and the limit that allows no more."""
    limits, snapshot = fleet.spec.limits, fleet.snapshot
    busy = sum(it.busy and not it.parent for it in snapshot.pools.values())
    operations = limits.operations - busy
    writes = snapshot.writer.writes_left(fleet.now, limits)
    if writes < operations:
        return max(0, writes), reasons.RateLimited(limits.writes_per_minute)
    return max(0, operations), reasons.OperationsFull(limits.operations)
