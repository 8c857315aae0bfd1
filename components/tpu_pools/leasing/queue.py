"""Requests for slices, and who gets which of a set's pools."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tpu_pools.leasing.shares import Ask, share
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.request import SliceRequest

_BELOW_ALL = 2**65
"""Priorities fit 64 bits."""


def by_number(pool: str) -> tuple[int, str]:
    """Sorts a set's pool names by their index."""
    return len(pool), pool


def in_line(requests: Iterable[SliceRequest]) -> list[SliceRequest]:
    """Those within their teams' guarantees, and then borrowers."""
    return sorted(requests, key=lambda it: (it.borrows, -it.priority, it.since, it.holder))


def promise(
    waiters: Iterable[SliceRequest],
    offered: Sequence[PoolLease],
    held: Iterable[PoolLease],
    largest: int,
) -> dict[str, list[PoolLease]]:
    """Hand out `offered`, best first, to waiters in line. Returns each one's share, by holder.

    A gang lies in one zone. One that does not fit yet sets aside its share of every zone that it
    could use, so smaller gangs behind it cannot starve it; its entry then holds too few pools. A
    gang above `largest`, the set's maximum, goes last, so that it holds nobody up.
    """
    by_zone: dict[str, list[PoolLease]] = defaultdict(list)
    for lease in offered:
        by_zone[lease.facts.zone].append(lease)
    holdings: dict[str | None, list[str]] = defaultdict(list)
    for lease in held:
        holdings[lease.holder].append(lease.facts.zone)

    shares: dict[str, list[PoolLease]] = {}
    for waiter in sorted(in_line(waiters), key=lambda waiter: waiter.max > largest):
        has = holdings[waiter.holder]
        needs = waiter.max - len(has)
        if needs <= 0:
            continue
        zones = has[:1] or list(by_zone)
        zones = [zone for zone in zones if len(by_zone[zone]) >= needs][:1] or zones
        shares[waiter.holder] = max((by_zone[zone][:needs] for zone in zones), key=len, default=[])
        for zone in zones:
            del by_zone[zone][:needs]
    return shares


def usage(
    requests: Iterable[SliceRequest], held: Iterable[PoolLease]
) -> tuple[dict[str, int], int]:
    """The pools that each requester is using, and how many everyone else is."""
    pools = Counter(lease.holder for lease in held)
    unleased = pools.pop(None, 0)
    used: dict[str, int] = {}
    for request in in_line(requests):
        has = used.get(request.holder, 0) + pools.pop(request.holder, 0)
        credit = request.credit(has, unleased)
        used[request.holder] = has + credit
        unleased -= credit
    return used, unleased + pools.total()


def grants(requests: Sequence[SliceRequest], ready: Sequence[PoolLease]) -> Mapping[str, int]:
    """Share a set's ready slices among its live requests, by holder.

    A pool that is wanted back counts only as far as its holder's minimum needs it, so an elastic
    job is told to shrink. An outdated one does count: a roll is no reason to restart a job.
    """
    held = [lease for lease in ready if lease.is_held]
    in_all, _ = usage(requests, held)
    used, _ = usage(
        requests, (lease for lease in held if lease.phase.outdated or lease.accepts_work)
    )
    capacity = sum(used.values()) + sum(lease.is_takeable for lease in ready)
    # A holder that is also waiting to acquire counts once, by its standing request.
    asks = {
        request.holder: Ask(
            request.holder,
            min=max(request.min, 1),
            max=request.max,
            in_use=used[request.holder],
            priority=request.priority - request.borrows * _BELOW_ALL,
            since=request.since,
            gang=True,
        )
        for request in sorted(requests, key=lambda request: not request.waiter)
    }
    shares = share(capacity, asks.values())
    return {key: max(shares[key], min(ask.min, in_all[key])) for key, ask in asks.items()}
