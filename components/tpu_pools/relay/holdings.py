"""What each holder has, and whether its job still has a use for it."""

from collections.abc import Sequence

from tpu_pools.leasing.holds import by_holder
from tpu_pools.model.snapshot import Snapshot, is_ready
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.spec.names import fence_id


class Holdings:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._held = by_holder(snapshot.leases.values())
        self._sets = {holder: set_name for set_name, holder in self._held}

    def set_of(self, holder: str) -> str | None:
        return self._sets.get(holder)

    def of(self, holder: str, set_name: str | None = None) -> Sequence[PoolLease]:
        return self._held.get((set_name or self._sets.get(holder, ""), holder), ())

    def is_whole(self, pool: str) -> bool:
        lease = self._snapshot.leases.get(pool)
        return lease is not None and is_ready(lease, self._snapshot.nodes_of.get(pool, ()))

    def is_useless(self, holder: str, pool: str) -> bool:
        """Whether the job's pods have left the pool, and new ones could not run there."""
        lease, nodes = self._snapshot.leases.get(pool), self._snapshot.nodes_of.get(pool, ())
        if lease is None or self._snapshot.notes.calm_since is None:
            return False  # In an outage, another slice would be no readier.
        is_closed = lease.orders.drained or lease.orders.condemned or lease.facts.failure
        is_broken = is_closed or not self.is_whole(pool) or any(it.cordoned for it in nodes)
        return bool(is_broken) and not self.has_pods(holder, pool, dying=False)

    def has_pods(self, holder: str, pool: str, *, dying: bool) -> bool:
        """Whether the holder's own pods run on the pool. A foreign pod does not prolong a hold.

        With `dying`, terminating pods count too, but not on a node that is down, where they linger.
        """
        up = [it.name for it in self._snapshot.nodes_of.get(pool, ()) if it.ready]
        pods = (it for it in self._snapshot.pods_on(pool) if it.fence == fence_id(holder))
        running = (it for it in pods if it.is_running and it.takes_a_host)
        return any(pod.is_live or (dying and pod.node in up) for pod in running)
