"""What a user can adjust about the emulated cluster: its description and its durations."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol, Self

from tpu_sandbox.errors import SandboxError
from tpu_sandbox.types import Json

PROJECT_NUMBER = "123456789012"


@dataclass(frozen=True)
class Timings:
    """Seconds that each kind of operation takes, and that the server adds to each request."""

    create: float = 0.3
    delete: float = 0.2
    update: float = 0.1
    request: float = 0.0
    repair: float | None = None
    """None is as long as a create, here and for `upgrade`."""
    upgrade: float | None = None
    repair_after: float = 600.0
    """How long a node is NotReady before GKE repairs its slice."""
    chips: float = 0.0
    """How long a new node is Ready before it offers its chips."""
    startup_taint: float = 0.0
    """How long a new node keeps a network agent's taint."""
    schedule: float = 0.05
    """How long an instance group takes to accept a change."""
    join: float = 0.0
    """How long a VM that an instance group has made runs before its node registers."""


@dataclass(slots=True)
class Quirks:
    """Ways in which GKE is not known to behave, but might. Each is off until it is set."""

    label_updates_recreate_nodes: bool = False
    removes_user_taints: bool = False
    refuses_no_reservation: bool = False
    """On an on-demand TPU pool."""
    error_outlasts_stockout: bool = False
    """A failed pool that gets its nodes after all stays in ERROR."""
    fails_foreign_requests: bool = False
    """Its autoscaler fails ProvisioningRequests of classes that it does not know."""


@dataclass
class ClusterSettings:
    """The one cluster. `overrides` replaces top-level fields of what `clusters.get` returns."""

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
    """Those that GKE offers. A pool may also have the control plane's."""
    end_of_support: Mapping[str, str] = field(default_factory=dict)
    """Dates by minor version, as in {"1.33": "2027-02-01"}. Any other has a year left."""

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
