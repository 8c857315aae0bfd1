"""Choosing the calls that GKE's limits allow in this round."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tpu_pools.model.plan import Disposition, NewPool, Options, PoolPlan, SetPlan
from tpu_pools.model.reasons import (
    AwaitingPool,
    CallsFull,
    MovingToPreferred,
    OperationsFull,
    RateLimited,
    Reason,
    Targeted,
    Wording,
)
from tpu_pools.model.steps import Step
from tpu_pools.model.views import FleetView
from tpu_pools.planner.steps import Steps

_MOST_SLICES = 1000
"""One call names no more, and the writer's Lease has room for as many that go unanswered."""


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
    known: Mapping[str, PoolPlan],
) -> Admission:
    build = Steps(fleet, words, options)
    line = _in_line([each for each in sets if not each.left_alone], known)
    due = [pool for _, pool in line if build.is_due(pool)]
    new = (it for _, it in line if isinstance(it, NewPool) and it.parent and not build.is_due(it))
    held_back: dict[str, Reason] = {it.name: AwaitingPool(it.parent or "") for it in new}
    allowed, limit = _calls_allowed(fleet)
    held_back |= dict.fromkeys([it.name for it in due if not _is_slice(it)][allowed:], limit)
    # A call on an instance group takes none of GKE's operations or writes.
    in_the_air = {call.pool for call in fleet.snapshot.writer.in_the_air(fleet.now)}
    more = [it.name for it in due if _is_slice(it) and it.name not in in_the_air]
    room = max(0, _MOST_SLICES - len(in_the_air))
    held_back |= dict.fromkeys(more[room:], CallsFull(_MOST_SLICES))
    admitted = {it.name for it in due} - held_back.keys()

    steps = []
    for each, pool in line:
        if isinstance(pool, PoolPlan):
            steps.append(build.tend(pool, with_call=pool.name in admitted))
        elif pool.name in admitted:
            target = Targeted(each.target.pools, each.target.basis)
            why = MovingToPreferred(pool.supersedes) if pool.supersedes else target
            steps.append(build.create(each.name, pool, why))
    steps = [step for step in steps if not step.is_empty]
    kept = {*fleet.missing, *(step.pool for step in steps)}
    steps += (build.forget(lease) for lease in fleet.orphans if lease.pool not in kept)
    return Admission(steps, held_back)


def _is_slice(pool: PoolPlan | NewPool) -> bool:
    """Of a shared pool."""
    return bool(pool.parent if isinstance(pool, NewPool) else pool.view.lease.parent)


def _in_line(
    sets: Sequence[SetPlan], known: Mapping[str, PoolPlan]
) -> list[tuple[SetPlan, PoolPlan | NewPool]]:
    """Deletes, which stop the bill; then the sets' minimums; their other creates; the rest."""
    minimums: list[tuple[SetPlan, NewPool]] = []
    other_creates: list[tuple[SetPlan, NewPool]] = []
    for each in sets:
        need = each.target.need if each.creates else 0
        short = need and max(0, need - each.running - each.creating)
        minimums += ((each, new) for new in (*each.new_shared, *each.creates[:short]))
        other_creates += ((each, new) for new in each.creates[short:])
    pools = [
        (each, pool)
        for each in sets
        for pool in each.everything
        if pool is not known.get(pool.view.name)
    ]
    deletes = [(each, pool) for each, pool in pools if pool.disposition is Disposition.DELETE]
    rest = [(each, pool) for each, pool in pools if pool.disposition is not Disposition.DELETE]
    return [*deletes, *minimums, *other_creates, *rest]


def _calls_allowed(fleet: FleetView) -> tuple[int, Reason]:
    """How many, and the limit that allows no more."""
    limits, snapshot = fleet.spec.limits, fleet.snapshot
    operations = limits.operations - sum(
        it.busy and not it.parent for it in snapshot.pools.values()
    )
    writes = snapshot.writer.writes_left(fleet.now, limits)
    if writes < operations:
        return max(0, writes), RateLimited(limits.writes_per_minute)
    return max(0, operations), OperationsFull(limits.operations)
