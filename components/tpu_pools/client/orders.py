"""An operator's orders, which change leases and waits that are somebody else's."""

import logging
from collections.abc import Callable
from dataclasses import replace

from tpu_pools.errors import FleetError, SpecError
from tpu_pools.kube.store import FleetStore
from tpu_pools.leasing import transitions
from tpu_pools.leasing.queue import by_number
from tpu_pools.model.reasons import Frozen, WaitEnded
from tpu_pools.model.stored.freeze import Write, against
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.planner.disruption import guard
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.report.outcome import refused_by
from tpu_pools.report.reasons import words
from tpu_pools.spec.values import show

log = logging.getLogger("tpu_pools")


async def release(
    store: FleetStore, set_name: str, holder: str, ttl: transitions.Ttl, reason: str | None
) -> list[str]:
    """Returns the pools that the holder had."""

    def released(lease: PoolLease) -> PoolLease | None:
        return transitions.release(lease, holder, store.clock.now(), ttl)

    found = (await store.leases(set_name)).pools
    ended = [
        p for p in sorted(found, key=by_number) if await store.change(found[p], released, reason)
    ]
    return [pool for pool in ended if found[pool].holder == holder]


async def end_wait(store: FleetStore, set_name: str, holder: str) -> bool:
    """False if the holder was not waiting."""
    found = (await store.leases(set_name, holder)).requests
    waiters = [it for it in found if it.waiter and it.is_live(store.clock.now())]
    for waiter in waiters:
        why = words(WaitEnded(await store.caller.name()))
        await store.save(replace(waiter, cancelled=why))
    return bool(waiters)


async def drain(store: FleetStore, pool: str, reason: str | None, *, drained: bool) -> None:
    await _mark(store, await _lease(store, pool), lambda it: replace(it, drained=drained), reason)


async def condemn(store: FleetStore, pool: str, reason: str | None) -> None:
    await _mark(store, await _lease(store, pool), lambda it: replace(it, condemned=True), reason)


async def evict(cloud: Cloud, name: str, reason: str | None) -> None:
    """Order a pool's delete, whatever runs on it."""
    store = await cloud.store()
    found = await _lease(store, name)
    freezes = (await store.writer()).frozen(store.clock.now())
    if freeze := against(freezes, found.set, Write.DELETES):
        raise FleetError(refused_by(Frozen(freeze)))
    if (pool := await cloud.gke.pool(name)) is None:
        raise _no_pool(store, name)

    def forced(lease: PoolLease) -> PoolLease:
        if lease.is_held:
            log.warning("%s: forced, evicting %s", lease.pool, words(lease.user))
        return guard.force_replacement(lease, pool.incarnation, words)

    await _mark(store, found, forced, reason)


async def _lease(store: FleetStore, pool: str) -> PoolLease:
    if (lease := (await store.leases()).pools.get(pool)) is None:
        raise _no_pool(store, pool)
    if lease.is_unreadable:
        raise FleetError(lease.damage or f"{pool} has {words(lease.user)}; upgrade tpu-pools")
    return lease


async def _mark(
    store: FleetStore, lease: PoolLease, edit: Callable[[PoolLease], PoolLease], reason: str | None
) -> None:
    if await store.change(lease, edit, reason) is None:
        raise _no_pool(store, lease.pool)


def _no_pool(store: FleetStore, pool: str) -> SpecError:
    fix = "`tpu-pools status --json` lists its pools"
    return SpecError.at("pool", f"fleet {store.fleet} has no pool {show(pool)}; {fix}")
