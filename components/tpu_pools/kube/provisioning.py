"""Reading ProvisioningRequests, with their PodTemplates and Workloads, and answering them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec

from tpu_pools.kube.api import Json, KubeApi
from tpu_pools.kube.decoding import rfc3339, timestamp
from tpu_pools.kube.pods import pod_set
from tpu_pools.kube.source import Identity, Item, Source, listed
from tpu_pools.model import reasons
from tpu_pools.model.provisioning import (
    ACCEPTED,
    HOLDER_DETAIL,
    PROVISIONED,
    Condition,
    Owner,
    ProvisioningRequest,
    Workload,
)
from tpu_pools.model.reasons import Reason
from tpu_pools.model.stored.relayed import PodSet
from tpu_pools.spec.names import fence_id, split_name
from tpu_pools.spec.values import clipped

REQUEST_GROUP, KUEUE_GROUP = "autoscaling.x-k8s.io", "kueue.x-k8s.io"
REQUEST_API, KUEUE_API = f"{REQUEST_GROUP}/v1", f"{KUEUE_GROUP}/v1beta2"
_MOST_POD_SETS, _LARGEST_POD_SETS = 32, 32_000
"""The API's own limit, and the bytes that an ask can keep of them."""


class _Owner(msgspec.Struct, rename="camel"):
    api_version: str
    kind: str
    name: str
    uid: str


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    namespace: str
    uid: str
    resource_version: str
    creation_timestamp: str
    deletion_timestamp: str | None = None
    owner_references: list[_Owner] = []

    def owners(self, group: str = "") -> Iterator[Owner]:
        found = (it for it in self.owner_references if it.api_version.startswith(group))
        return (Owner(it.kind, it.name, it.uid) for it in found)

    @property
    def identity(self) -> Identity:
        return Identity(f"{self.namespace}/{self.name}", self.resource_version, {})


class _PodSet(msgspec.Struct, rename="camel"):
    count: int = 0
    pod_template_ref: dict[str, str] = {}


class _RequestSpec(msgspec.Struct, rename="camel"):
    provisioning_class_name: str = ""
    pod_sets: list[_PodSet] = []


class _Status(msgspec.Struct, rename="camel"):
    conditions: list[dict[str, Any]] = []
    provisioning_class_details: dict[str, str] = {}
    admission_checks: list[dict[str, Any]] = []


class _Request(msgspec.Struct):
    metadata: _Metadata
    spec: _RequestSpec = msgspec.field(default_factory=_RequestSpec)
    status: _Status = msgspec.field(default_factory=_Status)


class _WorkloadSpec(msgspec.Struct):
    priority: int = 0


class _Workload(msgspec.Struct):
    metadata: _Metadata
    spec: _WorkloadSpec = msgspec.field(default_factory=_WorkloadSpec)
    status: _Status = msgspec.field(default_factory=_Status)


def _conditions(status: _Status) -> dict[str, Condition]:
    return {
        it["type"]: Condition(
            it["type"], it["status"] == "True", it.get("reason", ""), it.get("message", "")
        )
        for it in status.conditions
    }


def _request(found: _Request) -> tuple[Identity, ProvisioningRequest]:
    metadata, spec = found.metadata, found.spec
    owners = (it for it in metadata.owners(f"{KUEUE_GROUP}/") if it.kind == "Workload")
    # Anybody who may make a request may write anything as its owner's name.
    owners = (it for it in owners if split_name(f"{metadata.namespace}/{it.name}"))
    return metadata.identity, ProvisioningRequest(
        namespace=metadata.namespace,
        name=metadata.name,
        uid=metadata.uid,
        made=timestamp(metadata.creation_timestamp),
        class_name=spec.provisioning_class_name,
        pod_sets=tuple((it.pod_template_ref.get("name", ""), it.count) for it in spec.pod_sets),
        workload=next(owners, None),
        conditions=_conditions(found.status),
        fence=found.status.provisioning_class_details.get(HOLDER_DETAIL),
        is_deleting=metadata.deletion_timestamp is not None,
        version=metadata.resource_version,
        written=found.status.conditions,
    )


