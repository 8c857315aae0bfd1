"""How a batch ended: its error, or its warnings."""

from collections.abc import Iterator, Mapping

from tpu_pools.errors import NodePoolCreationError, NodePoolDeletionError, NodePoolError
from tpu_pools.model.plan import Disposition, Plan, SetPlan
from tpu_pools.model.reasons import BeingDeleted, Frozen, Outdated, UpdateFailed
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.model.stored.backoff import is_invalid
from tpu_pools.model.stored.heartbeat import is_autoscaled
from tpu_pools.planner.goal import outstanding
from tpu_pools.report.phrases import delete_reason, growth_obstacles, holding, shortfall
from tpu_pools.report.reasons import words
from tpu_pools.spec.values import clipped, counted


def leftovers(set_plan: SetPlan, now: float) -> dict[str, str]:
    """The pools that a set should be rid of and still has, each with the obstacle."""
    found = {pool.name: holding(pool, now) for pool in set_plan.having(Disposition.RETAIN)}
    found |= {
        p.name: words(p.obstacle or BeingDeleted()) for p in set_plan.having(Disposition.DELETE)
    }
    found |= {pool.name: delete_reason(pool) for pool in set_plan.everything if pool.is_paused}
    if set_plan.skipped and set_plan.spec is None:
        found |= {pool.name: words(set_plan.skipped) for pool in set_plan.everything}
    for pool in set_plan.having(Disposition.ABANDON):
        found[pool.name] = words(pool.obstacle) if pool.obstacle else "still being abandoned"
        if isinstance(pool.obstacle, UpdateFailed):
            found[pool.name] = f"GKE could not drop the fleet's labels: {words(pool.obstacle)}"
    return found


def failure_of_up(
    plan: Plan, remaining: Mapping[str, str], *, waited: bool
) -> NodePoolError | None:
    """The error, unless every minimum runs, GKE took every spec, and all idle surplus is gone."""
    late = ". The time ran out; run it again to carry on" if remaining and waited else ""
    short: list[str] = []
    causes: dict[str, str] = {}
    for set_plan in plan.sets.values():
        invalid = set_plan.spec and is_invalid(set_plan.backoffs)
        if invalid or (waited and set_plan.running < set_plan.target.minimum):
            short.append(f"{_progress(set_plan)} running")
            names = {
                set_plan.name,
                *(p.name for p in set_plan.pools),
                *(n.name for n in set_plan.creates),
            }
            causes |= {name: remaining[name] for name in sorted(names & remaining.keys())}
            causes |= shortfall(set_plan)
            if not names & causes.keys() and not set_plan.backoffs:
                causes[set_plan.name] = "see `tpu-pools status`"
    if short:
        return NodePoolCreationError(f"{'; '.join(short)}{late}:", causes)

    for set_plan in plan.sets.values() if waited else ():
        left = leftovers(set_plan, plan.now)
        for pool in (*set_plan.having(Disposition.DELETE), *set_plan.having(Disposition.ABANDON)):
            if pool.name in remaining or pool.disposition is Disposition.ABANDON or pool.obstacle:
                causes[pool.name] = left[pool.name]
    return NodePoolDeletionError(f"some pools are not gone{late}:", causes) if causes else None


def unattended(snapshot: Snapshot, plan: Plan) -> list[str]:
    """The pools and sets that wait for a round which no autoscaler is there to run."""
    return [] if is_autoscaled(snapshot.heartbeats, plan.now) else outstanding(plan)


def warnings_of_up(snapshot: Snapshot, plan: Plan) -> Iterator[str]:
    yield from map(words, plan.warnings)
    for set_plan in plan.sets.values():
        if set_plan.running < set_plan.target.pools and (causes := shortfall(set_plan)):
            reasons = "; ".join(dict.fromkeys(causes.values()))
            yield f"{_progress(set_plan)}: {reasons}"
        if stale := [(p.name, p.update.obstacle) for p in set_plan.everything if p.update.obstacle]:
            first = f"{stale[0][0]}: {words(stale[0][1])}"
            yield f"set {set_plan.name} has {counted(len(stale))} not updated in place; {first}"
        for pool in set_plan.pools:
            if pool.disposition is Disposition.RETAIN and not (
                pool.reason and pool.reason.follows_demand
            ):
                yield f"{pool.name} is retained, {holding(pool, plan.now)}: {delete_reason(pool)}"
            elif pool.disposition is Disposition.KEEP and isinstance(pool.reason, Outdated):
                yield "; ".join(
                    [f"{pool.name} is outdated: {delete_reason(pool)}", *growth_obstacles(set_plan)]
                )
            elif pool.disposition is Disposition.KEEP and pool.verdict.waits and not plan.outage:
                yield f"{pool.name} stays for now: {delete_reason(pool)}"
    if left := unattended(snapshot, plan):
        yield (
            f"no autoscaler is alive to see to {clipped(', '.join(left), 200)}; start "
            "`tpu-pools autoscale`, or run `tpu-pools reconcile` later. Pools bill until then"
        )


def _progress(set_plan: SetPlan) -> str:
    return f"set {set_plan.name} has {set_plan.running} of {set_plan.target.pools} pools"


def refused_by(frozen: Frozen) -> str:
    return f"{words(frozen)}. Nothing was changed; `tpu-pools thaw` lifts the freeze."
