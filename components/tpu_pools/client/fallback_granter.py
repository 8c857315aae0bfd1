"""The client's own grant loop, for when no autoscaler answers its asks."""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from tpu_pools.errors import CloudError, FleetError
from tpu_pools.kube.identity import is_allowed
from tpu_pools.kube.store import FleetStore
from tpu_pools.model.stored.heartbeat import is_autoscaled
from tpu_pools.provisioner.grant_controller import GrantController
from tpu_pools.together import until_set

log = logging.getLogger("tpu_pools")

_HEAD_START, _SLOW_ANSWER, _CHECK_EVERY = 0.15, 2.0, 20.0


class FallbackGranter:
    """Gives an autoscaler a head start, then runs grant passes if the caller may patch nodes."""

    def __init__(
        self,
        store: FleetStore,
        granting: GrantController,
        start: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
    ) -> None:
        self._store, self._granting, self._start = store, granting, start
        self._clock = asyncio.get_running_loop().time
        self.is_unserved = False
        """Whether no autoscaler answers, and this caller may not grant."""
        self._needs: dict[object, float] = {}
        """Since when each ask has gone without an autoscaler's answer."""
        self._satisfied = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._may_grant: bool | None = None
        self._head_start = _HEAD_START

    def need(self, ask: object, *, attended: bool) -> None:
        """Note that an ask needs grant passes. `attended` says that an autoscaler answered it."""
        since = min(self._needs.get(ask, math.inf), self._clock())
        self._needs[ask] = math.inf if attended else since
        self._satisfied.clear()
        self._task = self._task or self._start(self._run())

    def forget(self, ask: object) -> None:
        if self._needs.pop(ask, None) is not None and not self._needs:
            self._satisfied.set()
            self._granting.wake()

    async def settled(self) -> None:
        """If no ask needs passes any more, wait until the loop has released the granter Lease."""
        while self._task and not self._task.done() and not self._needs:
            await asyncio.wait([self._task], timeout=_HEAD_START)

    async def _run(self) -> None:
        pause, checked = self._head_start, self._clock()
        try:
            while True:
                await until_set(self._satisfied, pause)
                if not self._needs:
                    return
                waited, pause = self._clock() - min(self._needs.values()), 1.0
                if (waited >= 0 and not self.is_unserved) or self._clock() > checked + _CHECK_EVERY:
                    checked = self._clock()
                    with suppress(CloudError, FleetError):  # The asks' own writes report these.
                        await self._grant_if_nobody_does(waited)
        finally:
            self._task, self.is_unserved = None, False

    async def _grant_if_nobody_does(self, waited: float) -> None:
        servers, now = await self._store.servers(), self._store.clock.now()
        is_silent = waited > _SLOW_ANSWER and now >= servers.granter.free_at
        if is_autoscaled(servers.heartbeats, now) and not is_silent:
            self._head_start, self.is_unserved = _HEAD_START, False
            return
        if self._may_grant is None:
            self._may_grant = await is_allowed(self._store.api, resource="nodes", verb="patch")
        if self._may_grant:
            self._head_start = 0
            while self._needs:
                await self._granting.run(until=lambda: not self._needs)
        elif not self.is_unserved:
            self.is_unserved = True
            log.warning(
                "no autoscaler answers for fleet %s, and this caller may not grant; waiting",
                self._store.fleet,
            )
