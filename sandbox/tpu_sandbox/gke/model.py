"""The emulator's core: requests in, replies out, with no I/O, threads or clock of its own.

`GkeModel` assembles these parts, and has the switches that tests use:

    gate                          rights, rate limits, a bad network, the log
    container_api, compute_api    what each URL answers
    lifecycle, updates, groups    what the writes do to a pool
    repairs, upgrades             what GKE does to a pool by itself
    runner                        which operations may start, and how they end
    state                         pools, operations, capacity and the timeline
"""

import copy
import functools
import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Concatenate, Literal, ParamSpec, TypeVar, get_args
from urllib.parse import parse_qsl

from tpu_sandbox.errors import SandboxError
from tpu_sandbox.gke import versions, wire
from tpu_sandbox.gke.compute_api import ComputeApi
from tpu_sandbox.gke.container_api import ContainerApi
from tpu_sandbox.gke.failures import Cause, Failure
from tpu_sandbox.gke.gate import Gate, Role, describe_request
from tpu_sandbox.gke.groups import Groups
from tpu_sandbox.gke.lifecycle import Lifecycle
from tpu_sandbox.gke.machines import MACHINES
from tpu_sandbox.gke.nodes import nodes_of
from tpu_sandbox.gke.operations import Timeline
from tpu_sandbox.gke.pool import Instance, Pool
from tpu_sandbox.gke.repairs import Repairs
from tpu_sandbox.gke.replies import Refusal, Reply, Request, not_found
from tpu_sandbox.gke.reservations import Reservation, WorkloadType
from tpu_sandbox.gke.runner import Runner
from tpu_sandbox.gke.settings import ClusterSettings, Quirks, Timings
from tpu_sandbox.gke.state import State
from tpu_sandbox.gke.updates import Updates
from tpu_sandbox.gke.upgrades import Upgrades
from tpu_sandbox.types import Json

P = ParamSpec("P")
R = TypeVar("R")

Stock = Literal["spot", "on-demand", "flex-start"]
_STATUSES = ("PROVISIONING", "RUNNING", "RUNNING_WITH_ERROR", "RECONCILING", "STOPPING", "ERROR")


