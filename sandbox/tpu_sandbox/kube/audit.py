"""Reads the API server's audit log: who wrote what, and what has been created."""

import threading
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import msgspec

from tpu_sandbox.kube.api import collection_path
from tpu_sandbox.types import Json

TESTER, AGENT = "sandbox", "sandbox-agent"
SCHEDULER, CONTROLLERS = "system:kube-scheduler", "system:kube-controller-manager"
OWN_USERS = TESTER, AGENT, SCHEDULER, CONTROLLERS

POLICY: Json = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {"level": "None", "users": ["system:apiserver", AGENT, SCHEDULER]},
        # Reviews are questions, although they are sent as creates.
        {
            "level": "None",
            "resources": [{"group": "authentication.k8s.io"}, {"group": "authorization.k8s.io"}],
        },
        {"level": "Metadata", "verbs": ["create", "update", "patch", "delete", "deletecollection"]},
    ],
}


class Write(NamedTuple):
    user: str
    verb: str
    resource: str
    name: str | None
    namespace: str | None
    status: int


class AuditLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._lock = threading.Lock()
        self._writes: list[Write] = []
        self._created: defaultdict[str, set[str | None]] = defaultdict(set)

    def writes(self) -> list[Write]:
        with self._lock:
            self._read()
            return list(self._writes)

    def clear(self) -> None:
        with self._lock:
            self._read()
            self._writes.clear()

    def take_created(self) -> dict[str, set[str | None]]:
        """The names created in each collection since the last call. A generated one is None."""
        with self._lock:
            self._read()
            created, self._created = self._created, defaultdict(set)
            return created

    def _read(self) -> None:
        with self._path.open("rb") as log:
            log.seek(self._offset)
            for line in log:
                if line.endswith(b"\n"):
                    self._offset += len(line)
                    self._note(msgspec.json.decode(line))

    def _note(self, event: Json) -> None:
        target = event.get("objectRef", {})
        user, status = event["user"].get("username"), event.get("responseStatus", {}).get("code", 0)
        if not user or "resource" not in target:
            return
        resource, name, part = target["resource"], target.get("name"), target.get("subresource")
        namespace = None if resource == "namespaces" else target.get("namespace")
        if user not in OWN_USERS:
            full = f"{resource}/{part}" if part else resource
            self._writes.append(Write(user, event["verb"], full, name, namespace, status))
        if status == 201 and not part:
            version = f"{target.get('apiGroup', '')}/{target['apiVersion']}".lstrip("/")
            self._created[collection_path(version, resource, namespace)].add(name)
