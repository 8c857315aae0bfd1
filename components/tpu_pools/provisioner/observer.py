"""Taking snapshots: a fixed number of reads, and one for each pool that is shared or disputed.

GKE's list of pools can be short or stale. Where it disagrees with the Leases or the nodes, the pool
is read directly.
"""

import asyncio
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from tpu_pools.errors import FleetError, PermissionDenied
from tpu_pools.gke.reading import FAILED, Json
from tpu_pools.kube.nodes import GKE_NODES, nodes_in
from tpu_pools.kube.pods import PODS
from tpu_pools.kube.resource_claims import ResourceClaims
from tpu_pools.kube.store import FleetStore
from tpu_pools.model.pods import Pod
from tpu_pools.model.reasons import Damaged
from tpu_pools.model.snapshot import Pool, Snapshot, as_slices, with_noted_pods
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.record import Record
from tpu_pools.planner.discrepancies import discrepancies, node_discrepancies, pool_discrepancies
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.concurrency import for_each
from tpu_pools.provisioner.informers import Informers
from tpu_pools.provisioner.reservations import Reservations
from tpu_pools.provisioner.shared_pools import with_slices
from tpu_pools.spec.fleet import FleetSpec, Limits
from tpu_pools.spec.values import show
from tpu_pools.together import together

_POLLS_PER_OPERATIONS_READ = 10
_READERS = 16


class Observer:
    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud
        self._operations_due = -math.inf
        self._claims: ResourceClaims | None = None
        self._reservations = Reservations(cloud)
        self.informers = Informers(cloud.fleet)

    async def snapshot(
        self,
        declaring: FleetSpec | None = None,
        read_reservations: bool = True,
        only_reads: bool = False,
    ) -> Snapshot:
        """Read the fleet from Kubernetes and GKE.

        `declaring` is a spec that is not in the record yet, whose reservations matter too. A caller
        that `only_reads` can do without the right to list pods.
        """
        cloud, fleet = self._cloud, self._cloud.fleet
        store = await cloud.store()
        cached = await self.informers.fill(store)
        # First, so that taking the writer Lease at this version proves that no round has changed a
        # Lease or a pool since they were read.
        leases = await store.leases(cached=cached)
        writer, now = leases.writer, store.clock.now()
        async with together() as group:
            pods = group.create_task(self._pods(store, only_reads))
            documents = await store.documents(cached=cached)
            record, notes, pins = documents.record, documents.notes, documents.pins
            _check_usable(record, fleet, declaring is not None)
            specs = [spec for spec in (record and record.spec, declaring) if spec]
            traits = group.create_task(cloud.traits(*specs))
            poll = (specs[0].limits if specs else Limits()).poll

            adopt = [pool for spec in specs for it in spec.sets.values() for pool in it.adopt]
            bodies = await cloud.gke.list_pools()
            confirmed = set(discrepancies(fleet, bodies, leases.pools))
            await self._confirm(bodies, confirmed)
            while True:
                pools = await self._with_operations(bodies, leases.pools, poll)
                pools = await with_slices(cloud, pools, specs, leases.pools, only_reads)
                # Both come after the pools. Otherwise the chips of a pool that has just gone would
                # seem to be somebody else's, and one that has just come up short of nodes.
                reservations = group.create_task(
                    self._reservations.read(specs if read_reservations else (), pools)
                )
                nodes = await store.caches.read(GKE_NODES)
                behind = node_discrepancies(fleet, bodies, leases.pools, nodes) if cached else ()
                if behind:
                    fresh = await nodes_in(store.api, behind)
                    nodes = [*(it for it in nodes if it.node_pool not in behind), *fresh]
                disputed = pool_discrepancies(fleet, bodies, leases.pools, nodes, adopt) - confirmed
                confirmed |= disputed
                if not await self._confirm(bodies, disputed):
                    break
        damage = [notes.damage, pins.damage, *(lease.damage for lease in leases.pools.values())]
        snapshot = replace(
            leases.snapshot(now, record),
            writer=writer,
            notes=notes,
            pins=pins,
            pools=pools,
            nodes=as_slices(nodes, pools),
            pods=pods.result() or (),
            reservations=reservations.result(),
            traits=traits.result(),
            damaged=[Damaged(text) for text in (*damage, *leases.unreadable) if text],
        )
        return with_noted_pods(snapshot) if pods.result() is None else snapshot

    async def of_kubernetes(self, *, with_pods: bool = True) -> Snapshot:
        """A snapshot without GKE, as for a grant pass. It accepts a partly unreadable record."""
        store = await self._cloud.store()
        cached = await self.informers.fill(store)
        leases, now = await store.leases(cached=cached), store.clock.now()
        documents = await store.documents(cached=cached)
        snapshot = replace(
            leases.snapshot(now, documents.record),
            nodes=as_slices(await store.caches.read(GKE_NODES), leases.pools),
            pods=await store.caches.read(PODS) if with_pods else (),
        )
        with suppress(FleetError):  # Jobs are served even if these cannot be read.
            snapshot = replace(
                snapshot, writer=leases.writer, notes=documents.notes, pins=documents.pins
            )
        return snapshot if with_pods else with_noted_pods(snapshot)

    async def _pods(self, store: FleetStore, optional: bool) -> Sequence[Pod] | None:
        self._claims = self._claims or ResourceClaims(store.api)
        with suppress(*[PermissionDenied] * optional):
            return await self._claims.without_other_devices(await store.caches.read(PODS))
        return None

    async def _confirm(self, bodies: dict[str, Json], names: Collection[str]) -> bool:
        """Replace these pools in `bodies` by direct reads. False if none was or is there."""
        was_listed = not bodies.keys().isdisjoint(names)

        async def read(name: str) -> None:
            if (body := await self._cloud.gke.get_pool(name)) is None:
                bodies.pop(name, None)
            else:
                bodies[name] = body

        await for_each(sorted(names), read, _READERS)
        return was_listed or not bodies.keys().isdisjoint(names)

    async def _with_operations(
        self, bodies: Mapping[str, Json], leases: Mapping[str, PoolLease], poll: float
    ) -> dict[str, Pool]:
        """The pools, with their operations if any needs them. A create's is read only so often."""
        clock = asyncio.get_running_loop().time
        due = clock() >= self._operations_due

        def needs_operations(body: Json) -> bool:
            needed = _needs_operations(body, leases.get(body["name"]), due)
            if needed:
                self._operations_due = clock() + _POLLS_PER_OPERATIONS_READ * poll
            return needed

        pools = await self._cloud.gke.with_operations(bodies, needs_operations)
        if any(pool.failure and pool.status == "PROVISIONING" for pool in pools.values()):
            self._operations_due = -math.inf  # This snapshot may not be one that is acted on.
        return pools


def _check_usable(record: Record | None, fleet: str, declaring: bool) -> None:
    if record and record.damage and not declaring:
        raise FleetError(record.damage)
    if record and record.unknown_keys:
        raise FleetError(
            f"the record of fleet {fleet} has {show(record.unknown_keys[0])}, a key that this "
            "release does not know and could act against; upgrade tpu-pools"
        )


def _needs_operations(body: Json, lease: PoolLease | None, due: bool) -> bool:
    """Whether only its operation can say why a pool or a call failed, or that a create gave up."""
    if lease is None:
        return False
    if lease.phase.awaited and body.get("status") not in ("RECONCILING", "STOPPING"):
        return True
    if body.get("status") in FAILED:
        return lease.facts.failure is None and lease.is_open
    provisioning = body.get("status") == "PROVISIONING"
    return provisioning and (due or lease.facts.failure is not None or not lease.is_open)
