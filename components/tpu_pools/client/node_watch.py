"""A holder's watch of its own nodes."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from tpu_pools.client.context import MOST_NARROW_WATCHES, ClientContext
from tpu_pools.errors import FleetError
from tpu_pools.kube.changes import Changes
from tpu_pools.kube.nodes import NODES
from tpu_pools.model.reasons import ShortOfHosts
from tpu_pools.model.snapshot import Node, nodes_by_pool
from tpu_pools.model.stored.answer import HeldSlice
from tpu_pools.report.reasons import words
from tpu_pools.spec.names import FLEET_LABEL, POOL_LABEL, SET_LABEL

_BEFORE_WATCHING = 0.25
"""A lease that is shorter than this costs no watch."""
_SHORTEST_PAUSE, _DAY = 0.05, 86_400.0


class NodeWatch:
    """Notices lost, unready and unfenced hosts without waiting for a round."""

    def __init__(
        self, context: ClientContext, set_name: str, on_change: Callable[[], None]
    ) -> None:
        self._context, self._set, self._on_change = context, set_name, on_change
        # These are replaced, never changed, so that other threads see them whole.
        self.short: dict[str, str] = {}
        """For each slice that lacks ready hosts, the reason."""
        self.lost: set[str] = set()
        """The slices of which a node has gone, or was recreated."""
        self.are_unfenced = False
        self._slices: Mapping[str, HeldSlice] = {}
        self._uids: dict[str, set[str]] = {}
        self._changes = Changes()
        self._task: asyncio.Task[None] | None = None

    def watch(self, slices: Mapping[str, HeldSlice]) -> None:
        """Watch the nodes of these slices from now on."""
        before, self._slices = self._slices, slices
        if slices.keys() != before.keys():
            self.stop()
            self.short = {pool: why for pool, why in self.short.items() if pool in slices}
            self.lost, self.are_unfenced = self.lost & slices.keys(), False
            self._uids = {pool: uids for pool, uids in self._uids.items() if pool in slices}
            self._task = self._context.start(self._run()) if slices else None
        elif slices != before:
            self._changes.notify()

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    async def _run(self) -> None:
        await asyncio.sleep(_BEFORE_WATCHING)
        context, store = self._context, self._context.store
        source = NODES.where(FLEET_LABEL, store.fleet).where(SET_LABEL, self._set)
        if context.node_watches < MOST_NARROW_WATCHES:
            pools = {held.parent or name for name, held in self._slices.items()}
            source = NODES.where(POOL_LABEL, *sorted(pools))
        context.node_watches += 1
        try:
            with suppress(FleetError), store.caches.watching(source, self._on_node) as nodes:
                while True:
                    if nodes.is_live:
                        self._check_hosts(
                            [node for node in nodes.items() if node.pool in self._slices]
                        )
                    await asyncio.sleep(_SHORTEST_PAUSE)
                    await self._changes.wait(_DAY)
        finally:
            context.node_watches -= 1

    def _on_node(self, node: Node | None) -> None:
        if node is None or node.pool in self._slices:
            self._changes.notify()

    def _check_hosts(self, nodes: Sequence[Node]) -> None:
        by_pool, short, lost = nodes_by_pool(nodes), {}, set(self.lost)
        for pool, held in self._slices.items():
            own, uids = by_pool[pool], {node.uid for node in by_pool[pool]}
            before, self._uids[pool] = self._uids.get(pool, uids), uids
            if held.dormant:  # A flex-start pool's nodes come and go with its pods.
                continue
            if len(own) < held.hosts or before - uids:
                lost.add(pool)
            if (ready := sum(node.ready for node in own)) < held.hosts:
                maintenance = any(node.maintenance for node in own)
                why = ShortOfHosts(ready, held.hosts, None, maintenance, held.preempted)
                short[pool] = words(why)
        self.short, self.lost = short, lost
        self.are_unfenced = any(node.fleet and not node.fence_label for node in nodes)
        self._on_change()
