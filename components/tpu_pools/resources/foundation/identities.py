"""The Google identities of a fleet. Their names follow from the spec, so previews know them."""

import re
from hashlib import sha256
from typing import Any, Literal

from tpu_pools.resources.foundation.plain import derive
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.foundation import FoundationSpec
from tpu_pools.spec.settings import explicit_fields

Purpose = Literal["nodes", "scaler"]

NODE_ROLE = "roles/container.defaultNodeServiceAccount"
PULL_ROLE = "roles/artifactregistry.reader"
AUTOSCALER_PERMISSIONS = (
    "compute.reservations.get",
    "container.clusters.connect",
    "container.clusters.get",
    "container.clusters.list",
    # GKE has no permission for node pools alone.
    "container.clusters.update",
    "container.operations.list",
)
SHARED_POOL_PERMISSIONS = (
    "compute.instanceGroupManagers.get",
    "compute.instanceGroupManagers.list",
    "compute.instanceGroupManagers.update",
    "compute.zoneOperations.get",
)

_GCR_LOCATIONS = {"gcr.io": "us", "us.gcr.io": "us", "eu.gcr.io": "europe", "asia.gcr.io": "asia"}


def autoscaler_permissions(fleet: FleetSpec) -> list[str]:
    more = SHARED_POOL_PERMISSIONS if fleet.shares_pools else ()
    return sorted((*AUTOSCALER_PERMISSIONS, *more))


def account_id(purpose: Purpose, fleet: str) -> str:
    """A service account's ID, within the 30 characters that IAM allows."""
    return f"tpu-{purpose}-{fleet[:12].rstrip('-')}-{sha256(fleet.encode()).hexdigest()[:6]}"


def account_email(purpose: Purpose, fleet: str, project: str) -> Any:
    def email(project: str) -> str:
        # The accounts of project example.com:ml end in @ml.example.com.iam.gserviceaccount.com.
        domain = ".".join(reversed(project.split(":")))
        return f"{account_id(purpose, fleet)}@{domain}.iam.gserviceaccount.com"

    return derive(email, project)


def workload_pool(project: str) -> Any:
    return derive("{}.svc.id.goog".format, project)


def workload_identity(project: str, namespace: str, name: str) -> Any:
    """What Google, and so GKE's RBAC, calls a pod that has this Kubernetes ServiceAccount."""
    return derive("serviceAccount:{}[{}/{}]".format, workload_pool(project), namespace, name)


def with_node_account(fleet: FleetSpec, parts: FoundationSpec) -> FleetSpec:
    """The spec with the foundation's account as its nodes' default, unless it names another."""
    if fleet.default_service_account is None and (parts.node_service_account or parts.cluster):
        email = account_email("nodes", fleet.fleet, fleet.cluster.project)
        return fleet.model_copy(update={"default_service_account": email})
    return fleet


def node_account(fleet: FleetSpec, set: str) -> str:
    """The account of the set's next pool. `default` is Compute Engine's."""
    given = explicit_fields(fleet.sets[set])["config"].get("serviceAccount")
    return next(a for a in (given, fleet.default_service_account, "default") if a is not None)


def repository_of(image: str) -> dict[str, str] | None:
    """The Artifact Registry repository that holds an image, or None for another registry."""
    # The images of project example.com:ml are under example.com/ml.
    if not (parts := re.fullmatch(r"([^/]+)/((?:[^/]+\.[^/]+/)?[^/]+)/([^/]+).*", image)):
        return None
    host, project = parts[1], parts[2].replace("/", ":")
    if host in _GCR_LOCATIONS:
        return {"project": project, "location": _GCR_LOCATIONS[host], "repository": host}
    if host.endswith("-docker.pkg.dev"):
        return {"project": project, "location": host.rpartition("-")[0], "repository": parts[3]}
    return None
