"""Kubernetes Events, which `kubectl describe` and `kubectl get events` show."""

from contextlib import suppress
from typing import NamedTuple

from tpu_pools.kube.api import Conflict, KubeApi
from tpu_pools.kube.decoding import rfc3339
from tpu_pools.kube.formats import digest
from tpu_pools.spec.values import clipped


class KubeEvent(NamedTuple):
    """An Event. `kind`, `namespace`, `name` and `uid` are of the object that it is about."""

    kind: str
    namespace: str
    name: str
    uid: str
    reason: str
    """A reason's or a history event's kind, in kebab case."""
    message: str
    is_warning: bool
    key: str
    """Events with the same key are posted once, by however many processes."""


async def post(api: KubeApi, event: KubeEvent) -> None:
    now = rfc3339(api.clock.now())
    about = {key: getattr(event, key) for key in ("kind", "namespace", "name", "uid")}
    body = {
        "metadata": {"name": f"tpu-pools.{digest(event.key)}"},
        "involvedObject": about
        | {"apiVersion": "coordination.k8s.io/v1" if event.kind == "Lease" else "v1"},
        "reason": event.reason.title().replace("-", ""),
        "message": clipped(event.message, 1000),
        "type": "Warning" if event.is_warning else "Normal",
        "source": {"component": "tpu-pools"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    with suppress(Conflict):
        await api.write("POST", f"/api/v1/namespaces/{event.namespace}/events", body)
