"""One round. `pulumi up`, `autoscale` and `FleetClient` all run this very code."""

import asyncio
import logging
import os
import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from tpu_pools.accounting.observation import Observation
from tpu_pools.errors import Unavailable
from tpu_pools.kube.api import Conflict
from tpu_pools.leasing.holds import revisions
from tpu_pools.model.plan import Disposition, Options, Plan
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.model.steps import Create
from tpu_pools.model.stored.backoff import Cause
from tpu_pools.model.stored.ledger import HistoryEvent
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.planner.pipeline import plan
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.executor import Executor, Results
from tpu_pools.provisioner.grant_controller import GrantController
from tpu_pools.provisioner.ledger_writer import LedgerWriter
from tpu_pools.provisioner.observer import Observer
from tpu_pools.provisioner.relay_controller import RelayController
from tpu_pools.provisioner.revalidation import check_documents
from tpu_pools.provisioner.turn import Turn, Turns
from tpu_pools.report.log import step_line
from tpu_pools.report.reasons import words
from tpu_pools.spec.fleet import FleetSpec, Limits
from tpu_pools.spec.values import clipped

log = logging.getLogger("tpu_pools")


@dataclass(frozen=True)
class Round:
    snapshot: Snapshot
    plan: Plan
    results: Results

    @property
    def limits(self) -> Limits:
        return self.snapshot.record.spec.limits if self.snapshot.record else Limits()

    @property
    def complete(self) -> bool:
        """Whether everything in the plan was done."""
        return not (self.results.setbacks or self.results.refused)

    @property
    def sent(self) -> int:
        """How many calls GKE accepted."""
        return sum(step.call is not None for step in self.results.done)

    @property
    def setback(self) -> Unavailable | None:
        """The passing error most worth telling. A lost race says the least."""
        setbacks = self.results.setbacks
        return min(setbacks, key=lambda error: isinstance(error, Conflict), default=None)


class Provisioner:
    def __init__(self, cloud: Cloud, name: str | None = None) -> None:
        self.cloud = cloud
        self.observer = Observer(cloud)
        self._recorder: LedgerWriter | None = None
        self._last: Plan | None = None
        self.following = self.observer.following
        self.name = name or f"{socket.gethostname()}/{os.getpid()}/{secrets.token_hex(4)}"
        self._turns = Turns(self.name)
        self.granting = GrantController(cloud, self.observer, self.recorder, self.name)
        self.relaying = RelayController(cloud, self.observer, self.name)
        self.lock = asyncio.Lock()
        """Held from a snapshot to the end of its turn, since all our turns bear one name."""

    @property
    def holds_the_turn(self) -> bool:
        """Whether an earlier turn was not let go, so that another is due even with no work."""
        return self._turns.unreleased

    async def recorder(self) -> LedgerWriter:
        store = await self.cloud.store()
        self._recorder = self._recorder or LedgerWriter(store)
        return self._recorder

    async def note(
        self, kind: str, set_name: str | None, reason: str | None, lease: PoolLease | None = None
    ) -> None:
        """Add what this process has just done to the history."""
        store, recorder = await self.cloud.store(), await self.recorder()
        actor, now = await store.caller.actor(), store.clock.now()
        now, pool = (lease.stamp(now), lease.pool) if lease else (now, None)
        await recorder.add([HistoryEvent(now, kind, set_name, pool, actor=actor, reason=reason)])
        await recorder.announcer.post()

    async def snapshot(
        self, declaring: FleetSpec | None = None, *, reservations: bool = True
    ) -> Snapshot:
        return self._turns.as_seen(await self.observer.snapshot(declaring, reservations))

    @asynccontextmanager
    async def turn(self, snapshot: Snapshot, limits: Limits) -> AsyncIterator[Turn]:
        store = await self.cloud.store()
        async with self._turns.take(self.cloud.gke, store, snapshot, limits) as turn:
            yield turn

    async def round(self, options: Options | None = None) -> Round:
        """Raises for a lack of rights, or if there is no snapshot: then nothing is deleted."""
        async with self.lock:
            snapshot = await self.snapshot()
            is_stale = await self.relaying.tend(snapshot)
            if await self.granting.tend(None if is_stale else snapshot) or is_stale:
                snapshot = await self.snapshot()
                await self.relaying.tend(snapshot)
            self._last = plan(snapshot, words, options, self._last)
            this = Round(snapshot, self._last, Results())
            recorder = await self.recorder()
            news = snapshot.record and await recorder.pending(Observation.of(snapshot, this.plan))
            try:
                if this.plan.has_work or self.holds_the_turn or (news and not recorder.is_failing):
                    async with self.turn(snapshot, this.limits) as turn:
                        store = await self.cloud.store()
                        await check_documents(store, snapshot)
                        # First, since the steps remove the Leases of pools that have gone.
                        if news:
                            await recorder.record(news, lambda: not turn.over)
                        await Executor(store, turn, this.results).run(snapshot, this.plan)
            except Unavailable as error:
                this.results.setbacks.append(error)
                if news:
                    await recorder.record_endings(snapshot)
            finally:
                _log(this.results)
            if failures := list(_failures(this)):
                await recorder.add(failures)
            await self._follow_up(this)
            recorder.announcer.add_pods(snapshot, this.plan)
            await recorder.announcer.post()
            return this

    async def _follow_up(self, this: Round) -> None:
        """Jobs hear what the round has changed. A hold that has yet to be ended is work left."""
        snapshot, results = this.snapshot, this.results
        if results.done and (snapshot.requests or snapshot.fenced):
            await self.granting.tend()
            if any(it.relayed for it in snapshot.requests):
                await self.relaying.tend()
        retained = {
            pool.name for pool in this.plan.pools() if pool.disposition is Disposition.RETAIN
        }
        ending = (it.lease for it in revisions(snapshot) if not it.lease.use.hold)
        if retained and any(lease.pool in retained for lease in ending):
            results.setbacks.append(Conflict("a lease has ended, and is yet to be closed"))


def _failures(this: Round) -> Iterator[HistoryEvent]:
    written = {step.pool: step.set for step in this.results.done if step.lease}
    for view in (pool.view for pool in this.plan.everything() if pool.name in written):
        about = written[view.name], view.name
        if view.newly_failed and (why := view.lease.facts.failure):
            yield HistoryEvent(this.plan.now, "failed", *about, reason=clipped(why, 300))
        if view.newly_preempted:
            yield HistoryEvent(this.plan.now, Cause.SPOT_PREEMPTED.value, *about)
    for step, failure in this.results.refused:
        if isinstance(step.call, Create):
            yield HistoryEvent(
                this.plan.now, "failed", step.set, step.pool, reason=clipped(str(failure), 300)
            )


def _log(results: Results) -> None:
    for step in results.done:
        if line := step_line(step):
            log.info("%s: %s", step.pool, line)
    for step, failure in results.refused:
        log.warning("%s: refused (%s)", step.pool, failure)