def _workload(found: _Workload) -> tuple[Identity, Workload]:
    metadata, conditions = found.metadata, _conditions(found.status)
    ends = [it for it in map(conditions.get, ("Finished", "Evicted")) if it and it.holds]
    messages = [it.message for it in (*ends, conditions.get("QuotaReserved")) if it]
    quota = (it for it in found.status.conditions if it["type"] == "QuotaReserved")
    if reserved := next((it for it in quota if it["status"] == "True"), {}):
        messages += (it.get("message", "") for it in found.status.admission_checks)
    return metadata.identity, Workload(
        namespace=metadata.namespace,
        name=metadata.name,
        uid=metadata.uid,
        priority=found.spec.priority,
        job=next(metadata.owners(), None),
        reserved_at=reserved.get("lastTransitionTime"),
        has_ended=bool(ends or metadata.deletion_timestamp),
        state=clipped("; ".join(dict.fromkeys(filter(None, messages))), 1000),
    )


REQUESTS = Source(f"/apis/{REQUEST_API}/provisioningrequests", _Request, _request)
WORKLOADS = Source(f"/apis/{KUEUE_API}/workloads", _Workload, _workload)


def path_in(source: Source[Any], namespace: str, name: str = "") -> str:
    root, _, kind = source.path.rpartition("/")
    return f"{root}/namespaces/{namespace}/{kind}/{name}".rstrip("/")


async def read_all(api: KubeApi, source: Source[Item], namespace: str) -> list[Item]:
    return await listed(api, replace(source, path=path_in(source, namespace)))


async def read_one(api: KubeApi, source: Source[Item], namespace: str, name: str) -> Item | None:
    raw = await api.get(path_in(source, namespace, name))
    return source.read(msgspec.convert(raw, source.shape))[1] if raw else None


async def read_pod_sets(api: KubeApi, request: ProvisioningRequest) -> tuple[PodSet, ...] | Reason:
    """A ProvisioningRequest's pod sets that need TPU hosts, or why they cannot be read."""
    if len(request.pod_sets) > _MOST_POD_SETS:
        return reasons.BadRequest(f"it has over {_MOST_POD_SETS} pod sets")
    found, path = [], f"/api/v1/namespaces/{request.namespace}/podtemplates"
    for name, count in request.pod_sets:
        if count < 1 or not split_name(f"{request.namespace}/{name}"):
            return reasons.BadRequest("each pod set needs a PodTemplate's name and a count")
        if (raw := await api.get(f"{path}/{name}")) is None:
            return reasons.NoTemplate(name)
        try:
            found.append(pod_set(raw["template"]["spec"], count, fence_id(request.holder)))
        except Exception as error:
            return reasons.BadRequest(f"PodTemplate {name} cannot be read: {clipped(str(error))}")
    if len(msgspec.json.encode(found)) > _LARGEST_POD_SETS:
        return reasons.BadRequest("its pods' selectors and tolerations take over 32 KB")
    return tuple(filter(None, found))


async def set_condition(api: KubeApi, request: ProvisioningRequest, condition: Condition) -> None:
    """Set a condition on a ProvisioningRequest, by compare-and-swap.

    The fence goes in the same patch as `Provisioned`, or Kueue would admit the job unsteered.
    """
    now, written = rfc3339(api.clock.now()), {it["type"]: it for it in request.written}
    for new in (Condition(ACCEPTED, True, ACCEPTED), condition):
        old, status = written.get(new.type, {}), str(new.holds)
        since = old.get("lastTransitionTime", now) if old.get("status") == status else now
        fields = {"status": status, "reason": new.reason, "message": new.message}
        written[new.type] = {"type": new.type, "lastTransitionTime": since, **fields}
    patch: Json = {"conditions": list(written.values())}
    if condition.type == PROVISIONED and condition.holds:
        patch["provisioningClassDetails"] = {HOLDER_DETAIL: fence_id(request.holder)}
    body = {"metadata": {"resourceVersion": request.version}, "status": patch}
    await api.write("PATCH", f"{path_in(REQUESTS, request.namespace, request.name)}/status", body)
