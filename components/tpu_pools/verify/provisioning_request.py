"""A ProvisioningRequest of a class that nobody serves, to see whether the cluster acts on it."""

from contextlib import suppress

from tpu_pools.errors import PermissionDenied
from tpu_pools.kube.api import Json, NotFound
from tpu_pools.kube.provisioning import REQUEST_API, REQUESTS, path_in, read_one
from tpu_pools.kube.store import FleetStore
from tpu_pools.spec.names import provisioning_class

_NAME = "verify"


async def submit(store: FleetStore, image: str) -> bool:
    """Create a request for no chips. False if the API is missing or forbidden to the caller."""
    template: Json = {"template": {"spec": {"containers": [{"name": "idle", "image": image}]}}}
    request: Json = {
        "apiVersion": REQUEST_API,
        "kind": "ProvisioningRequest",
        "spec": {
            "provisioningClassName": provisioning_class(store.fleet),
            "podSets": [{"count": 1, "podTemplateRef": {"name": _NAME}}],
        },
    }
    with suppress(NotFound, PermissionDenied):
        for path, body in zip(_paths(store), (template, request), strict=True):
            await store.api.write("POST", path, {"metadata": {"name": _NAME}, **body})
        return True
    return False


async def interference(store: FleetStore) -> str | None:
    """What the cluster has done to the request, if anything."""
    request = await read_one(store.api, REQUESTS, store.namespace, _NAME)
    if request is None:
        return "it was deleted"
    said = (
        f"{it.type}={it.holds} ({it.message or it.reason})" for it in request.conditions.values()
    )
    return f"it was given {', '.join(said)}" if request.conditions else None


async def withdraw(store: FleetStore) -> None:
    for path in _paths(store):
        with suppress(NotFound, PermissionDenied):
            await store.api.write("DELETE", f"{path}/{_NAME}", {})


def _paths(store: FleetStore) -> tuple[str, str]:
    return f"/api/v1/namespaces/{store.namespace}/podtemplates", path_in(REQUESTS, store.namespace)
