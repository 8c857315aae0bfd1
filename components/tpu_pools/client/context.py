"""What the asks of one client share: background tasks, watches and the fallback granter."""

import asyncio
from collections import defaultdict
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from tpu_pools.client.fallback_granter import FallbackGranter
from tpu_pools.errors import FleetError
from tpu_pools.kube.cache import Cache
from tpu_pools.kube.changes import Changes
from tpu_pools.kube.formats import name_of
from tpu_pools.kube.store import FleetStore, LeaseItem
from tpu_pools.kube.transport import CLOSED
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.provisioner.grant_controller import GrantController
from tpu_pools.spec.names import SET_LABEL

MOST_NARROW_WATCHES = 3
"""A client with more asks, or more holders, than this watches the whole set."""
_WAITERS_WRITES = 6


class ClientContext:
    def __init__(self, store: FleetStore, granting: GrantController) -> None:
        self.store, self.granter = store, FallbackGranter(store, granting, self.start)
        self.waiters_slots = asyncio.Semaphore(_WAITERS_WRITES)
        """Limits waiters' writes, so that a crowd leaves connections for holders' renewals."""
        self.node_watches = 0
        self._watchers: dict[object, list[Changes]] = defaultdict(list)
        self._set_caches: dict[str, tuple[ExitStack, Cache[LeaseItem]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self.is_closed = False

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` in the background, until the client closes."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def check_open(self) -> None:
        if self.is_closed:
            raise FleetError(CLOSED)

    async def aclose(self) -> None:
        self.is_closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @contextmanager
    def watching(self, ask: AskLease, changes: Changes) -> Iterator[Cache[LeaseItem]]:
        """Watch an ask that has just been written, and notify `changes` when it changes."""
        watch = self.store.caches.watching
        source = self.store.ask_source.where(SET_LABEL, ask.set)
        with ExitStack() as stack:
            if len(self._watchers) < MOST_NARROW_WATCHES:
                assert ask.origin
                source = replace(source, name=name_of(ask))
                cache = stack.enter_context(watch(source, changes.notify, dict(ask.origin.raw)))
            elif ask.set in self._set_caches:
                cache = self._set_caches[ask.set][1]
            else:
                shared = ExitStack()
                cache = shared.enter_context(watch(source, self._dispatch))
                self._set_caches[ask.set] = shared, cache
            self._watchers[ask.key].append(changes)
            stack.callback(self._leave, ask.key, changes)
            yield cache

    def _leave(self, key: object, changes: Changes) -> None:
        self._watchers[key].remove(changes)
        if not self._watchers[key]:
            del self._watchers[key]
        while self._set_caches and not self._watchers:
            self._set_caches.popitem()[1][0].close()

    def _dispatch(self, item: LeaseItem | None) -> None:
        """Wake only the changed ask's watchers, or each change would wake every waiter."""
        everyone = (it for each in self._watchers.values() for it in each)
        for changes in self._watchers.get(item.key, ()) if isinstance(item, AskLease) else everyone:
            changes.notify()
