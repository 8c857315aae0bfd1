"""Serving ProvisioningRequests, beside the grant passes and the rounds.

Caches say which cases need something. Each of those is then read afresh, and decided again.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from tpu_pools.errors import CloudError, FleetError
from tpu_pools.kube.api import Conflict, NotFound
from tpu_pools.kube.provisioning import REQUESTS, WORKLOADS, read_one, read_pod_sets, tell
from tpu_pools.kube.source import Item, Source
from tpu_pools.kube.store import FleetStore
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.model.stored.heartbeat import is_autoscaled
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.observer import Observer
from tpu_pools.relay.state import RelayState, cases, relayed_holders
from tpu_pools.relay.steps import RelayPlanner
from tpu_pools.report.reasons import words
from tpu_pools.spec.names import provisioning_class, relayed_holder

log = logging.getLogger("tpu_pools")

_SHORTEST_REST, _RETRY, _LONGEST_PAUSE = 0.05, 2.0, 60.0
_AT_ONCE = 8


class RelayController:
    def __init__(self, cloud: Cloud, observer: Observer, name: str) -> None:
        self._cloud, self._observer, self._name = cloud, observer, name
        self._changes, self._is_running = observer.following.for_requests, False
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._told: set[str] = set()

    async def run(self, until: Callable[[], bool]) -> None:
        """It follows requests and Workloads only while the fleet's record asks for that."""
        clock, self._is_running = asyncio.get_running_loop().time, True
        with self._observer.following(), ExitStack() as watches:
            while not until():
                began, pause = clock(), _RETRY
                with suppress(CloudError, FleetError):  # The rounds report those of the snapshot.
                    pause = await self._look(watches)
                await asyncio.sleep(max(_SHORTEST_REST, min(clock() - began, 1)))
                if not until():
                    await self._changes.wait(pause)

    async def tend(self, snapshot: Snapshot | None = None) -> bool:
        """Once, unless an autoscaler sees to it. False if nothing was needed."""
        if self._is_running:
            return False
        snapshot = snapshot or await self._observer.of_kubernetes()
        return not is_autoscaled(snapshot.heartbeats, snapshot.now) and await self._relay(snapshot)

    async def _look(self, watches: ExitStack) -> float:
        """Returns how long it may be until the next, if nothing changes."""
        store, snapshot = await self._cloud.store(), await self._observer.of_kubernetes()
        if not _is_on(snapshot):
            watches.close()
        elif REQUESTS not in store.caches:
            watches.enter_context(store.caches.following(REQUESTS, self._changes.notify))
            watches.enter_context(store.caches.following(WORKLOADS, self._changes.notify))
        # Two replicas would only lose races to each other.
        term, left = snapshot.granter, snapshot.granter.free_at - snapshot.now
        if term.is_autoscaler and term.holder != self._name and left > 0:
            return min(left, _LONGEST_PAUSE)
        return _RETRY if await self._relay(snapshot) or self._told else _LONGEST_PAUSE

    async def _relay(self, snapshot: Snapshot) -> bool:
        record, store = snapshot.record, await self._cloud.store()
        is_on, holders = _is_on(snapshot), relayed_holders(snapshot)
        if not record or record.damage or not (is_on or holders):
            return False
        try:
            found = await _all(store, REQUESTS) if is_on else ()
            ours = [it for it in found if it.class_name == provisioning_class(store.fleet)]
            workloads = await _all(store, WORKLOADS) if is_on and (ours or holders) else ()
        except CloudError as error:
            self._warn([f"cannot serve ProvisioningRequests for now: {error}"])
            return False
        errands = RelayPlanner(snapshot, words)
        due = [case for case in cases(snapshot, ours, workloads) if _is_due(errands, case)]
        troubles = await asyncio.gather(*(self._attempt(store, errands, it, is_on) for it in due))
        self._warn(list(filter(None, troubles)))
        return bool(due)

    async def _attempt(
        self, store: FleetStore, errands: RelayPlanner, case: RelayState, is_on: bool
    ) -> str | None:
        """Returns its trouble, which is no other case's."""
        try:
            async with self._slots:
                case = await _afresh(store, case) if is_on else case
                errand = errands.of(case)
                if errand.condition and case.request:
                    await tell(store.api, case.request, errand.condition)
                if errand.ask:
                    await store.save(errand.ask)
        except Conflict:
            return None
        except Exception as error:
            return f"cannot serve {case.holder} for now: {error}"
        return None

    def _warn(self, lines: Sequence[str]) -> None:
        for line in (it for it in lines if it not in self._told):
            log.warning("%s", line)
        self._told = set(lines)


def _is_due(errands: RelayPlanner, case: RelayState) -> bool:
    """One that cannot be decided is attempted, which reports it."""
    with suppress(Exception):
        return bool(errands.of(case))
    return True


def _is_on(snapshot: Snapshot) -> bool:
    return snapshot.record is not None and snapshot.record.spec.provisioning_requests


async def _all(store: FleetStore, source: Source[Item]) -> list[Item]:
    """An API that is not installed yet has no objects."""
    try:
        return await store.caches.read(source)
    except NotFound:
        return []


async def _afresh(store: FleetStore, case: RelayState) -> RelayState:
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
