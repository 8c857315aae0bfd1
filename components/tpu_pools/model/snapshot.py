"""What GKE and Kubernetes showed at one moment."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from operator import attrgetter
from typing import Any

from tpu_pools.model.grouping import group_by
from tpu_pools.model.pods import Pod
from tpu_pools.model.reasons import Damaged, ShortOfHosts
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.backoff import Failure, Notes
from tpu_pools.model.stored.granter import Granter
from tpu_pools.model.stored.heartbeat import Heartbeat
from tpu_pools.model.stored.hold import Hold
from tpu_pools.model.stored.pins import Pins
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.record import Record
from tpu_pools.model.stored.writer import Writer
from tpu_pools.spec.body import ClusterTraits
from tpu_pools.spec.live import LivePool
from tpu_pools.spec.names import FLEET_LABEL, SET_LABEL
from tpu_pools.spec.versions import minor_of


class FleetTaint(StrEnum):
    """The keys of the taints that rounds put on nodes."""

    RETURNING = "tpu-pools/returning"
    DRAINING = "tpu-pools/draining"
    DRAINED = "tpu-pools/drained"
    CLOSED = "tpu-pools/closed"

    @property
    def effect(self) -> str:
        return "PreferNoSchedule" if self is FleetTaint.DRAINING else "NoSchedule"


@dataclass(frozen=True, slots=True)
class Pool:
    """A GKE node pool, ours or not; or one VM of a shared pool, seen as a pool of one node."""

    name: str
    status: str
    body: Mapping[str, Any]
    live: LivePool
    busy: bool = False
    """Whether an operation on it is running, so that GKE would refuse another."""
    failure: Failure | None = None
    failed_update: Failure | None = None
    failed_delete: Failure | None = None
    """The failure of its last update or delete, if that was its last operation and was read."""
    parent: str | None = None
    """For a VM, the shared pool that it is in."""
    slices: int | None = None
    """For a shared pool, how many VMs it has."""
    unread: str | None = None
    """Why a shared pool's VMs could not be listed. Only its Leases then say what it has."""

    @property
    def node_pool(self) -> str:
        return self.parent or self.name

    @property
    def is_shared(self) -> bool:
        return self.slices is not None

    @property
    def groups(self) -> list[str]:
        """The paths of its instance groups."""
        return [url[url.index("projects/") :] for url in self.body.get("instanceGroupUrls", ())]

    def group_in(self, zone: str) -> str | None:
        return next((it for it in reversed(self.groups) if zone_of(it) == zone), None)

    @property
    def running(self) -> bool:
        return self.status in ("RUNNING", "RECONCILING")

    @property
    def incarnation(self) -> str:
        return incarnation_of(self.body)

    @property
    def minor_version(self) -> str:
        return minor_of(self.body.get("version", ""))

    def set_in(self, fleet: str) -> str | None:
        return set_of(self.live.labels, fleet)


def set_of(labels: Mapping[str, str], fleet: str) -> str | None:
    """The set that a pool belongs to. Only its labels decide, never its name."""
    return labels.get(SET_LABEL) if labels.get(FLEET_LABEL) == fleet else None


def zone_of(group: str) -> str:
    return group.split("/")[3]


def incarnation_of(body: Mapping[str, Any]) -> str:
    """An ID that differs between pools of one name. Empty until there is an instance group."""
    return str(min(body.get("instanceGroupUrls", ()), default="")).rpartition("/")[2]


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    pool: str
    """The node's slice: its GKE pool, or its own name if it is in a shared pool."""
    ready: bool = True
    """Whether it can take work: it is Ready, offers its chips, and has no maintenance taint."""
    taints: frozenset[FleetTaint] = frozenset()
    other_taints: tuple[Mapping[str, Any], ...] = ()
    version: str = field(default="", compare=False)
    """The resource version. Every heartbeat changes it, so it is not compared."""
    cordoned: bool = False
    since: float = 0.0
    """When it last became Ready, or stopped being."""
    accelerator: str = ""
    topology: str = ""
    fleet: str | None = None
    maintenance: bool = False
    uid: str = ""
    starting: bool = False
    """Whether it is Ready, and only its chips are missing."""
    uses_dra: bool = False
    set: str = ""
    fence: Hold | None = None
    """The copy of the hold in its fence's annotation."""
    fence_label: str | None = None
    fence_taint: str | None = None
    """The present values of the fence's label and taint. Others can remove either."""
    parent: str | None = None
    """The shared pool that it is in."""

    @property
    def node_pool(self) -> str:
        return self.parent or self.pool


@dataclass(frozen=True, slots=True)
class ReservationUse:
    """What Compute reports of one reservation, in chips."""

    total: int
    in_use: int
    problem: str | None = None
    """Why it cannot be used at all, if so."""
    family: str | None = None
    """The first part of the machine types that it is for, such as `ct5p`."""


