"""Taking snapshots, with a fixed number of reads however many pools there are."""

import asyncio
import math
from collections.abc import Iterable

from tpu_pools.errors import FleetError
from tpu_pools.gke.reading import FAILED, Json
from tpu_pools.kube.nodes import list_nodes
from tpu_pools.kube.pods import list_pods
from tpu_pools.model.snapshot import ReservationUse, Snapshot
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.together import together
from tpu_pools.spec.fleet import FleetSpec, Limits
from tpu_pools.spec.values import show

_POLLS_PER_OPERATIONS_READ = 10


class Observer:
    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud
        self._operations_due = -math.inf

    async def snapshot(
        self, declaring: FleetSpec | None = None, read_reservations: bool = True
    ) -> Snapshot:
        """`declaring` is a spec that is not in the record yet, whose reservations matter too."""
        cloud = self._cloud
        store = await cloud.store()
        # First, so that taking the writer Lease at this version proves the rest still current.
        writer = await store.writer()
        now = store.clock.now()
        async with together() as group:
            pods = group.create_task(list_pods(store.api))
            traits = group.create_task(cloud.traits())
            leasing = group.create_task(store.leases())
            documents, leases = await store.documents(), await leasing
            if documents.record and (unknown := documents.record.unknown_keys):
                raise FleetError(
                    f"the record of fleet {cloud.fleet} has {show(unknown[0])}, a key that this "
                    "release does not know and could act against; upgrade tpu-pools"
                )
            specs = [
                spec for spec in (documents.record and documents.record.spec, declaring) if spec
            ]
            poll = (specs[0].limits if specs else Limits()).poll
            due = asyncio.get_running_loop().time() >= self._operations_due

            def needs_operations(body: Json) -> bool:
                needed = _needs_operations(body, leases.pools.get(body["name"]), due)
                if needed:
                    pause = _POLLS_PER_OPERATIONS_READ * poll
                    self._operations_due = asyncio.get_running_loop().time() + pause
                return needed

            pools = await cloud.gke.pools(needs_operations)
            if any(pool.failure and pool.status == "PROVISIONING" for pool in pools.values()):
                self._operations_due = -math.inf  # This snapshot may not be one that is acted on.
            # Both come after the pools. Otherwise the chips of a pool that has just gone would seem
            # to be somebody else's, and one that has just come up would seem short of nodes.
            reservations = group.create_task(self.reservations(specs if read_reservations else ()))
            nodes = await list_nodes(store.api)
        return Snapshot(
            now=now,
            record=documents.record,
            writer=writer,
            notes=documents.notes,
            pins=documents.pins,
            pools=pools,
            leases=leases.pools,
            requests=leases.requests,
            nodes=nodes,
            pods=pods.result(),
            reservations=reservations.result(),
            traits=traits.result(),
        )

    async def reservations(self, specs: Iterable[FleetSpec]) -> dict[str, ReservationUse]:
        wanted = {
            offer.budget: (offer.reservation, offer.zone)
            for spec in specs
            for name in spec.sets
            for offer in spec.offers(name)
            if offer.budget and offer.reservation and offer.chips is None
        }
        async with together() as group:
            reads = {
                key: group.create_task(self._cloud.gke.reservation(*at))
                for key, at in wanted.items()
            }
        return {key: read.result() for key, read in reads.items()}


def _needs_operations(body: Json, lease: PoolLease | None, due: bool) -> bool:
    """Only its operation says why a pool or a call failed, or that a create has given up."""
    if lease is None:
        return False
    if lease.awaited and body.get("status") not in ("RECONCILING", "STOPPING"):
        return True
    if body.get("status") in FAILED:
        return lease.failure is None and lease.is_open
    provisioning = body.get("status") == "PROVISIONING"
    return provisioning and (due or lease.failure is not None or not lease.is_open)
