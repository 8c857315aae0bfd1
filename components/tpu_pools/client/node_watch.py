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
    def __init__(self, context: ClientContext, set_name: str, hear: Callable[[], None]) -> None:
        self._context, self._set, self._hear = context, set_name, hear
        # These are replaced, never changed, so that other threads see them whole.
        self.short: dict[str, str] = {}
        """Why pools are not whole."""
        self.lost: set[str] = set()
        """The pools of which a node has gone, or was made anew."""
        self.are_unfenced = False
        self._slices: Mapping[str, HeldSlice] = {}
        self._uids: dict[str, set[str]] = {}
        self._changes = Changes()
        self._watch: asyncio.Task[None] | None = None

    def follow(self, slices: Mapping[str, HeldSlice]) -> None:
        before, self._slices = self._slices, slices
        if slices.keys() != before.keys():
            self.stop()
            self.short = {pool: why for pool, why in self.short.items() if pool in slices}
            self.lost, self.are_unfenced = self.lost & slices.keys(), False
            self._uids = {pool: uids for pool, uids in self._uids.items() if pool in slices}
            self._watch = self._context.start(self._run()) if slices else None
        elif slices != before:
            self._changes.notify()

    def stop(self) -> None:
        if self._watch:
            self._watch.cancel()

    async def _run(self) -> None:
        await asyncio.sleep(_BEFORE_WATCHING)
        context, store = self._context, self._context.store
        source = NODES.where(FLEET_LABEL, store.fleet).where(SET_LABEL, self._set)
        if context.holders < MOST_NARROW_WATCHES:
            source = NODES.where(
                POOL_LABEL, *sorted({it.parent or name for name, it in self._slices.items()})
            )
        context.holders += 1
        try:
            with suppress(FleetError), store.caches.following(source, self._notice) as nodes:
                while True:
                    if nodes.is_live:
                        self._judge([node for node in nodes.items() if node.pool in self._slices])
                    await asyncio.sleep(_SHORTEST_PAUSE)
                    await self._changes.wait(_DAY)
        finally:
            context.holders -= 1

    def _notice(self, node: Node | None) -> None:
        if node is None or node.pool in self._slices:
            self._changes.notify()

    def _judge(self, nodes: Sequence[Node]) -> None:
        """A flex-start pool's nodes come and go with its pods."""
        by_pool, short, lost = nodes_by_pool(nodes), {}, set(self.lost)
        for pool, each in self._slices.items():
            own, uids = by_pool[pool], {node.uid for node in by_pool[pool]}
            if not each.dormant and (len(own) < each.hosts or self._uids.get(pool, uids) - uids):
                lost.add(pool)
            if not each.dormant and (ready := sum(node.ready for node in own)) < each.hosts:
                maintenance = any(node.maintenance for node in own)
                short[pool] = words(
                    ShortOfHosts(ready, each.hosts, None, maintenance, each.preempted)
                )
            self._uids[pool] = uids
        self.short, self.lost = short, lost
        self.are_unfenced = any(node.fleet and not node.fence_label for node in nodes)
        self._hear()
