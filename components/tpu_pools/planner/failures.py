"""Turns the failures that a snapshot shows into back-offs, and says which are in force."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from tpu_pools.model.reasons import ShortLived, Wording
from tpu_pools.model.stored.backoff import (
    SHORT_LIFE,
    Backoff,
    Cause,
    Failure,
    Notes,
    delete_entry,
    up_to,
    update_entry,
)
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
    is_noted = notes.failures or notes.forgiven or notes.short_lived or notes.refusals
    if not (is_noted or any(view.failure for view in pools)):
        return notes
    known = [view for view in pools if view.stored and view.stored.facts.failure]
    tries = {(view.lease.set, view.lease.facts.entry) for view in known}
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
        if (lease.facts.failure or lease.facts.preempted) and lease.pool in counted:
            notes = notes.restarted(fleet, lease.set, lease.facts.entry, now)
    sets = {*fleet.sets, *(view.lease.set for view in pools)}
    return replace(notes.only(sets), forgiven=tuple(forgiven))


def with_preemptions(
    notes: Notes, fleet: FleetSpec, pools: Iterable[PoolView], now: float, words: Wording
) -> Notes:
    """Note spot pools' short lives. One says little; two in a row start the entry's back-off."""
    row = dict(notes.short_lived)
    relevant = (view for view in pools if row or view.lease.facts.preempted)
    for view in (view for view in relevant if view.ready or view.newly_preempted):
        lease, life = view.lease, (view.name, view.lease.facts.ready_at or now)
        last = row.get(key := f"{lease.set}/{lease.facts.entry}")
        if now - life[1] >= SHORT_LIFE:
            if last and (lease.facts.preempted or life[1] > last[1]):
                del row[key]
        elif lease.facts.preempted:
            row[key] = life
            if last not in (None, life):
                failure = Failure(Cause.SPOT_PREEMPTED, words(ShortLived(SHORT_LIFE)))
                notes = notes.with_failure(
                    fleet, lease.set, lease.facts.entry, view.name, failure, now
                )
    return notes if row == notes.short_lived else replace(notes, short_lived=row)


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
        if view.lease.facts.failure and (view.deleting or not view.in_use):
            extended.update(up_to(fleet, set_name, view.lease.facts.entry))
        elif view.creating or (view.is_shared and not (view.stored or view.lease).facts.ready_at):
            extended.update(up_to(fleet, set_name, view.lease.facts.entry)[:-1])
    return notes.in_force(set_name, now, extended)
