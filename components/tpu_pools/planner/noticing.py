"""Keeping the fleet's notes up to date with its pools, and reading what they forbid."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from tpu_pools.model.stored.backoff import Note, Notes, delete_entry, up_to, update_entry
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.planner.budgets import Budget
from tpu_pools.planner.members import Member
from tpu_pools.planner.plan import Create, Step
from tpu_pools.spec.fleet import FleetSpec


def with_failures(
    notes: Notes,
    fleet: FleetSpec,
    members: Collection[Member],
    gone: Iterable[PoolLease],
    now: float,
) -> Notes:
    """Note each pool that has failed since the last round. Its lease then says that it is noted."""
    known = [member for member in members if member.stored and member.stored.failure]
    tries = {(member.lease.set, member.lease.entry) for member in known}
    forgiven = []
    for member in members:
        if not member.failure or member.doomed or (member.stored and member.stored.failure):
            continue
        if member.name in notes.forgiven:
            forgiven.append(member.name)
        elif member.offer and not member.adopting:
            where = member.lease.set, member.offer.key
            notes = notes.noted(
                fleet, *where, member.name, member.failure, now, same_try=where in tries
            )
            tries.add(where)
    noted = {pool for note in notes.failures for pool in note.pools}
    for lease in gone:
        if lease.failure and lease.pool in noted:
            notes = notes.rearmed(fleet, lease.set, lease.entry, now)
    sets = {*fleet.sets, *(member.lease.set for member in members)}
    return replace(notes.only(sets), forgiven=tuple(forgiven))


def with_failed_calls(
    notes: Notes, fleet: FleetSpec, members: Iterable[Member], now: float
) -> Notes:
    """Note the updates and deletes that GKE accepted and then could not carry out."""
    for member in members:
        if failure := member.failed_call:
            entry = (delete_entry if member.doomed else update_entry)(member.name)
            notes = notes.noted(fleet, member.lease.set, entry, member.name, failure, now)
    return notes


def with_others_use(notes: Notes, budgets: Mapping[str, Budget], steps: Iterable[Step]) -> Notes:
    drawn = {step.lease.budget for step in steps if isinstance(step.call, Create) and step.lease}
    others = {key: chips for key, chips in notes.others.items() if key in budgets}
    others |= {key: budgets[key].others or 0 for key in drawn if key}
    return replace(notes, others={key: chips for key, chips in others.items() if chips})


def in_the_way(
    notes: Notes, fleet: FleetSpec, set_name: str, members: Iterable[Member], now: float
) -> dict[str, Note]:
    """A set's notes in force. A back-off does not run out while the set works down its list."""
    pinned: set[str] = set()
    for member in members:
        if member.lease.failure and (member.doomed or not member.in_use):
            pinned.update(up_to(fleet, set_name, member.lease.entry))
        elif member.creating:
            pinned.update(up_to(fleet, set_name, member.lease.entry)[:-1])
    return notes.in_force(set_name, now, pinned)
