"""Which of the resources around its pools a stack declares too. Each is off by default."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from tpu_pools.spec.fields import AS_STRING, STRING, Range, one_or_more
from tpu_pools.spec.model import Reads, ReadsNested, Spec
from tpu_pools.spec.pool_set import ObjectName
from tpu_pools.spec.values import flag, list_of, matching

_subject = matching(
    r"(user|group):\S+|serviceAccount:[a-z0-9-]+/[a-z0-9.-]+",
    "an RBAC subject",
    "write user:NAME, group:NAME or serviceAccount:NAMESPACE/NAME",
)
_image = matching(r"\S+", "a container image", "write REGISTRY/NAME:TAG")
_Subjects = Annotated[tuple[str, ...], Reads(list_of(_subject)), one_or_more(STRING)]


class Part(Spec):
    """A part of the foundation. `true` turns it on with its defaults, a mapping with settings."""


class Roles(Part):
    """Least-privilege roles, and who is bound to each."""

    provisioners: _Subjects = Field(default=(), description="Who runs `up` and rounds.")
    jobs: _Subjects = Field(default=(), description="Who requests and leases slices.")
    viewers: _Subjects = Field(default=(), description="Who previews and reads status.")


class Kueue(Part):
    """A Kueue ResourceFlavor for each set."""

    cluster_queue: ObjectName | None = Field(
        default=None, description="The name of a ClusterQueue to declare over those flavors."
    )


class Autoscaler(Part):
    """`tpu-pools autoscale` as a Deployment."""

    image: Annotated[str, Reads(_image), AS_STRING] = Field(
        description="The container image that has tpu-pools installed."
    )
    replicas: Annotated[int, Range(0, 10)] = Field(default=2, description="How many to run.")


def _switched(part: type[Part]) -> ReadsNested:
    def read(value: object, stored: bool) -> Part | None:
        if isinstance(value, Mapping | part):
            return part.parse(value, stored)
        return part.parse({}) if flag(value) else None

    return ReadsNested(read)


class FoundationSpec(Spec):
    """The surrounding resources. A part that is off is None."""

    cluster: Annotated[Part | None, _switched(Part)] = Field(
        default=None, description="A TPU-ready GKE cluster with a system pool."
    )
    node_service_account: Annotated[Part | None, _switched(Part)] = Field(
        default=None, description="A service account for the nodes, with the least roles."
    )
    workload_policies: Annotated[Part | None, _switched(Part)] = Field(
        default=None, description="A workload policy for each multi-host tpu7x topology."
    )
    namespace: Annotated[Part | None, _switched(Part)] = Field(
        default=None, description="The fleet's Kubernetes namespace."
    )
    roles: Annotated[Roles | None, _switched(Roles)] = Field(
        default=None, description="Kubernetes roles, and who is bound to each."
    )
    kueue: Annotated[Kueue | None, _switched(Kueue)] = Field(
        default=None, description="A Kueue ResourceFlavor for each set."
    )
    autoscaler: Annotated[Autoscaler | None, _switched(Autoscaler)] = Field(
        default=None, description="The autoscaler's Deployment."
    )
