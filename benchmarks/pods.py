"""Filling a cluster with pods as heavy as real ones.

The API server takes minutes to admit 20,000 pods. So it admits one node's, and what it stored is
copied in the sandbox's etcd for every other node. Reading them costs the same either way.
"""

import json
import uuid
from base64 import b64decode, b64encode
from typing import Any

import httpx2
import psutil

from tpu_sandbox import Sandbox
from tpu_sandbox.kube.api import PATIENCE, wait_for

Json = dict[str, Any]

_PODS = "/api/v1/namespaces/default/pods"
OWNERS = ("Job", "ReplicaSet", "ReplicaSet", "DaemonSet", "DaemonSet")
"""Each host runs a JobSet's worker, two services and two agents."""
PER_NODE = len(OWNERS)
_COPIES_PER_WRITE = 20
_CPUS = "services"


def fill(box: Sandbox, nodes: list[str]) -> None:
    """Put running pods on each of the nodes."""
    first, *others = nodes
    labels = box.kube.get(f"/api/v1/nodes/{first}")["metadata"]["labels"]
    shape = {key: value for key, value in labels.items() if "/gke-tpu-" in key}
    pods = [_run(box, manifest(first, shape, index, owner)) for index, owner in enumerate(OWNERS)]
    _multiply(pods, [{first: node, _job(first): _job(node)} for node in others])


def fill_elsewhere(box: Sandbox, numbers: range) -> None:
    """Run so many services' pods on a node that has no TPUs."""
    if not box.kube.nodes(_CPUS):
        config = {"machineType": "n2-standard-32"}
        box.gke.add_pool({"name": _CPUS, "initialNodeCount": 1, "config": config})
    first, *others = (f"service-{number:06}" for number in numbers)
    pod = manifest(first, {}, 0, "ReplicaSet")
    pod["spec"]["nodeName"] = box.kube.nodes(_CPUS)[0]["metadata"]["name"]
    _multiply([_run(box, pod)], [{first: name} for name in others])


def _multiply(pods: list[Json], copies: list[dict[str, str]]) -> None:
    """Store the pods again for each mapping of old text to new."""
    with httpx2.Client(base_url=_etcd_url(), timeout=PATIENCE, trust_env=False) as etcd:

        def call(verb: str, body: Json) -> Any:
            return etcd.post(f"/v3/kv/{verb}", json=body).raise_for_status().json()

        stored = {}
        for pod in pods:
            key = b64encode(f"/registry/pods/default/{pod['name']}".encode()).decode()
            (stored[pod["uid"]],) = call("range", {"key": key})["kvs"]
        for start in range(0, len(copies), _COPIES_PER_WRITE):
            puts = [
                {"requestPut": _copy(entry, changes | {uid: str(uuid.uuid4())})}
                for changes in copies[start : start + _COPIES_PER_WRITE]
                for uid, entry in stored.items()
            ]
            call("txn", {"success": puts})


def mean_bytes(box: Sandbox) -> float:
    """The size of a pod as the API server sends it."""
    sample = box.kube.list(_PODS, limit=10 * PER_NODE)
    return len(json.dumps(sample, separators=(",", ":"))) / len(sample)


def _run(box: Sandbox, pod: Json) -> Json:
    metadata: Json = box.kube.create(_PODS, pod)["metadata"]
    path = f"{_PODS}/{metadata['name']}"
    wait_for(f"{path} to run", lambda: box.kube.get(path)["status"]["phase"] == "Running")
    return metadata


def _etcd_url() -> str:
    """Of the sandbox that this process started."""
    flags = (flag for child in psutil.Process().children() for flag in child.cmdline())
    (url,) = (flag.partition("=")[2] for flag in flags if flag.startswith("--listen-client-urls="))
    return url


def _copy(entry: Json, changes: dict[str, str]) -> Json:
    """A protobuf stays valid if each text is swapped for one of the same length."""
    copy = {}
    for part in ("key", "value"):
        data = b64decode(entry[part])
        for old, new in changes.items():
            assert len(old) == len(new), (old, new)
            data = data.replace(old.encode(), new.encode())
        copy[part] = b64encode(data).decode()
    return copy


def _job(node: str) -> str:
    """The hosts of one pool differ only in the end of their names."""
    return node.rpartition("-")[0]


def manifest(node: str, shape: Json, index: int, owner: str) -> Json:
    job = _job(node)
    labels = {f"app.kubernetes.io/{key}": job for key in ("name", "instance", "part-of")}
    limits = {"cpu": "4", "memory": "16Gi"}
    if owner == "Job":
        limits["google.com/tpu"] = "4"
        keys = {"jobset-name": job, "replicatedjob-name": "workers", "job-index": "0"}
        labels |= {f"jobset.sigs.k8s.io/{key}": value for key, value in keys.items()}
    volumes = ("data", "checkpoints", "shared-memory", "credentials")
    container = {
        "name": "main",
        "image": f"images.example/acme-ml/trainer@sha256:{'0123456789abcdef' * 4}",
        "command": ["python", "-m", "train", *(f"--option-{i}=value-{i}" for i in range(12))],
        "env": [{"name": f"SETTING_{i}", "value": f"gs://acme-ml/{job}/{i}"} for i in range(24)],
        "ports": [{"containerPort": port} for port in (8431, 8471)],
        "resources": {"limits": limits},
        "volumeMounts": [{"name": name, "mountPath": f"/mnt/{name}"} for name in volumes],
    }
    group = "batch" if owner == "Job" else "apps"
    return {
        "metadata": {
            "name": f"{node}-{index}",
            "labels": labels,
            "annotations": labels,
            "ownerReferences": [
                {"apiVersion": f"{group}/v1", "kind": owner, "name": job, "uid": str(uuid.uuid4())}
            ],
        },
        "spec": {
            "nodeName": node,
            "nodeSelector": shape,
            "tolerations": [{"key": "google.com/tpu", "operator": "Exists"}],
            "containers": [container],
            "volumes": [{"name": name, "emptyDir": {}} for name in volumes],
        },
    }
