"""What a test can do to the cloud behind the API's back."""

import copy
from collections.abc import Mapping
from typing import Literal, get_args

from tpu_sandbox.errors import SandboxError
from tpu_sandbox.gke import wire
from tpu_sandbox.gke.failures import Cause, Failure
from tpu_sandbox.gke.machines import MACHINES
from tpu_sandbox.gke.nodes import nodes_of
from tpu_sandbox.gke.pool import Pool
from tpu_sandbox.gke.replies import Refusal
from tpu_sandbox.gke.reservations import Reservation
from tpu_sandbox.gke.routes import Routes
from tpu_sandbox.types import Json

Stock = Literal["spot", "on-demand", "flex-start"]
_STATUSES = ("PROVISIONING", "RUNNING", "RUNNING_WITH_ERROR", "RECONCILING", "STOPPING", "ERROR")


class Switches(Routes):
    def advance(self) -> float | None:
        """End the operations that are due. Returns the clock's reading when the next one is."""
        self._timeline.advance()
        return self._timeline.next_due()

    def pools(self) -> dict[str, Json]:
        """The TPU pools, as the API would show them."""
        self._timeline.advance()
        return {name: copy.deepcopy(p.json) for name, p in self._pools.items() if p.machine}

    def hosts(self) -> dict[str, int]:
        """How many nodes each TPU pool has now."""
        self._timeline.advance()
        return {name: pool.hosts for name, pool in self._pools.items() if pool.machine}

    def nodes(self, pool: str) -> list[Json]:
        """A pool's Nodes as GKE registers them, for simulations without Kubernetes."""
        return nodes_of(self._named(pool))

    def add_pool(self, body: Json, status: str = "RUNNING") -> None:
        """Make a NodePool exist at once, whatever the stock and the rules for creates."""
        _choose("status", status, _STATUSES)
        self._timeline.advance()
        try:
            pool = self._new_pool(wire.parse("NodePool", body.get("nodePool", body)))
        except Refusal as refusal:
            raise SandboxError(f"add_pool needs a NodePool. {refusal}") from None
        if not pool.name or pool.name in self._pools:
            raise SandboxError(f"add_pool needs a name that is not in use, not {pool.name!r}.")
        self._install(pool, status)

    def remove_pool(self, name: str) -> None:
        """Make a pool vanish at once, with its nodes and their pods."""
        self._remove(self._named(name))

    def break_pool(
        self, name: str, status: str = "ERROR", message: str = "Internal error."
    ) -> None:
        """Put a pool into a bad status for good. Its nodes stay; `preempt` takes them away."""
        _choose("status", status, _STATUSES)
        pool = self._named(name)
        self._waiting.pop(name, None)
        pool.status, pool.failure = status, Failure("INTERNAL", message, leaves=status)
        pool.show()

    def remove_cluster(self) -> None:
        self._timeline.advance()
        self._cluster_exists = False
        for pool in list(self._pools.values()):
            self._remove(pool)

    def set_stock(
        self, slices: int | None, zone: str | None = None, capacity: Stock | None = None
    ) -> None:
        """Limit how many matching TPU pools may exist outside reservations; None lifts limits."""
        _choose("capacity", capacity, (None, *get_args(Stock)))
        self._timeline.advance()
        self._capacity.set_stock(slices, zone, capacity)
        for pool in self._waiting.values():
            pool.injected = False
        self._serve_waiting()

    def fail_next_creates(self, count: int, cause: Cause = "stockout") -> None:
        """Accept the next creates and fail them. They get no nodes unless `set_stock` follows."""
        _choose("cause", cause, get_args(Cause))
        self._doomed.extend([cause] * count)

    def fail_next_updates(self, count: int) -> None:
        """Accept the next updates of a pool's config, and end them in an error, with no change."""
        self._spoiled["UPGRADE_NODES"] = count

    def fail_next_deletes(self, count: int) -> None:
        """Accept the next deletes, and end them in an error. The pools stay as they were."""
        self._spoiled["DELETE_NODE_POOL"] = count

    def busy(self, seconds: float | None = None) -> None:
        """Run a cluster-level operation, for so long or until `idle`."""
        self._timeline.advance()
        self._end_cluster_operation(self._cluster_operation)
        name = self._operations.start("UPGRADE_MASTER", self.cluster, None)["name"]
        self._cluster_operation = name
        if seconds is not None:
            self._timeline.after(seconds, lambda: self._end_cluster_operation(name))

    def idle(self) -> None:
        self._timeline.advance()
        self._end_cluster_operation(self._cluster_operation)

    def pause(self) -> None:
        """Let no operation end until `resume`."""
        self._timeline.advance()
        self._timeline.paused = True

    def resume(self) -> None:
        self._timeline.advance()  # Still paused, so that what is overdue ends now, not in the past.
        self._timeline.paused = False
        self._timeline.advance()

    def preempt(self, pool: str, hosts: int | None = None) -> None:
        """Take away all of a pool's nodes, or that many, with their pods. Its status stays."""
        found = self._named(pool)
        found.hosts = 0 if hosts is None else max(0, found.hosts - hosts)
        self._sync_nodes(found)

    def restore(self, pool: str) -> None:
        """Give a pool all its nodes."""
        found = self._named(pool)
        scaled_up = found.spec.get("autoscaling", {}).get("maxNodeCount", 0)
        found.hosts = found.size or scaled_up
        self._sync_nodes(found)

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
    ) -> None:
        """Add or replace a reservation. `blocks` maps block to sub-block to hosts."""
        _choose("machine_type", machine_type, tuple(MACHINES))
        if (chips is None) == (vms is None):
            raise SandboxError(f"Give the reservation {name!r} either chips or vms.")
        self._timeline.advance()
        project = project or self.cluster.project
        self._capacity.reservations[project, zone, name] = Reservation(
            project,
            zone,
            name,
            machine_type,
            aggregate=vms is None,
            size=chips or vms or 0,
            used_by_others=used_by_others,
            blocks=blocks or {},
        )
        self._serve_waiting()

    def add_workload_policy(self, name: str, topology: str) -> None:
        policy = {"type": "HIGH_THROUGHPUT", "acceleratorTopology": topology}
        body = {"name": name, "workloadPolicy": policy}
        try:
            self._create_policy(self.cluster.project, self.cluster.region, body)
        except Refusal as refusal:
            raise SandboxError(str(refusal)) from None

    def _named(self, name: str) -> Pool:
        self._timeline.advance()
        if name not in self._pools:
            raise SandboxError(f"There is no pool {name!r}; there are: {', '.join(self._pools)}.")
        return self._pools[name]

    def _remove(self, pool: Pool) -> None:
        pool.hosts = 0
        self._forget(pool)
        self._sync_nodes(pool)

    def _end_cluster_operation(self, name: str | None) -> None:
        if name and name == self._cluster_operation:
            self._operations.finish(name)
            self._cluster_operation = None


def _choose(what: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise SandboxError(f"{what} is {value!r}; use one of {', '.join(map(repr, choices))}.")
