"""Reading and evicting pods. Only the few fields that matter are decoded, a page at a time."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import msgspec

from tpu_pools.kube.api import Conflict, Json, KubeApi
from tpu_pools.kube.decoding import decoded, timestamp
from tpu_pools.kube.source import Identity, Source, listed_in_parts
from tpu_pools.model import reasons
from tpu_pools.model.pods import (
    TPU_TAINT,
    TTL_ANNOTATIONS,
    Pod,
    Requirement,
    Toleration,
    is_workload,
    selects_a_slice,
)
from tpu_pools.model.reasons import Reason
from tpu_pools.model.snapshot import Node
from tpu_pools.model.stored.refusal import LONGEST_MESSAGE
from tpu_pools.model.stored.relayed import PodSet
from tpu_pools.spec.names import DEVICE_CLASS, HOLDER_LABEL, TPU_RESOURCE, split_name
from tpu_pools.spec.values import clipped

_JOB_SET, _LEADER_WORKER_SET = "jobset.sigs.k8s.io/", "leaderworkerset.sigs.k8s.io/"
_CHIPS = (TPU_RESOURCE, f"deviceclass.resource.kubernetes.io/{DEVICE_CLASS}")


class _Owner(msgspec.Struct):
    kind: str
    name: str


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    namespace: str
    creation_timestamp: str
    resource_version: str = ""
    uid: str = ""
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[_Owner] = []


class _Resources(msgspec.Struct):
    requests: dict[str, str] = {}
    limits: dict[str, str] = {}


class _Container(msgspec.Struct, rename="camel"):
    resources: _Resources = msgspec.field(default_factory=_Resources)
    restart_policy: str = ""


class _Claim(msgspec.Struct, rename="camel"):
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class _Volume(msgspec.Struct, rename="camel"):
    persistent_volume_claim: dict[str, Any] | None = None


class _Spec(msgspec.Struct, rename="camel"):
    node_name: str = ""
    containers: list[_Container] = []
    init_containers: list[_Container] = []
    resource_claims: list[_Claim] = []
    node_selector: dict[str, str] = {}
    scheduling_gates: list[Any] = []
    # Most pods have the same as many others, or need none of these, so they are decoded later.
    volumes: msgspec.Raw = msgspec.Raw(b"[]")
    affinity: msgspec.Raw = msgspec.Raw(b"{}")
    tolerations: msgspec.Raw = msgspec.Raw(b"[]")


class _Condition(msgspec.Struct, rename="camel"):
    type: str
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None


class _Terminated(msgspec.Struct, rename="camel"):
    finished_at: str | None = None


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


async def pods_on(api: KubeApi, nodes: Iterable[Node]) -> list[Pod]:
    """A fresh read of these nodes' pods, node by node: Kubernetes cannot list pods by pool."""
    names = dict.fromkeys(node.name for node in nodes)
    parts = [{"fieldSelector": f"spec.nodeName={name}"} for name in names]
    return [pod for pod in await listed_in_parts(api, PODS, parts) if pod.node in names]


async def why_ignored(api: KubeApi, name: str) -> Reason | None:
    """Why a pod, named `NAMESPACE/NAME`, is in no snapshot. None if there is no such pod."""
    if not (parts := split_name(name)):
        return None
    path, selector = f"/api/v1/namespaces/{parts[0]}/pods", f"metadata.name={parts[1]}"
    async for page in api.pages(path, fieldSelector=selector):
        for text in page.items or ():
            try:
                _read(pod := decoded(text, _Pod))
            except Exception as error:
                return reasons.Damaged(f"it cannot be read: {clipped(str(error), 200)}")
            if pod.status.phase in ("Succeeded", "Failed") or pod.metadata.deletion_timestamp:
                return reasons.PodEnded()
            return reasons.Gated() if pod.spec.scheduling_gates else reasons.NoTpus()
    return None


async def evict(api: KubeApi, pod: Pod) -> None:
    """Evict a pod, unless it is gone or replaced. `Throttled` if a disruption budget forbids it."""
    namespace, _, name = pod.name.partition("/")
    body = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"namespace": namespace, "name": name},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    }
    with suppress(Conflict):
        await api.post_once(f"/api/v1/namespaces/{namespace}/pods/{name}/eviction", body)


