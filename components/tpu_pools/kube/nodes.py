"""Reading nodes, and setting our taints on them."""

from datetime import datetime
from typing import Any

import msgspec

from tpu_pools.kube.api import KubeApi
from tpu_pools.model.snapshot import FleetTaint, Node
from tpu_pools.spec.names import ACCELERATOR_LABEL, POOL_LABEL, TOPOLOGY_LABEL

NODES = "/api/v1/nodes"
_OURS = frozenset(FleetTaint)


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    resource_version: str
    labels: dict[str, str] = {}


class _Spec(msgspec.Struct):
    taints: list[dict[str, Any]] = []
    unschedulable: bool = False


class _Condition(msgspec.Struct, rename="camel"):
    type: str
    status: str
    last_transition_time: datetime | None = None


class _Status(msgspec.Struct):
    conditions: list[_Condition] = []


class _Node(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)


async def list_nodes(api: KubeApi, selector: str = POOL_LABEL) -> list[Node]:
    """By default every GKE node: one that had lost the fleet's label would hide its pods."""
    pages = api.pages(NODES, _Node, labelSelector=selector)
    return [_node(node) async for page in pages for node in page]


async def taint_node(api: KubeApi, node: Node, ours: frozenset[FleetTaint]) -> None:
    """Taints are replaced as one list, so this is a compare-and-swap on the node that was read."""
    taints = [*node.other_taints, *({"key": m.value, "effect": m.effect} for m in sorted(ours))]
    patch = {"metadata": {"resourceVersion": node.version}, "spec": {"taints": taints}}
    await api.write("PATCH", f"{NODES}/{node.name}", patch)


def _node(node: _Node) -> Node:
    taints = node.spec.taints
    ready = next((c for c in node.status.conditions if c.type == "Ready"), _Condition("", ""))
    return Node(
        name=node.metadata.name,
        pool=node.metadata.labels.get(POOL_LABEL, ""),
        ready=ready.status == "True",
        since=ready.last_transition_time.timestamp() if ready.last_transition_time else 0.0,
        taints=frozenset(FleetTaint(taint["key"]) for taint in taints if taint["key"] in _OURS),
        other_taints=tuple(taint for taint in taints if taint["key"] not in _OURS),
        version=node.metadata.resource_version,
        cordoned=node.spec.unschedulable,
        accelerator=node.metadata.labels.get(ACCELERATOR_LABEL, ""),
        topology=node.metadata.labels.get(TOPOLOGY_LABEL, ""),
    )
