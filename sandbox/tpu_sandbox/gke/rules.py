"""The create bodies that GKE refuses at once."""

import re

from tpu_sandbox.gke import versions
from tpu_sandbox.gke.labels import check_labels
from tpu_sandbox.gke.machines import family, slice_hosts
from tpu_sandbox.gke.pool import Pool
from tpu_sandbox.gke.replies import invalid
from tpu_sandbox.gke.settings import ClusterSettings, Quirks, region_of
from tpu_sandbox.types import Json

_TPU_FAMILIES = {"ct4p", "ct5l", "ct5lp", "ct5p", "ct6e", "tpu7x"}
_PER_ZONE, _TOTAL = {"minNodeCount", "maxNodeCount"}, {"totalMinNodeCount", "totalMaxNodeCount"}


def check_create(pool: Pool, cluster: ClusterSettings, quirks: Quirks) -> None:
    if len(pool.name) > 40:
        raise invalid("Node_pool.name must be less than 40 characters.")
    if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", pool.name):
        raise invalid(
            f'Node_pool.name "{pool.name}" must hold only lowercase letters, digits and hyphens, '
            "start with a letter, and end with a letter or a digit."
        )
    for zone in pool.zones:
        if region_of(zone) != cluster.region or zone == cluster.region:
            raise invalid(f'Location "{zone}" is not a zone of the region "{cluster.region}".')
    limit = 2000 if pool.machine else 1000
    if not 0 <= pool.nodes_per_zone <= limit:
        raise invalid(f"Node_pool.initial_node_count must be between 0 and {limit}.")
    if not 8 <= pool.max_pods <= 256:
        raise invalid("Maximum pods per node must be at least 8 and at most 256.")
    if cluster.routes_based and "maxPodsConstraint" in pool.spec:
        raise invalid("Max pods constraint on node pools needs a VPC-native cluster (IP aliases).")
    versions.check(pool.spec["version"], cluster)
    check_labels(pool.config)
    check_management(pool, pool.spec["management"], cluster)
    _check_capacity(pool, quirks)
    _check_shape(pool)


def check_management(pool: Pool, management: Json, cluster: ClusterSettings) -> None:
    if cluster.release_channel and not management.get("autoUpgrade"):
        channel = cluster.release_channel
        raise invalid(f"Auto_upgrade cannot be false when release_channel {channel} is set.")
    if pool.capacity == "flex-start" and management.get("autoRepair"):
        raise invalid("Flex start node pools do not support auto-repair.")


def check_autoscaling(pool: Pool, autoscaling: Json) -> None:
    if autoscaling.keys() & _PER_ZONE and autoscaling.keys() & _TOTAL:
        raise invalid("Total and per-zone node counts for autoscaling are mutually exclusive.")
    if pool.capacity == "flex-start" and not autoscaling.get("enabled"):
        raise invalid("Flex start node pools need autoscaling.")


def _check_capacity(pool: Pool, quirks: Quirks) -> None:
    affinity = pool.config.get("reservationAffinity", {})
    autoscaling = pool.spec.get("autoscaling", {})
    spot, flex = pool.config.get("spot"), pool.config.get("flexStart")
    queued = pool.spec.get("queuedProvisioning", {}).get("enabled")
    specific = affinity.get("consumeReservationType") == "SPECIFIC_RESERVATION"
    if specific and not pool.reservation:
        raise invalid(
            'A specific reservation needs the key "compute.googleapis.com/reservation-name" '
            "and exactly one reservation as its value."
        )
    none = affinity.get("consumeReservationType") == "NO_RESERVATION"
    if quirks.refuses_no_reservation and none and pool.machine and pool.capacity == "on-demand":
        raise invalid(
            "Reservation affinity NO_RESERVATION is not supported for TPU node pools; "
            "only SPECIFIC_RESERVATION is."
        )
    if spot and (flex or queued):
        raise invalid("Spot VMs cannot be used with flex start or queued provisioning.")
    if specific and (spot or flex or queued):
        raise invalid("Reservations cannot be used with Spot VMs, flex start or queued nodes.")
    if flex and (pool.nodes_per_zone or not autoscaling.get("enabled")):
        raise invalid("Flex start node pools need autoscaling and an initial node count of 0.")
    check_autoscaling(pool, autoscaling)
    if queued and (autoscaling.get("minNodeCount") or autoscaling.get("totalMinNodeCount")):
        raise invalid("Queued provisioning needs a minimum node count of 0.")


def _check_shape(pool: Pool) -> None:
    placement = pool.spec.get("placementPolicy", {})
    topology = placement.get("tpuTopology")
    if not pool.machine:
        if topology or family(pool.machine_type) in _TPU_FAMILIES:
            raise invalid(f'Machine type "{pool.machine_type}" is not a TPU machine type.')
        return
    if pool.config["imageType"].upper().startswith("UBUNTU"):
        raise invalid("TPU node pools do not support Ubuntu node images.")
    if family(pool.machine_type) == "tpu7x" and not pool.config["diskType"].startswith("hyperdisk"):
        raise invalid(f"{pool.machine_type} supports only Hyperdisk boot disks.")
    if not topology:
        if placement:
            raise invalid("A single-host TPU slice pool takes no placement policy.")
        return
    if topology == pool.machine.topology:
        raise invalid(
            "TPU topology can't be specified with single-host TPU slice pool; "
            "please remove the tpu_topology from the node pool creation request."
        )
    hosts = slice_hosts(pool.machine, topology)
    if hosts is None:
        raise invalid(f'TPU topology "{topology}" is not supported by {pool.machine_type}.')
    blue_green = pool.spec["upgradeSettings"].get("strategy") == "BLUE_GREEN"
    if len(pool.zones) > 1 or blue_green:
        raise invalid("A multi-host TPU slice needs exactly one zone, and surge upgrades.")
    wrong_size = f"is not a valid size of TPU pod slice with topology {topology}."
    autoscaling = pool.spec.get("autoscaling", {})
    if autoscaling.get("enabled") and (most := autoscaling.get("maxNodeCount", 0)) != hosts:
        raise invalid(f"Maximum node count {most} {wrong_size}")
    # Under a workload policy it is Compute that objects, later, through the operation.
    if pool.nodes_per_zone not in (0, hosts) and "policyName" not in placement:
        raise invalid(f"Node count {pool.nodes_per_zone} {wrong_size}")