@dataclass(frozen=True, slots=True)
class WatchSpan:
    """Since when a process has watched the Leases without a break, so that holders could renew."""

    since: float = -math.inf
    after_outage: bool = False
    """Whether `since` ended an outage. If not, the watch began then, and saw nothing before."""


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    now: float
    """The API server's time. Everything below was read after it."""
    record: Record | None
    watched: WatchSpan = field(default_factory=WatchSpan)
    writer: Writer = field(default_factory=Writer)
    notes: Notes = field(default_factory=Notes)
    pins: Pins = field(default_factory=Pins)
    pools: Mapping[str, Pool] = field(default_factory=dict)
    """All of the cluster's pools. One with a Lease or nodes is absent only after a direct read."""
    leases: Mapping[str, PoolLease] = field(default_factory=dict)
    asks: Sequence[AskLease] = ()
    granter: Granter = field(default_factory=Granter)
    heartbeats: Sequence[Heartbeat] = ()
    nodes: Sequence[Node] = ()
    pods: Sequence[Pod] = ()
    reservations: Mapping[str, ReservationUse] = field(default_factory=dict)
    """By `Offer.budget`. One with a stated budget is left out if it could not be read."""
    traits: ClusterTraits = field(default_factory=ClusterTraits)
    end_of_support: Mapping[str, str] = field(default_factory=dict)
    """The date on which each minor version's support ends. Only `status` reads it."""
    damaged: Sequence[Damaged] = ()
    """The stored objects that could not be read, and that the snapshot goes without."""
    sees_pods: bool = True
    """False if `pods` has only those that the Leases name. Nothing may then act on the snapshot."""

    @cached_property
    def asks_by_key(self) -> Mapping[tuple[str, str, bool], AskLease]:
        """The asks that get an answer, by `AskLease.key`."""
        return {request.key: request for request in self.asks if request.serial}

    @cached_property
    def nodes_of(self) -> dict[str, list[Node]]:
        return nodes_by_pool(self.nodes)

    @cached_property
    def fenced(self) -> Mapping[str, Sequence[Node]]:
        """All the nodes of each pool of the fleet that has any part of a fence."""
        fleet = self.record and self.record.spec.fleet
        marked = (it for it in self.nodes if it.fence or it.fence_label or it.fence_taint)
        return {it.pool: self.nodes_of[it.pool] for it in marked if it.fleet == fleet}

    @cached_property
    def pending(self) -> Mapping[str, Pod]:
        """The pods that have no node, by name."""
        return {pod.name: pod for pod in self.pods if pod.node is None}

    def pods_on(self, pool: str) -> Sequence[Pod]:
        return self._pods_by_pool.get(pool, ())

    @cached_property
    def _pods_by_pool(self) -> Mapping[str, Sequence[Pod]]:
        return pods_by_pool(self.pods, self.nodes)


def with_noted_pods(snapshot: Snapshot) -> Snapshot:
    """Fill in the pods that rounds have noted in the Leases, for a reader who may list none."""
    noted = (
        Pod(use.pod, nodes[0].name, started=use.ended, ttl=f"{use.pod_ttl or 0}s")
        for pool, lease in snapshot.leases.items()
        if (use := lease.use).pod and (nodes := snapshot.nodes_of.get(pool))
    )
    return replace(snapshot, pods=list(noted), sees_pods=False)


def as_slices(nodes: Iterable[Node], known: Container[str]) -> list[Node]:
    """Make a slice of each node that is `known` by name, even before it has its pool's labels."""
    return [
        replace(it, pool=it.name, parent=it.pool) if it.name in known and not it.parent else it
        for it in nodes
    ]


def nodes_by_pool(nodes: Iterable[Node]) -> dict[str, list[Node]]:
    return group_by(nodes, attrgetter("pool"))


def pods_by_pool(pods: Iterable[Pod], nodes: Iterable[Node]) -> dict[str, list[Pod]]:
    pool_of = {node.name: node.pool for node in nodes}
    grouped: dict[str, list[Pod]] = defaultdict(list)
    for pod in pods:
        if pod.node in pool_of:
            grouped[pool_of[pod.node]].append(pod)
    return grouped


def is_ready(lease: PoolLease, nodes: Iterable[Node]) -> bool:
    """Whether a job could run on the pool: all its hosts are Ready, or come when pods ask."""
    return lease.facts.dormant or 0 < lease.facts.hosts <= sum(node.ready for node in nodes)


def short_of_hosts(lease: PoolLease, nodes: Sequence[Node]) -> ShortOfHosts:
    maintenance = any(node.maintenance for node in nodes)
    ready = sum(node.ready for node in nodes)
    return ShortOfHosts(
        ready, lease.facts.hosts, maintenance=maintenance, preempted=lease.facts.preempted
    )
