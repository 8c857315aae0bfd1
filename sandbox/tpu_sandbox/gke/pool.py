"""One node pool: what was asked for, what GKE adds to it, and how it reads back."""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tpu_sandbox.gke import versions
from tpu_sandbox.gke.failures import Failure
from tpu_sandbox.gke.machines import MACHINES, Machine, family
from tpu_sandbox.gke.settings import ClusterSettings
from tpu_sandbox.types import Json

COMPUTE = "https://www.googleapis.com/compute/v1"
_TPU_TAINT = {"key": "google.com/tpu", "value": "present", "effect": "NO_SCHEDULE"}
_OUTPUT_ONLY = ("status", "statusMessage", "conditions", "etag")
_SCOPES = [
    f"https://www.googleapis.com/auth/{scope}"
    for scope in ("devstorage.read_only", "logging.write", "monitoring")
]
_REFERENCE = re.compile(
    r"(?:projects/([^/]+)/reservations/)?([^/]+)"
    r"(?:/reservationBlocks/([^/]+)(?:/reservationSubBlocks/([^/]+))?)?"
)

StartupStep = Literal["chips", "taint"]


class Reference(NamedTuple):
    """The reservation, or the part of one, that a pool consumes."""

    project: str
    name: str
    block: str | None
    sub_block: str | None


@dataclass
class Health:
    """How many of a pool's nodes, counting from its first, are in each kind of trouble."""

    unready: int = 0
    unready_since: str | None = None
    without_chips: int = 0
    in_maintenance: int = 0


