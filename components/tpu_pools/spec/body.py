"""The NodePool that GKE is asked to create, and the labels that its nodes will carry."""

from dataclasses import dataclass
from typing import Any

from tpu_pools.spec import names
from tpu_pools.spec.capacity import Offer
from tpu_pools.spec.catalogue import GENERATIONS
from tpu_pools.spec.cluster import region_of
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.labels import Taint
from tpu_pools.spec.live import gke_taint
from tpu_pools.spec.node_pool import merge
from tpu_pools.spec.pool_set import PoolSet
from tpu_pools.spec.settings import explicit_fields, set_labels, user_taints
from tpu_pools.spec.shapes import Shape

_GKE = "cloud.google.com/"
_GKE_DEFAULT_SCOPES = (
    *("devstorage.read_only", "logging.write", "monitoring"),
    *("service.management.readonly", "servicecontrol", "trace.append"),
)

# GKE's own default adds a node first, for which a full reservation has no room.
_WITHOUT_SURGE = {"strategy": "SURGE", "maxSurge": 0, "maxUnavailable": 1}


@dataclass(frozen=True)
class ClusterTraits:
    """The cluster's settings that a pool's defaults depend on."""

    workload_identity: bool = False
    release_channel: bool = False
    extended_support: bool = False
    routes_based: bool = False
    version: str = ""
    """The control plane's version, which a new pool gets if its set names none."""
    valid_versions: tuple[str, ...] = ()
    """The node versions that GKE offers. Empty if no set names one, or reading is forbidden."""


def node_pool_body(
    fleet: FleetSpec, set: str, index: int, offer: Offer, traits: ClusterTraits
) -> dict[str, Any]:
    """The NodePool's JSON: our defaults, then the user's settings, then what makes it this pool."""
    spec = fleet.sets[set]
    identity = {
        "name": names.pool_name(fleet.fleet, set, index),
        "locations": [offer.zone],
        "initialNodeCount": spec.shape.hosts,
        "config": {
            "machineType": spec.shape.machine_type,
            "labels": pool_labels(fleet, set, index),
            "resourceLabels": {
                names.FLEET_RESOURCE_LABEL: fleet.fleet,
                names.SET_RESOURCE_LABEL: set,
            },
        },
    }
    defaults = _defaults(spec.shape, traits)
    if fleet.default_service_account is not None:
        defaults["config"]["serviceAccount"] = fleet.default_service_account
    body = merge(merge(defaults, explicit_fields(spec)), identity)
    body["config"].setdefault("oauthScopes", _scopes(body["config"].get("serviceAccount")))
    if traits.release_channel and not body["management"]["autoUpgrade"]:
        # A channel refuses `autoUpgrade: false`. An exclusion has the same effect.
        body["management"]["autoUpgrade"] = True
        body = merge({"maintenancePolicy": upgrade_exclusion(True)}, body)
    if offer.type != "flex-start":  # GKE has a strategy of its own for those.
        body.setdefault("upgradeSettings", dict(_WITHOUT_SURGE))
    if traits.routes_based:
        del body["maxPodsConstraint"]
    if taints := pool_taints(fleet, set):
        body["config"]["taints"] = [gke_taint(taint) for taint in taints]
    if spec.shape.multi_host:
        # GKE accepts COMPACT on a slice that needs a workload policy, and then fails the pool.
        placement = {} if spec.shape.needs_workload_policy else {"type": "COMPACT"}
        if (policy := workload_policy_name(fleet, set)) is not None:
            placement["policyName"] = policy
        body["placementPolicy"] = {**placement, "tpuTopology": spec.shape.topology}
    return merge(body, _capacity_fields(offer, spec.shape))


def as_shared(body: dict[str, Any]) -> dict[str, Any]:
    """The body of a shared pool, which starts empty and has a slice in each node."""
    labels = {names.SHARED_LABEL: names.MADE}
    return merge(body, {"initialNodeCount": 0, "config": {"labels": labels}})


def upgrade_exclusion(enabled: bool) -> dict[str, Any]:
    """The `maintenancePolicy` that keeps GKE from upgrading a pool on a release channel."""
    return {"exclusionUntilEndOfSupport": {"enabled": enabled}}


def _defaults(shape: Shape, traits: ClusterTraits) -> dict[str, Any]:
    config: dict[str, Any] = {
        "shieldedInstanceConfig": {"enableSecureBoot": True, "enableIntegrityMonitoring": True},
    }
    if traits.workload_identity:
        config["workloadMetadataConfig"] = {"mode": "GKE_METADATA"}
    if GENERATIONS[shape.generation].needs_hyperdisk:
        config["diskType"] = "hyperdisk-balanced"
    return {
        "config": config,
        # An upgrade restarts the whole slice, whatever runs on it.
        "management": {"autoRepair": True, "autoUpgrade": False},
        # GKE's 110 would take eight times the pod addresses for nodes that run one workload.
        "maxPodsConstraint": {"maxPodsPerNode": "15"},
    }


