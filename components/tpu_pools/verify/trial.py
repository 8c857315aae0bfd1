"""The trial's steps. Each acts through ordinary rounds and leases, and then checks the result."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar

from tpu_pools.client.async_client import AsyncFleetClient
from tpu_pools.client.lease import AsyncLease
from tpu_pools.errors import (
    CloudError,
    LeaseTimeout,
    NodePoolCreationError,
    PermissionDenied,
    TpuPoolsError,
    Unavailable,
)
from tpu_pools.gke import groups
from tpu_pools.kube.api import NotFound
from tpu_pools.kube.nodes import nodes_in
from tpu_pools.kube.pods import pods_on
from tpu_pools.kube.store import FleetStore
from tpu_pools.model.plan import Options, Plan
from tpu_pools.model.snapshot import FleetTaint, Node
from tpu_pools.model.stored.backoff import is_invalid
from tpu_pools.provisioner import lifecycle
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.converge import Run
from tpu_pools.provisioner.rounds import Provisioner
from tpu_pools.report.reasons import words
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import FLEET_LABEL, TPU_RESOURCE, pool_name
from tpu_pools.together import together
from tpu_pools.verify import provisioning_request
from tpu_pools.verify.assumptions import Assumption, Findings
from tpu_pools.verify.trial_fleet import SET, with_keys

T = TypeVar("T")

_OWNER_TOKEN = "tpu-pools verify"
_MARK = "example.com/tpu-pools-verify"
_STEP_TIMEOUT = 300.0
_CLOCK_ERROR = 3.0


class Stopped(TpuPoolsError):
    """A step cannot be taken, so neither can the ones after it."""


class Verification:
    """One trial, from creating its pool to deleting it."""

    def __init__(
        self, cloud: Cloud, spec: FleetSpec, image: str, say: Callable[[str], None]
    ) -> None:
        self._cloud, self._spec, self._image, self._say = cloud, spec, image, say
        self._provisioner = Provisioner(cloud)
        self._client = AsyncFleetClient.over(self._provisioner)
        self._pool = pool_name(spec.fleet, SET, 0)
        self.findings = Findings()

    async def run(self) -> None:
        self._store = await self._cloud.store()
        await self._step("create", self._create())
        is_submitted = await self._submit_a_request()
        async with await self._step("lease", self._lease()) as lease:
            await self._step("pod", self._run_a_pod(lease))
            await self._step("label", self._change_a_label())
            await self._step("taint", self._change_a_taint())
            taints_stay = await self._step("drain", self._drain())
            await _remove_pod(self._store)
        if is_submitted:
            evidence = await provisioning_request.interference(self._store)
            self.findings.note(Assumption.PROVISIONING_REQUEST, evidence)
        await self._step("return", self._return(force=not taints_stay))

    async def clean_up(self) -> None:
        await clean_up(self._provisioner, self._spec)

    async def _step(self, name: str, work: Coroutine[Any, Any, T]) -> T:
        """Run and time a step, and meanwhile watch for foreign pods."""
        clock = asyncio.get_running_loop().time
        started = clock()
        async with together() as group:
            task = group.create_task(work)
            while not task.done():
                with suppress(Unavailable):
                    await _check_no_foreign_pod(self._store)
                await asyncio.wait([task], timeout=self._spec.limits.poll)
        self.findings.seconds[name] = round(clock() - started, 1)
        self._say(f"{name}: {self.findings.seconds[name]} s")
        return task.result()

    async def _up(self, force: bool = False, **keys: object) -> Plan:
        self._spec = spec = with_keys(self._spec, **keys)
        options = Options(force=frozenset([SET] if force else []))
        run = Run(self._provisioner, spec.limits, spec.timeout, options)
        return (await lifecycle.up(run, spec, _OWNER_TOKEN))[0]

    async def _create(self) -> None:
        note = self.findings.note
        offer = self._spec.offers(SET)[0]
        asks_for_none = offer.type == "on-demand" and not offer.any_reservation
        try:
            await self._up()
        except NodePoolCreationError as error:
            if is_invalid(failures := (await self._store.documents()).notes.failures):
                said = failures[0].message
                affinity = asks_for_none and re.search("reservation", said, re.IGNORECASE)
                note(Assumption.NO_RESERVATION if affinity else Assumption.DEFAULTS, said)
            raise Stopped(f"the pool could not be created: {error}") from None
        note(Assumption.DEFAULTS)
        if asks_for_none:
            note(Assumption.NO_RESERVATION)
        pool = await self._cloud.gke.pool(self._pool)
        note(Assumption.INSTANCE_GROUP, None if pool and pool.incarnation else "it shows none")
        if pool and self._spec.shares_pools:
            vms = [it.name for it in await groups.slices_of(self._cloud.gke, pool)]
            nodes = [it.name for it in await self._nodes()]
            note(Assumption.CREATE_INSTANCE, None if vms == nodes else f"VMs {vms}, nodes {nodes}")

    async def _submit_a_request(self) -> bool:
        try:
            return await provisioning_request.submit(self._store, self._image)
        except Unavailable:
            raise
        except CloudError as error:
            self.findings.note(Assumption.PROVISIONING_REQUEST, str(error))
            return False

    async def _lease(self) -> AsyncLease:
        try:
            return await self._client.acquire(SET, holder="verify", timeout=_STEP_TIMEOUT)
        except LeaseTimeout as error:
            self.findings.note(Assumption.NODE_LABELS, str(error))
            raise Stopped("the pool could not be leased") from None

    async def _run_a_pod(self, lease: AsyncLease) -> None:
        note, api = self.findings.note, self._store.api
        limits = {TPU_RESOURCE: self._spec.sets[SET].shape.chips_per_host}
        spec = {
            "nodeSelector": lease.node_selector,
            "affinity": {"nodeAffinity": lease.node_affinity},
            "tolerations": lease.tolerations,
            "containers": [{"name": "idle", "image": self._image, "resources": {"limits": limits}}],
        }
        body = {"metadata": {"name": SET}, "spec": spec}
        try:
            pod = await api.write("POST", _pods(self._store), body)
        except CloudError as error:
            if not isinstance(error, Unavailable | PermissionDenied):
                note(Assumption.ADMISSION, str(error))
            raise Stopped(f"the pod was refused: {error}") from None
        note(Assumption.ADMISSION)
        made = datetime.fromisoformat(pod["metadata"]["creationTimestamp"]).timestamp()
        off = abs(self._store.clock.now() - made)
        note(Assumption.CLOCK, f"they differ by {off:.0f} s" if off > _CLOCK_ERROR else None)

        async def runs() -> bool:
            nonlocal pod
            pod = await api.get(f"{_pods(self._store)}/{SET}") or {}
            return bool(pod.get("status", {}).get("phase") == "Running")

        # A flex-start pool asks for its nodes only now.
        is_flex_start = self._spec.offers(SET)[0].type == "flex-start"
        if await self._until(runs, self._spec.timeout if is_flex_start else _STEP_TIMEOUT):
            note(Assumption.POD_RUNS)
        elif not await self._nodes():
            raise Stopped("the pool got no nodes")
        elif not pod.get("spec", {}).get("nodeName"):
            said = (each.get("message", "") for each in pod.get("status", {}).get("conditions", ()))
            note(Assumption.POD_RUNS, " ".join(said) or "it was not scheduled")
        nodes = await self._nodes()
        sound = nodes and all(node.ready and node.fleet == self._spec.fleet for node in nodes)
        note(
            Assumption.NODE_LABELS, None if sound else f"a node is unready, or has no {FLEET_LABEL}"
        )

    async def _change_a_label(self) -> None:
        labels = self._spec.sets[SET].labels | {_MARK: "changed"}
        await self._update(Assumption.UPDATE, Assumption.LABEL_UPDATE, labels=labels)

    async def _change_a_taint(self) -> None:
        taints = [*map(str, self._spec.sets[SET].taints), f"{_MARK}=changed:PreferNoSchedule"]
        await self._update(Assumption.TAINT_ECHO, Assumption.TAINT_UPDATE, taints=taints)

    async def _update(self, accepted: Assumption, keeps: Assumption, **keys: object) -> None:
        """Change the set, and note whether GKE accepts the update and keeps the nodes."""
        before, unchanged = {node.uid for node in await self._nodes()}, self._spec
        try:
            plan = await self._up(False, **keys)
            refusal = next((pool.obstacle for pool in plan.everything()), None)
            said = words(refusal) if refusal else None
        except NodePoolCreationError as error:
            said = str(error)
        self.findings.note(accepted, said)
        if said:
            self._spec = unchanged
            return
        kept = before == {node.uid for node in await self._nodes()}
        self.findings.note(keeps, None if kept else "the nodes were made anew")

    async def _drain(self) -> bool:
        """Drain the pool, and return whether the taint stayed on its nodes."""
        await self._client.drain(self._pool)
        await asyncio.sleep(2 * self._spec.limits.settle + 1)
        nodes = await self._nodes()
        stay = all(FleetTaint.DRAINED in node.taints for node in nodes)
        if nodes:
            self.findings.note(Assumption.USER_TAINTS, None if stay else "ours was taken off")
        return stay

    async def _return(self, *, force: bool) -> None:
        async def is_gone() -> bool:
            await self._up(force, scaling={"policy": "fixed", "size": 0})
            return await self._cloud.gke.pool(self._pool) is None

        gone = await self._until(is_gone, _STEP_TIMEOUT)
        self.findings.note(Assumption.DELETE, None if gone else "it is still there")
        if gone and self._spec.shares_pools:  # The pool is deleted only once its group is empty.
            self.findings.note(Assumption.DELETE_INSTANCE)

    async def _nodes(self) -> list[Node]:
        return await nodes_in(self._store.api, [self._pool])

    async def _until(self, check: Callable[[], Awaitable[bool]], timeout: float) -> bool:
        clock = asyncio.get_running_loop().time
        deadline = clock() + timeout
        while not (done := await check()) and clock() < deadline:  # noqa: ASYNC110 (it polls)
            await asyncio.sleep(self._spec.limits.poll)
        return done


async def clean_up(provisioner: Provisioner, spec: FleetSpec) -> None:
    """Remove a trial's fleet, whatever became of it. `spec` gives the timings."""
    store = await provisioner.cloud.store()
    run = Run(provisioner, spec.limits, spec.timeout, Options(force=frozenset([SET])))
    await run.patiently(lambda: _check_no_foreign_pod(store))
    if not await lifecycle.destroy(run, _OWNER_TOKEN):
        return  # Somebody else's fleet, with a name like a trial's.
    await _remove_pod(store)
    await provisioning_request.withdraw(store)
    for path in (store.asks_path, store.leases_path):
        for lease in await store.api.items(path):
            await _remove(store, f"{path}/{lease['metadata']['name']}")
        await _remove(store, f"/api/v1/namespaces/{path.split('/')[-2]}")


async def _check_no_foreign_pod(store: FleetStore) -> None:
    """Stop if somebody else's pod is on the pool. No taint keeps out one that tolerates all."""
    pool = pool_name(store.fleet, SET, 0)
    for pod in await pods_on(store.api, await nodes_in(store.api, [pool])):
        if pod.finished is None and not pod.name.startswith(f"{store.namespace}/"):
            raise Stopped(
                f"pod {pod.name} tolerates the trial's taint, and runs on its pool {pool}. That"
                " pool stays, and bills: run `verify` again once the pod has gone, which removes it"
            )


async def _remove_pod(store: FleetStore) -> None:
    await _remove(store, f"{_pods(store)}/{SET}")


async def _remove(store: FleetStore, path: str) -> None:
    with suppress(NotFound):
        await store.api.write("DELETE", path, {"gracePeriodSeconds": 0})


def _pods(store: FleetStore) -> str:
    return f"/api/v1/namespaces/{store.namespace}/pods"