def _step(
    method: Callable[Concatenate["GkeModel", P], R], *, moves_nodes: bool = False
) -> Callable[Concatenate["GkeModel", P], R]:
    """Make a method first end the operations that are due by the clock."""

    @functools.wraps(method)
    def step(self: "GkeModel", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._in_turn(lambda: method(self, *args, **kwargs), moves_nodes=moves_nodes)

    return step


def _node_step(
    method: Callable[Concatenate["GkeModel", P], R],
) -> Callable[Concatenate["GkeModel", P], R]:
    """Like `_step`, and the method returns only once the Nodes have changed."""
    return _step(method, moves_nodes=True)


class GkeModel:
    """The emulator on a clock of your own, for simulations. It has `sandbox.gke`'s switches.

    Nothing happens between calls: each call first catches up with `clock`. The same seed, clock
    readings and calls give the same replies. `epoch` is the Unix time at which `clock` read zero.
    """

    def __init__(
        self,
        clock: Callable[[], float],
        timings: Timings | None = None,
        seed: int = 0,
        cluster: ClusterSettings | None = None,
        epoch: float = 1_800_000_000.0,
    ) -> None:
        self._clock, self._epoch, self._seed = clock, epoch, seed
        self._initial = (timings or Timings(), cluster or ClusterSettings())
        self._serials = itertools.count(1)
        self._assemble()

    def _assemble(self) -> None:
        self.timings, cluster = self._initial
        self.cluster = replace(cluster, overrides=dict(cluster.overrides))
        self.quirks = Quirks()
        self.operation_cap = 100
        self.writes_per_minute = 600

        timeline = Timeline(self._clock)
        self._state = state = State(self, timeline, self._epoch, self._serials, self._sync_nodes)
        self._gate = Gate(self, self._seed)
        self._runner = Runner(state)
        self._lifecycle = Lifecycle(state, self._runner)
        self._repairs = Repairs(state, self._runner)
        self._upgrades = Upgrades(state, self._runner)
        updates = Updates(state, self._runner, self._upgrades)
        self._container = ContainerApi(state, self._lifecycle, updates)
        self._groups = Groups(state, self._lifecycle, self._runner)
        self._compute = ComputeApi(state, self._groups)

        system: Json = {"name": "default-pool", "initialNodeCount": 1}
        system["config"] = {"machineType": "e2-standard-16"}
        pool = state.new_pool(system | {"locations": [cluster.locations[0]]})
        self._lifecycle.install(pool, "RUNNING")

    # Requests

    @_step
    def handle(
        self, method: str, path: str, body: Json | None = None, role: Role | None = "admin"
    ) -> Reply:
        """Answer a request; `path` may have a query. Status 0 stands for a dropped connection."""
        request = describe_request(self._state.timeline.now, method, path, body)
        query = dict(parse_qsl(path.partition("?")[2])) if "?" in path else {}
        return self._gate.serve(request, role, lambda: self._route(request, query))

    def _route(self, request: Request, query: Mapping[str, str]) -> Json:
        method, body = request.method, request.body
        match request.path.strip("/").split("/"):
            case [
                "v1" | "v1beta1" as api,
                "projects",
                project,
                "locations" | "zones",
                where,
                *rest,
            ]:
                message, reply = self._container.answer(api, method, project, where, rest, body)
                if "enum-encoding=int" in query.get("$alt", ""):
                    return wire.with_integer_enums(message, reply)
                return reply
            case ["compute", "v1", "projects", project, *rest]:
                project = self.cluster.project_id(project)
                return self._compute.answer(method, project, rest, query, body)
        raise not_found(f"{method} {request.path}")

    @property
    def requests(self) -> list[Request]:
        """The log of requests, timed by the model's clock: `time.monotonic()` in a sandbox."""
        return list(self._gate.log)

    def writes(self) -> list[Request]:
        """The logged requests that are not reads, refused ones included."""
        return [request for request in self.requests if request.is_write]

    @property
    def peak_operations(self) -> int:
        """The most operations that have run at once since `clear_log`."""
        return self._runner.peak

    @_step
    def clear_log(self) -> None:
        """Forget the requests so far, and the peak of operations."""
        self._gate.log = []
        self._runner.peak = len(self._state.operations.running)

    # What exists

    @_step
    def advance(self) -> float | None:
        """End the operations that are due, and return the time of the next change, if any."""
        return self._state.timeline.next_due()

    @_step
    def pools(self, *, shared: bool = False) -> dict[str, Json]:
        """The TPU pools, as the API would show them.

        `shared` skips the copy: don't change the result. A pool's JSON is then the same object
        for as long as the pool has not changed.
        """
        pools = {name: pool.json for name, pool in self._state.pools.items() if pool.machine}
        return pools if shared else {name: copy.deepcopy(pool) for name, pool in pools.items()}

    @_step
    def slices(self) -> dict[str, Json]:
        """The TPU pools, with each VM of a single-host pool in its place. Don't change the result.

        A VM is shown as a pool of one node, and `nodePool` names the pool that it is in.
        """
        return {name: it.json for name, it in self._state.slices().items() if it.machine}

    @_step
    def hosts(self) -> dict[str, int]:
        """How many nodes each TPU pool has now."""
        return {
            name: pool.hosts + sum(it.hosts for it in (pool.instances or {}).values())
            for name, pool in self._state.pools.items()
            if pool.machine
        }

    @_step
    def nodes(self, pool: str) -> list[Json]:
        """A pool's Nodes as GKE registers them, for simulations without Kubernetes."""
        return nodes_of(self._named(pool, whole=True))

    # Changes behind the API's back

    @_node_step
    def add_pool(self, body: Json, status: str = "RUNNING") -> None:
        """Make a NodePool exist at once, whatever the stock and the rules for creates."""
        _choose("status", status, _STATUSES)
        # A pool that was read from another sandbox keeps its instance group.
        serial = next((int(url.split("-")[-2], 16) for url in body.get("instanceGroupUrls", ())), 0)
        try:
            pool = self._state.new_pool(wire.parse("NodePool", body.get("nodePool", body)), serial)
        except Refusal as refusal:
            raise SandboxError(f"add_pool needs a NodePool. {refusal}") from None
        if not pool.name or pool.name in self._state.pools:
            raise SandboxError(f"add_pool needs a name that is not in use, not {pool.name!r}.")
        self._lifecycle.install(pool, status)
        if pool.size != 1:
            self._groups.split(pool)

    @_node_step
    def remove_pool(self, name: str) -> None:
        """Make a pool, or one node of a single-host pool, vanish at once with its pods."""
        if isinstance(found := self._named(name, whole=True), Instance):
            self._lifecycle.remove_instances([found])
        else:
            self._lifecycle.remove(found)

    @_step
    def resize(self, pool: str, nodes: int) -> None:
        """Start to add nodes to a single-host pool, or to remove its oldest, even busy ones."""
        if self._groups.split(found := self._named(pool, whole=True)) is None or nodes < 0:
            raise SandboxError(f"Cannot resize {pool!r} to {nodes}; name a single-host pool.")
        self._groups.resize(found, nodes)

    @_step
    def autoscale(self, busy: Collection[str] = ()) -> None:
        """Run one pass of GKE's autoscaler.

        Each autoscaled single-host pool goes to its minimum, but keeps its `busy` nodes.
        """
        self._groups.autoscale(busy)

    @_step
    def break_pool(
        self, name: str, status: str = "ERROR", message: str = "Internal error."
    ) -> None:
        """Put a pool into a bad status for good. Its nodes stay; `preempt` takes them away."""
        _choose("status", status, _STATUSES)
        pool = self._named(name, whole=True)
        self._lifecycle.waiting.pop(name, None)
        pool.status, pool.failure = status, Failure("INTERNAL", message, leaves=status)
        pool.show()
        pool.node_pool.json = dict(pool.node_pool.json)

    @_node_step
    def remove_cluster(self) -> None:
        """Make the cluster and all its pools vanish."""
        self._state.cluster_exists = False
        for pool in list(self._state.pools.values()):
            self._lifecycle.remove(pool)

    @_step
    def set_stock(
        self, slices: int | None, zone: str | None = None, capacity: Stock | None = None
    ) -> None:
        """Limit how many matching TPU pools may exist outside reservations; None lifts limits."""
        _choose("capacity", capacity, (None, *get_args(Stock)))
        self._state.capacity.set_stock(slices, zone, capacity)
        for pool in self._lifecycle.waiting.values():
            pool.injected = False
        self._lifecycle.serve_waiting()

    @_step
    def throttle(self, fraction: float) -> None:
        """Answer this fraction of requests with 429 or 503, without doing the work."""
        self._gate.throttled = _fraction(fraction)

    @_step
    def lose_replies(self, fraction: float) -> None:
        """Do this fraction of writes, and then answer 503 or drop the connection."""
        self._gate.lost = _fraction(fraction)

    @_step
    def fail_next_creates(self, count: int, cause: Cause = "stockout") -> None:
        """Accept the next creates and fail them.

        `cause` is "stockout", "quota", "ip-space", "internal" or "queued". A stocked-out or queued
        pool gets its nodes only after a call to `set_stock`.
        """
        _choose("cause", cause, get_args(Cause))
        self._lifecycle.to_fail.extend([cause] * count)

    @_step
    def hang_next_creates(self, count: int) -> None:
        """Accept the next creates, and keep their operations running until `finish_creates`.

        Meanwhile the pools are PROVISIONING, have no nodes, and refuse a delete.
        """
        self._lifecycle.to_hang = count

    @_node_step
    def finish_creates(self) -> None:
        """End the creates that hang, as they would have ended."""
        self._runner.end_hung()

    @_step
    def fail_next_updates(self, count: int) -> None:
        """Accept the next updates of a pool's config, and end them in an error, with no change."""
        self._runner.to_fail["UPGRADE_NODES"] = count

    @_step
    def fail_next_deletes(self, count: int) -> None:
        """Accept the next deletes, and end them in an error. The pools stay as they were."""
        self._runner.to_fail["DELETE_NODE_POOL"] = count

    @_step
    def cancel_failures(self) -> None:
        """Call off the failures that were ordered and have not struck yet."""
        self._lifecycle.to_fail.clear()
        self._lifecycle.to_hang = 0
        self._runner.to_fail.clear()

    @_step
    def busy(self, seconds: float | None = None) -> None:
        """Run a cluster-level operation, for so long or until `idle`."""
        self._runner.occupy_cluster(seconds)

    @_step
    def idle(self) -> None:
        """End the operation that `busy` started."""
        self._runner.free_cluster()

    @_node_step
    def pause(self) -> None:
        """Let no operation end until `resume`."""
        self._state.timeline.paused = True

    @_node_step
    def resume(self) -> None:
        """End a `pause`, and with it the operations that are overdue."""
        # The step began while paused, so what is overdue ends now, not in the past.
        self._state.timeline.paused = False
        self._state.timeline.advance()

    @_node_step
    def preempt(self, pool: str, hosts: int | None = None) -> None:
        """Remove a pool's nodes, or `hosts` of them, with their pods. The pool stays RUNNING."""
        if hosts is not None and hosts < 0:
            raise SandboxError(f"hosts is {hosts!r}; give 0 or more.")
        found = self._named(pool)
        found.hosts = 0 if hosts is None else max(0, found.hosts - hosts)
        self._state.sync_nodes(found)

    @_node_step
    def restore(self, pool: str) -> None:
        """Give a pool all its nodes, Ready and with their chips. A flex-start pool scales up."""
        found = self._named(pool)
        scaled_up = found.spec.get("autoscaling", {}).get("maxNodeCount", 0)
        if found.hosts:
            found.hosts = found.size or scaled_up
        else:
            self._state.boot(found, found.size or scaled_up)
        found.health.unready = found.health.without_chips = 0
        self._state.sync_nodes(found)

    @_step
    def add_reservation(
        self,
        name: str,
        zone: str,
        machine_type: str,
        chips: int | None = None,
        vms: int | None = None,
        project: str | None = None,
        used_by_others: int = 0,
        blocks: Mapping[str, Mapping[str, int]] | None = None,
        workload_type: WorkloadType = "UNSPECIFIED",
    ) -> None:
        """Add or replace a reservation: an aggregate one of `chips`, or a specific one of `vms`.

        `blocks` is {"block": {"sub-block": hosts}}. An aggregate reservation of type "BATCH" fails
        single-host pools, and one of type "SERVING" multi-host ones.
        """
        _choose("machine_type", machine_type, tuple(MACHINES))
        _choose("workload_type", workload_type, get_args(WorkloadType))
        if (chips is None) == (vms is None):
            raise SandboxError(f"Give the reservation {name!r} either chips or vms.")
        project = project or self.cluster.project
        self._state.capacity.reservations[project, zone, name] = Reservation(
            project,
            zone,
            name,
            machine_type,
            aggregate=vms is None,
            size=chips or vms or 0,
            used_by_others=used_by_others,
            blocks=blocks or {},
            workload_type=workload_type,
        )
        self._lifecycle.serve_waiting()

    @_step
    def add_workload_policy(self, name: str, topology: str, mode: str = "AUTO_CONNECT") -> None:
        """Add a workload policy, which a multi-host tpu7x pool needs."""
        policy = {"type": "HIGH_THROUGHPUT", "acceleratorTopology": topology}
        policy["acceleratorTopologyMode"] = mode
        body = {"name": name, "workloadPolicy": policy}
        try:
            self._state.policies.create(self.cluster.project, self.cluster.region, body)
        except Refusal as refusal:
            raise SandboxError(str(refusal)) from None

    # Hosts in trouble, and GKE's own upkeep

    @_node_step
    def fail_nodes(self, pool: str, hosts: int | None = None) -> None:
        """Turn all of a pool's nodes NotReady, or `hosts` of them, until `restore` or a repair.

        They get the `not-ready` taint. With `autoRepair`, a repair starts after
        `timings.repair_after`. A node that you make NotReady through Kubernetes starts none.
        """
        found = self._named(pool)
        self._repairs.fail(found, _some_hosts(found, hosts))

    @_node_step
    def hide_chips(self, pool: str, hosts: int | None = None) -> None:
        """Make all of a pool's nodes, or `hosts`, offer 0 chips while Ready. No repair follows."""
        found = self._named(pool)
        found.health.without_chips = _some_hosts(found, hosts)
        self._state.sync_nodes(found)

    @_node_step
    def start_maintenance(self, pool: str, hosts: int | None = None) -> None:
        """Put GKE's maintenance taints on all of a pool's nodes, or `hosts` of them. Pods stay.

        The taints are `cloud.google.com/impending-node-termination` and
        `cloud.google.com/maintenance-window-started`.
        """
        found = self._named(pool)
        found.health.in_maintenance = _some_hosts(found, hosts)
        self._state.sync_nodes(found)

    def end_maintenance(self, pool: str) -> None:
        """Take GKE's maintenance taints off a pool's nodes."""
        self.start_maintenance(pool, hosts=0)

    @_node_step
    def repair(self, pool: str) -> None:
        """Start an AUTO_REPAIR_NODES operation now, or as soon as the pool's operation ends.

        Meanwhile the pool is RECONCILING, and refuses updates and deletes. All its nodes and their
        pods go at the start, and new nodes come at the end.
        """
        found = self._named(pool)
        if not found.granted:
            raise SandboxError(f"Pool {pool!r} never got its nodes; repair one that did.")
        self._runner.when_free(found, lambda: self._repairs.repair(found))

    @_node_step
    def upgrade(self, version: str | None = None) -> str:
        """Move the cluster to `version` or the next patch, and return that version.

        Each older pool with `autoUpgrade` follows in an UPGRADE_NODES operation, which re-creates
        its nodes as a repair does. On a release channel, a pool is spared if it has
        `maintenancePolicy.exclusionUntilEndOfSupport.enabled`. An upgrade with a `maxSurge`, by
        default 1, fails and changes nothing if the reservation has no room for the extra nodes.
        """
        current = self.cluster.version
        version = version or versions.next_patch(current)
        if not versions.is_version(version) or versions.order(version) < versions.order(current):
            raise SandboxError(f"version is {version!r}; give {current} or a later one like it.")
        self._upgrades.release(version)
        return version

    def _named(self, name: str, *, whole: bool = False) -> Pool:
        """Find a pool, or a VM of a single-host one. Such a pool itself needs `whole`."""
        pools = self._state.pools
        for pool in pools.values() if name not in pools else ():
            if name in map(pool.node_name, range(pool.hosts)):
                self._groups.split(pool)
        if (found := pools.get(name) or self._state.slices().get(name)) is None:
            raise SandboxError(f"There is no pool {name!r}; there are: {', '.join(pools)}.")
        if found.instances is not None and not whole:
            raise SandboxError(f"Each node of {name!r} is a slice of its own; name one of them.")
        return found

    # What `Gke` does differently, in real time and with a real cluster

    def _in_turn(self, call: Callable[[], R], *, moves_nodes: bool = False) -> R:
        self._state.timeline.advance()
        return call()

    def _sync_nodes(self, pool: Pool, then: Callable[[], None] = lambda: None) -> None:
        then()


def _choose(what: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise SandboxError(f"{what} is {value!r}; use one of {', '.join(map(repr, choices))}.")


def _some_hosts(pool: Pool, hosts: int | None) -> int:
    if hosts is not None and not 0 <= hosts <= pool.hosts:
        raise SandboxError(f"hosts is {hosts!r}; give 0 to {pool.hosts}, which {pool.name} has.")
    return pool.hosts if hosts is None else hosts


def _fraction(value: float) -> float:
    if not 0 <= value <= 1:
        raise SandboxError(f"The fraction is {value!r}; give a number from 0 to 1.")
    return value
