"""Why pending pods count towards no set."""

from tpu_pools.leasing import fences
from tpu_pools.model import reasons
from tpu_pools.model.reasons import Reason
from tpu_pools.model.views import FleetView
from tpu_pools.planner.pending.fit import hosts
from tpu_pools.planner.pending.groups import PodGroup
from tpu_pools.planner.pending.refusals import Refusals
from tpu_pools.spec.names import HOLDER_LABEL, POOL_LABEL, fence_id


def why_unplaced(fleet: FleetView, group: PodGroup, refusals: Refusals) -> Reason:
    sets = fleet.declared if refusals.any_for(group) else ()
    found = (refusals.against(group, name, key) for name in sets for key in hosts(fleet.spec, name))
    if refusal := max(filter(None, found), key=lambda it: it.at, default=None):
        ends = refusal.ends(fleet.spec.limits.retry_after)
        return reasons.PodsRefused(group.pod.name, len(group.pods), refusal, ends)
    pools, holders = group.pod.selected(POOL_LABEL), group.pod.selected(HOLDER_LABEL)
    leases = fleet.snapshot.leases.values() if pools or holders else ()
    fenced = {it.pool for it in leases if it.holder and fence_id(it.holder) in holders}
    aimed_at = [it for it in leases if it.node_pool in pools or it.pool in fenced]
    for lease in aimed_at:
        if lease.holder and fences.foreign_pods_on(lease, [group.pod]):
            return reasons.Fenced(lease.pool, HOLDER_LABEL, fence_id(lease.holder))
    if pools:
        return reasons.AimedAtPools(tuple(pools))
    return (
        reasons.AimedAtLease(holders[0], bool(aimed_at))
        if holders
        else reasons.NoSetFits(group.pod.chips)
    )
