"""A turn with the fleet's writer Lease, and the GKE calls made during it.

GKE has no fencing tokens, so it cannot reject a call from a process whose turn is over. Instead a
turn lasts three request timeouts, no call is sent whose deadline would fall after it, and others
wait one more timeout before they take an expired turn. One gap remains: a process that is suspended
between reading the clock and writing to its socket can send a call late.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from tpu_pools.errors import CloudError, Unavailable
from tpu_pools.gke import groups
from tpu_pools.gke.api import Gke
from tpu_pools.gke.errors import NoAnswer
from tpu_pools.kube.api import Conflict
from tpu_pools.kube.store import FleetStore
from tpu_pools.model.snapshot import Pool, Snapshot
from tpu_pools.model.steps import Call, Create, Update
from tpu_pools.model.stored.base import Stored
from tpu_pools.model.stored.writer import Unanswered, Writer
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.spec.fleet import Limits


class Turn:
    def __init__(self, gke: Gke, store: FleetStore, timeout: float, ends: float) -> None:
        self._gke, self._store = gke, store
        self._timeout, self._ends = timeout, ends
        self.writes = 0
        self.has_unanswered_write = False
        self.unanswered: list[Unanswered] = []
        """Calls that may still land. The writer Lease lists each until its deadline."""
        self._shared: dict[str, Mapping[str, Pool]] = {}
        self._reading = asyncio.Lock()

    @property
    def over(self) -> bool:
        """Whether an HTTP request sent now could outlive the turn."""
        return asyncio.get_running_loop().time() + self._timeout > self._ends

    @property
    def is_late(self) -> bool:
        """Whether to stop adding slices to a shared call, so that it is sent within the turn."""
        return asyncio.get_running_loop().time() + 2 * self._timeout > self._ends

    async def declare(self, value: Stored) -> None:
        """Write the record or the notes, which other writers' plans rest on."""
        if self.over:
            raise Conflict("the turn ran out before the fleet could be declared")
        try:
            await self._store.save(value)
        except Unavailable as error:
            self.has_unanswered_write = not isinstance(error, Conflict)
            raise

    async def confirm(self, listed: Pool) -> None:
        """Raises `Conflict` unless a direct read shows the pool that the plan rests on."""

        def essentials(pool: Pool) -> tuple[object, ...]:
            own = pool.set_in(self._store.fleet)
            return pool.incarnation, pool.body.get("status"), own, pool.slices

        if listed.parent or listed.is_shared:
            found = (await self._with_slices(listed.node_pool)).get(listed.name)
        else:
            found = await self._gke.pool(listed.name)
        if found is None or essentials(found) != essentials(listed):
            raise Conflict(f"{listed.name} is not as it was listed")

    async def send(self, pools: Sequence[str], call: Call) -> None:
        """Send one call, for one pool or for slices of one instance group."""
        if self.over:
            raise Unavailable("the round ran out of time; the next one carries on")
        deadline = asyncio.get_running_loop().time() + self._timeout
        # An instance group can take a while to show a change that it has accepted.
        until = self._store.clock.latest() + self._timeout * (2 if call.group else 1)
        creates, updates = isinstance(call, Create), isinstance(call, Update)
        # Listed before it is sent, so that it is handed on even if this task is cancelled.
        pending = [Unanswered(pool, creates, until, updates) for pool in pools]
        self.unanswered += pending
        try:
            if call.group:
                change = groups.create if creates else groups.delete
                await change(self._gke, call.group, pools, deadline)
            else:
                self.writes += 1
                await self._gke.send(pools[0], call, deadline)
        except CloudError as error:
            if not isinstance(error, NoAnswer):
                self._answered(pending)
            raise
        self._answered(pending)

    def _answered(self, calls: Iterable[Unanswered]) -> None:
        answered = set(calls)
        self.unanswered = [it for it in self.unanswered if it not in answered]

    async def _with_slices(self, name: str) -> Mapping[str, Pool]:
        """A shared pool and its slices, read once for the whole turn."""
        async with self._reading:
            if name not in self._shared:
                pool = await self._gke.pool(name)
                self._shared[name] = (
                    groups.shared(pool, await groups.slices_of(self._gke, pool)) if pool else {}
                )
        return self._shared[name]


class Turns:
    """Takes and releases the writer Lease for one process."""

    def __init__(self, cloud: Cloud, name: str) -> None:
        self._cloud, self.name = cloud, name
        self._unreleased: Turn | None = None

    @property
    def unreleased(self) -> bool:
        """Whether an earlier turn was not released, so that another is due even with no work."""
        return self._unreleased is not None

    def as_seen(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot, with the Lease free if it is still ours from a lost take or release."""
        if snapshot.writer.holder != self.name:
            return snapshot
        return replace(snapshot, writer=self._released(snapshot.writer, snapshot.now))

    @asynccontextmanager
    async def take(self, snapshot: Snapshot, limits: Limits) -> AsyncIterator[Turn]:
        """Raises `Conflict` unless the Lease is free and nobody has had it since the snapshot."""
        gke, store = self._cloud.gke, await self._cloud.store()
        writer, clock = snapshot.writer, store.clock
        if snapshot.now < writer.free_at:
            raise Conflict(f"{writer.holder} is writing to the fleet, or died doing so")
        taken = writer.taken(self.name, clock.latest(), limits)
        if clock.now() - snapshot.now > taken.duration:
            raise Unavailable("the snapshot is too old to act on; raise limits.requestTimeout")
        ends = asyncio.get_running_loop().time() + taken.duration
        turn = Turn(gke, store, limits.request_timeout, ends)
        try:
            writer = await store.save_with_namespace(taken)
        except Conflict:
            raise Conflict("another process took its turn at the fleet first") from None
        self._unreleased = turn
        try:
            yield turn
        finally:
            # An unanswered record could land in the next writer's turn, or even after a destroy.
            # So the Lease stays ours until we have tried again, or until it has run out.
            if not turn.has_unanswered_write:
                await store.save(self._released(writer, clock.now()))
                self._unreleased = None

    def _released(self, writer: Writer, now: float) -> Writer:
        turn = self._unreleased
        return writer.released(now, turn.writes if turn else 0, turn.unanswered if turn else ())
