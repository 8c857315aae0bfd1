"""The caches that a process keeps while it runs rounds, and which changes wake which loop."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from tpu_pools.kube.archive import Archive
from tpu_pools.kube.cache import Cache
from tpu_pools.kube.changes import Changes
from tpu_pools.kube.nodes import GKE_NODES
from tpu_pools.kube.pods import PODS
from tpu_pools.kube.store import FleetStore
from tpu_pools.model.pods import Pod
from tpu_pools.model.snapshot import Node
from tpu_pools.model.stored.granter import Granter

_BETWEEN_COUNTS = 0.05


class Informers:
    """Watches of the fleet's Leases, asks and ConfigMaps, GKE's nodes and workloads' pods.

    `changes` wakes rounds, `for_grants` grant passes, and `for_requests` the relay.
    """

    def __init__(self, fleet: str) -> None:
        self.changes, self.for_grants, self.for_requests = Changes(), Changes(), Changes()
        self._fleet, self._users = fleet, 0
        self._stack = ExitStack()
        self._nodes: Cache[Node] | None = None
        self._node_changes = Changes()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Within this, snapshots come from caches. The first snapshot opens them."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._nodes = None
                self._stack.close()

    async def fill(self, store: FleetStore) -> bool:
        """Wait for the caches, and return whether they are in use. Raises if a watch is lost."""
        if not self._users:
            return False
        if self._nodes is None:
            watch, enter = store.caches.watching, self._stack.enter_context
            self._nodes = enter(watch(GKE_NODES, self._on_node))
            enter(watch(Archive(store).ledger_source, lambda _: None))
            self._others = (
                enter(watch(store.lease_source, self._wake)),
                enter(watch(store.ask_source, self._wake)),
                enter(watch(store.document_source(), self._wake)),
                enter(watch(PODS, self._on_pod)),
            )
        for cache in (*self._others, self._nodes):
            await cache.ready()
        return True

    async def until_nodes(self, hosts: Mapping[str, int], soonest: float, latest: float) -> bool:
        """Sleep until `latest` or until pools have the node counts in `hosts`; True if any has.

        GKE has no watch, but nodes show that an operation is about to end. The last pool ends the
        sleep at once, and any other at `soonest`.
        """
        clock, arrived = asyncio.get_running_loop().time, 0
        while hosts and self._nodes and clock() < (soonest if arrived else latest):
            have = Counter(node.pool for node in self._nodes.items())
            if (arrived := sum(have[pool] == count for pool, count in hosts.items())) == len(hosts):
                return True
            end = soonest if arrived else latest
            await asyncio.sleep(min(_BETWEEN_COUNTS, end - clock()))
            await self._node_changes.wait(end - clock())
        await asyncio.sleep(0 if arrived else latest - clock())
        return arrived > 0

    def _wake(self, item: object = None) -> None:
        self.for_grants.notify()
        if not isinstance(item, Granter):
            self.changes.notify()
            self.for_requests.notify()

    def _on_node(self, node: Node | None) -> None:
        if node is None or self._may_be_ours(node):
            self._wake()
            self._node_changes.notify()

    def _on_pod(self, pod: Pod | None) -> None:
        node = self._nodes.get(pod.node) if self._nodes and pod and pod.node else None
        if pod is None or pod.node is None or (node and self._may_be_ours(node)):
            self._wake()

    def _may_be_ours(self, node: Node) -> bool:
        return node.fleet == self._fleet if node.fleet else bool(node.topology)
