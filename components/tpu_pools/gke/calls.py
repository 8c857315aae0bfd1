"""A plan's calls as HTTP requests to GKE."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from tpu_pools.gke.wire import Api, Request
from tpu_pools.model.steps import Call, Create, Update
from tpu_pools.spec.cluster import Cluster

_WITH_OWN_METHOD = {"management": "setManagement", "autoscaling": "setAutoscaling"}


def on_pool(cluster: Cluster, pool: str, call: Call) -> Request:
    pools = f"{cluster.path}/nodePools"
    if isinstance(call, Create):
        return Request("POST", pools, {"nodePool": call.body}, _api_for(call.body))
    if not isinstance(call, Update):
        return Request("DELETE", f"{pools}/{pool}")
    [(kind, value)] = call.change.items()
    if kind in _WITH_OWN_METHOD:
        return Request("POST", f"{pools}/{pool}:{_WITH_OWN_METHOD[kind]}", call.change)
    change = {kind: value if kind == "maintenancePolicy" else {kind: value}}
    return Request("PUT", f"{pools}/{pool}", {"etag": call.etag, **change})


def body_problem(body: Mapping[str, Any]) -> str | None:
    """Why a NodePool body does not fit Google's API types, if it does not. Nothing is sent."""
    from google.protobuf import json_format

    types = import_module(f"google.cloud.container_{_api_for(body)}")
    try:
        json_format.ParseDict(dict(body), types.NodePool.pb()())
    except json_format.ParseError as error:
        return str(error).splitlines()[0]
    return None


def _api_for(body: Mapping[str, Any]) -> Api:
    return "v1beta1" if "hostMaintenancePolicy" in body.get("config", {}) else "v1"
