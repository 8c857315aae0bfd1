"""An operator's orders, which change leases and waits that are somebody else's."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tpu_pools.client import arguments
from tpu_pools.client.run import ClientRun
from tpu_pools.errors import FleetError, PermissionDenied, SpecError
from tpu_pools.kube.store import FleetStore
from tpu_pools.leasing import transitions
from tpu_pools.model.reasons import Frozen, WaitEnded
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.base import TICK
from tpu_pools.model.stored.freeze import Write, against
from tpu_pools.model.stored.journal import RELEASED
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.planner.disruption import guard
from tpu_pools.report.outcome import refused_by
from tpu_pools.report.reasons import words
from tpu_pools.spec.names import by_number
from tpu_pools.spec.values import show

log = logging.getLogger("tpu_pools")


async def release(run: ClientRun, set_name: str, holder: str, reason: str | None) -> list[str]:
    """End a holder's lease, and return its pools. The job role can end only its own."""
    store, ttl = run.store, transitions.Ttl.of(run.record.last_spec(set_name))
    actor, found = await store.caller.actor(), await store.leases(set_name)

    def ended(lease: PoolLease) -> PoolLease | None:
        if holder not in (lease.holder, lease.expired_holder) or not lease.is_open:
            return None
        return transitions.end(lease, RELEASED, now := store.clock.now(), now, ttl, reason)

    def given_up(ask: AskLease) -> AskLease:
        serial = max(store.clock.now(), ask.serial + TICK)
        return replace(ask, serial=serial, has=(), done=True, actor=actor)

    asks = [it for it in found.asks if it.serial and it.key == (set_name, holder, True)]
    asks = [ask for ask in asks if ask.kept or not ask.cancelled]  # A waiter has to read why.
    # The pools come first: the holder could undo a change to its ask.
    with suppress(*[PermissionDenied] if asks else ()):
        for lease in found.pools.values():
            await store.change(lease, ended)
    for ask in asks:
        await store.change(ask, given_up)
    with suppress(PermissionDenied):  # Then an autoscaler lifts the fences.
        await run.provisioner.granting.reconcile()
    return sorted((p for p, it in found.pools.items() if it.holder == holder), key=by_number)


async def cancel(run: ClientRun, set_name: str, holder: str) -> bool:
    """End a holder's wait and its request, and return whether it had either."""
    arguments.known_set(set_name, run.record)
    store = run.store

    async def attempt() -> bool:
        why = words(WaitEnded(await store.caller.name()))

        def ended(ask: AskLease) -> AskLease | None:
            return replace(ask, cancelled=why) if ask.wants(store.clock.now()) else None

        own = [it for it in (await store.leases(set_name)).asks if it.holder == holder]
        return any([await store.change(ask, ended) for ask in own])

    return await run.patiently(attempt)


async def mark(run: ClientRun, name: str, kind: str, reason: str | None, **orders: bool) -> None:
    """Put orders on a pool's Lease. If they are new, the history gets an event of this `kind`."""
    found = await _leases(run.store, name)
    changed = [await _change(run.store, it, lambda it: it.having(**orders)) for it in found]
    for old, new in zip(found, changed, strict=True):
        if new.orders != old.orders:
            await run.provisioner.note(kind, new.set, reason, new)


async def evict(run: ClientRun, name: str, reason: str | None) -> None:
    """Order a pool's delete, whatever runs on it."""
    store = run.store
    found = await _leases(store, name)
    freezes = (await store.writer()).frozen(store.clock.now())
    if freeze := against(freezes, found[0].set, Write.DELETES):
        raise FleetError(refused_by(Frozen(freeze)))
    if (pool := await run.provisioner.cloud.gke.pool(found[0].node_pool)) is None:
        raise _no_pool(store, name)

    def forced(lease: PoolLease) -> PoolLease:
        if lease.is_shared:  # It goes once its slices have.
            return lease.having(condemned=True)
        if lease.is_held:
            log.warning("%s: forced, evicting %s", lease.pool, words(lease.user))
        incarnation = lease.facts.incarnation if lease.parent else pool.incarnation
        return guard.force_replacement(lease, incarnation, words, store.clock.now(), reason)

    for lease in found:
        await _change(store, lease, forced)


async def _leases(store: FleetStore, name: str) -> list[PoolLease]:
    """The Lease of a pool, and for a shared pool those of its slices too."""
    leases = (await store.leases()).pools
    found = [it for it in leases.values() if name in (it.pool, it.parent)]
    if not found:
        raise _no_pool(store, name)
    if lease := next((it for it in found if it.is_unreadable), None):
        raise FleetError(lease.damage or f"{lease.pool} has {words(lease.user)}; upgrade tpu-pools")
    return found


async def _change(
    store: FleetStore, lease: PoolLease, edit: Callable[[PoolLease], PoolLease]
) -> PoolLease:
    if (changed := await store.change(lease, edit)) is None:
        raise _no_pool(store, lease.pool)
    return changed


def _no_pool(store: FleetStore, pool: str) -> SpecError:
    fix = "`tpu-pools status --json` lists its pools"
    return SpecError.at("pool", f"fleet {store.fleet} has no pool {show(pool)}; {fix}")
