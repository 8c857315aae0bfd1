"""One round. `pulumi up`, `autoscale` and `FleetClient` all run this very code."""

import asyncio
import logging
import os
import secrets
import socket
from collections.abc import Iterator
from dataclasses import dataclass

from tpu_pools.accounting.catch_up import CatchUp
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
from tpu_pools.provisioner.turn import Turns
from tpu_pools.report.log import step_line
from tpu_pools.report.reasons import words
from tpu_pools.spec.fleet import FleetSpec, Limits
from tpu_pools.spec.values import clipped

log = logging.getLogger("tpu_pools")


@dataclass(frozen=True)
class Round:
    """What one round saw, planned and did."""

    snapshot: Snapshot
    plan: Plan
    results: Results

    @property
    def limits(self) -> Limits:
        return self.snapshot.record.spec.limits if self.snapshot.record else Limits()

    @property
    def complete(self) -> bool:
        """Whether everything in the plan was done."""
        return not (self.results.transient_errors or self.results.refused)

    @property
    def sent(self) -> int:
        """How many calls GKE accepted."""
        return sum(step.call is not None for step in self.results.done)

    @property
    def transient_error(self) -> Unavailable | None:
        """The transient error most worth reporting. A lost race is the least."""
        errors = self.results.transient_errors
        return min(errors, key=lambda error: isinstance(error, Conflict), default=None)


class Provisioner:
    """One process's rounds, grant passes and relay for a fleet."""

    def __init__(self, cloud: Cloud, name: str | None = None) -> None:
        self.cloud = cloud
        self.observer = Observer(cloud)
        self._recorder: LedgerWriter | None = None
        self._last: Plan | None = None
        self.informers = self.observer.informers
        self.name = name or f"{socket.gethostname()}/{os.getpid()}/{secrets.token_hex(4)}"
        self.turns = Turns(cloud, self.name)
        self.granting = GrantController(cloud, self.observer, self.recorder, self.name)
        self.relaying = RelayController(cloud, self.observer, self.name)
        self.lock = asyncio.Lock()
        """Held from a snapshot to the end of its turn, since all our turns bear one name."""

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
        await recorder.events.post()

    async def snapshot(
        self, declaring: FleetSpec | None = None, *, reservations: bool = True
    ) -> Snapshot:
        return self.turns.as_seen(await self.observer.snapshot(declaring, reservations))

    async def round(self, options: Options | None = None) -> Round:
        """Take a snapshot, plan, and if there is work, carry it out in a turn.

        Transient errors after the snapshot are collected in the results. A missing permission
        raises, and so does a snapshot that cannot be read, in which case nothing is deleted.
        """
        async with self.lock:
            snapshot = await self.snapshot()
            is_stale = await self.relaying.reconcile(snapshot)
            if await self.granting.reconcile(None if is_stale else snapshot) or is_stale:
                snapshot = await self.snapshot()
                await self.relaying.reconcile(snapshot)
            self._last = plan(snapshot, words, options, self._last)
            this = Round(snapshot, self._last, Results())
            recorder = await self.recorder()
            unrecorded = None
            if snapshot.record:
                unrecorded = await recorder.pending(Observation.of(snapshot, this.plan))
            has_history = unrecorded and not recorder.is_failing
            try:
                if this.plan.has_work or self.turns.unreleased or has_history:
                    await self._carry_out(this, unrecorded)
            except Unavailable as error:
                this.results.transient_errors.append(error)
                if unrecorded:
                    await recorder.record_endings(snapshot)
            finally:
                _log(this.results)
            if failures := list(_failure_events(this)):
                await recorder.add(failures)
            await self._update_jobs(this)
            recorder.events.add_pods(snapshot, this.plan)
            await recorder.events.post()
            return this

    async def _carry_out(self, this: Round, unrecorded: CatchUp | None) -> None:
        store, recorder = await self.cloud.store(), await self.recorder()
        async with self.turns.take(this.snapshot, this.limits) as turn:
            await check_documents(store, this.snapshot)
            if unrecorded:  # First, since the steps remove the Leases of pools that have gone.
                await recorder.record(unrecorded, lambda: not turn.over)
            await Executor(store, turn, this.results).run(this.snapshot, this.plan)

    async def _update_jobs(self, this: Round) -> None:
        """Answer asks after the round's writes. A hold that is yet to be ended is work left."""
        snapshot, results = this.snapshot, this.results
        if results.done and (snapshot.asks or snapshot.fenced):
            await self.granting.reconcile()
            if any(it.relayed for it in snapshot.asks):
                await self.relaying.reconcile()
        retained = {it.name for it in this.plan.pools() if it.disposition is Disposition.RETAIN}
        ending = (it.lease for it in revisions(snapshot) if not it.lease.use.hold)
        if retained and any(lease.pool in retained for lease in ending):
            results.transient_errors.append(Conflict("a lease has ended, and is yet to be closed"))


def _failure_events(this: Round) -> Iterator[HistoryEvent]:
    written = {step.pool: step.set for step in this.results.done if step.lease}
    for view in (pool.view for pool in this.plan.everything() if pool.name in written):
        about = written[view.name], view.name
        if view.newly_failed and (why := view.lease.facts.failure):
            yield HistoryEvent(this.plan.now, "failed", *about, reason=clipped(why, 300))
        if view.newly_preempted:
            yield HistoryEvent(this.plan.now, Cause.SPOT_PREEMPTED.value, *about)
    for step, failure in this.results.refused:
        if isinstance(step.call, Create):
            why = clipped(str(failure), 300)
            yield HistoryEvent(this.plan.now, "failed", step.set, step.pool, reason=why)


def _log(results: Results) -> None:
    for step in results.done:
        if line := step_line(step):
            log.info("%s: %s", step.pool, line)
    for step, failure in results.refused:
        log.warning("%s: refused (%s)", step.pool, failure)
