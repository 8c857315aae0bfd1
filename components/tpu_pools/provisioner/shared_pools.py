"""Adding the slices of the fleet's shared pools to GKE's list of pools."""

import asyncio
from collections.abc import Mapping, Sequence

from tpu_pools.errors import PermissionDenied, Unavailable
from tpu_pools.gke import groups
from tpu_pools.model.snapshot import Pool
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.planner.adoption import is_shared
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.together import together

_READERS = 16


async def with_slices(
    cloud: Cloud,
    pools: Mapping[str, Pool],
    specs: Sequence[FleetSpec],
    leases: Mapping[str, PoolLease],
    only_reads: bool,
) -> dict[str, Pool]:
    """A pool whose VMs cannot be listed is left alone, so that the other sets go on.

    A lack of the right is an error only for a round of a fleet that has `slicesPerPool`. Any
    other's role may have lost it before the last shared pool has gone.
    """
    is_needed = any(spec.shares_pools for spec in specs)
    found, slots = dict(pools), asyncio.Semaphore(_READERS)

    async def read(pool: Pool) -> dict[str, Pool]:
        try:
            async with slots:
                return groups.shared(pool, await groups.slices_of(cloud.gke, pool))
        except (PermissionDenied, Unavailable) as error:
            is_denied = is_needed and isinstance(error, PermissionDenied)
            if is_denied and not only_reads:
                raise
            unread = None if is_denied else str(error)
            return groups.shared(pool, groups.as_leases_show(pool, leases.values()), unread)

    async with together() as group:
        shared = (it for it in pools.values() if is_shared(cloud.fleet, specs, it))
        reads = [group.create_task(read(pool)) for pool in shared]
    for each in reads:
        found |= each.result()
    return found
