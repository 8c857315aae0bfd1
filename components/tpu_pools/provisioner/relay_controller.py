"""Serving ProvisioningRequests, beside the grant passes and the rounds.

Caches say which ProvisioningRequests need something. Each of those is then read afresh, with its
Workload, and decided again.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from tpu_pools.errors import CloudError, FleetError
from tpu_pools.kube.api import Conflict, NotFound
from tpu_pools.kube.provisioning import REQUESTS, WORKLOADS, read_one, read_pod_sets, set_condition
from tpu_pools.kube.source import Item, Source
from tpu_pools.kube.store import FleetStore
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.model.stored.heartbeat import is_autoscaled
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.observer import Observer
from tpu_pools.relay.state import RelayState, relay_states, relayed_holders
from tpu_pools.relay.steps import RelayPlanner
from tpu_pools.report.reasons import words
from tpu_pools.spec.names import provisioning_class, relayed_holder

log = logging.getLogger("tpu_pools")

_SHORTEST_REST, _RETRY, _LONGEST_PAUSE = 0.05, 2.0, 60.0
_AT_ONCE = 8


class RelayController:
    def __init__(self, cloud: Cloud, observer: Observer, name: str) -> None:
        self._cloud, self._observer, self._name = cloud, observer, name
        self._changes, self._is_running = observer.informers.for_requests, False
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._warnings: set[str] = set()

    async def run(self, until: Callable[[], bool]) -> None:
        """Relay after each change. Kueue's objects are watched only while the record enables it."""
        clock, self._is_running = asyncio.get_running_loop().time, True
        with self._observer.informers.running(), ExitStack() as watches:
            while not until():
                began, pause = clock(), _RETRY
                with suppress(CloudError, FleetError):  # The rounds report those of the snapshot.
                    pause = await self._pass_and_pause(watches)
                await asyncio.sleep(max(_SHORTEST_REST, min(clock() - began, 1)))
                if not until():
                    await self._changes.wait(pause)

    async def reconcile(self, snapshot: Snapshot | None = None) -> bool:
        """Relay once, unless an autoscaler does. False if nothing was needed."""
        if self._is_running:
            return False
        snapshot = snapshot or await self._observer.of_kubernetes()
        return not is_autoscaled(snapshot.heartbeats, snapshot.now) and await self._relay(snapshot)

    async def _pass_and_pause(self, watches: ExitStack) -> float:
        """Relay once, and return the seconds until the next time if nothing changes."""
        store, snapshot = await self._cloud.store(), await self._observer.of_kubernetes()
        if not _is_enabled(snapshot):
            watches.close()
        elif REQUESTS not in store.caches:
            watches.enter_context(store.caches.watching(REQUESTS, self._changes.notify))
            watches.enter_context(store.caches.watching(WORKLOADS, self._changes.notify))
        # Two replicas would only lose races to each other.
        term, left = snapshot.granter, snapshot.granter.free_at - snapshot.now
        if term.is_autoscaler and term.holder != self._name and left > 0:
            return min(left, _LONGEST_PAUSE)
        return _RETRY if await self._relay(snapshot) or self._warnings else _LONGEST_PAUSE

    async def _relay(self, snapshot: Snapshot) -> bool:
        record, store = snapshot.record, await self._cloud.store()
        is_enabled, holders = _is_enabled(snapshot), relayed_holders(snapshot)
        if not record or record.damage or not (is_enabled or holders):
            return False
        try:
            found = await _all(store, REQUESTS) if is_enabled else ()
            ours = [it for it in found if it.class_name == provisioning_class(store.fleet)]
            workloads = await _all(store, WORKLOADS) if is_enabled and (ours or holders) else ()
        except CloudError as error:
            self._warn([f"cannot serve ProvisioningRequests for now: {error}"])
            return False
        planner = RelayPlanner(snapshot, words)
        due = [case for case in relay_states(snapshot, ours, workloads) if _is_due(planner, case)]
        errors = await asyncio.gather(
            *(self._attempt(store, planner, it, is_enabled) for it in due)
        )
        self._warn(list(filter(None, errors)))
        return bool(due)

    async def _attempt(
        self, store: FleetStore, planner: RelayPlanner, case: RelayState, is_enabled: bool
    ) -> str | None:
        """Serve one case. Its error is returned as a warning, so that it stops no other."""
        try:
            async with self._slots:
                case = await _reread(store, case) if is_enabled else case
                step = planner.of(case)
                if step.condition and case.request:
                    await set_condition(store.api, case.request, step.condition)
                if step.ask:
                    await store.save(step.ask)
        except Conflict:
            return None
        except Exception as error:
            return f"cannot serve {case.holder} for now: {error}"
        return None

    def _warn(self, lines: Sequence[str]) -> None:
        for line in (it for it in lines if it not in self._warnings):
            log.warning("%s", line)
        self._warnings = set(lines)


def _is_due(planner: RelayPlanner, case: RelayState) -> bool:
    """Whether a case needs a step. One that raises counts, so that the attempt reports it."""
    with suppress(Exception):
        return bool(planner.of(case))
    return True


def _is_enabled(snapshot: Snapshot) -> bool:
    return snapshot.record is not None and snapshot.record.spec.provisioning_requests


async def _all(store: FleetStore, source: Source[Item]) -> list[Item]:
    """A source's objects, or none if its API is not installed yet."""
    try:
        return await store.caches.read(source)
    except NotFound:
        return []


async def _reread(store: FleetStore, case: RelayState) -> RelayState:
    namespace, _, called = case.holder.partition(" ")[2].partition("/")
    workload = called if case.holder == relayed_holder("workload", namespace, called) else None
    known = case.ask.relayed if case.ask else None
    name = case.request.name if case.request else known and known.request
    request = await read_one(store.api, REQUESTS, namespace, name) if name else None
    is_ours = request and request.class_name == provisioning_class(store.fleet)
    is_its = request and is_ours and request.is_open and request.holder == case.holder
    case = replace(
        case,
        request=request if is_its else None,
        workload=await read_one(store.api, WORKLOADS, namespace, workload) if workload else None,
    )
    if case.request and case.is_new:
        return replace(case, pod_sets=await read_pod_sets(store.api, case.request))
    return case
