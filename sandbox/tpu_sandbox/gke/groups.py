"""The instance groups behind single-host pools, whose VMs come and go one at a time."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import partial

from tpu_sandbox.gke import failures
from tpu_sandbox.gke.failures import Failure
from tpu_sandbox.gke.lifecycle import Lifecycle
from tpu_sandbox.gke.pool import COMPUTE, Instance, Pool
from tpu_sandbox.gke.replies import Refusal, invalid
from tpu_sandbox.gke.runner import Runner
from tpu_sandbox.gke.state import State
from tpu_sandbox.types import Json

_MOST_A_CALL = 1000
_ACTIONS = {"RUNNING": "NONE", "RECONCILING": "RECREATING", "STOPPING": "DELETING"}
_CODES = {"GCE_STOCKOUT": "ZONE_RESOURCE_POOL_EXHAUSTED", "GCE_QUOTA_EXCEEDED": "QUOTA_EXCEEDED"}


class Groups:
    def __init__(self, state: State, lifecycle: Lifecycle, runner: Runner) -> None:
        self._state, self._lifecycle, self._runner = state, lifecycle, runner
        self.operations: dict[str, Json] = {}

    def listed(self, pool: Pool, zone: str) -> list[Json]:
        if pool.size > 1:
            self.split(pool)
        if pool.instances is None:
            names = (pool.node_name(i) for i in range(pool.hosts) if pool.zone_of(i) == zone)
            return [self._described(name, zone, "RUNNING") for name in names]
        own = (it for it in pool.instances.values() if it.zones == [zone])
        return [
            self._described(it.name, zone, it.json["status"], it.failure, is_up=bool(it.hosts))
            for it in own
        ]

    def errors(self, pool: Pool, zone: str) -> list[Json]:
        return [
            {"error": error, "instanceActionDetails": {"action": "CREATING", "instance": url}}
            for it in self.listed(pool, zone)
            for error in it.get("lastAttempt", {}).get("errors", {}).get("errors", ())
            if (url := it["instance"])
        ]

    def create(self, pool: Pool, zone: str, body: Json) -> Json:
        names = [it.get("name", "") for it in body.get("instances", ())]
        self._check(pool, names)
        if bad := [it for it in names if not re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", it)]:
            raise invalid(f"Invalid value for field 'resource.instances.name': '{bad[0]}'.")

        def register() -> Failure | None:
            if taken := [name for name in names if name in self._state.slices()]:
                return Failure("ALREADY_EXISTS", f"The resource '{taken[0]}' already exists")
            self.start(pool, zone, names)
            return None

        return self._operation("createInstances", pool, zone, register)

    def delete(self, pool: Pool, zone: str, body: Json) -> Json:
        names = [url.rpartition(f"zones/{zone}/instances/")[2] for url in body.get("instances", ())]
        own = self._check(pool, names)
        outsiders = [it for it in names if it not in own or own[it].zones != [zone]]
        if outsiders and not body.get("skipInstancesOnValidationError"):
            raise invalid(f"Instance '{outsiders[0]}' is not a member of the group.")

        def schedule() -> Failure | None:
            if failure := self._runner.ordered_failure("DELETE_NODE_POOL"):
                return failure
            self.stop(pool, [it for it in names if it not in outsiders])
            return None

        return self._operation("deleteInstances", pool, zone, schedule)

    def start(self, pool: Pool, zone: str, names: Sequence[str]) -> None:
        state, own, together = self._state, self.split(pool), []
        assert own is not None
        for name in names:
            new = own[name] = Instance(pool, name, zone, state.cluster, next(state.serials))
            failure = self._lifecycle.take_capacity(new)
            new.show()
            if self._lifecycle.hangs():
                self._runner.hang(partial(self._boot, pool, [(new, failure)]))
            else:
                together.append((new, failure))
        state.timeline.after(state.timings.create, partial(self._boot, pool, together))
        state.sync_nodes(pool)

    def stop(self, pool: Pool, names: Collection[str]) -> None:
        """Start to delete VMs, without draining them."""
        state = self._state
        going = [it for it in (self.split(pool) or {}).values() if it.name in names]
        for each in going:
            self._lifecycle.waiting.pop(each.name, None)
            each.status = "STOPPING"
            each.show()
        state.timeline.after(state.timings.delete, partial(self._lifecycle.remove_instances, going))
        state.sync_nodes(pool)

    def resize(self, pool: Pool, nodes: int, busy: Collection[str] = ()) -> None:
        """Add nodes with generated names, or remove the oldest that are not `busy`."""
        own = [it for it in (self.split(pool) or {}).values() if it.status != "STOPPING"]
        for place in range(len(own), nodes):
            name = f"gke-{pool.name}-{pool.id}-{next(self._state.serials):04x}"
            self.start(pool, pool.zone_of(place), [name])
        idle = [it.name for it in own if it.name not in busy]
        self.stop(pool, idle[: max(0, len(own) - nodes)])

    def autoscale(self, busy: Collection[str]) -> None:
        """What GKE's autoscaler does with no pod pending: it brings each pool to its minimum."""
        for pool in list(self._state.pools.values()):
            bounds = pool.spec.get("autoscaling", {})
            if bounds.get("enabled") and self.split(pool) is not None:
                each_zone = bounds.get("minNodeCount", 0) * len(pool.zones)
                self.resize(pool, bounds.get("totalMinNodeCount", each_zone), busy)

    def split(self, pool: Pool) -> dict[str, Instance] | None:
        """Start to track a single-host pool VM by VM, and return its VMs by name, or None."""
        if pool.instances is None and pool.is_divisible and pool.granted and not pool.operation:
            pool.instances = {}
            for index in range(pool.hosts):
                name, zone = pool.node_name(index), pool.zone_of(index)
                new = Instance(pool, name, zone, self._state.cluster, next(self._state.serials))
                new.status, new.granted, new.hosts = "RUNNING", True, 1
                new.show()
                pool.instances[name] = new
            pool.size = pool.hosts = 0
            self._state.sync_nodes(pool)
        return pool.instances

    def _check(self, pool: Pool, names: Sequence[str]) -> dict[str, Instance]:
        if not 0 < len(set(names)) == len(names) <= _MOST_A_CALL:
            raise invalid(f"Give 1 to {_MOST_A_CALL} instances, each once.")
        if not pool.is_divisible:
            raise invalid("This operation is not supported for a group in the gang mode.")
        if pool.json["status"] in ("PROVISIONING", "STOPPING") or self.split(pool) is None:
            raise Refusal("FAILED_PRECONDITION", "The resource is not ready", "resourceNotReady")
        assert pool.instances is not None
        return pool.instances

    def _boot(self, pool: Pool, new: Sequence[tuple[Instance, Failure | None]]) -> None:
        """Finish creating VMs. The group keeps retrying those that failed."""
        state = self._state
        made = [it for it in new if state.exists(it[0]) and it[0].status != "STOPPING"]
        for each, failure in made:
            each.status, each.failure = "ERROR" if failure else "RUNNING", failure
            each.show()
            self._lifecycle.keep_asking(each, failure)

        def join() -> None:
            for each, failure in made:
                if not failure and each.status == "RUNNING":
                    state.boot(each, 1)
            state.sync_nodes(pool)

        if state.timings.join:
            state.timeline.after(state.timings.join, join)
            state.sync_nodes(pool)
        else:
            join()

    def _operation(
        self, kind: str, pool: Pool, zone: str, work: Callable[[], Failure | None]
    ) -> Json:
        """Start an operation that ends once `work` is scheduled. Nothing shows before that."""
        state = self._state
        name, group = f"operation-{next(state.serials)}", pool.instance_group(state.cluster, zone)
        running = self.operations[name] = {
            "kind": "compute#operation",
            "name": name,
            "operationType": f"compute.instanceGroupManagers.{kind}",
            "status": "RUNNING",
            "targetLink": group["selfLink"],
            "selfLink": f"{group['zone']}/operations/{name}",
        }

        def finish() -> None:
            is_there = state.exists(pool) and pool.json["status"] != "STOPPING"
            failure = work() if is_there else failures.INTERNAL
            error = {"error": {"errors": [_error(failure)]}} if failure else {}
            self.operations[name] = running | {"status": "DONE", **error}

        state.timeline.after(state.timings.schedule, finish)
        return running

    def _described(
        self, name: str, zone: str, status: str, failure: Failure | None = None, is_up: bool = True
    ) -> Json:
        url = f"{COMPUTE}/projects/{self._state.cluster.project}/zones/{zone}/instances/{name}"
        return {
            "name": name,
            "instance": url,
            "currentAction": _ACTIONS.get(status, "CREATING"),
            **({"instanceStatus": "RUNNING"} if is_up else {}),
            **({"lastAttempt": {"errors": {"errors": [_error(failure)]}}} if failure else {}),
        }


def _error(failure: Failure) -> Json:
    """The error in Compute's words, without GKE's prefix."""
    code = _CODES.get(failure.condition or "", failure.code)
    return {"code": code, "message": failure.message.rpartition("]: ")[2]}
