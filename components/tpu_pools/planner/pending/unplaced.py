"""Why pending pods count towards no set."""

from tpu_pools.leasing import fences
from tpu_pools.model.reasons import (
    AimedAtLease,
    AimedAtPools,
    Fenced,
    NoSetFits,
    PodsRefused,
    Reason,
)
from tpu_pools.model.views import FleetView
from tpu_pools.planner.pending.fit import hosts
from tpu_pools.planner.pending.groups import PodGroup
from tpu_pools.planner.pending.refusals import Refusals
from tpu_pools.spec.names import HOLDER_LABEL, POOL_LABEL, fence_id


def why_unplaced(fleet: FleetView, need: PodGroup, refusals: Refusals) -> Reason:
    sets = fleet.declared if refusals.bears_on(need) else ()
    found = (refusals.against(need, name, key) for name in sets for key in hosts(fleet.spec, name))
    if refusal := max(filter(None, found), key=lambda it: it.at, default=None):
        ends = refusal.ends(fleet.spec.limits.retry_after)
        return PodsRefused(need.pod.name, len(need.pods), refusal, ends)
    pools, holders = need.pod.selected(POOL_LABEL), need.pod.selected(HOLDER_LABEL)
    leases = fleet.snapshot.leases.values() if pools or holders else ()
    aimed_at = [
        it
        for it in leases
        if it.node_pool in pools or (it.holder and fence_id(it.holder) in holders)
    ]
    for lease in aimed_at:
        if lease.holder and fences.trespassers(lease, [need.pod]):
            return Fenced(lease.pool, HOLDER_LABEL, fence_id(lease.holder))
    if pools:
        return AimedAtPools(tuple(pools))
    return AimedAtLease(holders[0], bool(aimed_at)) if holders else NoSetFits(need.pod.chips)
