"""GKE and Kubernetes as plain values. Nothing fails, and every operation takes its fixed time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tpu_pools.accounting.observation import capacity_of
from tpu_pools.model.plan import Plan
from tpu_pools.model.snapshot import Node, Pool, ReservationUse, Snapshot
from tpu_pools.model.steps import Create, Delete, Step
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.backoff import Notes
from tpu_pools.model.stored.ledger import HistoryEvent
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.record import Record
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.live import read_pool

_BOUNDLESS = ReservationUse(10**9, 0)


@dataclass(frozen=True)
class Timings:
    """How many seconds GKE takes to create and to delete a pool."""

    create: float = 300.0
    delete: float = 120.0


class ModelCloud:
    def __init__(self, fleet: FleetSpec, timings: Timings) -> None:
        self.record, self._timings = Record(token="replay", spec=_unshared(fleet)), timings
        self._notes = Notes()
        offers = (offer for name in fleet.sets for offer in fleet.offers(name))
        self._reservations = {offer.budget: _BOUNDLESS for offer in offers if offer.budget}
        self._pools: dict[str, Pool] = {}
        self.leases: dict[str, PoolLease] = {}
        self.nodes: dict[str, list[Node]] = {}
        self.operations: dict[str, float] = {}
        """When each pool's running operation ends."""
        self.running = Counter[tuple[str, str]]()
        """How many pools run, by set and capacity entry."""
        self.creates = 0
        self.events: list[HistoryEvent] = []
        self._capacities = {
            (name, it.key): capacity_of(it.budget, it.type)
            for name in fleet.sets
            for it in fleet.offers(name)
        }

    def record_event(self, now: float, kind: str, pool: str, **details: Any) -> None:
        lease = self.leases[pool]
        event = HistoryEvent(now, kind, lease.set, pool, **details)
        capacity = self._capacities[lease.set, lease.facts.entry]
        self.events.append(event._replace(capacity=capacity, chips=lease.facts.chips))

    def snapshot(self, now: float, requests: list[AskLease]) -> Snapshot:
        return Snapshot(
            now=now,
            record=self.record,
            notes=self._notes,
            pools=self._pools,
            leases=self.leases,
            asks=requests,
            nodes=[node for nodes in self.nodes.values() for node in nodes],
            reservations=self._reservations,
        )

    def apply(self, plan: Plan) -> None:
        self._notes = plan.bookkeeping.notes or self._notes
        for step in plan.steps:
            self._perform(step, plan.now)

    def due(self, plan: Plan) -> Iterator[float]:
        """The end times of the operations that the plan waits for."""
        for name, end in self.operations.items():
            if self._pools[name].status == "PROVISIONING" or plan.awaits_deletes:
                yield end

    def finish_operations(self, now: float) -> None:
        for name in [name for name, end in self.operations.items() if end <= now]:
            del self.operations[name]
            if (pool := self._pools.pop(name)).status == "PROVISIONING":
                lease = self.leases[name]
                self._pools[name] = replace(pool, status="RUNNING", busy=False)
                self.nodes[name] = [Node(f"{name}/{i}", name) for i in range(lease.facts.hosts)]
                self.running[lease.set, lease.facts.entry] += 1
                self.record_event(now, "ready", name)

    def _perform(self, step: Step, now: float) -> None:
        name = step.pool
        if step.lease:
            self.leases[name] = step.lease
        if step.nodes:
            self.nodes[name] = [replace(node, taints=step.taints) for node in self.nodes[name]]
        if step.start_settling:
            self.leases[name] = step.start_settling.having(tainted_at=now)
        if isinstance(step.call, Create):
            live = read_pool(step.call.body, self.record.spec.cluster.project)
            self._pools[name] = Pool(name, "PROVISIONING", step.call.body, live, busy=True)
            self.operations[name] = now + self._timings.create
            self.creates += 1
        elif isinstance(step.call, Delete):
            self._pools[name] = replace(self._pools[name], status="STOPPING", busy=True)
            self.operations[name] = now + self._timings.delete
            self.running[step.set, self.leases[name].facts.entry] -= 1
            del self.nodes[name]
            self.record_event(now, "deleted", name)
        if step.forget:
            del self.leases[name]


def _unshared(fleet: FleetSpec) -> FleetSpec:
    """The fleet with a pool for each slice. Sharing changes neither a wait nor a cost here."""
    if not fleet.shares_pools:
        return fleet
    sets = {name: it.model_copy(update={"slices_per_pool": 1}) for name, it in fleet.sets.items()}
    return FleetSpec.parse(fleet.to_wire() | {"sets": sets})
