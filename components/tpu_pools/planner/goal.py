"""Decides when a command's rounds are done."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from tpu_pools.model import reasons
from tpu_pools.model.plan import Disposition, Plan, PoolPlan, SetPlan, awaits_renewal
from tpu_pools.model.reasons import Reason
from tpu_pools.model.steps import Verb


@dataclass(frozen=True)
class Goal:
    """The work that a command set out to do. Demand that comes or goes meanwhile adds nothing."""

    adopts: bool = True
    sizes: Mapping[str, int] = field(default_factory=dict)
    needs: Mapping[str, int] = field(default_factory=dict)
    """The sizes, beyond the sets' minimums, without which the command fails."""
    idle_at_first: frozenset[str] | None = None
    """The pools that lacked demand from the start."""

    def after(self, plan: Plan) -> "Goal":
        """The goal after a plan: a size falls with the target, and rises only with the minimum."""
        sizes = dict(self.sizes)
        for name, set_plan in plan.sets.items():
            target = set_plan.target
            sizes[name] = max(min(sizes.get(name, target.pools), target.pools), target.minimum)
        idle = self.idle_at_first
        if idle is None:
            idle = frozenset(p.name for p in plan.pools() if p.reason and p.reason.follows_demand)
        return replace(self, sizes=sizes, idle_at_first=idle)

    def remaining(self, plan: Plan, sets: Iterable[str] | None = None) -> dict[str, Reason]:
        """What is still under way, by pool or set."""
        goal, found = self.after(plan), dict[str, Reason]()
        for name in plan.sets.keys() if sets is None else plan.sets.keys() & set(sets):
            set_plan = plan.sets[name]
            found.update(_growing(set_plan, goal.sizes[name], plan.held_back))
            if set_plan.awaits_capacity and set_plan.running < self.needs.get(
                name, set_plan.target.minimum
            ):
                found[name] = set_plan.awaits_capacity
            found.update(_moving(set_plan))
            found.update(_holding_up_a_roll(set_plan))
            for pool in filter(goal._covers, set_plan.everything):
                if doing := _under_way(pool):
                    found[pool.name] = doing
        return found

    def _covers(self, pool: PoolPlan) -> bool:
        if pool.view.adopting and not self.adopts:
            return False
        lacks_demand = pool.reason and pool.reason.follows_demand
        return not lacks_demand or pool.name in (self.idle_at_first or ())


def outstanding(plan: Plan) -> list[str]:
    """The pools and sets that need a later round: work under way, retained pools, and retries."""
    retained = (
        pool.name
        for pool in plan.everything()
        if pool.disposition is Disposition.RETAIN or pool.view.hung
    )
    retries = (it.name for it in plan.sets.values() if it.backoffs and it.running < it.target.pools)
    return sorted({*Goal(adopts=False).remaining(plan), *retained, *retries})


def _growing(
    set_plan: SetPlan, size: int, held_back: Mapping[str, Reason]
) -> Iterator[tuple[str, Reason]]:
    kept = sum(it.view.running for it in set_plan.pools if not it.reason or it.reason.may_serve)
    if min(kept, set_plan.running) >= size:
        return
    for pool in set_plan.having(Disposition.KEEP):
        if pool.view.creating:
            yield pool.name, reasons.BeingCreated()
    for new in set_plan.creates:
        yield new.name, held_back.get(new.name) or reasons.NotAccepted()
    if set_plan.deferred:
        yield set_plan.name, reasons.AwaitingDeletes(set_plan.deferred)


def _moving(set_plan: SetPlan) -> Iterator[tuple[str, Reason]]:
    """The successors still to come. A move that is left half done would pay for two pools."""
    yield from ((new.name, reasons.NotAccepted()) for new in set_plan.creates if new.supersedes)
    for view in (pool.view for pool in set_plan.having(Disposition.KEEP)):
        if view.lease.applied.supersedes and not (view.ready or view.down):
            yield view.name, reasons.BeingCreated()


def _holding_up_a_roll(set_plan: SetPlan) -> Iterator[tuple[str, Reason]]:
    """Running replacements that are not Ready yet. `replaceUnreadyAfter` bounds the wait."""
    kept = set_plan.having(Disposition.KEEP)
    if any(pool.verdict.waits and pool.verdict.waits.is_turn for pool in kept):
        for pool in kept:
            if pool.reason is None and not pool.view.ready:
                yield pool.name, reasons.HoldingUpRoll()


def _under_way(plan: PoolPlan) -> Reason | None:
    view = plan.view
    if isinstance(plan.verdict.waits, reasons.Dip):
        return plan.verdict.waits
    if awaits_renewal(view, plan.verdict) or isinstance(plan.obstacle, reasons.AwaitingRenewal):
        return reasons.AwaitingRenewal()
    is_left_to_its_pool = view.lease.parent and plan.disposition is Disposition.ABANDON
    if view.pool and view.pool.unread:
        return reasons.Unread(view.name, view.pool.unread) if view.is_shared else None
    if plan.obstacle or view.hung or is_left_to_its_pool:
        return None
    if plan.disposition is Disposition.DELETE:
        return reasons.BeingDeleted()
    # An update of ours is waited for. GKE's own repairs and upgrades are not.
    updating = view.lease.phase.awaited and view.running and (view.is_shared or not view.ready)
    if plan.update.changes or plan.disposition is Disposition.ABANDON or updating:
        return reasons.BeingUpdated()
    return None


def hosts_awaited(plan: Plan) -> dict[str, int]:
    """The pools whose nodes are still coming or going, with how many each will have."""
    found = {
        step.pool: step.lease.facts.hosts
        for step in plan.steps
        if step.verb is Verb.CREATE and step.lease and not step.lease.is_shared
    }
    for view in (pool.view for pool in plan.pools()):
        if view.deleting and view.nodes:
            found[view.name] = 0
        elif view.creating and not view.deleting and len(view.nodes) < view.lease.facts.hosts:
            found[view.name] = view.lease.facts.hosts
    return found
