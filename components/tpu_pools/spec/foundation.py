"""Which of the resources around its pools a stack declares too. Each is off by default."""

from collections.abc import Mapping
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field

from tpu_pools.spec.cluster import AS_CONTROL_PLANE, read_control_plane
from tpu_pools.spec.fields import Flag, Range
from tpu_pools.spec.model import Spec
from tpu_pools.spec.pool_set import ObjectName
from tpu_pools.spec.sharing import Subjects
from tpu_pools.spec.values import dns_name, flag, matching, one_of

_image = matching(r"\S+", "a container image", "write REGISTRY/NAME:TAG")
_network = matching(r"\S+", "a network", "give its name, or its path in a Shared VPC")
_machine_type = dns_name("a machine type", 63)
_Network = Annotated[str, BeforeValidator(_network)]
_Channel = Literal["rapid", "regular", "stable", "extended"]
_channel = one_of("a release channel", get_args(_Channel))
_ControlPlane = Annotated[str, BeforeValidator(read_control_plane), AS_CONTROL_PLANE]


class Part(Spec):
    """A part of the foundation. `true` turns it on with its defaults, a mapping with settings."""


class NewCluster(Part):
    """A TPU-ready GKE cluster, with the stack's `cluster` as its project, location and name."""

    network: _Network | None = Field(
        default=None, description="The cluster's VPC, if not `default`."
    )
    subnetwork: _Network | None = Field(default=None, description="The nodes' subnetwork.")
    release_channel: Annotated[_Channel, BeforeValidator(_channel)] = Field(
        default="regular", description="`rapid`, `regular`, `stable` or `extended`."
    )
    system_machine_type: Annotated[str, BeforeValidator(_machine_type)] = Field(
        default="e2-standard-8", description="The machine type of the system pool."
    )


class Roles(Part):
    """Least-privilege roles, and who is bound to each."""

    provisioners: Subjects = Field(default=(), description="Who runs `up` and rounds.")
    jobs: Subjects = Field(default=(), description="Who requests and leases slices.")
    viewers: Subjects = Field(default=(), description="Who previews and reads status.")


class Kueue(Part):
    """Kueue's flavors for the fleet and, with `provisioningRequests`, its admission check."""

    cluster_queue: ObjectName | None = Field(
        default=None, description="The name of a ClusterQueue to declare over the fleet."
    )
    topology: Flag = Field(
        default=False,
        description="Turns on topology-aware scheduling. Needs `provisioningRequests`.",
    )


class Autoscaler(Part):
    """`tpu-pools autoscale` as a Deployment."""

    image: Annotated[str, BeforeValidator(_image)] = Field(
        description="The container image that has tpu-pools installed."
    )
    replicas: Annotated[int, Range(0, 10)] = Field(
        default=2, description="How many replicas to run."
    )
    control_plane: _ControlPlane | None = Field(
        default=None,
        description="The Kubernetes address that the autoscaler uses, if not the stack's.",
    )


def _switch_or_settings(value: object) -> object:
    if isinstance(value, Mapping | Part):
        return value
    return {} if flag(value) else None


_SWITCHED = BeforeValidator(_switch_or_settings)


class FoundationSpec(Spec):
    """The surrounding resources. A part that is off is None."""

    cluster: Annotated[NewCluster | None, _SWITCHED] = Field(
        default=None, description="A TPU-ready GKE cluster with a system pool."
    )
    node_service_account: Annotated[Part | None, _SWITCHED] = Field(
        default=None,
        description="A service account for the nodes, with the fewest roles that they need.",
    )
    workload_policies: Annotated[Part | None, _SWITCHED] = Field(
        default=None, description="A workload policy for each multi-host tpu7x topology."
    )
    namespace: Annotated[Part | None, _SWITCHED] = Field(
        default=None, description="The fleet's two namespaces."
    )
    roles: Annotated[Roles | None, _SWITCHED] = Field(
        default=None,
        description="Kubernetes roles and the admission policy. Each key lists `user:NAME`,"
        " `group:NAME` or `serviceAccount:NAMESPACE/NAME`.",
    )
    kueue: Annotated[Kueue | None, _SWITCHED] = Field(
        default=None, description="Kueue's flavors, admission check and queue."
    )
    autoscaler: Annotated[Autoscaler | None, _SWITCHED] = Field(
        default=None, description="The autoscaler's Deployment."
    )
