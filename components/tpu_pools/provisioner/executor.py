"""Carrying out one plan. Whatever does not get done is found again by the next round."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import compress

from tpu_pools.errors import CloudError, PermissionDenied, Unavailable
from tpu_pools.gke.errors import Busy, Refused
from tpu_pools.kube.api import Conflict, Throttled
from tpu_pools.kube.nodes import fence_node, taint_node
from tpu_pools.kube.pods import evict
from tpu_pools.kube.store import FleetStore
from tpu_pools.model.plan import Plan
from tpu_pools.model.snapshot import Node, Snapshot
from tpu_pools.model.steps import Create, Delete, Step
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.backoff import (
    UPDATE_ENTRY,
    Cause,
    Failure,
    Notes,
    delete_entry,
    evict_entry,
    taint_entry,
)
from tpu_pools.provisioner.concurrency import for_each
from tpu_pools.provisioner.revalidation import Revalidation
from tpu_pools.provisioner.turn import Turn

_AT_ONCE = 32


@dataclass
class Results:
    """What became of a plan's steps."""

    took_turn: bool = False
    done: list[Step] = field(default_factory=list)
    refused: list[tuple[Step, Failure]] = field(default_factory=list)
    transient_errors: list[Unavailable] = field(default_factory=list)
    """Errors and lost races that the next round retries."""
    denied: PermissionDenied | None = None
    """The missing permission, if one is behind a refusal."""

    @property
    def all_failed(self) -> bool:
        """Whether there were writes, and each failed for more than a lost race or a busy GKE."""
        return not self.done and any(
            not isinstance(it, Busy | Conflict) for it in self.transient_errors
        )


