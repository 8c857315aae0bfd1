"""What a user can adjust about the emulated cluster: its description and its durations."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol, Self

from tpu_sandbox.errors import SandboxError
from tpu_sandbox.types import Json

PROJECT_NUMBER = "123456789012"


@dataclass(frozen=True)
class Timings:
    """How long things take, in seconds.

    - create, delete, update: Those operations on a pool.
    - request: The server's delay before each request.
    - repair, upgrade: Those operations. None is as long as a create.
    - repair_after: How long a node is NotReady before GKE repairs its slice.
    - chips: How long a new node is Ready with no `google.com/tpu`. Not for `add_pool`.
    - startup_taint: How long a new node keeps the taint `node.cilium.io/agent-not-ready`. Likewise.
    - schedule: An instance group's operation, which ends when its work is only scheduled.
    - join: How long a group's new VM runs before its node registers.
    """

    create: float = 0.3
    delete: float = 0.2
    update: float = 0.1
    request: float = 0.0
    repair: float | None = None
    upgrade: float | None = None
    repair_after: float = 600.0
    chips: float = 0.0
    startup_taint: float = 0.0
    schedule: float = 0.05
    join: float = 0.0


@dataclass(slots=True)
class Quirks:
    """Ways in which GKE is not known to behave, but might. Each is off until it is set.

    - label_updates_recreate_nodes: An update that changes a pool's labels re-creates its nodes.
    - removes_user_taints: A taint that someone puts on a Node is taken off within about 0.1 s.
    - refuses_no_reservation: An on-demand TPU pool with NO_RESERVATION is a 400.
    - error_outlasts_stockout: A pool whose hosts arrive after a stockout stays in ERROR.
    - fails_foreign_requests: Every ProvisioningRequest gets the condition Failed.

    The second and the last need a sandbox's cluster, so they do nothing in a bare `GkeModel`.
    """

    label_updates_recreate_nodes: bool = False
    removes_user_taints: bool = False
    refuses_no_reservation: bool = False
    error_outlasts_stockout: bool = False
    fails_foreign_requests: bool = False


@dataclass
class ClusterSettings:
    """What GKE says of the one cluster.

    - routes_based: The cluster is not VPC-native, so a create with `maxPodsConstraint` is refused.
    - overrides: Replaces top-level fields of what `clusters.get` returns.
    - valid_versions: What `getServerConfig` lists. A pool may have the cluster's `version`, or one
      of these that is older by at most two minor versions.
    - end_of_support: What `fetchNodePoolUpgradeInfo` says, as in {"1.33": "2027-02-01"}. Any other
      minor version has a year left. No upgrade is forced.
    """

    project: str = "acme-ml"
    location: str = "us-east5"
    name: str = "training"
    locations: tuple[str, ...] = ("us-east5-a", "us-east5-b", "us-east5-c")
    version: str = "1.34.3-gke.1000000"
    release_channel: str | None = None
    workload_identity: bool = True
    routes_based: bool = False
    endpoint: str = ""
    ca_certificate: str = ""
    overrides: Json = field(default_factory=dict)
    valid_versions: tuple[str, ...] = (
        "1.34.3-gke.1000000",
        "1.33.5-gke.1000000",
        "1.32.9-gke.1000000",
    )
    end_of_support: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def named(cls, path: str) -> Self:
        if len(parts := path.split("/")) != 3 or not all(parts):
            raise SandboxError(f"cluster is {path!r}; write PROJECT/LOCATION/NAME.")
        project, location, name = parts
        regional = location == region_of(location)
        zones = tuple(f"{location}-{zone}" for zone in "abc") if regional else (location,)
        return cls(project, location, name, zones)

    @property
    def region(self) -> str:
        return region_of(self.location)

    @property
    def path(self) -> str:
        return f"projects/{self.project}/locations/{self.location}/clusters/{self.name}"

    def project_id(self, name_or_number: str) -> str:
        return self.project if name_or_number == PROJECT_NUMBER else name_or_number

    def link(self, tail: str) -> str:
        """A link as operations carry them, with the project's number in place of its name."""
        kind = "locations" if self.location == self.region else "zones"
        root = f"https://container.googleapis.com/v1/projects/{PROJECT_NUMBER}"
        return f"{root}/{kind}/{self.location}/{tail}"

    def describe(self, pools: list[Json]) -> Json:
        """The Cluster that `clusters.get` returns."""
        addresses = {"publicEndpoint": self.endpoint, "privateEndpoint": self.endpoint}
        cluster: Json = {
            "name": self.name,
            "location": self.location,
            "zone": self.location,
            "locations": list(self.locations),
            "status": "RUNNING",
            "selfLink": f"https://container.googleapis.com/v1/{self.path}",
            "currentMasterVersion": self.version,
            "ipAllocationPolicy": {"useRoutes" if self.routes_based else "useIpAliases": True},
            "endpoint": self.endpoint,
            "masterAuth": {"clusterCaCertificate": self.ca_certificate},
            "controlPlaneEndpointsConfig": {
                # Every cluster names a DNS endpoint, which by default refuses users.
                "dnsEndpointConfig": {"endpoint": self.endpoint},
                "ipEndpointsConfig": {"enabled": True, "enablePublicEndpoint": True, **addresses},
            },
        }
        if pools:
            cluster["nodePools"] = pools
        if self.release_channel:
            cluster["releaseChannel"] = {"channel": self.release_channel}
        if self.workload_identity:
            cluster["workloadIdentityConfig"] = {"workloadPool": f"{self.project}.svc.id.goog"}
        return cluster | self.overrides


class Settings(Protocol):
    """The attributes of the model that a user may assign at any time, so parts read them afresh."""

    timings: Timings
    cluster: ClusterSettings
    quirks: Quirks
    operation_cap: int
    writes_per_minute: int


def region_of(location: str) -> str:
    return "-".join(location.split("-")[:2])
