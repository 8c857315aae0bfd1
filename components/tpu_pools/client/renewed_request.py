"""Sending, renewing and cancelling a request, for every scaling policy and for `acquire`."""

import asyncio
import logging
from dataclasses import replace

from tpu_pools.errors import CloudError, FleetError
from tpu_pools.kube.api import Conflict
from tpu_pools.kube.store import FleetStore
from tpu_pools.model.stored.request import RENEWALS_PER_LIFETIME, SliceRequest

log = logging.getLogger("tpu_pools")

_SWAPS = 5


class RenewedRequest:
    def __init__(self, store: FleetStore, request: SliceRequest) -> None:
        self._store = store
        self.request = request
        self._renewing: asyncio.Task[None] | None = None
        self._lock = asyncio.Lock()

    @property
    def is_open(self) -> bool:
        return self._renewing is not None

    async def open(self) -> None:
        """Send the request, and keep it alive. A restarted requester keeps its place in line."""
        await self.send()
        self._renewing = asyncio.create_task(self._renew())

    async def send(self, *, running: int | None = None) -> None:
        async with self._lock:
            if running is not None:
                self.request = replace(self.request, running=running)
            for _ in range(_SWAPS):
                try:
                    if self.request.cancelled is None:
                        renewed = replace(self.request, renewed=self._store.clock.now())
                        self.request = await self._store.save(renewed)
                    return
                except Conflict:
                    self._catch_up(await self._store.reread(self.request))
            raise Conflict(f"the request of {self.request.holder} keeps changing")

    async def close(self) -> None:
        """A failure here only warns: the request expires by itself."""
        if self._renewing:
            async with self._lock:
                self._renewing.cancel()
            self._renewing = None
            try:
                try:
                    await self._store.remove(self.request)
                except Conflict:
                    if current := await self._store.reread(self.request):
                        await self._store.remove(current)
            except (CloudError, FleetError) as error:
                log.warning("cannot cancel the request of %s: %s", self.request.holder, error)

    def _catch_up(self, found: SliceRequest | None) -> None:
        mine = self.request
        if found is None:
            self.request = replace(mine, origin=None)
        elif mine.origin:
            self.request = replace(mine, origin=found.origin, cancelled=found.cancelled)
        else:
            since = found.since if found.is_live(self._store.clock.now()) else mine.since
            self.request = replace(mine, origin=found.origin, since=since)

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(self.request.duration / RENEWALS_PER_LIFETIME)
            try:
                await self.send()
            except (CloudError, FleetError) as error:
                log.warning("cannot renew the request of %s: %s", self.request.holder, error)
