"""Carrying out one plan. Whatever does not get done is found again by the next round."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from tpu_pools.errors import CloudError, PermissionDenied, Unavailable
from tpu_pools.gke.errors import Busy, Refused
from tpu_pools.kube.api import Conflict, Throttled
from tpu_pools.kube.eviction import evict
from tpu_pools.kube.nodes import fence_node, taint_node
from tpu_pools.kube.store import FleetStore
from tpu_pools.model.plan import Plan
from tpu_pools.model.snapshot import Snapshot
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
from tpu_pools.provisioner.revalidation import Revalidation
from tpu_pools.provisioner.turn import Turn
from tpu_pools.together import together

_AT_ONCE = 32


@dataclass
class Results:
    took_turn: bool = False
    done: list[Step] = field(default_factory=list)
    refused: list[tuple[Step, Failure]] = field(default_factory=list)
    setbacks: list[Unavailable] = field(default_factory=list)
    """Passing errors and lost races."""
    denied: PermissionDenied | None = None
    """The lack of a right, if that is behind one of the refusals."""

    @property
    def all_failed(self) -> bool:
        """Whether there were writes, and each failed for more than a lost race or a busy GKE."""
        return not self.done and any(not isinstance(it, Busy | Conflict) for it in self.setbacks)


class Executor:
    def __init__(self, store: FleetStore, turn: Turn, results: Results) -> None:
        self._store, self._turn, self._results = store, turn, results
        # Apart, so that steps which are stuck on their nodes hold up no create.
        self._create_slots, self._other_slots = (asyncio.Semaphore(_AT_ONCE) for _ in range(2))
        self._slots_for_slices = asyncio.Semaphore(_AT_ONCE // 2)
        self._told: set[AskLease] = set()
        self._busy: Busy | None = None
        self._fatal: dict[str, CloudError] = {}
        """By set. The other sets are served before it is raised."""

    async def run(self, snapshot: Snapshot, plan: Plan) -> None:
        store = self._store
        self._results.took_turn = True
        # Before the steps, which mark failed pools as accounted for.
        books = plan.bookkeeping
        notes = await store.save(books.notes) if books.notes else snapshot.notes
        waiters = {step.cancel: None for step in plan.steps if step.cancel}
        async with together() as group:
            for request in waiters:
                group.create_task(self._cancel(request))
        async with together() as group:
            last_look = Revalidation(store.api, snapshot, plan.steps)
            for steps in _batches(plan.steps):
                group.create_task(self._attempt(steps, last_look))
        if self._results.refused:
            await store.save(self._with_refusals(notes, snapshot).bounded())

        for document in filter(None, (books.pins, books.record)):
            await store.save(document)
        if self._fatal:
            raise next(iter(self._fatal.values()))

    async def _cancel(self, request: AskLease) -> None:
        """Any job can write an ask, so one that cannot be written back stops nothing else."""
        try:
            await self._store.save(request)
        except CloudError as error:
            passing = error if isinstance(error, Unavailable) else Unavailable(str(error))
            self._results.setbacks.append(passing)
        else:
            self._told.add(request)

    async def _attempt(self, steps: Sequence[Step], last_look: Revalidation) -> None:
        """Steps that share one call. It names those whose other writes have all succeeded."""

        async def is_prepared(step: Step) -> bool:
            async with self._slots_for_slices if len(steps) > 1 else nullcontext():
                if step is not first and self._turn.is_late:
                    self._results.setbacks.append(Conflict("the next round carries on"))
                    return False
                return await self._succeeds([step], self._prepare(step, last_look))

        first = steps[0]
        async with self._create_slots if isinstance(first.call, Create) else self._other_slots:
            if first.set in self._fatal or self._is_hopeless(first):
                return
            async with together() as group:
                prepared = [group.create_task(is_prepared(step)) for step in steps]
            ready = [step for step, it in zip(steps, prepared, strict=True) if it.result()]
            if ready and await self._succeeds(ready, self._finish(ready)):
                self._results.done += ready

    async def _succeeds(self, steps: Sequence[Step], work: Awaitable[None]) -> bool:
        """Errors are collected, not raised: a call in flight is never cancelled for another's."""
        try:
            await work
        except Refused as error:
            self._results.refused += ((step, error.failure) for step in steps)
        except Unavailable as error:
            self._busy = error if isinstance(error, Busy) else self._busy
            self._results.setbacks.append(error)
        except CloudError as error:
            self._fatal[steps[0].set] = error
        else:
            return True
        return False

    def _is_hopeless(self, step: Step) -> bool:
        return isinstance(step.call, Create) and any(
            (other.set, _entry(other, failure)) == (step.set, step.call.entry)
            for other, failure in self._results.refused
        )

    async def _prepare(self, step: Step, last_look: Revalidation) -> None:
        store = self._store
        if step.call and self._busy and not step.call.group:
            raise self._busy
        if self._turn.over:
            raise Conflict("the round ran out of time; the next one carries on")
        if step.cancel and step.cancel not in self._told:
            raise Conflict(f"the waiter for {step.pool} has not been told yet")
        if step.confirm:
            await last_look.confirm(step.pool)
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
        try:
            async with together() as group:
                for node in step.nodes:
                    group.create_task(
                        fence_node(self._store.api, replace(node, taints=step.taints), None)
                        if step.unfences
                        else taint_node(self._store.api, node, step.taints)
                    )
        except Unavailable:
            raise
        except CloudError as error:
            if isinstance(error, PermissionDenied):
                self._results.denied = error
            raise Refused(Failure(Cause.UNTAINTABLE, str(error))) from None

    async def _evict(self, step: Step) -> None:
        try:
            async with together() as group:
                for pod in step.evict:
                    group.create_task(evict(self._store.api, pod))
        except CloudError as error:
            if isinstance(error, Unavailable) and not isinstance(error, Throttled):
                raise
            why = f"its pods cannot be evicted: {error}"
            raise Refused(Failure(Cause.UNEVICTABLE, why)) from None

    def _with_refusals(self, notes: Notes, snapshot: Snapshot) -> Notes:
        assert snapshot.record
        tried = set()
        for step, failure in self._results.refused:
            where = step.set, _entry(step, failure)
            now = self._store.clock.now()
            if where[1] == delete_entry(step.pool):
                failure = replace(failure, cause=Cause.UNDELETABLE)
            notes = notes.with_failure(
                snapshot.record.spec, *where, step.pool, failure, now, same_try=where in tried
            )
            tried.add(where)
        return notes


def _batches(steps: Iterable[Step]) -> Iterable[list[Step]]:
    batches: dict[object, list[Step]] = {}
    for place, step in enumerate(steps):
        key = (step.call.group, type(step.call)) if step.call and step.call.group else place
        batches.setdefault(key, []).append(step)
    return batches.values()


def _entry(step: Step, failure: Failure) -> str:
    if failure.cause is Cause.UNTAINTABLE:
        return taint_entry(step.pool)
    if failure.cause is Cause.UNEVICTABLE:
        return evict_entry(step.pool)
    if isinstance(step.call, Create):
        return step.call.entry
    return delete_entry(step.pool) if isinstance(step.call, Delete) else UPDATE_ENTRY
