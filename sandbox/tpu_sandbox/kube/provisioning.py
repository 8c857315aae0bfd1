"""The ProvisioningRequest API, which every GKE cluster serves. Nothing here acts on a request."""

from functools import partial

from tpu_sandbox.kube.api import Api, unless, wait_for
from tpu_sandbox.types import Json

_GROUP = "autoscaling.x-k8s.io"
REQUESTS = f"/apis/{_GROUP}/v1/provisioningrequests"
DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_TEXT = {"type": "string"}
_NAME = _TEXT | {"maxLength": 253, "pattern": r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"}


def install(api: Api) -> None:
    names = {"kind": "ProvisioningRequest", "plural": "provisioningrequests"}
    version = {
        "name": "v1",
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "schema": {"openAPIV3Schema": _object({"spec": _spec(), "status": _status()}, "spec")},
    }
    metadata = {
        "name": f"{names['plural']}.{_GROUP}",
        "annotations": {"api-approved.kubernetes.io": "unapproved, a stand-in for tests"},
    }
    spec: Json = {"group": _GROUP, "scope": "Namespaced", "versions": [version]}
    spec["names"] = names | {"shortNames": ["provreq", "provreqs"]}
    api.create(DEFINITIONS, {"metadata": metadata, "spec": spec})
    wait_for("ProvisioningRequests to be served", lambda: api.status(REQUESTS) == 200)


def fail_all(api: Api) -> None:
    """Fail every new request, as would an autoscaler that took every class for its own."""
    for request in (it for it in api.list(REQUESTS) if "status" not in it):
        metadata = request["metadata"]
        condition = {"type": "Failed", "status": "True", "reason": "UnknownClass", "message": ""}
        condition["lastTransitionTime"] = metadata["creationTimestamp"]
        path = f"/apis/{_GROUP}/v1/namespaces/{metadata['namespace']}/provisioningrequests"
        patch = {"status": {"conditions": [condition]}}
        unless((404,), partial(api.patch, f"{path}/{metadata['name']}/status", patch))


def _object(properties: Json, *required: str) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


def _texts(longest: int, most: int) -> Json:
    values = _TEXT | {"maxLength": longest}
    return {"type": "object", "additionalProperties": values, "maxProperties": most}


def _spec() -> Json:
    fields = {
        "count": {"type": "integer", "minimum": 1},
        "podTemplateRef": _object({"name": _NAME}),
    }
    pod_set = _object(fields, *fields)
    properties = {
        "provisioningClassName": _NAME,
        "podSets": {"type": "array", "items": pod_set, "minItems": 1, "maxItems": 32},
        "parameters": _texts(255, 100),
    }
    immutable = {"rule": "self == oldSelf", "message": "the spec is immutable"}
    spec = _object(properties, "provisioningClassName", "podSets")
    return spec | {"x-kubernetes-validations": [immutable]}


def _status() -> Json:
    fields = {
        "type": _TEXT,
        "status": _TEXT | {"enum": ["True", "False", "Unknown"]},
        "reason": _TEXT | {"pattern": "^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$"},
        "message": _TEXT | {"maxLength": 32768},
        "lastTransitionTime": _TEXT | {"format": "date-time"},
    }
    conditions = {
        "type": "array",
        "items": _object(fields | {"observedGeneration": {"type": "integer"}}, *fields),
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["type"],
    }
    return _object({"conditions": conditions, "provisioningClassDetails": _texts(32768, 64)})
