"""Keeping the ledger. Whatever goes wrong here is logged, and stops nothing."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from tpu_pools.accounting.catching_up import CatchUp
from tpu_pools.accounting.sight import Sight
from tpu_pools.errors import CloudError, FleetError
from tpu_pools.kube.api import Conflict
from tpu_pools.kube.archive import Archive
from tpu_pools.kube.store import FleetStore
from tpu_pools.model.stored.ledger import HistoryEvent
from tpu_pools.provisioner.announcer import Announcer

log = logging.getLogger("tpu_pools")
_SWAPS = 5
_LONGEST_TRY, _AFTER_FAILURE = 5.0, 60.0


class Recorder:
    def __init__(self, store: FleetStore) -> None:
        self._store, self.archive, self.announcer = store, Archive(store), Announcer(store)
        self._clock = asyncio.get_running_loop().time
        self._failed_at = -math.inf
        self._emptied: dict[str, float] = {}

    @property
    def is_failing(self) -> bool:
        """Meanwhile, a round takes no turn just for the ledger's sake."""
        return self._clock() < self._failed_at + _AFTER_FAILURE

    async def pending(self, sight: Sight) -> CatchUp | None:
        async with self._harmlessly():
            sight = replace(sight, emptied=self._emptied)
            news = CatchUp.of(await self.archive.ledger(cached=True), sight)
            self._emptied = news.emptied()
            return news if news.is_due else None
        return None

    async def record(self, news: CatchUp) -> None:
        """Only in the writer's turn, which shows that no round has recorded a later sight."""
        store = self._store
        async with self._harmlessly():
            try:
                await self.archive.save(news.ledger, ledger := news.result())
            except Conflict:
                news = CatchUp.of(await self.archive.ledger(), news.sight)
                await self.archive.save(news.ledger, ledger := news.result())
            store.recorded = {name: pool.cursor for name, pool in ledger.pools.items()}
            self._emptied = {}
            self.announcer.add(news.events)
            for heartbeat in news.sight.heartbeats:
                if not heartbeat.is_live(news.sight.now):
                    await store.remove(heartbeat)

    async def note(self, kind: str, set_name: str | None = None, reason: str | None = None) -> None:
        """Something that this process has just done, and that concerns no one pool."""
        actor = await self._store.caller.actor()
        await self.add(
            [HistoryEvent(self._store.clock.now(), kind, set_name, actor=actor, reason=reason)]
        )
        await self.announcer.post()

    async def add(self, events: Sequence[HistoryEvent]) -> None:
        async with self._harmlessly():
            for left in reversed(range(_SWAPS)):
                old = await self.archive.ledger()
                try:
                    await self.archive.save(old, replace(old, events=[*old.events, *events]))
                    break
                except Conflict:
                    if not left:
                        raise
            self.announcer.add(events)

    @asynccontextmanager
    async def _harmlessly(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_LONGEST_TRY):
                yield
        except (CloudError, FleetError, TimeoutError) as error:
            if not (self.is_failing or isinstance(error, Conflict)):
                log.warning("cannot keep the history for now: %s", str(error) or "no reply")
                self._failed_at = self._clock()
