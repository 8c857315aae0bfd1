"""`sandbox.kube`: the cluster as a test sees it."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal

from tpu_sandbox.errors import SandboxError
from tpu_sandbox.gke.machines import ACCELERATOR, TOPOLOGY, TPU
from tpu_sandbox.kube.agent import NODES, NodeAgent
from tpu_sandbox.kube.api import Api, pod_path, unless, wait_for
from tpu_sandbox.kube.audit import TESTER, AuditLog, Write
from tpu_sandbox.kube.control_plane import ControlPlane
from tpu_sandbox.kube.kubelet import pod_status
from tpu_sandbox.kube.relay import Relay
from tpu_sandbox.types import Json

_NAMESPACES = "/api/v1/namespaces"
_POOL = "cloud.google.com/gke-nodepool"
_OWNER_VERSIONS = {
    "Job": "batch/v1",
    "JobSet": "jobset.x-k8s.io/v1alpha2",
    "Node": "v1",
    "RayCluster": "ray.io/v1",
}


class Kube(Api):
    """`sandbox.kube`: an admin's client of a real etcd, kube-apiserver and kube-scheduler.

    `get`, `list`, `create`, `replace`, `patch`, `delete` and `apply` take and return raw JSON. A
    refusal is a `KubeError` with a `status`.

    No container runs: a bound pod is Running at once, and a deleted one is marked Failed first, as
    by a kubelet. A Node has its machine type's CPU and memory, less what GKE reserves. The one
    system node is an `e2-standard-16`.

    `Sandbox(controllers=True)` runs Jobs, Deployments, StatefulSets, disruption budgets, garbage
    collection, namespaces and NoExecute taints. Without that a Job makes no pods, and a deleted
    namespace stays Terminating until `reset`.

    The ProvisioningRequest API is served, but nothing acts on it. There is no Kueue, JobSet or DRA
    driver, so apply your own ResourceSlices. API Priority and Fairness applies to the token in
    `sandbox.env` as to any user.

    As by GKE's Warden, a pod or Job that asks for `google.com/tpu` is refused unless it:

    - selects the accelerator and the topology, by `nodeSelector` or in every term of a required
      node affinity;
    - asks for all of a host's chips in one container. On tpu7x, two containers may ask for 2 each.

    An admitted pod is given the toleration of the TPU taint. A 2x4 slice has hosts of 4 chips or of
    8, so both are admitted; on the wrong host a pod fails with UnexpectedAdmissionError.
    """

    def __init__(self, plane: ControlPlane, relay: Relay, agent: NodeAgent) -> None:
        super().__init__(plane.url, plane.authority, plane.token(TESTER))
        self._plane, self._relay, self._agent = plane, relay, agent
        self._audit = AuditLog(plane.audit_log)

    def nodes(self, pool: str | None = None) -> list[Json]:
        """One pool's Nodes, or every TPU Node."""
        selector = f"{_POOL}={pool}" if pool else ACCELERATOR
        return self.list(NODES, labelSelector=selector)

    def run_pod(
        self,
        name: str,
        pool: str | None = None,
        namespace: str = "default",
        chips: int | None = None,
        node_selector: Mapping[str, str] | None = None,
        affinity: Json | None = None,
        tolerations: Sequence[Json] | None = None,
        labels: Mapping[str, str] | None = None,
        annotations: Mapping[str, str] | None = None,
        owner: tuple[str, str] | None = None,
        wait: bool = True,
    ) -> Json:
        """Create a pod, and with `wait` return it once the scheduler has placed it and it runs.

        The pod asks for `chips` TPU chips: by default all those of a node that it selects, or 4.
        With `pool` it also selects the accelerator and topology of that pool's nodes, as GKE
        demands. On a leased pool, pass `tolerations=lease.tolerations`. `affinity` is a pod's
        affinity, or just the node affinity. `owner` is a controller's kind and name.
        """
        selector = {**(node_selector or {}), **({_POOL: pool} if pool else {})}
        host = self._a_node(selector)
        if chips is None:
            chips = int(host["status"]["capacity"].get(TPU, 0)) if host else 4
        if pool and host and chips:
            found = host["metadata"]["labels"]
            selector = {
                key: found[key] for key in (ACCELERATOR, TOPOLOGY) if key in found
            } | selector
        if affinity and any(key.endswith("DuringExecution") for key in affinity):
            affinity = {"nodeAffinity": affinity}
        metadata: Json = {"name": name, "labels": labels, "annotations": annotations}
        if owner:
            metadata["ownerReferences"] = [_owner_reference(namespace, *owner)]
        resources = {"limits": {TPU: str(chips)}} if chips else {}
        spec = {
            "restartPolicy": "Never",
            "nodeSelector": selector,
            "affinity": affinity,
            "tolerations": [{"key": TPU, "operator": "Exists"}, *(tolerations or ())],
            "containers": [{"name": "main", "image": "workload", "resources": resources}],
        }
        unless((409,), lambda: self.create(_NAMESPACES, {"metadata": {"name": namespace}}))
        pod = self.create(f"{_NAMESPACES}/{namespace}/pods", {"metadata": metadata, "spec": spec})
        return self._wait_until_started(pod_path(name, namespace)) if wait else pod

    def finish_pod(
        self,
        name: str,
        namespace: str = "default",
        phase: Literal["Succeeded", "Failed"] = "Succeeded",
    ) -> Json:
        """Make a pod succeed, or fail."""
        path = pod_path(name, namespace)
        return self.patch(f"{path}/status", {"status": pod_status(self.get(path), phase)})

    def delete_pod(self, name: str, namespace: str = "default") -> None:
        """Delete a pod with no grace period, so that it is gone on return."""
        self.delete(pod_path(name, namespace), gracePeriodSeconds=0)

    @contextmanager
    def down(self) -> Iterator[None]:
        """Make the cluster's address drop and refuse connections during the block.

        `sandbox.kube` itself still works.
        """
        self._relay.cut()
        try:
            yield
        finally:
            self._relay.open()

    @contextmanager
    def restarting(self) -> Iterator[None]:
        """Kill the API server, and after the block start a new one on the same etcd and address.

        Meanwhile `sandbox.kube` does not work, and Nodes do not change.
        """
        with self._agent.paused():
            self._plane.stop_api_server()
            try:
                yield
            finally:
                self._plane.start_api_server(self)

    def writes(self) -> list[Write]:
        """Your clients' writes, refused ones included, from the audit log. Not `sandbox.kube`'s."""
        return self._audit.writes()

    def clear_log(self) -> None:
        """Forget the writes so far."""
        self._audit.clear()

    def reset(self) -> None:
        """Delete every object that a test or its clients created."""
        self._relay.open()
        while created := self._audit.take_created():  # A controller may have made more.
            # Contents go before the namespaces and the definitions that they depend on.
            for path in sorted(created, key=lambda p: p.endswith(("/namespaces", "definitions"))):
                for item in unless((404, 405), partial(self.list, path)) or ():
                    name = item["metadata"]["name"]
                    if name in created[path] or "generateName" in item["metadata"]:
                        unless((404,), partial(self._purge, path, item))
        self._audit.clear()

    def _purge(self, collection: str, item: Json) -> None:
        metadata = item["metadata"]
        path = f"{collection}/{metadata['name']}"
        if metadata.get("finalizers"):
            self.patch(path, {"metadata": {"finalizers": None}})
        if collection != _NAMESPACES:
            reply = self.delete(path, gracePeriodSeconds=0, propagationPolicy="Background")
            if reply["kind"] == "Status":  # An object that may linger is sent back instead.
                return
        else:
            # The namespace controller is slow, if it runs at all.
            unless((409,), lambda: self.delete(path))
            done: Json = self.get(path) | {"spec": {"finalizers": []}}
            del done["metadata"]["resourceVersion"]
            self.replace(f"{path}/finalize", done)
        wait_for(f"{path} to go", lambda: self.status(path) == 404)

    def _a_node(self, selector: Mapping[str, str]) -> Json | None:
        terms = ",".join(f"{key}={value}" for key, value in selector.items())
        nodes = self.list(NODES, labelSelector=terms, limit=1) if terms else []
        return nodes[0] if nodes else None

    def _wait_until_started(self, path: str) -> Json:
        def started() -> Json | None:
            pod = self.get(path)
            return pod if pod["status"]["phase"] != "Pending" else None

        try:
            return wait_for(f"{path} to run", started, timeout=60)
        except SandboxError as error:
            conditions = self.get(path)["status"].get("conditions", [])
            reasons = " ".join(condition.get("message", "") for condition in conditions)
            raise SandboxError(f"{error} {reasons}") from None


def _owner_reference(namespace: str, kind: str, name: str) -> Json:
    return {
        "apiVersion": _OWNER_VERSIONS.get(kind, "apps/v1"),
        "kind": kind,
        "name": name,
        "uid": str(uuid.uuid5(uuid.NAMESPACE_URL, f"{namespace}/{kind}/{name}")),
        "controller": True,
    }
