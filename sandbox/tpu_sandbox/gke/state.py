"""What exists in the cloud. The parts of the model share it, and it decides nothing."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

from tpu_sandbox.gke.capacity import Capacity
from tpu_sandbox.gke.operations import Operations, Timeline
from tpu_sandbox.gke.policies import WorkloadPolicies
from tpu_sandbox.gke.pool import Pool, StartupStep
from tpu_sandbox.gke.replies import not_found
from tpu_sandbox.gke.settings import ClusterSettings, Settings, Timings
from tpu_sandbox.types import Json

_SUPPORT = 365 * 24 * 3600


class SyncNodes(Protocol):
    def __call__(self, pool: Pool, then: Callable[[], None] = ...) -> None:
        """Called when a pool's nodes change. `then` reports the change, once it has been made."""


class State:
    def __init__(
        self,
        settings: Settings,
        timeline: Timeline,
        epoch: float,
        serials: Iterator[int],
        sync_nodes: SyncNodes,
    ) -> None:
        self.settings = settings
        self.timeline = timeline
        self.serials = serials
        self._sync_nodes = sync_nodes
        self.operations = Operations(timeline, epoch)
        self.capacity = Capacity()
        self.policies = WorkloadPolicies(serials)
        self.pools: dict[str, Pool] = {}
        self.cluster_exists = True

    @property
    def cluster(self) -> ClusterSettings:
        return self.settings.cluster

    @property
    def timings(self) -> Timings:
        return self.settings.timings

    def find(self, name: str) -> Pool:
        if name not in self.pools:
            raise not_found(f'node pool "{name}" not found')
        return self.pools[name]

    def exists(self, pool: Pool) -> bool:
        """Whether this very pool does, rather than a later one of its name."""
        parent = pool.node_pool
        is_member = pool is parent or (parent.instances or {}).get(pool.name) is pool
        return self.pools.get(parent.name) is parent and is_member

    def slices(self) -> dict[str, Pool]:
        """What takes stock: each pool, or else each of its VMs."""
        found: dict[str, Pool] = {}
        for name, pool in self.pools.items():
            found |= {name: pool} if pool.instances is None else pool.instances
        return found

    def sync_nodes(self, pool: Pool, then: Callable[[], None] = lambda: None) -> None:
        if (parent := pool.node_pool).instances is not None:
            # A simulation learns that nodes have changed from the identity of the pool's JSON.
            parent.json = dict(parent.json)
        self._sync_nodes(parent, then)

    def boot(self, pool: Pool, hosts: int) -> None:
        """Give a pool new nodes, which may be Ready for a while before they can take pods."""
        delays: dict[StartupStep, float] = {
            "chips": self.timings.chips,
            "taint": self.timings.startup_taint,
        }
        pool.hosts = hosts
        starting = pool.starting = {step for step, delay in delays.items() if delay and hosts}

        def finish(step: StartupStep) -> None:
            starting.remove(step)
            if self.exists(pool):
                pool.json = dict(pool.json)
                self.sync_nodes(pool)

        for step in sorted(starting):
            self.timeline.after(delays[step], partial(finish, step))

    def new_pool(self, body: Json, serial: int = 0) -> Pool:
        """A pool that does not exist yet. A workload policy gives it its topology."""
        placement = body.get("placementPolicy", {})
        if topology := self.policies.topology(self.cluster, placement):
            body = body | {"placementPolicy": {"tpuTopology": topology} | placement}
        return Pool(self.with_exclusion_dates(body), self.cluster, serial or next(self.serials))

    def with_exclusion_dates(self, fields: Json) -> Json:
        """GKE says when a maintenance exclusion began, and when support ends."""
        if fields.get("maintenancePolicy", {}).get("exclusionUntilEndOfSupport", {}).get("enabled"):
            timestamp = self.operations.timestamp
            dated = {"enabled": True, "startTime": timestamp(), "endTime": timestamp(_SUPPORT)}
            return fields | {"maintenancePolicy": {"exclusionUntilEndOfSupport": dated}}
        return fields
