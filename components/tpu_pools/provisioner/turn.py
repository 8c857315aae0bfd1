"""A turn with the fleet's writer Lease, and the GKE calls made during it."""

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
from tpu_pools.spec.fleet import Limits


class Turn:
    def __init__(self, gke: Gke, store: FleetStore, timeout: float, ends: float) -> None:
        self._gke, self._store = gke, store
        self._timeout, self._ends = timeout, ends
        self.writes = 0
        self.in_doubt = False
        self.unanswered: list[Unanswered] = []
        self._shared: dict[str, Mapping[str, Pool]] = {}
        self._reading = asyncio.Lock()

    @property
    def over(self) -> bool:
        """Whether a request sent now could outlive the turn."""
        return asyncio.get_running_loop().time() + self._timeout > self._ends

    @property
    def is_late(self) -> bool:
        """Whether a batch has to stop growing, for its call to be sent within the turn."""
        return asyncio.get_running_loop().time() + 2 * self._timeout > self._ends

    async def declare(self, value: Stored) -> None:
        """Write something that other writers' plans rest on."""
        if self.over:
            raise Conflict("the turn ran out before the fleet could be declared")
        try:
            await self._store.save(value)
        except Unavailable as error:
            self.in_doubt = not isinstance(error, Conflict)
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
        """One call, for one pool or for slices of one instance group."""
        if self.over:
            raise Unavailable("the round ran out of time; the next one carries on")
        deadline = asyncio.get_running_loop().time() + self._timeout
        # A group shows a change only a while after it has been asked.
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
        except NoAnswer:
            raise
        except CloudError:
            self._answered(pending)
            raise
        self._answered(pending)

    def _answered(self, calls: Iterable[Unanswered]) -> None:
        answered = set(calls)
        self.unanswered = [it for it in self.unanswered if it not in answered]

    async def _with_slices(self, name: str) -> Mapping[str, Pool]:
        """One read serves all the slices of a pool."""
        async with self._reading:
            if name not in self._shared:
                pool = await self._gke.pool(name)
                self._shared[name] = (
                    groups.shared(pool, await groups.slices_of(self._gke, pool)) if pool else {}
                )
        return self._shared[name]


class Turns:
    """One process's claim to the writer Lease."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._unreleased: Turn | None = None

    @property
    def unreleased(self) -> bool:
        return self._unreleased is not None

    def as_seen(self, snapshot: Snapshot) -> Snapshot:
        """If our last take or release was lost, the Lease is ours, and need not run out first."""
        if snapshot.writer.holder != self.name:
            return snapshot
        return replace(snapshot, writer=self._released(snapshot.writer, snapshot.now))

    @asynccontextmanager
    async def take(
        self, gke: Gke, store: FleetStore, snapshot: Snapshot, limits: Limits
    ) -> AsyncIterator[Turn]:
        """Raises `Conflict` unless the Lease is free and nobody has had it since the snapshot."""
        writer, clock = snapshot.writer, store.clock
        if snapshot.now < writer.free_at:
            raise Conflict(f"{writer.holder} is writing to the fleet, or died doing so")
        taken = writer.taken(self.name, clock.latest(), limits)
        if clock.now() - snapshot.now > taken.duration:
            raise Unavailable("the snapshot is too old to act on; raise limits.requestTimeout")
        turn = Turn(
            gke, store, limits.request_timeout, asyncio.get_running_loop().time() + taken.duration
        )
        try:
            writer = await store.save_anywhere(taken)
        except Conflict:
            raise Conflict("another process took its turn at the fleet first") from None
        self._unreleased = turn
        try:
            yield turn
        finally:
            # An unanswered record could land in the next writer's turn, or even after a destroy.
            # So the Lease stays ours until we have tried again, or until it has run out.
            if not turn.in_doubt:
                await store.save(self._released(writer, clock.now()))
                self._unreleased = None

    def _released(self, writer: Writer, now: float) -> Writer:
        turn = self._unreleased
        return writer.released(now, turn.writes if turn else 0, turn.unanswered if turn else ())
