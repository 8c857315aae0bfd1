"""Shared pools, whose slices are the VMs of their instance groups.

A VM is created and deleted by name, as GKE's autoscaler does it. `setSize` would pick at random.
"""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from urllib.parse import urlencode

from tpu_pools.errors import CloudError, Unavailable
from tpu_pools.gke.api import Gke
from tpu_pools.gke.errors import NoAnswer, NotFound, Refused, failure_of
from tpu_pools.gke.reading import Json
from tpu_pools.gke.wire import Request
from tpu_pools.model.snapshot import Pool, zone_of
from tpu_pools.model.stored.backoff import Failure
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.spec.live import read_shape, single_node_body

_STATUSES = {
    "CREATING": "PROVISIONING",
    "CREATING_WITHOUT_RETRIES": "PROVISIONING",
    "RECREATING": "RECONCILING",
    "RESTARTING": "RECONCILING",
    "DELETING": "STOPPING",
    "ABANDONING": "STOPPING",
}
"""A slice's status by its VM's `currentAction`. Under any other it counts as running."""
_IF_IT_FAILS = {"PROVISIONING": "ERROR", "RECONCILING": "RUNNING"}
"""The status once an attempt has failed. A repair that finds no host is not waited for."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


async def slices_of(gke: Gke, pool: Pool) -> list[Pool]:
    """Read a shared pool's slices. Only a pool that is not running may lack its group."""
    found: list[Pool] = []
    for group in pool.groups:
        path, query = f"{group}/listManagedInstances", ""
        while True:
            try:
                page = await gke.read(path + query, f"list {pool.name}'s VMs", "compute/v1", "POST")
            except NotFound as error:
                if pool.running:
                    raise Unavailable(str(error)) from None
                break
            found += (_slice(pool, group, it) for it in page.get("managedInstances", ()))
            if not (token := page.get("nextPageToken")):
                break
            query = f"?{urlencode({'pageToken': token})}"
    return found


def as_leases_show(pool: Pool, leases: Iterable[PoolLease]) -> list[Pool]:
    """A shared pool's slices as their Leases record them, for when its groups cannot be read."""
    groups = {group.rpartition("/")[2]: group for group in pool.groups}
    return [
        _slice(pool, groups[it.facts.incarnation], {"instance": it.pool})
        for it in leases
        if it.parent == pool.name and it.facts.incarnation in groups
    ]


def shared(pool: Pool, slices: Sequence[Pool], unread: str | None = None) -> dict[str, Pool]:
    """The pool and its slices, by name."""
    live = replace(pool.live, shape=read_shape(single_node_body(pool.body)))
    found = (replace(pool, live=live, slices=len(slices)), *slices)
    return {it.name: replace(it, unread=unread) if unread else it for it in found}


async def create(gke: Gke, group: str, names: Sequence[str], deadline: float) -> None:
    body = {"instances": [{"name": name} for name in names]}
    await _change(gke, group, "createInstances", body, deadline)


async def delete(gke: Gke, group: str, names: Sequence[str], deadline: float) -> None:
    """Delete VMs by name. One that has gone is skipped, so the call can be repeated."""
    paths = [f"zones/{zone_of(group)}/instances/{name}" for name in names]
    body = {"instances": paths, "skipInstancesOnValidationError": True}
    await _change(gke, group, "deleteInstances", body, deadline)


def _slice(pool: Pool, group: str, instance: Json) -> Pool:
    """A VM as a pool of one node. A group retries a failed VM for ever, so that is not busy."""
    name, zone = instance["instance"].rpartition("/")[2], zone_of(group)
    status = _STATUSES.get(instance.get("currentAction", ""), "RUNNING")
    status = "STOPPING" if pool.status == "STOPPING" else status
    failure = _failure(instance.get("lastAttempt", {}).get("errors", {}))
    status = _IF_IT_FAILS.get(status, status) if failure else status
    own = {"name": name, "status": status, "instanceGroupUrls": [group], "locations": [zone]}
    body = single_node_body(pool.body) | own
    return Pool(
        name,
        status,
        body,
        replace(pool.live, shape=read_shape(body), zones=(zone,)),
        busy=status in ("PROVISIONING", "STOPPING"),
        failure=failure if status == "ERROR" else None,
        parent=pool.name,
    )


async def _change(gke: Gke, group: str, method: str, body: Json, deadline: float) -> None:
    """Call an instance group and wait for the operation. Only then does a list show the change."""
    request = Request("POST", f"{group}/{method}", body, "compute/v1")
    try:
        operation = (await gke.wire.write(request, deadline)).checked(f"call {method} on {group}")
    except NotFound as error:
        raise Unavailable(str(error)) from None
    operations = f"{group.rpartition('/instanceGroupManagers/')[0]}/operations"
    pause = _FIRST_PAUSE
    try:
        async with asyncio.timeout_at(deadline):
            while operation.get("status") != "DONE":
                await asyncio.sleep(pause)
                path, pause = f"{operations}/{operation['name']}", min(2 * pause, _LONGEST_PAUSE)
                operation = await gke.read(path, f"follow {method}", "compute/v1")
    except (CloudError, TimeoutError) as error:
        raise NoAnswer(str(error) or f"{method} on {group} has not ended yet") from None
    if failure := _failure(operation.get("error", {})):
        # "Already exists" means that an earlier, unanswered call has landed after all.
        is_repeat = "already exists" in failure.message
        raise Unavailable(failure.message) if is_repeat else Refused(failure)


def _failure(errors: Mapping[str, Sequence[Json]]) -> Failure | None:
    found = errors.get("errors", ())
    texts, codes = ([it.get(key, "") for it in found] for key in ("message", "code"))
    return failure_of(texts, codes) if found else None