class Executor:
    """Runs a plan's steps side by side, within one turn."""

    def __init__(self, store: FleetStore, turn: Turn, results: Results) -> None:
        self._store, self._turn, self._results = store, turn, results
        # Separate limits, so that steps which are stuck on their nodes hold up no create.
        self._create_slots, self._other_slots = (asyncio.Semaphore(_AT_ONCE) for _ in range(2))
        self._slots_for_slices = asyncio.Semaphore(_AT_ONCE // 2)
        self._cancelled: set[AskLease] = set()
        self._busy: Busy | None = None
        self._fatal: dict[str, CloudError] = {}
        """Permanent errors, by set. The other sets are served before one is raised."""

    async def run(self, snapshot: Snapshot, plan: Plan) -> None:
        store = self._store
        self._results.took_turn = True
        # Before the steps, which mark failed pools as accounted for.
        bookkeeping = plan.bookkeeping
        notes = await store.save(bookkeeping.notes) if bookkeeping.notes else snapshot.notes
        await for_each({step.cancel: None for step in plan.steps if step.cancel}, self._cancel)
        revalidation = Revalidation(store.api, snapshot, plan.steps)
        await for_each(_batches(plan.steps), lambda steps: self._attempt(steps, revalidation))
        if self._results.refused:
            await store.save(self._with_refusals(notes, snapshot).bounded())

        for document in filter(None, (bookkeeping.pins, bookkeeping.record)):
            await store.save(document)
        if self._fatal:
            raise next(iter(self._fatal.values()))

    async def _cancel(self, ask: AskLease) -> None:
        """End a waiter's wait. Any job can write an ask, so a failure stops nothing else."""
        try:
            await self._store.save(ask)
        except CloudError as error:
            transient = error if isinstance(error, Unavailable) else Unavailable(str(error))
            self._results.transient_errors.append(transient)
        else:
            self._cancelled.add(ask)

    async def _attempt(self, steps: Sequence[Step], revalidation: Revalidation) -> None:
        """Run steps that share one call. The call names those whose other writes succeeded."""

        async def is_prepared(step: Step) -> bool:
            async with self._slots_for_slices if len(steps) > 1 else nullcontext():
                if step is not first and self._turn.is_late:
                    self._results.transient_errors.append(Conflict("the next round carries on"))
                    return False
                return await self._succeeds([step], self._prepare(step, revalidation))

        first = steps[0]
        async with self._create_slots if isinstance(first.call, Create) else self._other_slots:
            if first.set in self._fatal or self._entry_was_refused(first):
                return
            ready = list(compress(steps, await for_each(steps, is_prepared)))
            if ready and await self._succeeds(ready, self._finish(ready)):
                self._results.done += ready

    async def _succeeds(self, steps: Sequence[Step], work: Awaitable[None]) -> bool:
        """Await `work` and collect its error, so that it cancels no other call in flight."""
        try:
            await work
        except Refused as error:
            self._results.refused += ((step, error.failure) for step in steps)
        except Unavailable as error:
            self._busy = error if isinstance(error, Busy) else self._busy
            self._results.transient_errors.append(error)
        except CloudError as error:
            self._fatal[steps[0].set] = error
        else:
            return True
        return False

    def _entry_was_refused(self, step: Step) -> bool:
        return isinstance(step.call, Create) and any(
            (other.set, _backoff_key(other, failure)) == (step.set, step.call.entry)
            for other, failure in self._results.refused
        )

    async def _prepare(self, step: Step, revalidation: Revalidation) -> None:
        """Make a step's checks and its writes to Kubernetes, which come before its call."""
        store = self._store
        if step.call and self._busy and not step.call.group:
            raise self._busy
        if self._turn.over:
            raise Conflict("the round ran out of time; the next one carries on")
        if step.cancel and step.cancel not in self._cancelled:
            raise Conflict(f"the waiter for {step.pool} has not been told yet")
        if step.confirm:
            await revalidation.confirm(step.pool)
            await self._turn.confirm(step.confirm)
        if step.claimant:
            found = await store.reread(step.claimant)
            if not (found and found.wants(store.clock.now())):
                raise Conflict(f"{step.claimant.holder} no longer waits for {step.pool}")
        lease = step.start_settling
        if step.lease:
            lease = await store.save(step.lease)
        await self._taint(step)
        if step.start_settling and lease:
            await store.save(lease.having(tainted_at=store.clock.latest()))
        await self._evict(step)

    async def _finish(self, steps: Sequence[Step]) -> None:
        if call := steps[0].call:
            await self._turn.send([step.pool for step in steps], call)
        if steps[0].forget:
            await self._store.remove(steps[0].forget)

    async def _taint(self, step: Step) -> None:
        def patch(node: Node) -> Awaitable[None]:
            if step.unfences:
                return fence_node(self._store.api, replace(node, taints=step.taints), None)
            return taint_node(self._store.api, node, step.taints)

        try:
            await for_each(step.nodes, patch)
        except Unavailable:
            raise
        except CloudError as error:
            if isinstance(error, PermissionDenied):
                self._results.denied = error
            raise Refused(Failure(Cause.UNTAINTABLE, str(error))) from None

    async def _evict(self, step: Step) -> None:
        try:
            await for_each(step.evict, lambda pod: evict(self._store.api, pod))
        except CloudError as error:
            if isinstance(error, Unavailable) and not isinstance(error, Throttled):
                raise
            why = f"its pods cannot be evicted: {error}"
            raise Refused(Failure(Cause.UNEVICTABLE, why)) from None

    def _with_refusals(self, notes: Notes, snapshot: Snapshot) -> Notes:
        """The notes, with a back-off for each refusal."""
        assert snapshot.record
        tried = set()
        for step, failure in self._results.refused:
            where = step.set, _backoff_key(step, failure)
            now = self._store.clock.now()
            if where[1] == delete_entry(step.pool):
                failure = replace(failure, cause=Cause.UNDELETABLE)
            notes = notes.with_failure(
                snapshot.record.spec, *where, step.pool, failure, now, same_try=where in tried
            )
            tried.add(where)
        return notes


def _batches(steps: Iterable[Step]) -> Iterable[list[Step]]:
    """Group the steps that create, or delete, in one instance group. Any other stands alone."""
    batches: dict[object, list[Step]] = {}
    for place, step in enumerate(steps):
        key = (step.call.group, type(step.call)) if step.call and step.call.group else place
        batches.setdefault(key, []).append(step)
    return batches.values()


def _backoff_key(step: Step, failure: Failure) -> str:
    if failure.cause is Cause.UNTAINTABLE:
        return taint_entry(step.pool)
    if failure.cause is Cause.UNEVICTABLE:
        return evict_entry(step.pool)
    if isinstance(step.call, Create):
        return step.call.entry
    return delete_entry(step.pool) if isinstance(step.call, Delete) else UPDATE_ENTRY
