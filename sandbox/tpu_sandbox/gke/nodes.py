"""The Kubernetes Nodes that GKE would register for a pool."""

from tpu_sandbox.gke.labels import EFFECTS
from tpu_sandbox.gke.machines import TPU, family
from tpu_sandbox.gke.pool import Pool
from tpu_sandbox.gke.resources import resources_of
from tpu_sandbox.gke.settings import region_of
from tpu_sandbox.types import Json

_NOT_READY = {"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}
_STARTING = {"key": "node.cilium.io/agent-not-ready", "value": "true", "effect": "NoSchedule"}
_MAINTENANCE = [
    {"key": f"cloud.google.com/{key}", "effect": "NoSchedule"}
    for key in ("impending-node-termination", "maintenance-window-started")
]


def nodes_of(pool: Pool) -> list[Json]:
    if pool.instances is not None:
        return [node for each in pool.instances.values() for node in nodes_of(each)]
    config = pool.node_pool.config
    labels = config.get("labels", {}) | _gke_labels(pool.node_pool)
    taints = [taint | {"effect": EFFECTS[taint["effect"]]} for taint in config.get("taints", [])]
    nodes = []
    for index in range(pool.hosts):
        name = pool.node_name(index)
        zone = pool.zone_of(index)
        place = {
            "kubernetes.io/hostname": name,
            "topology.gke.io/zone": zone,
            "topology.kubernetes.io/region": region_of(zone),
            "topology.kubernetes.io/zone": zone,
        }
        own = [_NOT_READY] if index < pool.health.unready else []
        if "taint" in pool.starting:
            own.append(_STARTING)
        if index < pool.health.in_maintenance:
            own += _MAINTENANCE
            place["cloud.google.com/active-node-maintenance"] = "ONGOING"
        nodes.append(
            {
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": {"name": name, "labels": labels | place},
                "spec": {"taints": taints + own},
                "status": _status(pool, index),
            }
        )
    return nodes


def _status(pool: Pool, index: int) -> Json:
    pods = {"pods": str(pool.max_pods)}
    capacity, allocatable = (each | pods for each in resources_of(pool.machine_type))
    if pool.machine and "chips" not in pool.starting:
        capacity[TPU] = str(pool.machine.chips)
        allocatable[TPU] = "0" if index < pool.health.without_chips else capacity[TPU]
    ready: Json = {"type": "Ready", "status": "True", "reason": "KubeletReady"}
    if index < pool.health.unready:
        since = pool.health.unready_since
        ready |= {"status": "False", "reason": "KubeletNotReady", "lastTransitionTime": since}
    return {
        "capacity": capacity,
        "allocatable": allocatable,
        "conditions": [ready],
        "nodeInfo": {"kubeletVersion": f"v{pool.node_pool.spec['version']}"},
    }


def _gke_labels(pool: Pool) -> dict[str, str]:
    labels: dict[str, str | None] = {
        "gke-nodepool": pool.name,
        "machine-family": family(pool.machine_type),
        "gke-provisioning": "spot" if pool.capacity == "spot" else "standard",
        "gke-spot": "true" if pool.capacity == "spot" else None,
        "placement-policy-name": pool.spec.get("placementPolicy", {}).get("policyName"),
    }
    if pool.capacity == "flex-start":
        labels |= {"gke-provisioning": "flex-start", "gke-flex-start": "true"}
    if pool.machine:
        labels["gke-tpu-accelerator"] = pool.machine.accelerator
        labels["gke-tpu-topology"] = pool.topology or pool.machine.topology
        labels["gke-accelerator-count"] = str(pool.machine.chips)
    if pool.reservation:
        labels["reservation-name"] = pool.reservation.name
        labels["reservation-project"] = pool.reservation.project
        labels["reservation-blocks"] = pool.reservation.block
        labels["reservation-subblocks"] = pool.reservation.sub_block
        labels["protection-tier"] = "STANDARD" if pool.machine else None
    identity = pool.config.get("workloadMetadataConfig", {}).get("mode") == "GKE_METADATA"
    return {
        **({"iam.gke.io/gke-metadata-server-enabled": "true"} if identity else {}),
        "kubernetes.io/arch": "amd64",
        "kubernetes.io/os": "linux",
        "node.kubernetes.io/instance-type": pool.machine_type,
        **{f"cloud.google.com/{key}": value for key, value in labels.items() if value},
    }
