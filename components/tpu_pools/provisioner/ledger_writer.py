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
        self._store, self.archive, self.events = store, Archive(store), EventRecorder(store)
        self._clock = asyncio.get_running_loop().time
        self._failed_at = -math.inf
        self._emptied: dict[tuple[str, str], float] = {}
        """When pods were first seen gone from pools, until the ledger has that."""

    @property
    def is_failing(self) -> bool:
        """Whether a write has failed lately. If so, no round takes a turn just for the ledger."""
        return self._clock() < self._failed_at + _AFTER_FAILURE

    async def pending(self, seen: Observation) -> CatchUp | None:
        """What the ledger lacks, if it is due to be written."""
        async with self._best_effort():
            seen = replace(seen, emptied=self._emptied)
            update = CatchUp.of(await self.archive.ledger(cached=True), seen)
            self._emptied = update.emptied()
            return update if update.is_due else None
        return None

    async def record(self, update: CatchUp, is_current: Callable[[], bool]) -> None:
        """Write an update, if `is_current()`: while the turn in which it was seen lasts."""

        async def attempt(is_repeat: bool) -> CatchUp | None:
            latest = CatchUp.of(await self.archive.ledger(), update.seen) if is_repeat else update
            if not is_current():
                return None
            await self.archive.save(latest.ledger, latest.result())
            return latest

        async with self._best_effort():
            if recorded := await retry_on_conflict(attempt):
                self._emptied = {}
                self.events.add(recorded.events)
                for heartbeat in update.seen.cluster.heartbeats:
                    if not heartbeat.is_live(update.seen.now):
                        await self._store.remove(heartbeat)

    async def record_endings(self, snapshot: Snapshot) -> None:
        """Record when pods ended, without the turn, which a crashed process can keep a minute.

        Deleted pods leave no trace, so those times would be lost with this process.
        """
        is_overdue = any(at + _LONGEST_MEMORY < snapshot.now for at in self._emptied.values())
        if not is_overdue or self.is_failing:
            return
        if update := await self.pending(Observation.of(snapshot)):
            await self.record(update, lambda: self._store.clock.now() < snapshot.now + _LONGEST_TRY)

    async def add(self, events: Sequence[HistoryEvent]) -> None:
        async def attempt(_: bool) -> None:
            old = await self.archive.ledger()
            await self.archive.save(old, replace(old, events=[*old.events, *events]))

        async with self._best_effort():
            await retry_on_conflict(attempt)
            self.events.add(events)

    @asynccontextmanager
    async def _best_effort(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_LONGEST_TRY):
                yield
        except (CloudError, FleetError, TimeoutError) as error:
            if not (self.is_failing or isinstance(error, Conflict)):
                log.warning("cannot keep the history for now: %s", str(error) or "no reply")
                self._failed_at = self._clock()
