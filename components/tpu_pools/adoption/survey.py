"""Reading a cluster's pools, to propose sets for them."""

from tpu_pools.adoption.proposal import Adoption, propose
from tpu_pools.errors import PermissionDenied
from tpu_pools.gke import groups
from tpu_pools.gke.api import Gke
from tpu_pools.planner.adoption import is_divisible
from tpu_pools.spec.autoscaling import autoscaling_of
from tpu_pools.spec.names import FLEET_LABEL


async def survey(gke: Gke, fleet: str) -> Adoption:
    """The proposal for a cluster.

    The nodes of a single-host or autoscaled pool can be counted only through its instance groups.
    """
    pools, nodes, unreadable = await gke.pools(lambda _: False), {}, dict[str, str]()
    for pool in [it for it in pools.values() if it.running and FLEET_LABEL not in it.live.labels]:
        # A single-host pool lacks `live.shape` when its body has several nodes or zones.
        may_have_many = autoscaling_of(pool.body) or not pool.live.shape
        if not (is_divisible(pool) or (may_have_many and pool.live.shape)):
            continue
        try:
            slices = await groups.slices_of(gke, pool)
        except PermissionDenied as error:
            if may_have_many:
                del pools[pool.name]
                unreadable[pool.name] = str(error)
            continue
        nodes[pool.name] = len(slices)
        if is_divisible(pool) and (may_have_many or len(slices) > 1):
            pools[pool.name] = groups.shared(pool, slices)[pool.name]
    adoption = propose(fleet, gke.cluster, await gke.describe(), pools.values(), nodes)
    adoption.left_out |= unreadable
    return adoption
