"""A small client of the Kubernetes API that speaks raw JSON."""

import builtins
import ssl
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import httpx2
import msgspec

from tpu_sandbox.errors import SandboxError
from tpu_sandbox.types import Json

T = TypeVar("T")

PATIENCE = 120.0
"""Seconds to wait for anything; generous, because test machines are often overloaded."""


class KubeError(SandboxError):
    """The API server refused a call."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Api:
    """A client with one bearer token. `params` become the query string."""

    def __init__(self, url: str, authority: str, token: str) -> None:
        self._http = httpx2.Client(
            base_url=url,
            verify=ssl.create_default_context(cadata=authority),
            headers={"Authorization": f"Bearer {token}"},
            timeout=PATIENCE,
            trust_env=False,
        )

    def close(self) -> None:
        self._http.close()

    def get(self, path: str, **params: Any) -> Json:
        return self._call("GET", path, params=params)

    def list(self, path: str, **params: Any) -> builtins.list[Json]:
        """The items of a collection, as in `list("/api/v1/pods", labelSelector="a=b")`."""
        return self.get(path, **params).get("items") or []

    def create(self, path: str, obj: Json) -> Json:
        return self._call("POST", path, obj)

    def replace(self, path: str, obj: Json) -> Json:
        return self._call("PUT", path, obj)

    def patch(self, path: str, patch: Json | builtins.list[Json]) -> Json:
        """Patch an object: a dict is a JSON merge patch, and a list a JSON patch."""
        kind = "merge" if isinstance(patch, dict) else "json"
        return self._call("PATCH", path, patch, content_type=f"application/{kind}-patch+json")

    def delete(self, path: str, **options: Any) -> Json:
        """Delete an object. `options` are the fields of DeleteOptions."""
        return self._call("DELETE", path, options)

    def apply(self, obj: Json) -> Json:
        """Create or update an object of any kind, by server-side apply."""
        version, metadata = obj["apiVersion"], obj["metadata"]
        kinds = self.get(collection_path(version, ""))["resources"]
        found = next((k for k in kinds if k["kind"] == obj["kind"] and "/" not in k["name"]), None)
        if found is None:
            raise KubeError(404, f"{version} has no kind {obj['kind']!r}.")
        namespace = metadata.get("namespace", "default") if found["namespaced"] else None
        path = f"{collection_path(version, found['name'], namespace)}/{metadata['name']}"
        params = {"fieldManager": "tpu-sandbox", "force": "true"}
        return self._call("PATCH", path, obj, params, "application/apply-patch+yaml")

    def status(self, path: str, token: str | None = None) -> int:
        """The HTTP status of a GET, perhaps as someone else; 0 if nothing answers."""
        headers = {"Authorization": f"Bearer {token}"} if token else None
        try:
            return self._http.get(path, headers=headers).status_code
        except httpx2.TransportError:
            return 0

    def watch(self, path: str) -> Iterator[Json]:
        """Every object that exists, and then each as it changes, until the server hangs up."""
        params = {"watch": "true", "resourceVersion": "0"}
        try:
            with self._http.stream("GET", path, params=params, timeout=None) as response:
                if response.is_error:
                    raise KubeError(response.status_code, f"Watching {path}: refused.")
                pending = b""
                for chunk in response.iter_bytes():
                    *lines, pending = (pending + chunk).split(b"\n")
                    for event in map(msgspec.json.decode, lines):
                        if event.get("type") in ("ADDED", "MODIFIED"):
                            yield event["object"]
        except httpx2.TransportError as error:
            raise KubeError(0, f"Watching {path}: {error}") from error

    def _call(
        self,
        method: str,
        path: str,
        body: object = None,
        params: Json | None = None,
        content_type: str = "application/json",
    ) -> Json:
        try:
            response = self._http.request(
                method,
                path,
                content=msgspec.json.encode(body) if body else None,
                params=params or None,
                headers={"Content-Type": content_type},
            )
        except httpx2.TransportError as error:
            raise KubeError(0, f"{method} {path}: {error}") from error
        if response.is_error:
            status = response.status_code
            raise KubeError(status, f"{method} {path}: {status} {response.text.strip()}")
        return msgspec.json.decode(response.content, type=Json)


def collection_path(api_version: str, resource: str, namespace: str | None = None) -> str:
    root = f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"{root}{scope}/{resource}".rstrip("/")


def pod_path(name: str, namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/pods/{name}"


def unless(statuses: tuple[int, ...], call: Callable[[], T]) -> T | None:
    """The call's result, or None if it was refused with one of these statuses."""
    try:
        return call()
    except KubeError as error:
        if error.status not in statuses:
            raise
        return None


def wait_for(what: str, probe: Callable[[], T | None], timeout: float = PATIENCE) -> T:
    """Return `probe()` once it is truthy. `what` names the wait in the error."""
    deadline, pause = time.monotonic() + timeout, 0.005
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise SandboxError(f"Waited {timeout:g} s for {what}.")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return result
