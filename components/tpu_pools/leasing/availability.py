"""Which of a set's pools are on offer, and who in its line would get them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tpu_pools.leasing.queue import by_number, grants, in_line, promise
from tpu_pools.model.quotas import Quotas
from tpu_pools.model.snapshot import FleetTaint, Node, is_ready
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.request import SliceRequest
from tpu_pools.spec.pool_set import PoolSet

_KEEPING_OFF = frozenset({FleetTaint.RETURNING, FleetTaint.DRAINED})


def is_on_offer(lease: PoolLease, nodes: Iterable[Node]) -> bool:
    """Whether the next job may have the pool, as soon as it is ready."""
    return lease.is_takeable and not any(node.cordoned for node in nodes)


@dataclass(frozen=True)
class Availability:
    """One set, from Kubernetes alone. What all its waiters share is worked out once."""

    now: float
    spec: PoolSet
    leases: Mapping[str, PoolLease]
    """Up to date with the time and the pods."""
    requests: Sequence[SliceRequest]
    """Those that their teams' caps admit."""
    nodes: Mapping[str, Sequence[Node]]
    quotas: Quotas | None = None

    @cached_property
    def bounds(self) -> tuple[int, int]:
        return self.spec.scaling.at(self.now).bounds

    def is_ready(self, pool: str) -> bool:
        """A pool that a round has yet to untaint would keep a new holder's pods off."""
        lease, nodes = self.leases[pool], self.nodes.get(pool, ())
        tainted = any(node.taints & _KEEPING_OFF for node in nodes)
        return is_ready(lease, nodes) and (lease.is_held or not tainted)

    def can_take(self, lease: PoolLease) -> bool:
        return is_on_offer(lease, self.nodes.get(lease.pool, ()))

    @cached_property
    def offered(self) -> list[PoolLease]:
        """The ready pools that the next job may take, in name order."""
        takeable = (pool for pool, lease in self.leases.items() if self.can_take(lease))
        return [self.leases[it] for it in sorted(filter(self.is_ready, takeable), key=by_number)]

    @cached_property
    def free_by_zone(self) -> Counter[str]:
        return Counter(lease.facts.zone for lease in self.offered)

    @cached_property
    def holdings(self) -> Counter[str | None]:
        return Counter(lease.holder for lease in self.leases.values())

    @cached_property
    def places(self) -> dict[str, int]:
        """Each waiter's place in line, from 0. One that is too large for the set has none."""
        waiters = (it for it in self.requests if it.waiter and it.max <= self.bounds[1])
        return {waiter.holder: place for place, waiter in enumerate(in_line(waiters))}

    @cached_property
    def shares(self) -> dict[str, list[PoolLease]]:
        """What each waiter gets, or has set aside."""
        waiters = (request for request in self.requests if request.waiter)
        held = (lease for lease in self.leases.values() if lease.holder)
        return promise(waiters, self.offered, held, self.bounds[1]) if self.offered else {}

    def serves(self, waiter: SliceRequest) -> bool:
        return self.holdings[waiter.holder] + len(self.shares.get(waiter.holder, ())) >= waiter.max

    @cached_property
    def granted(self) -> Mapping[str, int]:
        """What each request could have now, by holder."""
        held = (it for it in self.leases.values() if it.is_held and self.is_ready(it.pool))
        return grants(self.requests, [*held, *self.offered])

    @cached_property
    def standing(self) -> tuple[tuple[str, int], ...]:
        """The pools, counted by what they are to a job."""
        return tuple(Counter(map(self._state, sorted(self.leases))).items())

    def _state(self, pool: str) -> str:
        lease = self.leases[pool]
        if lease.is_held:
            return "held"
        if not lease.is_open:
            return "being returned"
        if not lease.accepts_work:
            return "drained" if lease.orders.drained else "draining"
        return "free" if self.is_ready(pool) and self.can_take(lease) else "not ready"