def pod_set(template: Json, count: int, fence: str) -> PodSet | None:
    """A pod spec's needs, less those that its fence will meet. None if it needs no TPU host."""
    spec = decoded(msgspec.json.encode(template), _Spec)
    chips, tolerations = _chips(spec), _tolerations(bytes(spec.tolerations))
    if not (chips or spec.resource_claims):
        return None
    # GKE adds this one to each pod that asks for chips.
    tolerations += (Toleration(TPU_RESOURCE, "Exists"),) if chips else ()
    terms = tuple(
        tuple(it for it in term if not (it.key == HOLDER_LABEL and it.holds({it.key: fence})))
        for term in node_terms(spec.node_selector, _affinity(bytes(spec.affinity)))
    )
    return PodSet(count=count, chips=chips, terms=terms, tolerations=tolerations)


def _read(pod: _Pod) -> tuple[Identity, Pod | None]:
    metadata = pod.metadata
    key = f"{metadata.namespace}/{metadata.name}"
    return Identity(key, metadata.resource_version, metadata.labels), _pod(pod)


def _salvage(raw: Json) -> tuple[Identity, Pod | None]:
    """A stand-in for an unreadable pod: a placed one holds its pool, a pending one is no demand."""
    node, phase = raw["spec"].get("nodeName", ""), raw.get("status", {}).get("phase", "")
    containers = [_Container(_Resources({TPU_RESOURCE: "1"}))] if node else []
    metadata = msgspec.convert(raw["metadata"], _Metadata)
    return _read(_Pod(metadata, _Spec(node, containers), _Status(phase)))


PODS = Source("/api/v1/pods", _Pod, _read, salvage=_salvage)
"""Workloads' pods, in every namespace."""


def _pod(pod: _Pod) -> Pod | None:
    """What a snapshot keeps of a pod, or None if it neither holds a pool nor waits for one."""
    metadata, spec = pod.metadata, pod.spec
    owner = metadata.owner_references[0] if metadata.owner_references else None
    chips, annotations = _chips(spec), metadata.annotations
    mirror = "kubernetes.io/config.mirror" in annotations
    if not is_workload(metadata.namespace, owner.kind if owner else None, mirror, chips):
        return None
    done = pod.status.phase in ("Succeeded", "Failed")
    if not spec.node_name and (done or spec.scheduling_gates or metadata.deletion_timestamp):
        return None
    scheduled = next((c for c in pod.status.conditions if c.type == "PodScheduled"), _Condition(""))
    job_set = metadata.labels.get(_JOB_SET + "jobset-name")
    job = owner if owner and owner.kind != "ReplicaSet" else None
    made = _latest(metadata.creation_timestamp)
    placed = spec.node_name and scheduled.last_transition_time
    started = max(made, _latest(placed)) if placed else made
    found = Pod(
        name=f"{metadata.namespace}/{metadata.name}",
        node=spec.node_name or None,
        started=started,
        waited=started - made,
        finished=_finished(pod) if done else None,
        ends=_latest(metadata.deletion_timestamp) if metadata.deletion_timestamp else None,
        ttl=next(
            (clipped(annotations[key]) for key in TTL_ANNOTATIONS if key in annotations), None
        ),
        chips=chips,
        uid=metadata.uid,
        claims=tuple(_path(metadata.namespace, claim) for claim in spec.resource_claims),
        group=_group(metadata, owner),
        owner=f"{metadata.namespace}/{job.name}" if job else None,
        job_set=job_set and f"{metadata.namespace}/{job_set}",
        tolerations=_tolerations(bytes(spec.tolerations)),
        fence=spec.node_selector.get(HOLDER_LABEL),
    )
    if not spec.node_name:
        return _pending(found, pod, scheduled)
    needs_template = chips or found.claims or spec.node_selector
    return replace(found, template=_template(pod)) if needs_template else found


def _pending(found: Pod, pod: _Pod, scheduled: _Condition) -> Pod | None:
    terms = node_terms(pod.spec.node_selector, _affinity(bytes(pod.spec.affinity)))
    found = replace(found, terms=terms)
    claims_tpus = found.claims and found.tolerates(*TPU_TAINT)
    if not (found.chips or selects_a_slice(found) or claims_tpus):
        return None
    tried = scheduled.reason == "Unschedulable"
    since = scheduled.last_transition_time
    return replace(
        found,
        template=_template(pod),
        unschedulable_since=_latest(pod.metadata.creation_timestamp, since) if tried else None,
        message=clipped(scheduled.message, LONGEST_MESSAGE),
    )


@lru_cache(maxsize=256)
def _tolerations(text: bytes) -> tuple[Toleration, ...]:
    return msgspec.json.decode(text, type=tuple[Toleration, ...])


