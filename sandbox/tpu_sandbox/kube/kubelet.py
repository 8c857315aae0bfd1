"""Plays every node's kubelet: bound pods start at once, and deleted pods fail at once."""

import logging
import threading
from collections.abc import Callable, Iterable
from datetime import UTC, datetime

from tpu_sandbox.gke.machines import TPU
from tpu_sandbox.kube.api import Api, KubeError, pod_path, unless
from tpu_sandbox.types import Json

log = logging.getLogger(__name__)

_PODS = "/api/v1/pods"


class Kubelet:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._gone: set[str] = set()
        self._chips: dict[str, int] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._work, name="sandbox-kubelet", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, hang_up: Callable[[], None]) -> None:
        """Stop the thread. `hang_up` must end its watch, which this side cannot interrupt."""
        self._stopping.set()
        hang_up()
        self._thread.join()

    def expect(self, nodes: Iterable[Json]) -> None:
        """Record that these nodes exist, and how many chips each has."""
        for node in nodes:
            name = node["metadata"]["name"]
            self._gone.discard(name)
            self._chips[name] = int(node["status"]["capacity"].get(TPU, 0))

    def evict(self, nodes: set[str]) -> None:
        """Remove these nodes' pods, and any that the scheduler binds to them too late."""
        self._gone |= nodes
        for pod in self._api.list(_PODS):
            if pod["spec"].get("nodeName") in nodes:
                self._reconcile(pod)

    def _work(self) -> None:
        while not self._stopping.is_set():
            try:
                for pod in self._api.watch(_PODS):
                    self._reconcile(pod)
            except KubeError as error:
                log.debug("Watching pods again, after: %s", error)
            self._stopping.wait(0.2)

    def _reconcile(self, pod: Json) -> None:
        metadata, node = pod["metadata"], pod["spec"].get("nodeName")
        if not node:
            return
        path = pod_path(metadata["name"], metadata["namespace"])
        # A refusal means that the pod has changed or gone, and a change brings another event.
        if node in self._gone or "deletionTimestamp" in metadata:
            if pod["status"].get("phase") not in ("Succeeded", "Failed"):
                # A Job with a pod failure policy waits for this before it makes another.
                patch: Json = {"status": pod_status(pod, "Failed")}
                patch["metadata"] = {"uid": metadata["uid"]}
                unless((404, 409, 422), lambda: self._api.patch(f"{path}/status", patch))
            if metadata.get("deletionGracePeriodSeconds") != 0:
                options = {"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}}
                unless((404, 409), lambda: self._api.delete(path, **options))
        elif pod["status"].get("phase") == "Pending":
            patch = {
                "metadata": {"resourceVersion": metadata["resourceVersion"]},
                "status": _refusal(pod, self._chips.get(node)) or pod_status(pod, "Running"),
            }
            unless((404, 409), lambda: self._api.patch(f"{path}/status", patch))


def _refusal(pod: Json, chips: int | None) -> Json | None:
    """The status of a pod that asks for only part of its host's chips, if it does.

    Admission cannot tell which kind of host a 2x4 pod will get, so the kubelet checks.
    """
    limits = (each["resources"].get("limits", {}) for each in pod["spec"]["containers"])
    if not chips or sum(int(limit.get(TPU, 0)) for limit in limits) in (0, chips):
        return None
    return {
        "phase": "Failed",
        "reason": "UnexpectedAdmissionError",
        "message": "invalid TPU chip count request, "
        f"you must request all {chips} chips on this node together",
    }


def pod_status(pod: Json, phase: str) -> Json:
    """What a kubelet reports for a pod that has just entered this phase."""
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    started = pod["status"].get("startTime", now)
    running = phase == "Running"
    state: Json = {"running": {"startedAt": started}}
    if not running:
        ended = {"exitCode": int(phase == "Failed"), "startedAt": started, "finishedAt": now}
        state = {"terminated": ended}
    conditions = {"PodScheduled": True, "Initialized": True, "Ready": running}
    return {
        "phase": phase,
        "startTime": started,
        "conditions": [
            {"type": kind, "status": str(holds), "lastTransitionTime": now}
            for kind, holds in conditions.items()
        ],
        "containerStatuses": [
            {"name": c["name"], "image": c["image"], "ready": running, "state": state}
            for c in pod["spec"]["containers"]
        ],
    }
