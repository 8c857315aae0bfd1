"""Reading nodes, and setting our taints and fences on them."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import msgspec

from tpu_pools.kube.api import Json, KubeApi
from tpu_pools.kube.decoding import timestamp
from tpu_pools.kube.source import Identity, Source, listed_in_parts
from tpu_pools.leasing.fences import marks
from tpu_pools.model.snapshot import FleetTaint, Node
from tpu_pools.model.stored.hold import Hold
from tpu_pools.spec.names import (
    ACCELERATOR_LABEL,
    DRA_LABEL,
    FLEET_LABEL,
    HOLDER_LABEL,
    POOL_LABEL,
    SET_LABEL,
    SHARED_LABEL,
    TOPOLOGY_LABEL,
    TPU_RESOURCE,
)

_POOLS_PER_LIST = 200
_OURS = frozenset(FleetTaint)
_FENCE = "tpu-pools/hold"
_MAINTENANCE = frozenset(
    {"cloud.google.com/impending-node-termination", "cloud.google.com/maintenance-window-started"}
)


class _Annotations(msgspec.Struct, rename={"fence": _FENCE}):
    fence: str = ""


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    resource_version: str
    uid: str = ""
    creation_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: _Annotations = msgspec.field(default_factory=_Annotations)


class _Spec(msgspec.Struct):
    taints: list[dict[str, Any]] = []
    unschedulable: bool = False


class _Condition(msgspec.Struct, rename="camel"):
    type: str
    status: str
    last_transition_time: str | None = None


class _Allocatable(msgspec.Struct, rename={"chips": TPU_RESOURCE}):
    chips: str = "0"


class _Status(msgspec.Struct):
    conditions: list[_Condition] = []
    allocatable: _Allocatable = msgspec.field(default_factory=_Allocatable)


class _Node(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)


async def nodes_in(api: KubeApi, node_pools: Iterable[str]) -> list[Node]:
    """A fresh read of these GKE pools' nodes."""
    names, size = sorted(wanted := set(node_pools)), _POOLS_PER_LIST
    chunks = (names[start : start + size] for start in range(0, len(names), size))
    parts = [NODES.where(POOL_LABEL, *chunk).selectors for chunk in chunks]
    return [it for it in await listed_in_parts(api, NODES, parts) if it.node_pool in wanted]


async def taint_node(api: KubeApi, node: Node, ours: frozenset[FleetTaint]) -> None:
    await _patch(api, replace(node, taints=ours), {})


async def fence_node(api: KubeApi, node: Node, fence: Hold | None) -> None:
    """Set or clear a node's fence. The same patch writes `node.taints`."""
    label, taint = marks(fence)
    copy = msgspec.json.encode(fence).decode() if fence else None
    metadata = {"labels": {HOLDER_LABEL: label}, "annotations": {_FENCE: copy}}
    await _patch(api, replace(node, fence_taint=taint), metadata)


async def _patch(api: KubeApi, node: Node, metadata: Json) -> None:
    """Taints are replaced as one list, so this is a compare-and-swap on the node that was read."""
    taints = [
        *node.other_taints,
        *({"key": m.value, "effect": m.effect} for m in sorted(node.taints)),
    ]
    if node.fence_taint:
        taints.append({"key": HOLDER_LABEL, "value": node.fence_taint, "effect": "NoSchedule"})
    patch = {"metadata": metadata | {"resourceVersion": node.version}, "spec": {"taints": taints}}
    await api.write("PATCH", f"{NODES.path}/{node.name}", patch)


@lru_cache(maxsize=4096)
def _fence(text: str) -> Hold | None:
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(text, type=Hold)
    return None


def _read(node: _Node) -> tuple[Identity, Node]:
    metadata = node.metadata
    return Identity(metadata.name, metadata.resource_version, metadata.labels), _node(node)


def _salvage(raw: Json) -> tuple[Identity, Node]:
    """A stand-in for an unreadable node: unready, but it still ties its pods to its pool."""
    return _read(msgspec.convert(raw | {"status": {}}, _Node))


NODES = Source("/api/v1/nodes", _Node, _read, salvage=_salvage)
GKE_NODES = NODES.where(POOL_LABEL)
"""All pools' nodes, since one that had lost the fleet's label would hide its pods."""


def _node(node: _Node) -> Node:
    taints, labels = node.spec.taints, node.metadata.labels
    ready = next((c for c in node.status.conditions if c.type == "Ready"), _Condition("", ""))
    maintenance = any(taint["key"] in _MAINTENANCE for taint in taints)
    # With dynamic resource allocation the chips are not among a node's resources.
    uses_dra = labels.get(DRA_LABEL) == "true"
    has_chips = node.status.allocatable.chips != "0" or uses_dra
    is_up = ready.status == "True" and not maintenance
    node_pool, is_slice = labels.get(POOL_LABEL, ""), SHARED_LABEL in labels
    return Node(
        name=node.metadata.name,
        pool=node.metadata.name if is_slice else node_pool,
        parent=node_pool if is_slice else None,
        ready=is_up and has_chips,
        starting=is_up and not has_chips,
        uses_dra=uses_dra,
        since=timestamp(ready.last_transition_time) or timestamp(node.metadata.creation_timestamp),
        taints=frozenset(FleetTaint(taint["key"]) for taint in taints if taint["key"] in _OURS),
        other_taints=tuple(taint for taint in taints if taint["key"] not in (*_OURS, HOLDER_LABEL)),
        version=node.metadata.resource_version,
        cordoned=node.spec.unschedulable,
        accelerator=labels.get(ACCELERATOR_LABEL, ""),
        topology=labels.get(TOPOLOGY_LABEL, ""),
        fleet=labels.get(FLEET_LABEL),
        maintenance=maintenance,
        uid=node.metadata.uid,
        set=labels.get(SET_LABEL, ""),
        fence=_fence(node.metadata.annotations.fence),
        fence_label=labels.get(HOLDER_LABEL),
        fence_taint=next((it.get("value") for it in taints if it["key"] == HOLDER_LABEL), None),
    )
