"""Which of a set's pools its waiters can count on, those still being created included."""

from collections.abc import Sequence
from dataclasses import dataclass

from tpu_pools.leasing.queue import by_number, promise
from tpu_pools.model.stored.request import Request
from tpu_pools.planner.members import Member


@dataclass(frozen=True)
class Promises:
    waiters: dict[str, Request]
    """By pool."""
    stranded: int = 0
    """Pools that look like supply, but lie in another zone than the gang that is short."""


def promises(members: Sequence[Member], requests: Sequence[Request], largest: int) -> Promises:
    waiters = {request.holder: request for request in requests if request.waiter}
    if not waiters:
        return Promises({})
    offered = sorted(
        filter(_is_on_offer, members), key=lambda member: (not member.ready, by_number(member.name))
    )
    held = [member.lease for member in members if member.lease.holder]
    shares = promise(waiters.values(), [member.lease for member in offered], held, largest)
    by_pool = {lease.pool: waiters[holder] for holder, own in shares.items() for lease in own}

    # A holder that wants more is tied to its zone, so more pools elsewhere would not help it.
    free_to_move = shares.keys() - {lease.holder for lease in held}
    short = any(len(shares[holder]) < waiters[holder].max <= largest for holder in free_to_move)
    return Promises(by_pool, len(offered) - len(by_pool) if short else 0)


def _is_on_offer(member: Member) -> bool:
    open_to_jobs = member.lease.is_takeable and not (member.returning or member.closed)
    return open_to_jobs and (member.ready or member.creating)
