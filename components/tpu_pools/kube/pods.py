"""Reading pods. Only the few fields that matter are decoded, a page at a time."""

import asyncio
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import msgspec

from tpu_pools.kube.api import KubeApi
from tpu_pools.model.pods import TTL_ANNOTATIONS, Pod, Requirement, Toleration, is_workload
from tpu_pools.model.snapshot import Node
from tpu_pools.spec.names import TPU_RESOURCE

PODS = "/api/v1/pods"
_FEW_NODES = 16


class _Owner(msgspec.Struct):
    kind: str
    name: str


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    namespace: str
    creation_timestamp: datetime
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[_Owner] = []


class _Resources(msgspec.Struct):
    requests: dict[str, str] = {}
    limits: dict[str, str] = {}


class _Container(msgspec.Struct):
    resources: _Resources = msgspec.field(default_factory=_Resources)


class _Spec(msgspec.Struct, rename="camel"):
    node_name: str = ""
    containers: list[_Container] = []
    node_selector: dict[str, str] = {}
    scheduling_gates: list[Any] = []
    # Only pending pods need these two, so they are decoded later.
    affinity: msgspec.Raw = msgspec.Raw(b"{}")
    tolerations: msgspec.Raw = msgspec.Raw(b"[]")


class _Condition(msgspec.Struct, rename="camel"):
    type: str
    last_transition_time: datetime | None = None


class _Terminated(msgspec.Struct, rename="camel"):
    finished_at: datetime | None = None


class _State(msgspec.Struct):
    terminated: _Terminated | None = None


class _ContainerStatus(msgspec.Struct):
    state: _State = msgspec.field(default_factory=_State)


class _Status(msgspec.Struct, rename="camel"):
    phase: str = "Pending"
    conditions: list[_Condition] = []
    container_statuses: list[_ContainerStatus] = []


class _Pod(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec
    status: _Status = msgspec.field(default_factory=_Status)


async def list_pods(api: KubeApi, **selectors: str) -> list[Pod]:
    """Workloads' pods in every namespace. Kubernetes cannot list them by pool."""
    pages = api.pages(PODS, _Pod, **selectors)
    return [pod async for page in pages for pod in filter(None, map(_pod, page))]


async def pods_on(api: KubeApi, nodes: Sequence[Node]) -> list[Pod]:
    """At least the pods on `nodes`. For a few nodes, that is far less than all pods."""
    if len(nodes) > _FEW_NODES:
        return await list_pods(api, fieldSelector="spec.nodeName!=")
    lists = (list_pods(api, fieldSelector=f"spec.nodeName={node.name}") for node in nodes)
    return [pod for pods in await asyncio.gather(*lists) for pod in pods]


def _pod(pod: _Pod) -> Pod | None:
    metadata, spec = pod.metadata, pod.spec
    owner = metadata.owner_references[0] if metadata.owner_references else None
    chips = sum(_chips(container.resources) for container in spec.containers)
    mirror = "kubernetes.io/config.mirror" in metadata.annotations
    if not is_workload(metadata.namespace, owner.kind if owner else None, mirror, chips):
        return None
    name, group = f"{metadata.namespace}/{metadata.name}", _group(metadata, owner)
    done = pod.status.phase in ("Succeeded", "Failed")
    if spec.node_name:
        scheduled = [
            c.last_transition_time for c in pod.status.conditions if c.type == "PodScheduled"
        ]
        return Pod(
            name=name,
            node=spec.node_name,
            started=_latest(metadata.creation_timestamp, *scheduled),
            finished=_finished(pod) if done else None,
            ttl=next(
                (metadata.annotations[k] for k in TTL_ANNOTATIONS if k in metadata.annotations),
                None,
            ),
            chips=chips,
            group=group,
        )
    if done or not chips or spec.scheduling_gates or metadata.deletion_timestamp:
        return None
    tolerations = msgspec.json.decode(spec.tolerations, type=tuple[Toleration, ...])
    return Pod(name=name, chips=chips, group=group, terms=_terms(spec), tolerations=tolerations)


def _chips(resources: _Resources) -> int:
    quantity = resources.requests.get(TPU_RESOURCE) or resources.limits.get(TPU_RESOURCE, "0")
    return int(quantity) if quantity.isdigit() else 0


def _group(metadata: _Metadata, owner: _Owner | None) -> str | None:
    labels = metadata.labels
    if job_set := labels.get("jobset.sigs.k8s.io/jobset-name"):
        replica = [
            labels.get(f"jobset.sigs.k8s.io/{key}") for key in ("replicatedjob-name", "job-index")
        ]
        job = owner.name if owner else labels.get("batch.kubernetes.io/job-name", replica)
        return f"{metadata.namespace}/jobset/{job_set}/{job}"
    if ray := labels.get("ray.io/worker-group-replica-name") or labels.get("replicaIndex"):
        return f"{metadata.namespace}/ray/{labels.get('ray.io/cluster')}/{ray}"
    return None


def _latest(*times: datetime | None) -> float:
    return max(time.timestamp() for time in times if time)


def _finished(pod: _Pod) -> float:
    ends = [
        c.state.terminated.finished_at for c in pod.status.container_statuses if c.state.terminated
    ]
    changes = [condition.last_transition_time for condition in pod.status.conditions]
    return _latest(pod.metadata.creation_timestamp, *(ends if any(ends) else changes))


def _terms(spec: _Spec) -> tuple[tuple[Requirement, ...], ...]:
    always = tuple(Requirement(key, "In", (value,)) for key, value in spec.node_selector.items())
    affinity = msgspec.json.decode(spec.affinity).get("nodeAffinity", {})
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution")
    if not required:
        return (always,)
    return tuple(
        always + msgspec.convert(term["matchExpressions"], tuple[Requirement, ...])
        for term in required["nodeSelectorTerms"]
        # A term on fields names one node, which no new pool would have.
        if term.get("matchExpressions") and not term.get("matchFields")
    )
