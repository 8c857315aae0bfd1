"""How a batch ended: its error, or its warnings."""

from collections.abc import Iterator, Mapping

from tpu_pools.errors import NodePoolCreationError, NodePoolDeletionError, NodePoolError
from tpu_pools.model.plan import Disposition, Plan, SetPlan
from tpu_pools.model.reasons import BeingDeleted, Frozen, Outdated, UpdateFailed
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.model.stored.backoff import is_invalid
from tpu_pools.model.stored.heartbeat import is_autoscaled
from tpu_pools.planner.goal import outstanding
from tpu_pools.report.phrases import holding, in_the_way, shortfall, wanted_back
from tpu_pools.report.reasons import words
from tpu_pools.spec.values import clipped, counted


def leftovers(each: SetPlan, now: float) -> dict[str, str]:
    """The pools that a set should be rid of and is not, with what is in the way."""
    found = {pool.name: holding(pool, now) for pool in each.having(Disposition.RETAIN)}
    found |= {p.name: words(p.obstacle or BeingDeleted()) for p in each.having(Disposition.DELETE)}
    found |= {pool.name: wanted_back(pool) for pool in each.everything if pool.is_paused}
    if each.left_alone and each.spec is None:
        found |= dict.fromkeys((pool.name for pool in each.everything), words(each.left_alone))
    for pool in each.having(Disposition.ABANDON):
        found[pool.name] = words(pool.obstacle) if pool.obstacle else "still being abandoned"
        if isinstance(pool.obstacle, UpdateFailed):
            found[pool.name] = f"GKE could not drop the fleet's labels: {words(pool.obstacle)}"
    return found


def failure_of_up(
    plan: Plan, remaining: Mapping[str, str], *, waited: bool
) -> NodePoolError | None:
    """An `up` needs every minimum running, every spec accepted and every idle surplus gone."""
    late = ". The time ran out; run it again to carry on" if remaining and waited else ""
    short: list[str] = []
    causes: dict[str, str] = {}
    for each in plan.sets.values():
        invalid = each.spec and is_invalid(each.backoffs)
        if invalid or (waited and each.running < each.target.need):
            short.append(f"set {each.name} has {each.running} of {each.target.pools} pools running")
            names = {each.name, *(p.name for p in each.pools), *(n.name for n in each.creates)}
            causes |= {name: remaining[name] for name in sorted(names & remaining.keys())}
            causes |= shortfall(each)
            if not names & causes.keys() and not each.backoffs:
                causes[each.name] = "see `tpu-pools status`"
    if short:
        return NodePoolCreationError(f"{'; '.join(short)}{late}:", causes)

    for each in plan.sets.values() if waited else ():
        left = leftovers(each, plan.now)
        for pool in (*each.having(Disposition.DELETE), *each.having(Disposition.ABANDON)):
            if pool.name in remaining or pool.disposition is Disposition.ABANDON or pool.obstacle:
                causes[pool.name] = left[pool.name]
    return NodePoolDeletionError(f"some pools are not gone{late}:", causes) if causes else None


def unattended(snapshot: Snapshot, plan: Plan) -> list[str]:
    """The pools and sets that wait for a round which no autoscaler is there to run."""
    return [] if is_autoscaled(snapshot.heartbeats, plan.now) else outstanding(plan)


def warnings_of_up(snapshot: Snapshot, plan: Plan) -> Iterator[str]:
    yield from map(words, plan.warnings)
    for each in plan.sets.values():
        if each.running < each.target.pools and (causes := shortfall(each)):
            reasons = "; ".join(dict.fromkeys(causes.values()))
            yield f"set {each.name} has {each.running} of {each.target.pools} pools: {reasons}"
        if stale := [(p.name, p.update.obstacle) for p in each.everything if p.update.obstacle]:
            first = f"{stale[0][0]}: {words(stale[0][1])}"
            yield f"set {each.name} has {counted(len(stale))} not updated in place; {first}"
        for pool in each.pools:
            if pool.disposition is Disposition.RETAIN and not (
                pool.reason and pool.reason.follows_demand
            ):
                yield f"{pool.name} is retained, {holding(pool, plan.now)}: {wanted_back(pool)}"
            elif pool.disposition is Disposition.KEEP and isinstance(pool.reason, Outdated):
                yield "; ".join(
                    [f"{pool.name} is outdated: {wanted_back(pool)}", *in_the_way(each)]
                )
            elif pool.disposition is Disposition.KEEP and pool.verdict.waits and not plan.outage:
                yield f"{pool.name} stays for now: {wanted_back(pool)}"
    if left := unattended(snapshot, plan):
        yield (
            f"no autoscaler is alive to see to {clipped(', '.join(left), 200)}; start "
            "`tpu-pools autoscale`, or run `tpu-pools reconcile` later. Pools bill until then"
        )


def refused_by(frozen: Frozen) -> str:
    return f"{words(frozen)}. Nothing was changed; `tpu-pools thaw` lifts the freeze."
