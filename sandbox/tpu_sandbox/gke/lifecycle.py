"""How node pools come and go: creates, the wait for capacity, and deletes."""

from collections import deque
from collections.abc import Sequence
from functools import partial

from tpu_sandbox.gke import failures, rules, wire
from tpu_sandbox.gke.failures import Cause, Failure
from tpu_sandbox.gke.machines import family, slice_hosts
from tpu_sandbox.gke.pool import Instance, Pool
from tpu_sandbox.gke.replies import Refusal
from tpu_sandbox.gke.runner import Runner
from tpu_sandbox.gke.state import State
from tpu_sandbox.types import Json


class Lifecycle:
    def __init__(self, state: State, runner: Runner) -> None:
        self._state = state
        self._runner = runner
        self.waiting: dict[str, Pool] = {}
        """Failed pools whose nodes GKE keeps asking for."""
        self.to_fail: deque[Cause] = deque()
        """Why each of the next creates is to fail."""
        self.to_hang = 0
        """How many of the next creates are to hang."""

    def create(self, body: Json | None, api: str) -> Json:
        state, cluster = self._state, self._state.cluster
        pool = state.new_pool(wire.parse_create(body, api))
        rules.check_create(pool, cluster, state.settings.quirks)
        placement = pool.spec.get("placementPolicy", {})
        state.policies.check(cluster, placement)
        if pool.name in state.pools:
            path = cluster.path.replace("/locations/", "/zones/")
            raise Refusal("ALREADY_EXISTS", f"Already exists: {path}/nodePools/{pool.name}.")
        self._runner.admit(None)
        state.capacity.check(pool, state.slices().values())

        if pool.is_divisible and not pool.size:
            pool.instances = {}
        failure = self._misplacement(pool, placement) or self.take_capacity(pool)
        state.pools[pool.name] = pool

        def provision() -> Failure | None:
            pool.failure = failure
            pool.status = failure.leaves if failure else "RUNNING"
            state.boot(pool, 0 if failure else pool.size)
            return failure

        seconds = None if self.hangs() else state.timings.create
        then = partial(self.keep_asking, pool)
        return self._runner.run("CREATE_NODE_POOL", pool, "PROVISIONING", seconds, provision, then)

    def take_capacity(self, pool: Pool) -> Failure | None:
        """Give the pool its capacity, or return how its create fails. An empty pool needs none."""
        is_empty, failure = pool.instances is not None, None
        if self.to_fail and (not is_empty or self.to_fail[0] == "internal"):
            pool.injected = True
            cause = self.to_fail.popleft()
            failure = failures.caused_by(cause, pool.name, pool.zones[0], pool.size)
        elif not is_empty:
            failure = self._state.capacity.shortage(pool, self._state.slices().values())
        pool.granted = failure is None
        return failure

    def hangs(self) -> bool:
        """Whether this create is one of those ordered to hang."""
        hangs, self.to_hang = self.to_hang > 0, max(0, self.to_hang - 1)
        return hangs

    def keep_asking(self, pool: Pool, failure: Failure | None) -> None:
        """Queue a failed pool for capacity, if its kind of failure is one that GKE retries."""
        if failure and failure.waits:
            self.waiting[pool.name] = pool
            self._serve(pool)

    def delete(self, name: str) -> Json:
        pool = self._state.find(name)
        self._runner.admit(pool)
        self.waiting.pop(name, None)

        def forget(failure: Failure | None) -> None:
            if not failure:
                self._forget(pool)

        seconds, shut_down = self._state.timings.delete, partial(self._shut_down, pool)
        return self._runner.run("DELETE_NODE_POOL", pool, "STOPPING", seconds, shut_down, forget)

    def install(self, pool: Pool, status: str) -> None:
        """Make a pool exist at once, with no operation."""
        self._state.pools[pool.name] = pool
        pool.status = status
        pool.granted = status not in ("ERROR", "PROVISIONING")
        pool.hosts = pool.size if pool.granted else 0
        pool.show()
        self._state.sync_nodes(pool)

    def remove(self, pool: Pool) -> None:
        """Make a pool vanish at once."""
        self._shut_down(pool)
        self._forget(pool)
        self._state.sync_nodes(pool)

    def remove_instances(self, going: Sequence[Instance]) -> None:
        """Make VMs of one pool vanish at once."""
        for each in (going := list(filter(self._state.exists, going))):
            self._drop(each)
        if going:
            self._state.sync_nodes(going[0])
            self.serve_waiting()

    def _drop(self, instance: Instance) -> None:
        del (instance.node_pool.instances or {})[instance.name]
        self.waiting = {name: it for name, it in self.waiting.items() if it is not instance}
        if instance.operation:
            self._state.operations.finish(instance.operation)

    def _shut_down(self, pool: Pool) -> None:
        pool.hosts = 0
        for each in list((pool.instances or {}).values()):
            self._drop(each)

    def serve_waiting(self) -> None:
        for pool in list(self.waiting.values()):
            self._serve(pool)

    def _serve(self, pool: Pool) -> None:
        """Give a failed pool its nodes after all, if there is room for it now."""
        if pool.injected or self._state.capacity.shortage(pool, self._state.slices().values()):
            return
        self.waiting = {name: it for name, it in self.waiting.items() if it is not pool}
        pool.granted = True

        def boot() -> None:
            if self._state.exists(pool) and pool.json["status"] != "STOPPING":
                self._state.boot(pool, pool.size)
                self._state.sync_nodes(pool, report)

        def report() -> None:
            if pool.status == "STOPPING":
                return
            if pool.status == "ERROR" and self._state.settings.quirks.error_outlasts_stockout:
                return
            pool.status, pool.failure = "RUNNING", None
            if not pool.operation:
                pool.show()
                pool.node_pool.json = dict(pool.node_pool.json)

        self._state.timeline.after(self._state.timings.create, boot)

    def _misplacement(self, pool: Pool, placement: Json) -> Failure | None:
        if family(pool.machine_type) == "tpu7x" and (
            "type" in placement or (pool.topology and "policyName" not in placement)
        ):
            return failures.needs_workload_policy(pool.machine_type)
        if pool.machine and (
            topology := self._state.policies.topology(self._state.cluster, placement)
        ):
            hosts = slice_hosts(pool.machine, topology) or 0
            if pool.size not in (0, hosts):
                return failures.wrong_gang_size(pool.size, hosts)
        return None

    def _forget(self, pool: Pool) -> None:
        del self._state.pools[pool.name]
        self.waiting.pop(pool.name, None)
        if pool.operation:
            self._state.operations.finish(pool.operation)
        self.serve_waiting()
