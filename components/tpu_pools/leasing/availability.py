"""One set as a job sees it, from Kubernetes alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tpu_pools.leasing.queue import by_number, grants, promise
from tpu_pools.leasing.transitions import Ttl, observe
from tpu_pools.model.pods import Pod
from tpu_pools.model.snapshot import Mark, Node, is_ready
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.request import Request
from tpu_pools.spec.pool_set import PoolSet

_CLOSING = frozenset({Mark.RETURNING, Mark.DRAINED})


@dataclass(frozen=True)
class Availability:
    now: float
    spec: PoolSet
    leases: Mapping[str, PoolLease]
    requests: Sequence[Request]
    nodes: Mapping[str, Sequence[Node]]
    pods: Mapping[str, Sequence[Pod]]
    """By pool, for the pools that have been looked at."""

    def current(self, lease: PoolLease) -> PoolLease:
        return observe(lease, self.pods.get(lease.pool, ()), self.now, Ttl.of(self.spec))

    def ready(self) -> list[PoolLease]:
        """The leases of whole pools, up to date and in name order."""
        pools = sorted(self.leases, key=by_number)
        return [self.current(self.leases[pool]) for pool in pools if self._is_usable(pool)]

    def last_in_line(self, me: Request) -> Request:
        """A newcomer's reading of the clock may be a second behind that of those already here."""
        others = (r.since + 1e-3 for r in self._live() if r.holder != me.holder)
        return replace(me, since=max([me.since, *others]))

    def shares(self, me: Request) -> dict[str, list[PoolLease]]:
        """What each waiter may claim, with `me` among them."""
        waiters = {r.holder: r for r in self._live() if r.waiter} | {me.holder: me}
        held = (lease for lease in map(self.current, self.leases.values()) if lease.holder)
        offered = [lease for lease in self.ready() if lease.is_takeable]
        return promise(waiters.values(), offered, held, self.spec.scaling.bounds[1])

    def granted(self, me: Request) -> int:
        others = (r for r in self._live() if (r.holder, r.waiter) != (me.holder, me.waiter))
        return grants([*others, me], self.ready())[me.holder]

    def standing(self, pool: str) -> str:
        """What a pool is to a job that wants one, in a word or two."""
        lease = self.current(self.leases[pool])
        if lease.is_held:
            return "held"
        if not lease.is_open:
            return "being returned"
        if lease.shunned:
            return "drained" if lease.drained else "draining"
        return "free" if self._is_usable(pool) else "not ready"

    def _live(self) -> list[Request]:
        return [request for request in self.requests if request.is_live(self.now)]

    def _is_usable(self, pool: str) -> bool:
        lease, nodes = self.leases[pool], self.nodes.get(pool, ())
        closed = any(node.cordoned or node.marks & _CLOSING for node in nodes)
        return is_ready(lease, nodes) and (lease.is_held or not closed)
