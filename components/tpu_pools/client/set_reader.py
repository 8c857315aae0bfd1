"""A job's reads of one set. They need Kubernetes only, and no right to change anything."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tpu_pools.errors import FleetError, LeaseCancelled
from tpu_pools.kube.nodes import NODES, list_nodes
from tpu_pools.kube.pods import pods_on
from tpu_pools.kube.store import FleetStore, select
from tpu_pools.kube.watch import Watch
from tpu_pools.leasing.availability import Availability
from tpu_pools.model.reasons import SetGone
from tpu_pools.model.snapshot import nodes_by_pool, pods_by_pool
from tpu_pools.model.stored.record import Record
from tpu_pools.provisioner.together import together
from tpu_pools.report.reasons import words
from tpu_pools.spec.names import FLEET_LABEL, SET_LABEL


@dataclass(frozen=True)
class SetReader:
    store: FleetStore
    set: str

    @property
    def node_selector(self) -> str:
        return f"{FLEET_LABEL}={self.store.fleet},{SET_LABEL}={self.set}"

    def watches(self, holder: str | None = None) -> tuple[Watch, ...]:
        leases = Watch(self.store.leases_path, select(self.set, holder))
        return leases, Watch(NODES, self.node_selector)

    async def look(self, record: Record | None = None) -> Availability:
        """The set, as if it had no pods. Raises `LeaseCancelled` if it has been removed.

        Pass a `record` that has only just been read to save a request, and to see a removed set.
        """
        store, spec = self.store, record.last_spec(self.set) if record else None
        async with together() as group:
            leases = group.create_task(store.leases(select(self.set)))
            nodes = group.create_task(list_nodes(store.api, self.node_selector))
            if record is None and (record := (await store.documents()).record):
                spec = record.spec.sets.get(self.set)
        if spec is None and record and record.damage:
            raise FleetError(record.damage)
        if spec is None:
            raise LeaseCancelled(words(SetGone(self.set)))
        return Availability(
            now=store.clock.now(),
            spec=spec,
            leases=leases.result().pools,
            requests=leases.result().requests,
            nodes=nodes_by_pool(nodes.result()),
            pods={},
        )

    async def with_pods(self, seen: Availability, pools: Iterable[str]) -> Availability:
        """Add a fresh look at the pods of some pools."""
        pools = list(pools)
        nodes = [node for pool in pools for node in seen.nodes.get(pool, ())]
        found = pods_by_pool(await pods_on(self.store.api, nodes), nodes)
        return replace(seen, pods={**seen.pods, **{pool: found[pool] for pool in pools}})
