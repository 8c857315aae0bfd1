"""Finds the pools *at rest*: the last plan had nothing to do for them, and nothing has changed.

Most of a large fleet is at rest, and planning it again would give the same views and no steps.
"""

from tpu_pools.model.plan import InPlace, Plan, PoolPlan
from tpu_pools.model.snapshot import Snapshot

_NO_UPDATE = InPlace()


def pools_at_rest(last: Plan | None, snapshot: Snapshot) -> dict[str, PoolPlan]:
    if not (last and last.fleet and snapshot.record):
        return {}
    before, spec = last.fleet.snapshot, snapshot.record.spec
    if last.fleet.spec is not spec or before.traits != snapshot.traits:
        return {}
    calls = (*before.writer.unanswered, *snapshot.writer.unanswered)
    busy = {step.pool for step in last.steps} | {call.pool for call in calls}
    sets = (each for each in last.sets.values() if each.spec and not each.skipped)
    return {
        view.name: pool
        for each in sets
        for pool in each.pools
        if (view := pool.view).lease is snapshot.leases.get(view.name) and view.name not in busy
        if last.at_rest.get(view.name) is pool or _is_timeless(pool)
        if (view.pool, view.nodes)
        == (snapshot.pools.get(view.name), snapshot.nodes_of.get(view.name))
        if view.pods == snapshot.pods_on(view.name)
        if before.leases.get(view.lease.node_pool) is snapshot.leases.get(view.lease.node_pool)
    }


def _is_timeless(pool: PoolPlan) -> bool:
    """Whether the pool's view and step depend neither on the time nor on another pool."""
    view, lease, hold = pool.view, pool.view.lease, pool.view.lease.use.hold
    has_work = pool.reason or pool.kept_for or pool.update != _NO_UPDATE or view.adopting
    is_timed = lease.use.cooling or (hold and hold.reprieve) or lease.facts.dormant
    depends = is_timed or lease.applied.supersedes
    return view.ready and lease.is_open and not (has_work or depends or view.failure)
