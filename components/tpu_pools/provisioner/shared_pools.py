"""Adding the slices of the fleet's shared pools to GKE's list of pools."""

from collections.abc import Mapping, Sequence

from tpu_pools.errors import PermissionDenied, Unavailable
from tpu_pools.gke import groups
from tpu_pools.model.snapshot import Pool
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.planner.adoption import is_shared
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.concurrency import for_each
from tpu_pools.spec.fleet import FleetSpec

_READERS = 16


async def with_slices(
    cloud: Cloud,
    pools: Mapping[str, Pool],
    specs: Sequence[FleetSpec],
    leases: Mapping[str, PoolLease],
    only_reads: bool,
) -> dict[str, Pool]:
    """The pools and their slices. A pool whose VMs cannot be listed is skipped; the rest go on.

    A missing permission is an error only for a round of a fleet that has `slicesPerPool`. Another
    fleet's role may have lost it before the last shared pool has gone.
    """
    is_needed = any(spec.shares_pools for spec in specs)

    async def read(pool: Pool) -> dict[str, Pool]:
        try:
            return groups.shared(pool, await groups.slices_of(cloud.gke, pool))
        except (PermissionDenied, Unavailable) as error:
            is_denied = is_needed and isinstance(error, PermissionDenied)
            if is_denied and not only_reads:
                raise
            unread = None if is_denied else str(error)
            return groups.shared(pool, groups.as_leases_show(pool, leases.values()), unread)

    shared = (it for it in pools.values() if is_shared(cloud.fleet, specs, it))
    reads = await for_each(shared, read, _READERS)
    return {name: pool for found in (pools, *reads) for name, pool in found.items()}
