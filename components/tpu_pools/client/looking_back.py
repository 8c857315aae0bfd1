"""Reading history and usage: what is on record, and what no round has recorded yet."""

import asyncio
from collections import deque
from contextlib import ExitStack
from dataclasses import replace
from datetime import date
from typing import Self

from tpu_pools.accounting.catching_up import CatchUp
from tpu_pools.accounting.sight import Sight
from tpu_pools.errors import Unavailable
from tpu_pools.kube.archive import SEGMENT, Archive
from tpu_pools.kube.changes import Changes
from tpu_pools.kube.store import FleetStore, no_fleet
from tpu_pools.leasing.holds import as_a_round_would_see
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.model.stored.ledger import DAY, EPOCH, HistoryEvent, Ledger, date_of
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.record import Record
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.observer import Observer
from tpu_pools.provisioner.slicing import with_slices
from tpu_pools.report.usage import By, UsageRow, usage_rows

_PAUSE = 0.05


async def history(
    cloud: Cloud, name: str | None, start: float | None, ago: float | None
) -> list[HistoryEvent]:
    """From a time, or from so long ago, or from the beginning."""
    archive = Archive(store := await cloud.store())
    ledger = await _current(cloud, archive)
    since = start or (0 if ago is None else store.clock.now() - ago)
    events = (*await archive.events(ledger, since), *ledger.events)
    chosen = (it for it in events if it.time >= since and _concerns(it, name))
    return sorted(chosen, key=lambda event: event.time)


async def usage(cloud: Cloud, since: date | None, until: date | None, by: By) -> list[UsageRow]:
    archive = Archive(store := await cloud.store())
    ledger = await _current(cloud, archive)
    last = int(store.clock.now() // DAY) if until is None else (until - EPOCH).days
    first = (since or date_of(last).replace(day=1)) - EPOCH
    days = {**await archive.days(), **ledger.days}
    return usage_rows((row for day in days if first.days <= day <= last for row in days[day]), by)


def _concerns(event: HistoryEvent, name: str | None) -> bool:
    return name is None or name in (event.set, event.pool, event.holder, event.team)


async def _current(cloud: Cloud, archive: Archive) -> Ledger:
    ledger, seen = await archive.ledger(), await Observer(cloud).of_kubernetes(with_pods=False)
    if seen.record is None:
        if ledger.origin is None:
            raise no_fleet(cloud.fleet)
        return ledger
    sight = Sight.of(replace(as_a_round_would_see(seen), pods=()))
    pools = await cloud.gke.pools(lambda _: False)
    pools = await with_slices(cloud, pools, [seen.record.spec], seen.leases, only_reads=True)
    return CatchUp.of(ledger, replace(sight, pools=pools)).result()


class AsyncWatch:
    """Made by `AsyncFleetClient.watch`. It gives each event from then on, and outlasts outages."""

    def __init__(self, store: FleetStore, record: Record, name: str | None) -> None:
        self._store, self._archive, self._record, self._name = store, Archive(store), record, name
        self._changes, self._stack = Changes(), ExitStack()
        self._place: int | None = None
        """How many events were on record at the last look."""
        self._early: set[HistoryEvent] = set()
        """Those that were read from the pools' Leases, and are not on record yet."""
        self._ready: deque[HistoryEvent] = deque()
        self._is_open = True

    async def open(self) -> Self:
        for source in (self._archive.ledger_source, self._store.lease_source):
            self._stack.enter_context(self._store.caches.following(source, self._changes.notify))
        try:
            await self._look()
        except BaseException:
            await self.close()
            raise
        self._ready.clear()
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> HistoryEvent:
        while self._is_open and not self._ready:
            await self._changes.wait(DAY)
            try:
                await self._look()
            except Unavailable:
                await asyncio.sleep(1)
                self._changes.notify()
            await asyncio.sleep(0 if self._ready else _PAUSE)
        if not self._is_open:
            raise StopAsyncIteration
        return self._ready.popleft()

    async def close(self) -> None:
        self._is_open = False
        self._stack.close()
        self._changes.notify()

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def _look(self) -> None:
        store = self._store
        ledger, leases = (
            await self._archive.ledger(cached=True),
            await store.caches.read(store.lease_source),
        )
        events, end = list(ledger.events), ledger.segments * SEGMENT + len(ledger.events)
        new = 0 if self._place is None else max(0, end - self._place)
        if new > len(events):
            events[:0] = await self._archive.events(ledger, 0)
        recorded = events[-new:] if new else []
        pools = {it.pool: it for it in leases if isinstance(it, PoolLease)}
        sight = Sight.of(Snapshot(now=store.clock.now(), record=self._record, leases=pools))
        # An event that nobody has signed is only inferred, and its time is not settled yet.
        early = [it for it in CatchUp.of(ledger, sight).events if it.actor]
        fresh = (it for it in (*recorded, *early) if it not in self._early)
        self._ready += (it for it in fresh if _concerns(it, self._name))
        self._place, self._early = end, self._early.union(early).difference(recorded)