def _scopes(account: str | None) -> list[str]:
    """The default OAuth scopes. Compute's default account, often an Editor, gets narrow ones."""
    scopes = _GKE_DEFAULT_SCOPES if account in (None, "", "default") else ("cloud-platform",)
    return [f"https://www.googleapis.com/auth/{scope}" for scope in scopes]


def _capacity_fields(offer: Offer, shape: Shape) -> dict[str, Any]:
    # Left unsaid, GKE could draw on any open reservation, outside every budget.
    affinity: dict[str, Any] = {"consumeReservationType": "NO_RESERVATION"}
    if offer.reservation:
        affinity = {
            "consumeReservationType": "SPECIFIC_RESERVATION",
            "key": "compute.googleapis.com/reservation-name",
            "values": [str(offer.reservation)],
        }
    if offer.type == "spot":
        return {"config": {"spot": True}}
    if offer.type == "flex-start":
        return {
            "config": {"flexStart": True, "reservationAffinity": affinity},
            "initialNodeCount": 0,
            "autoscaling": {"enabled": True, "maxNodeCount": shape.hosts, "locationPolicy": "ANY"},
            "management": {"autoRepair": False},
        }
    return {} if offer.any_reservation else {"config": {"reservationAffinity": affinity}}


def pool_labels(fleet: FleetSpec, set: str, index: int | None) -> dict[str, str]:
    """The body's node labels. Without an index, those that all the set's pools share."""
    return set_labels(fleet.fleet, set, fleet.sets[set], index)


def pool_taints(fleet: FleetSpec, set: str) -> tuple[Taint, ...]:
    """The body's taints. GKE adds the TPU taint itself."""
    return fleet.remember(_pool_taints, set)


def _pool_taints(fleet: FleetSpec, set: str) -> tuple[Taint, ...]:
    return set_taints(set, fleet.sets[set])


def set_taints(set: str, spec: PoolSet) -> tuple[Taint, ...]:
    return user_taints(spec) + ((Taint(names.LEASE_ONLY_TAINT, set),) if spec.lease_only else ())


def node_labels(fleet: FleetSpec, set: str, offer: Offer) -> dict[str, str]:
    """The labels of every node of the set's pools on this offer, GKE's own included."""
    shape = fleet.sets[set].shape
    from_gke = {
        "gke-provisioning": offer.type if offer.type in ("spot", "flex-start") else "standard",
        "gke-spot": "true" if offer.type == "spot" else None,
        "gke-flex-start": "true" if offer.type == "flex-start" else None,
        "placement-policy-name": workload_policy_name(fleet, set),
        "gke-accelerator-count": str(shape.chips_per_host),
        "machine-family": shape.family,
        "gke-os-distribution": "cos",
        "gke-container-runtime": "containerd",
    }
    if ref := offer.reservation:
        from_gke |= {
            "reservation-name": ref.name,
            "reservation-project": ref.project,
            "reservation-blocks": ref.block,
            "reservation-subblocks": ref.sub_block,
        }
    return {
        **pool_labels(fleet, set, None),
        **node_selector(fleet.fleet, set, shape),
        **{_GKE + key: value for key, value in from_gke.items() if value is not None},
        names.ZONE_LABEL: offer.zone,
        "topology.kubernetes.io/region": region_of(offer.zone),
        "topology.gke.io/zone": offer.zone,
        "failure-domain.beta.kubernetes.io/zone": offer.zone,
        "failure-domain.beta.kubernetes.io/region": region_of(offer.zone),
        "iam.gke.io/gke-metadata-server-enabled": "true",
        "node.kubernetes.io/instance-type": shape.machine_type,
        "kubernetes.io/os": "linux",
        "kubernetes.io/arch": "amd64",
    }


def node_selector(fleet_name: str, set: str, shape: Shape) -> dict[str, str]:
    """A selector for the set's nodes. GKE makes a TPU pod name accelerator and topology."""
    return {
        names.FLEET_LABEL: fleet_name,
        names.SET_LABEL: set,
        names.ACCELERATOR_LABEL: shape.gke_accelerator,
        names.TOPOLOGY_LABEL: shape.topology,
    }


def workload_policy_name(fleet: FleetSpec, set: str) -> str | None:
    """The Compute policy that the set's pools name, if any."""
    spec = fleet.sets[set]
    if spec.workload_policy is not None or not spec.shape.needs_workload_policy:
        return spec.workload_policy
    return names.default_workload_policy(fleet.fleet, spec.shape.topology)
