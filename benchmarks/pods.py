"""Filling a cluster with pods as heavy as real ones, about 9 KB each.

The API server takes minutes to admit 20,000 pods. So it admits one, and what it stored is copied
in the sandbox's etcd. Reading them costs the same either way.
"""

import uuid
from base64 import b64decode, b64encode
from typing import Any

import httpx2
import psutil

from tpu_sandbox import Sandbox
from tpu_sandbox.kube.api import PATIENCE, wait_for

Json = dict[str, Any]

_PODS = "/api/v1/namespaces/default/pods"
_COPIES_PER_WRITE = 20
_POOL = "services"


def fill(box: Sandbox, count: int) -> None:
    """Run `count` pods of a service, on a node that has no TPUs."""
    config = {"machineType": "n2-standard-32"}
    box.gke.add_pool({"name": _POOL, "initialNodeCount": 1, "config": config})
    node = box.kube.nodes(_POOL)[0]["metadata"]["name"]
    first, *others = (f"service-{number:06}" for number in range(count))
    uid = box.kube.create(_PODS, _manifest(first, node))["metadata"]["uid"]
    path = f"{_PODS}/{first}"
    wait_for(f"{path} to run", lambda: box.kube.get(path)["status"]["phase"] == "Running")

    with httpx2.Client(base_url=_etcd_url(), timeout=PATIENCE, trust_env=False) as etcd:

        def call(verb: str, body: Json) -> Any:
            return etcd.post(f"/v3/kv/{verb}", json=body).raise_for_status().json()

        key = b64encode(f"/registry/pods/default/{first}".encode()).decode()
        (stored,) = call("range", {"key": key})["kvs"]
        for start in range(0, len(others), _COPIES_PER_WRITE):
            puts = [
                {"requestPut": _copy(stored, {first: name, uid: str(uuid.uuid4())})}
                for name in others[start : start + _COPIES_PER_WRITE]
            ]
            call("txn", {"success": puts})


def _etcd_url() -> str:
    """The address of the etcd that this process's sandbox started."""
    flags = (flag for child in psutil.Process().children() for flag in child.cmdline())
    (url,) = (flag.partition("=")[2] for flag in flags if flag.startswith("--listen-client-urls="))
    return url


def _copy(entry: Json, changes: dict[str, str]) -> Json:
    """The etcd entry with texts swapped. A protobuf stays valid if each keeps its length."""
    copy = {}
    for part in ("key", "value"):
        data = b64decode(entry[part])
        for old, new in changes.items():
            assert len(old) == len(new), (old, new)
            data = data.replace(old.encode(), new.encode())
        copy[part] = b64encode(data).decode()
    return copy


def _manifest(name: str, node: str) -> Json:
    labels = {f"app.kubernetes.io/{key}": "service" for key in ("name", "instance", "part-of")}
    volumes = ("data", "checkpoints", "shared-memory", "credentials")
    container = {
        "name": "main",
        "image": f"images.example/acme-ml/trainer@sha256:{'0123456789abcdef' * 4}",
        "command": ["python", "-m", "train", *(f"--option-{i}=value-{i}" for i in range(12))],
        "env": [{"name": f"SETTING_{i}", "value": f"gs://acme-ml/service/{i}"} for i in range(24)],
        "ports": [{"containerPort": port} for port in (8431, 8471)],
        "resources": {"limits": {"cpu": "4", "memory": "16Gi"}},
        "volumeMounts": [{"name": volume, "mountPath": f"/mnt/{volume}"} for volume in volumes],
    }
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "service"}
    return {
        "metadata": {
            "name": name,
            "labels": labels,
            "annotations": labels,
            "ownerReferences": [owner | {"uid": str(uuid.uuid4())}],
        },
        "spec": {
            "nodeName": node,
            "tolerations": [{"key": "google.com/tpu", "operator": "Exists"}],
            "containers": [container],
            "volumes": [{"name": volume, "emptyDir": {}} for volume in volumes],
        },
    }