@lru_cache(maxsize=16)
def _affinity(text: bytes) -> Json:
    return msgspec.json.decode(text, type=Json)


def _template(pod: _Pod) -> str:
    """A hash of what decides where a pod can run, the same for all pods of one template."""
    spec, affinity = pod.spec, _affinity(bytes(pod.spec.affinity))
    tolerations = _tolerations(bytes(spec.tolerations))
    volumes = msgspec.json.decode(spec.volumes, type=list[_Volume])
    claims = [_path(pod.metadata.namespace, claim) for claim in spec.resource_claims]
    constraints = [
        pod.metadata.namespace,
        (node_terms(spec.node_selector, affinity), tolerations, claims, sorted(affinity)),
        (spec.containers, spec.init_containers),
        [volume for volume in volumes if volume.persistent_volume_claim],
    ]
    return hashlib.sha256(msgspec.json.encode(constraints, order="sorted")).hexdigest()[:16]


def _chips(spec: _Spec) -> int:
    """A pod's chips, as the scheduler counts: sidecars add up, other init containers do not."""
    chips = sum(map(_container_chips, spec.containers))
    if not spec.init_containers:
        return chips
    sidecars = sum(
        _container_chips(it) for it in spec.init_containers if it.restart_policy == "Always"
    )
    return max(chips + sidecars, *map(_container_chips, spec.init_containers))


def _container_chips(container: _Container) -> int:
    resources = container.resources
    quantities = (resources.requests.get(name) or resources.limits.get(name, "") for name in _CHIPS)
    return sum(map(chip_count, filter(None, quantities)))


def chip_count(quantity: str) -> int:
    """Parse a quantity such as `4`, `1e3`, `2k` or `1Ki`. No chip comes in fractions."""
    number = quantity.rstrip("kKMGTPEi")
    power = " KMGTPE".index(quantity.removeprefix(number)[:1].upper())
    return int(float(number) * (1024 if quantity.endswith("i") else 1000) ** power)


def _path(namespace: str, claim: _Claim) -> str:
    if claim.resource_claim_name:
        return f"namespaces/{namespace}/resourceclaims/{claim.resource_claim_name}"
    return f"namespaces/{namespace}/resourceclaimtemplates/{claim.resource_claim_template_name}"


def _group(metadata: _Metadata, owner: _Owner | None) -> str | None:
    """The key of the pods that need one slice together, in a JobSet, Ray or LeaderWorkerSet."""
    labels = metadata.labels
    if job_set := labels.get(_JOB_SET + "jobset-name"):
        replica = [labels.get(_JOB_SET + key) for key in ("replicatedjob-name", "job-index")]
        job = owner.name if owner else labels.get("batch.kubernetes.io/job-name", replica)
        return f"{metadata.namespace}/jobset/{job_set}/{job}"
    if ray := labels.get("ray.io/worker-group-replica-name") or labels.get("replicaIndex"):
        return f"{metadata.namespace}/ray/{labels.get('ray.io/cluster')}/{ray}"
    if leaders := labels.get(_LEADER_WORKER_SET + "name"):
        keys = ("template-revision-hash", "group-index", "subgroup-index")
        place = (labels.get(_LEADER_WORKER_SET + key) for key in keys)
        return f"{metadata.namespace}/lws/{leaders}/{'/'.join(filter(None, place))}"
    return None


def _latest(*times: str | None) -> float:
    return max(map(timestamp, times))


def _finished(pod: _Pod) -> float:
    ends = [
        c.state.terminated.finished_at for c in pod.status.container_statuses if c.state.terminated
    ]
    changes = [condition.last_transition_time for condition in pod.status.conditions]
    return _latest(pod.metadata.creation_timestamp, *(ends if any(ends) else changes))


def node_terms(selector: dict[str, str], affinity: Json) -> tuple[tuple[Requirement, ...], ...]:
    """A pod's selector and required affinity, as alternative lists of requirements."""
    always = tuple(Requirement(key, "In", (value,)) for key, value in selector.items())
    required = affinity.get("nodeAffinity", {}).get(
        "requiredDuringSchedulingIgnoredDuringExecution"
    )
    if not required:
        return (always,)
    return tuple(
        always + msgspec.convert(term["matchExpressions"], tuple[Requirement, ...])
        for term in required["nodeSelectorTerms"]
        # A term on fields names one node, which no new pool would have.
        if term.get("matchExpressions") and not term.get("matchFields")
    )
