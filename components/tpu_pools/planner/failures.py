"""Turning the failures that a snapshot shows into back-offs, and reading which are in force."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from tpu_pools.model.stored.backoff import Backoff, Notes, delete_entry, up_to, update_entry
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.views import PoolView
from tpu_pools.spec.fleet import FleetSpec


def with_failed_pools(
    notes: Notes,
    fleet: FleetSpec,
    pools: Collection[PoolView],
    gone: Iterable[PoolLease],
    now: float,
) -> Notes:
    """Count each pool that has failed since the last round. Its lease then says that it has."""
    known = [view for view in pools if view.stored and view.stored.failure]
    tries = {(view.lease.set, view.lease.entry) for view in known}
    forgiven = []
    for view in pools:
        if not (view.failure and view.newly_failed) or view.deleting:
            continue
        if view.name in notes.forgiven:
            forgiven.append(view.name)
        elif view.offer and not view.adopting:
            where = view.lease.set, view.offer.key
            notes = notes.with_failure(
                fleet, *where, view.name, view.failure, now, same_try=where in tries
            )
            tries.add(where)
    counted = {pool for backoff in notes.failures for pool in backoff.pools}
    for lease in gone:
        if lease.failure and lease.pool in counted:
            notes = notes.restarted(fleet, lease.set, lease.entry, now)
    sets = {*fleet.sets, *(view.lease.set for view in pools)}
    return replace(notes.only(sets), forgiven=tuple(forgiven))


def with_failed_calls(
    notes: Notes, fleet: FleetSpec, pools: Iterable[PoolView], now: float
) -> Notes:
    """Count the updates and deletes that GKE accepted and then could not carry out."""
    for view in pools:
        if failure := view.failed_call:
            entry = (delete_entry if view.deleting else update_entry)(view.name)
            notes = notes.with_failure(fleet, view.lease.set, entry, view.name, failure, now)
    return notes


def in_force(
    notes: Notes, fleet: FleetSpec, set_name: str, pools: Iterable[PoolView], now: float
) -> dict[str, Backoff]:
    """A set's back-offs. None runs out while the set is still trying the entries after it."""
    extended: set[str] = set()
    for view in pools:
        if view.lease.failure and (view.deleting or not view.in_use):
            extended.update(up_to(fleet, set_name, view.lease.entry))
        elif view.creating:
            extended.update(up_to(fleet, set_name, view.lease.entry)[:-1])
    return notes.in_force(set_name, now, extended)
