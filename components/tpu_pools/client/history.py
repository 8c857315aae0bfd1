"""Reading history and usage: what is on record, and what no round has recorded yet."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import date, timedelta
from typing import Self

from tpu_pools.accounting.catch_up import CatchUp
from tpu_pools.accounting.observation import Observation
from tpu_pools.client import arguments
from tpu_pools.client.arguments import Since
from tpu_pools.errors import SpecError, Unavailable
from tpu_pools.kube.archive import SEGMENT, Archive
from tpu_pools.kube.changes import Changes
from tpu_pools.kube.store import FleetStore, no_fleet
from tpu_pools.leasing.holds import as_a_round_would_see
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.model.stored.ledger import DAY, HistoryEvent, Ledger, Sums, date_of
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.record import Record
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.observer import Observer
from tpu_pools.provisioner.shared_pools import with_slices
from tpu_pools.report.page.past import Past, past_of
from tpu_pools.report.usage import By, UsageRow, usage_rows

_PAUSE = 0.05


async def history(cloud: Cloud, name: str | None, since: Since | None) -> list[HistoryEvent]:
    name = name if name is None else arguments.name_of("name", name)
    archive = Archive(store := await cloud.store())
    ledger, _ = await _caught_up(cloud, archive)
    start = time_of(since, store.clock.now())
    events = (*await archive.events(ledger, start), *ledger.events)
    chosen = (it for it in events if it.time >= start and _concerns(it, name))
    return sorted(chosen, key=lambda event: event.time)


async def usage(
    cloud: Cloud, since: date | timedelta | None, until: date | None, by: Sequence[By]
) -> list[UsageRow]:
    archive = Archive(store := await cloud.store())
    ledger, record = await _caught_up(cloud, archive)
    now = store.clock.now()
    if isinstance(since, timedelta):
        since = date_of(int(time_of(since, now) // DAY))
    until = until or date_of(int(now // DAY))
    days = {**await archive.days(), **ledger.days}
    if record and "generation" in by:
        days = {day: [_with_generation(it, record) for it in rows] for day, rows in days.items()}
    return usage_rows(cloud.fleet, days, since or until.replace(day=1), until, by)


async def past(cloud: Cloud, since: Since) -> Past:
    """What the page of `report` shows."""
    archive = Archive(store := await cloud.store())
    ledger, _ = await _caught_up(cloud, archive)
    if (start := time_of(since, store.clock.now())) >= store.clock.now():
        raise SpecError.at("--since", "is not in the past; write one such as 7d")
    events = (*await archive.events(ledger, 0), *ledger.events)
    return past_of(cloud.fleet, start, events, ledger, {**await archive.days(), **ledger.days})


def time_of(since: Since | None, now: float) -> float:
    """`since` in seconds since 1970. None is the beginning."""
    if isinstance(since, timedelta):
        return max(0.0, now - since.total_seconds())
    return since.timestamp() if since else 0.0


def _with_generation(sums: Sums, record: Record) -> Sums:
    """Fill in the TPU generation, which sums of format 1 lack, from their set's spec."""
    spec = None if sums.generation else record.last_spec(sums.set)
    return sums._replace(generation=spec.shape.generation) if spec else sums


def _concerns(event: HistoryEvent, name: str | None) -> bool:
    return name is None or name in (event.set, event.pool, event.holder, event.team)


async def _caught_up(cloud: Cloud, archive: Archive) -> tuple[Ledger, Record | None]:
    """The ledger with what no round has recorded yet, and the record if there is one."""
    ledger, seen = await archive.ledger(), await Observer(cloud).of_kubernetes(with_pods=False)
    if seen.record is None:
        if ledger.origin is None:
            raise no_fleet(cloud.fleet)
        return ledger, None
    observed = Observation.of(replace(as_a_round_would_see(seen), pods=()))
    pools = await cloud.gke.pools()
    pools = await with_slices(cloud, pools, [seen.record.spec], seen.leases, only_reads=True)
    return CatchUp.of(ledger, replace(observed, pools=pools)).result(), seen.record


class AsyncWatch:
    """`Watch` for asyncio: the history's events as they happen, through outages."""

    def __init__(self, store: FleetStore, record: Record, name: str | None) -> None:
        self._store, self._archive, self._record, self._name = store, Archive(store), record, name
        self._changes, self._stack = Changes(), ExitStack()
        self._recorded_count: int | None = None
        """How many events the ledger and its archive had at the last read."""
        self._unrecorded: set[object] = set()
        """The keys of events that were read from the pools' Leases, ahead of the ledger."""
        self._ready: deque[HistoryEvent] = deque()
        self._is_open = True

    @classmethod
    async def _open(cls, cloud: Cloud, name: str | None) -> Self:
        name = name if name is None else arguments.name_of("name", name)
        store = await cloud.store()
        watch = cls(store, await store.record(), name)
        for source in (watch._archive.ledger_source, store.lease_source):
            watch._stack.enter_context(store.caches.watching(source, watch._changes.notify))
        try:
            await watch._read_new_events()
        except BaseException:
            await watch.close()
            raise
        watch._ready.clear()
        return watch

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> HistoryEvent:
        while self._is_open and not self._ready:
            await self._changes.wait(DAY)
            try:
                await self._read_new_events()
            except Unavailable:
                await asyncio.sleep(1)
                self._changes.notify()
            await asyncio.sleep(0 if self._ready else _PAUSE)
        if not self._is_open:
            raise StopAsyncIteration
        return self._ready.popleft()

    async def close(self) -> None:
        """Stop watching, which ends the iteration."""
        self._is_open = False
        self._stack.close()
        self._changes.notify()

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def _read_new_events(self) -> None:
        store = self._store
        ledger, leases = (
            await self._archive.ledger(cached=True),
            await store.caches.read(store.lease_source),
        )
        events, end = list(ledger.events), ledger.segments * SEGMENT + len(ledger.events)
        new = 0 if self._recorded_count is None else max(0, end - self._recorded_count)
        if new > len(events):
            events[:0] = await self._archive.events(ledger, 0)
        recorded = events[-new:] if new else []
        pools = {it.pool: it for it in leases if isinstance(it, PoolLease)}
        seen = Observation.of(Snapshot(now=store.clock.now(), record=self._record, leases=pools))
        # An event that nobody has signed is only inferred, and its time is not settled yet.
        unrecorded = [it for it in CatchUp.of(ledger, seen).events if it.actor]
        fresh = (it for it in (*recorded, *unrecorded) if it.key not in self._unrecorded)
        self._ready += (it for it in fresh if _concerns(it, self._name))
        self._unrecorded = {*self._unrecorded, *(it.key for it in unrecorded)} - {
            it.key for it in recorded
        }
        self._recorded_count = end