class Pool:
    """A pool's state. Its JSON is replaced, never changed, so replies can share it."""

    def __init__(self, body: Json, cluster: ClusterSettings, serial: int) -> None:
        self.name: str = body.get("name", "")
        self.id = f"{serial:08x}"
        self.zones: list[str] = body.get("locations") or list(cluster.locations)
        self.nodes_per_zone: int = body.get("initialNodeCount", 0)
        self.size: int = self.nodes_per_zone * len(self.zones)
        config = body.get("config", {})
        self.machine_type: str = config.get("machineType", "e2-medium")
        self.machine: Machine | None = MACHINES.get(self.machine_type)
        self.topology: str | None = body.get("placementPolicy", {}).get("tpuTopology")
        self.max_pods = int(body.get("maxPodsConstraint", {}).get("maxPodsPerNode", 110))
        self.reservation = _reference(config.get("reservationAffinity", {}), cluster.project)
        self.capacity = _capacity(config, self.reservation)
        self.instances: dict[str, Instance] | None = None
        """The VMs, once tracked one by one. The pool's own `size` and `hosts` are then 0."""
        self.spec = self._with_defaults(body, cluster)
        self.configure({})

        self.status = "PROVISIONING"
        self.failure: Failure | None = None
        self.injected = False
        """Whether its failure was ordered by a test, rather than caused by a shortage."""
        self.granted = False
        """Whether it holds stock, or its share of a reservation."""
        self.hosts = 0
        """How many of its nodes exist."""
        self.generation = 0
        """How often its nodes have been recreated."""
        self.health = Health()
        self.starting: set[StartupStep] = set()
        """The steps that its newest nodes have yet to finish."""
        self.operation: str | None = None
        self.backlog: deque[Callable[[], None]] = deque()
        """Repairs and upgrades that wait for its operation to end."""
        self._revision = 0
        self.json: Json = {}

    @property
    def config(self) -> Json:
        config: Json = self.spec["config"]
        return config

    @property
    def node_pool(self) -> "Pool":
        return self

    @property
    def is_divisible(self) -> bool:
        return self.machine is not None and not self.topology and self.capacity != "flex-start"

    def zone_of(self, index: int) -> str:
        return self.zones[index % len(self.zones)]

    def node_name(self, index: int) -> str:
        return f"gke-{'tpu' if self.machine else 'cpu'}-{self.id}-{self.generation}-{index}"

    def renew_nodes(self) -> None:
        """Replace the nodes with healthy ones of new names."""
        self.generation += 1
        self.health = Health()
        if self.instances:
            for index, each in enumerate(self.instances.values()):
                each.name, each.health = self.node_name(index), Health()
            self.instances = {it.name: it for it in self.instances.values()}

    def configure(self, changes: Json) -> None:
        """Replace fields of the node config; GKE's own taint and resource labels stay."""
        config = self.config | changes
        if self.machine:
            taints = [t for t in config.get("taints", []) if t.get("key") != _TPU_TAINT["key"]]
            config["taints"] = [*taints, _TPU_TAINT]
            config["resourceLabels"] = config.get("resourceLabels", {}) | {
                "goog-gke-accelerator-type": self.machine.accelerator,
                "goog-gke-node-pool-provisioning-model": self.capacity,
                "goog-gke-tpu-node-pool-type": "multi-host" if self.topology else "single-host",
                **({"goog-gke-node-pool-protection-tier": "standard"} if self.reservation else {}),
            }
        emptied = {key for key, value in changes.items() if not value}
        kept = {key: value for key, value in config.items() if value or key not in emptied}
        self.spec = self.spec | {"config": kept}

    def show(self, status: str | None = None) -> None:
        """Publish the pool's state, under a passing status if an operation is at work on it."""
        self._revision += 1
        self.json = self.spec | {
            "status": status or self.status,
            "etag": f"{self.id}-{self._revision}",
        }
        if self.failure and self.status == self.failure.leaves and not status:
            self.json["statusMessage"] = self.failure.message
            self.json["conditions"] = self.failure.conditions()
        for each in (self.instances or {}).values():
            each.show(each.json["status"] if each.operation else None)

    def instance_group(self, cluster: ClusterSettings, zone: str) -> Json:
        name = f"gke-{self.name}-{self.id}-grp"
        root = f"{COMPUTE}/projects/{cluster.project}/zones/{zone}"
        own = [it for it in (self.instances or {}).values() if it.zones == [zone]]
        wanted = sum(it.status != "STOPPING" for it in own)
        return {
            "name": name,
            "zone": root,
            "selfLink": f"{root}/instanceGroupManagers/{name}",
            "instanceGroup": f"{root}/instanceGroups/{name}",
            "baseInstanceName": name.removesuffix("-grp"),
            "targetSize": self.nodes_per_zone if self.instances is None else wanted,
        }

    def _with_defaults(self, body: Json, cluster: ClusterSettings) -> Json:
        hyperdisk = family(self.machine_type) in ("ct6e", "tpu7x")
        config = {
            "machineType": self.machine_type,
            "diskSizeGb": 100,
            "diskType": "hyperdisk-balanced" if hyperdisk else "pd-balanced",
            "imageType": "COS_CONTAINERD",
            "oauthScopes": _SCOPES,
            "serviceAccount": "default",
            "shieldedInstanceConfig": {"enableIntegrityMonitoring": True},
            **body.get("config", {}),
        }
        config["metadata"] = {"disable-legacy-endpoints": "true", **config.get("metadata", {})}
        if cluster.workload_identity:
            config.setdefault("workloadMetadataConfig", {"mode": "GKE_METADATA"})
        groups = [self.instance_group(cluster, zone) for zone in self.zones]
        pods = {"maxPodsConstraint": {"maxPodsPerNode": str(self.max_pods)}}
        return {
            "management": {"autoRepair": True, "autoUpgrade": True},
            "upgradeSettings": {"maxSurge": 1, "strategy": "SURGE"},
            **{key: value for key, value in body.items() if key not in _OUTPUT_ONLY},
            "config": config,
            "locations": self.zones,
            "version": versions.resolve(body.get("version", "-"), cluster),
            **({} if cluster.routes_based else pods),
            "podIpv4CidrSize": 31 - (self.max_pods - 1).bit_length(),
            "networkConfig": {
                "podRange": f"gke-{cluster.name}-pods",
                "podIpv4CidrBlock": "10.4.0.0/14",
                **body.get("networkConfig", {}),
            },
            "selfLink": f"https://container.googleapis.com/v1/{cluster.path}/nodePools/{self.name}",
            "instanceGroupUrls": [group["selfLink"] for group in groups],
        }


class Instance(Pool):
    """One VM of a single-host pool. It takes stock, fails and is repaired as a pool of one does."""

    def __init__(
        self, pool: Pool, name: str, zone: str, cluster: ClusterSettings, serial: int
    ) -> None:
        self._pool = pool
        own = {"name": name, "locations": [zone], "initialNodeCount": 1}
        super().__init__(pool.spec | own, cluster, serial)

    @property
    def node_pool(self) -> Pool:
        return self._pool

    def node_name(self, index: int) -> str:
        return self.name

    def show(self, status: str | None = None) -> None:
        own = {"name": self.name, "locations": self.zones, "nodePool": self._pool.name}
        self.spec = self._pool.spec | own | {"initialNodeCount": 1}
        super().show("STOPPING" if self._pool.json["status"] == "STOPPING" else status)


def _reference(affinity: Json, project: str) -> Reference | None:
    values = affinity.get("values", [])
    if (
        affinity.get("consumeReservationType") == "SPECIFIC_RESERVATION"
        and affinity.get("key") == "compute.googleapis.com/reservation-name"
        and len(values) == 1
        and (parts := _REFERENCE.fullmatch(values[0]))
    ):
        return Reference(parts[1] or project, parts[2], parts[3], parts[4])
    return None


def _capacity(config: Json, reservation: Reference | None) -> str:
    if reservation:
        return "reservation"
    if config.get("flexStart"):
        return "flex-start"
    return "spot" if config.get("spot") else "on-demand"
