"""Keeping the ledger. Whatever goes wrong here is logged, and stops nothing."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from tpu_pools.accounting.catch_up import CatchUp
from tpu_pools.accounting.observation import Observation
from tpu_pools.errors import CloudError, FleetError
from tpu_pools.kube.api import Conflict
from tpu_pools.kube.archive import Archive
from tpu_pools.kube.retry_on_conflict import retry_on_conflict
from tpu_pools.kube.store import FleetStore
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.model.stored.ledger import HistoryEvent
from tpu_pools.provisioner.event_recorder import EventRecorder

log = logging.getLogger("tpu_pools")
_LONGEST_TRY, _AFTER_FAILURE, _LONGEST_MEMORY = 5.0, 60.0, 20.0


class LedgerWriter:
    def __init__(self, store: FleetStore) -> None:
        self._store, self.archive, self.announcer = store, Archive(store), EventRecorder(store)
        self._clock = asyncio.get_running_loop().time
        self._failed_at = -math.inf
        self._emptied: dict[tuple[str, str], float] = {}

    @property
    def is_failing(self) -> bool:
        """Meanwhile, a round takes no turn just for the ledger's sake."""
        return self._clock() < self._failed_at + _AFTER_FAILURE

    async def pending(self, seen: Observation) -> CatchUp | None:
        async with self._harmlessly():
            seen = replace(seen, emptied=self._emptied)
            news = CatchUp.of(await self.archive.ledger(cached=True), seen)
            self._emptied = news.emptied()
            return news if news.is_due else None
        return None

    async def record(self, news: CatchUp, is_current: Callable[[], bool]) -> None:
        """`is_current` says whether the turn in which the news were seen still lasts."""

        async def attempt(is_repeat: bool) -> CatchUp | None:
            latest = CatchUp.of(await self.archive.ledger(), news.seen) if is_repeat else news
            if not is_current():
                return None
            await self.archive.save(latest.ledger, latest.result())
            return latest

        async with self._harmlessly():
            if recorded := await retry_on_conflict(attempt):
                self._emptied = {}
                self.announcer.add(recorded.events)
                for heartbeat in news.seen.cluster.heartbeats:
                    if not heartbeat.is_live(news.seen.now):
                        await self._store.remove(heartbeat)

    async def record_endings(self, snapshot: Snapshot) -> None:
        """Without the turn, which a crashed process can keep for a minute.

        Deleted pods leave no trace, so when they went would be lost with this process.
        """
        is_overdue = any(at + _LONGEST_MEMORY < snapshot.now for at in self._emptied.values())
        if (
            is_overdue
            and not self.is_failing
            and (news := await self.pending(Observation.of(snapshot)))
        ):
            await self.record(news, lambda: self._store.clock.now() < snapshot.now + _LONGEST_TRY)

    async def add(self, events: Sequence[HistoryEvent]) -> None:
        async def attempt(_: bool) -> None:
            old = await self.archive.ledger()
            await self.archive.save(old, replace(old, events=[*old.events, *events]))

        async with self._harmlessly():
            await retry_on_conflict(attempt)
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
