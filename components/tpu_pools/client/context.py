"""What the asks of one client share: their watches, and the grants that it makes for itself."""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from tpu_pools.errors import CloudError, FleetError
from tpu_pools.kube.cache import Cache
from tpu_pools.kube.changes import Changes
from tpu_pools.kube.formats import name_of
from tpu_pools.kube.identity import is_allowed
from tpu_pools.kube.store import FleetStore, LeaseItem
from tpu_pools.kube.transport import CLOSED
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.heartbeat import is_autoscaled
from tpu_pools.provisioner.grant_controller import GrantController
from tpu_pools.spec.names import SET_LABEL
from tpu_pools.together import until_set

log = logging.getLogger("tpu_pools")

MOST_NARROW_WATCHES = 3
"""A client with more asks, or more holders, than this watches the whole set."""
_HEAD_START, _SLOW_ANSWER, _LOOK_EVERY = 0.15, 2.0, 20.0
_WAITERS_WRITES = 6


class ClientContext:
    def __init__(self, store: FleetStore, granting: GrantController) -> None:
        self.store, self._granting = store, granting
        self._clock = asyncio.get_running_loop().time
        self.waiters_slots = asyncio.Semaphore(_WAITERS_WRITES)
        """So that a crowd of waiters leaves connections for the holders' renewals."""
        self.is_unserved = False
        """Whether no autoscaler answers, and this caller may not grant."""
        self.holders = 0
        self._followers: dict[object, list[Changes]] = defaultdict(list)
        self._sets: dict[str, tuple[ExitStack, Cache[LeaseItem]]] = {}
        self._needs: dict[object, float] = {}
        """Since when each ask has gone without an autoscaler's answer."""
        self._satisfied = asyncio.Event()
        self._deputy: asyncio.Task[None] | None = None
        self._may_grant: bool | None = None
        self._head_start = _HEAD_START
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run it in the background, until the client closes."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def check_open(self) -> None:
        if self._is_closed:
            raise FleetError(CLOSED)

    async def aclose(self) -> None:
        self._is_closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @contextmanager
    def following(self, ask: AskLease, changes: Changes) -> Iterator[Cache[LeaseItem]]:
        """`ask` has just been written. `changes` hears of each change to it."""
        follow, source = (
            self.store.caches.following,
            self.store.ask_source.where(SET_LABEL, ask.set),
        )
        with ExitStack() as stack:
            if len(self._followers) < MOST_NARROW_WATCHES:
                assert ask.origin
                source = replace(source, name=name_of(ask))
                cache = stack.enter_context(follow(source, changes.notify, dict(ask.origin.raw)))
            elif ask.set in self._sets:
                cache = self._sets[ask.set][1]
            else:
                shared = ExitStack()
                cache = shared.enter_context(follow(source, self._hear))
                self._sets[ask.set] = shared, cache
            self._followers[ask.key].append(changes)
            stack.callback(self._leave, ask.key, changes)
            yield cache

    def need(self, who: object, *, is_needed: bool, attended: bool = False) -> None:
        """Say whether an ask needs rounds. If no autoscaler runs them, this client will."""
        if not is_needed:
            if self._needs.pop(who, None) is not None and not self._needs:
                self._satisfied.set()
                self._granting.wake()
            return
        since = min(self._needs.get(who, math.inf), self._clock())
        self._needs[who] = math.inf if attended else since
        self._satisfied.clear()
        if self._deputy is None and not self._is_closed:
            self._deputy = self.start(self._deputise())

    async def settled(self) -> None:
        """If no ask needs rounds any more, wait until this client has let the granter go."""
        while self._deputy and not self._needs:
            await asyncio.wait([self._deputy], timeout=_HEAD_START)

    def _leave(self, key: object, changes: Changes) -> None:
        self._followers[key].remove(changes)
        if not self._followers[key]:
            del self._followers[key]
        while self._sets and not self._followers:
            self._sets.popitem()[1][0].close()

    def _hear(self, item: LeaseItem | None) -> None:
        """One listener for all, or each change would wake every waiter."""
        everyone = (it for each in self._followers.values() for it in each)
        for changes in (
            self._followers.get(item.key, ()) if isinstance(item, AskLease) else everyone
        ):
            changes.notify()

    async def _deputise(self) -> None:
        pause, looked = self._head_start, self._clock()
        try:
            while True:
                await until_set(self._satisfied, pause)
                if not self._needs:
                    return
                waited, pause = self._clock() - min(self._needs.values()), 1.0
                if (waited >= 0 and not self.is_unserved) or self._clock() > looked + _LOOK_EVERY:
                    looked = self._clock()
                    with suppress(CloudError, FleetError):  # The asks' own writes say so.
                        await self._step_in(waited)
        finally:
            self._deputy, self.is_unserved = None, False

    async def _step_in(self, waited: float) -> None:
        servers, now = await self.store.servers(), self.store.clock.now()
        is_silent = waited > _SLOW_ANSWER and now >= servers.granter.free_at
        if is_autoscaled(servers.heartbeats, now) and not is_silent:
            self._head_start, self.is_unserved = _HEAD_START, False
            return
        if self._may_grant is None:
            self._may_grant = await is_allowed(self.store.api, resource="nodes", verb="patch")
        if self._may_grant:
            self._head_start = 0
            while self._needs:
                await self._granting.run(until=lambda: not self._needs)
        elif not self.is_unserved:
            self.is_unserved = True
            log.warning(
                "no autoscaler answers for fleet %s, and this caller may not grant; waiting",
                self.store.fleet,
            )
