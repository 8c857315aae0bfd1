"""The life of node pools: how creates, updates and deletes start, end and fail."""

import itertools
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace

from tpu_sandbox.gke import failures, rules, wire
from tpu_sandbox.gke.capacity import Capacity
from tpu_sandbox.gke.failures import Cause, Failure
from tpu_sandbox.gke.labels import check_labels
from tpu_sandbox.gke.machines import family, slice_hosts
from tpu_sandbox.gke.operations import Operations, Timeline
from tpu_sandbox.gke.pool import Pool
from tpu_sandbox.gke.replies import Refusal, invalid, not_found
from tpu_sandbox.gke.settings import ClusterSettings, Timings
from tpu_sandbox.types import Json

_UPDATABLE = {"labels": "labels", "resourceLabels": "labels", "taints": "taints", "tags": "tags"}
_UPDATE_ENVELOPE = {"name", "etag", "nodeVersion", "imageType", "nodePoolId"}


class Lifecycle:
    """The cluster's state, and every change that the API can make to it."""

    def __init__(
        self, clock: Callable[[], float], timings: Timings, cluster: ClusterSettings, epoch: float
    ) -> None:
        self._clock = clock
        self._epoch = epoch
        self._initial = (timings, cluster)
        self._serials = itertools.count(1)
        self._reset()

    def _reset(self) -> None:
        timings, cluster = self._initial
        self.timings = timings
        self.cluster = replace(cluster, overrides=dict(cluster.overrides))
        self.operation_cap = 100
        self.peak_operations = 0
        self._timeline = Timeline(self._clock)
        self._operations = Operations(self._timeline, self._epoch)
        self._capacity = Capacity()
        self._policies: dict[tuple[str, str, str], Json] = {}
        self._pools: dict[str, Pool] = {}
        self._waiting: dict[str, Pool] = {}
        self._doomed: deque[Cause] = deque()
        self._spoiled: Counter[str] = Counter()
        """How many of the next operations of each type are to fail."""
        self._cluster_operation: str | None = None
        system = {
            "name": "default-pool",
            "initialNodeCount": 1,
            "locations": [cluster.locations[0]],
        }
        self._install(self._new_pool(system), "RUNNING")

    def _sync_nodes(self, pool: Pool, then: Callable[[], None] = lambda: None) -> None:
        """Called when a pool's nodes change. `then` reports the change, once it has been made."""
        then()

    def _find(self, name: str) -> Pool:
        if name not in self._pools:
            raise not_found(f'node pool "{name}" not found')
        return self._pools[name]

    def _exists(self, pool: Pool) -> bool:
        return self._pools.get(pool.name) is pool

    def _new_pool(self, body: Json) -> Pool:
        placement = body.get("placementPolicy", {})
        if "policyName" in placement and (topology := self._policy_topology(placement)):
            body = body | {"placementPolicy": {"tpuTopology": topology} | placement}
        return Pool(body, self.cluster, next(self._serials))

    def _policy_topology(self, placement: Json) -> str | None:
        key = (self.cluster.project, self.cluster.region, placement.get("policyName", ""))
        policy = self._policies.get(key, {})
        topology: str | None = policy.get("workloadPolicy", {}).get("acceleratorTopology")
        return topology

    def _install(self, pool: Pool, status: str) -> None:
        self._pools[pool.name] = pool
        pool.status = status
        pool.granted = status not in ("ERROR", "PROVISIONING")
        pool.hosts = pool.size if pool.granted else 0
        pool.show()
        self._sync_nodes(pool)

    def _admit(self, pool: Pool | None, *, exclusive: bool = True) -> None:
        """Refuse an operation that cannot start now."""
        blocker = self._cluster_operation or (pool.operation if pool else None)
        if blocker and exclusive:
            message = f"Cluster is running incompatible operation {blocker}."
            raise Refusal("FAILED_PRECONDITION", message, "CLUSTER_ALREADY_HAS_OPERATION")
        if len(self._operations.running) >= self.operation_cap:
            raise Refusal(
                "RESOURCE_EXHAUSTED",
                f'Too many operations: cluster "{self.cluster.name}" hits the concurrent '
                f"operations quota {self.operation_cap}, please try again later.",
            )

    def _start(self, kind: str, pool: Pool) -> Json:
        operation = self._operations.start(kind, self.cluster, pool.name)
        self.peak_operations = max(self.peak_operations, len(self._operations.running))
        return operation

    def _run(
        self, kind: str, pool: Pool, status: str, seconds: float, work: Callable[[], None]
    ) -> Json:
        """Start an operation that has the pool to itself, and does its work as it ends."""
        operation = self._start(kind, pool)
        pool.operation = operation["name"]
        pool.show(status)
        spoiled = failures.INTERNAL if self._spoiled[kind] else None
        self._spoiled -= Counter([kind])

        def conclude() -> None:
            if self._exists(pool):
                if not spoiled:
                    work()
                self._sync_nodes(pool, report)

        def report() -> None:
            if not self._exists(pool):
                return
            if kind == "DELETE_NODE_POOL" and not spoiled:
                self._forget(pool)
                return
            failure = pool.failure if kind == "CREATE_NODE_POOL" else spoiled
            self._operations.finish(operation["name"], failure)
            pool.operation = None
            pool.show()
            if failure and failure.waits:
                self._waiting[pool.name] = pool
                self._serve(pool)

        self._timeline.after(seconds, conclude)
        return operation

    def _create(self, body: Json | None) -> Json:
        pool = self._new_pool(wire.parse("CreateNodePoolRequest", body).get("nodePool", {}))
        rules.check_create(pool, self.cluster)
        cluster, placement = self.cluster, pool.spec.get("placementPolicy", {})
        policy = placement.get("policyName")
        if policy and (cluster.project, cluster.region, policy) not in self._policies:
            raise invalid(f'Resource policy "{policy}" not found in region "{cluster.region}".')
        if pool.name in self._pools:
            path = cluster.path.replace("/locations/", "/zones/")
            raise Refusal("ALREADY_EXISTS", f"Already exists: {path}/nodePools/{pool.name}.")
        self._admit(None)
        self._capacity.check(pool, self._pools.values())

        failure = self._misplacement(pool, placement)
        if not failure and self._doomed:
            pool.injected = True
            cause = self._doomed.popleft()
            failure = failures.caused_by(cause, pool.name, pool.zones[0], pool.size)
        failure = failure or self._capacity.shortage(pool, self._pools.values())
        pool.granted = failure is None
        self._pools[pool.name] = pool

        def provision() -> None:
            pool.failure = failure
            pool.status = failure.leaves if failure else "RUNNING"
            pool.hosts = 0 if failure else pool.size

        return self._run("CREATE_NODE_POOL", pool, "PROVISIONING", self.timings.create, provision)

    def _misplacement(self, pool: Pool, placement: Json) -> Failure | None:
        if family(pool.machine_type) == "tpu7x" and (
            "type" in placement or (pool.topology and "policyName" not in placement)
        ):
            return failures.needs_workload_policy(pool.machine_type)
        if pool.machine and (topology := self._policy_topology(placement)):
            hosts = slice_hosts(pool.machine, topology) or 0
            if pool.size not in (0, hosts):
                return failures.wrong_gang_size(pool.size, hosts)
        return None

    def _serve_waiting(self) -> None:
        for pool in list(self._waiting.values()):
            self._serve(pool)

    def _serve(self, pool: Pool) -> None:
        """Give a failed pool its nodes after all, if there is room for it now."""
        if pool.injected or self._capacity.shortage(pool, self._pools.values()):
            return
        del self._waiting[pool.name]
        pool.granted = True

        def boot() -> None:
            if self._exists(pool) and pool.json["status"] != "STOPPING":
                pool.hosts = pool.size
                self._sync_nodes(pool, report)

        def report() -> None:
            pool.status, pool.failure = "RUNNING", None
            if not pool.operation:
                pool.show()

        self._timeline.after(self.timings.create, boot)

    def _delete(self, name: str) -> Json:
        pool = self._find(name)
        self._admit(pool)
        self._waiting.pop(name, None)

        def shut_down() -> None:
            pool.hosts = 0

        return self._run("DELETE_NODE_POOL", pool, "STOPPING", self.timings.delete, shut_down)

    def _forget(self, pool: Pool) -> None:
        del self._pools[pool.name]
        self._waiting.pop(pool.name, None)
        if pool.operation:
            self._operations.finish(pool.operation)
        self._serve_waiting()

    def _update(self, name: str, body: Json | None) -> Json:
        request = wire.parse("UpdateNodePoolRequest", body)
        pool = self._find(name)
        if others := sorted(request.keys() - _UPDATABLE.keys() - _UPDATE_ENVELOPE):
            raise invalid(f"The sandbox does not emulate updates of {', '.join(others)}.")
        changes = {
            field: request[field].get(inner, {} if inner == "labels" else [])
            for field, inner in _UPDATABLE.items()
            if field in request
        }
        if not changes:
            raise invalid("Must specify a field to update.")
        check_labels(changes)
        self._admit(pool)
        if request.get("etag", pool.json["etag"]) != pool.json["etag"]:
            raise Refusal("ABORTED", f'The etag of node pool "{name}" is out of date.')

        def apply() -> None:
            before = pool.config.get("resourceLabels")
            pool.configure(changes)
            if pool.config.get("resourceLabels") != before:
                pool.generation += 1

        return self._run("UPGRADE_NODES", pool, "RECONCILING", self.timings.update, apply)

    def _set_management(self, name: str, body: Json | None) -> Json:
        management = wire.parse("SetNodePoolManagementRequest", body).get("management", {})
        pool = self._find(name)
        rules.check_management(pool, management, self.cluster)
        self._admit(pool, exclusive=False)
        operation = self._start("SET_NODE_POOL_MANAGEMENT", pool)

        def apply() -> None:
            pool.spec = pool.spec | {"management": management}
            pool.show(pool.json["status"] if pool.operation else None)
            self._operations.finish(operation["name"])

        self._timeline.after(self.timings.update, apply)
        return operation
