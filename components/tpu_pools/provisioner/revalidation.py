"""Fresh reads that confirm a plan, which may have been made from caches."""

import asyncio
from collections.abc import Iterable
from operator import attrgetter

from tpu_pools.errors import CloudError
from tpu_pools.kube.api import Conflict, KubeApi
from tpu_pools.kube.nodes import nodes_in
from tpu_pools.kube.pods import pods_on
from tpu_pools.kube.store import FleetStore
from tpu_pools.model.snapshot import Snapshot, as_slices, nodes_by_pool, pods_by_pool
from tpu_pools.model.steps import Step

_BY_NAME = attrgetter("name")


async def check_documents(store: FleetStore, snapshot: Snapshot) -> None:
    """Raise `Conflict` if the record, notes or pins have changed since the snapshot.

    Taking the writer Lease vouches only for the other Leases, which come by the same watch.
    """
    found = await store.documents()
    seen = snapshot.record, snapshot.notes, snapshot.pins
    for old, new in zip(seen, (found.record, found.notes, found.pins), strict=True):
        if (old and old.origin) != (new and new.origin):
            raise Conflict("the fleet's record, notes or pins have changed since they were read")


class Revalidation:
    """One read of the nodes and pods of all the pools that a round is about to delete."""

    def __init__(self, api: KubeApi, snapshot: Snapshot, steps: Iterable[Step]) -> None:
        self._api, self._snapshot = api, snapshot
        unforced = (it.confirm for it in steps if it.lease and not it.lease.orders.forced)
        self._pools = {it.name: it.node_pool for it in unforced if it}
        self._lock = asyncio.Lock()
        self._changed: set[str] | CloudError | None = None

    async def confirm(self, pool: str) -> None:
        """Raise `Conflict` unless the pool's nodes and pods are as the plan saw them."""
        if pool not in self._pools:
            return
        async with self._lock:
            if self._changed is None:
                try:
                    self._changed = await self._changed_pools()
                except CloudError as error:
                    self._changed = error
        if isinstance(self._changed, CloudError):
            raise self._changed
        if pool in self._changed:
            raise Conflict(f"the nodes or pods of {pool} have changed since they were read")

    async def _changed_pools(self) -> set[str]:
        found = as_slices(await nodes_in(self._api, self._pools.values()), self._snapshot.pools)
        every = [node for node in found if {node.pool, node.node_pool} & self._pools.keys()]
        nodes, pods = nodes_by_pool(every), pods_by_pool(await pods_on(self._api, every), every)
        # A shared pool has no nodes of its own.
        used = {it.parent for it in every if any(pod.is_running for pod in pods[it.pool])}
        old = [node for node in self._snapshot.nodes if node.pool in self._pools]
        old_nodes, old_pods = nodes_by_pool(old), pods_by_pool(self._snapshot.pods, old)
        return {
            pool
            for pool in self._pools
            if sorted(nodes[pool], key=_BY_NAME) != sorted(old_nodes[pool], key=_BY_NAME)
            or set(pods[pool]) != set(old_pods[pool])
            or pool in used
        }
