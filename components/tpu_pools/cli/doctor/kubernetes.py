"""The doctor's checks of Kubernetes. An access review is a question, although it is a POST."""

from contextlib import suppress

from tpu_pools.cli.doctor.findings import Check, Finding
from tpu_pools.errors import CloudError, FleetError, PermissionDenied, SpecError
from tpu_pools.kube.store import FleetStore
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.together import together
from tpu_pools.resources.foundation import kueue, rbac
from tpu_pools.resources.foundation.rbac import Resource, Right
from tpu_pools.spec.foundation import FoundationSpec

KUBERNETES, RIGHTS, KUEUE = Check("kubernetes"), Check("rights"), Check("kueue")

_MAKE_NAMESPACE = Right(Resource("namespaces", "", False), "create")
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


async def check_kubernetes(cloud: Cloud, parts: FoundationSpec) -> list[Finding]:
    try:
        store = await cloud.store()
        await cloud.traits()  # Refuses a kubeconfig that is for another cluster.
        findings = await _rights(store, parts)
        if parts.kueue:
            findings.append(await _kueue(store))
        return [await _fleet(store), *findings]
    except SpecError as error:
        return [KUBERNETES.failed(str(p), f"Mend {p.path}.") for p in error.problems]
    except PermissionDenied as error:
        fix = "Sign in again. A DNS endpoint also needs container.clusters.connect."
        return [KUBERNETES.failed(str(error), fix)]
    except CloudError as error:
        fix = "Check the cluster's authorized networks, or choose another cluster.controlPlane."
        return [KUBERNETES.failed(str(error), fix)]


async def _fleet(store: FleetStore) -> Finding:
    try:
        record = (await store.documents()).record
    except PermissionDenied:
        return KUBERNETES.ok("answers")
    except FleetError as error:
        problem, _, fix = str(error).partition("; ")
        return KUBERNETES.failed(problem, fix)
    return KUBERNETES.ok(f"answers; fleet {store.fleet} {'exists' if record else 'is new here'}")


async def _rights(store: FleetStore, parts: FoundationSpec) -> list[Finding]:
    of_foundation = _of_foundation(parts)
    denied = await _denied(store, {*rbac.PROVISIONER, *of_foundation, _MAKE_NAMESPACE})
    findings = []
    if lacking := denied & rbac.PROVISIONER:
        enough = "" if lacking & rbac.VIEWER else " (a preview will work)"
        findings.append(
            RIGHTS.failed(
                f"{await _caller(store)} may not {_spell(lacking)}{enough}",
                "List that user in foundation.roles.provisioners, and have an administrator run"
                " `pulumi up`.",
            )
        )
    if _MAKE_NAMESPACE in denied and await _has_no_namespace(store):
        findings.append(
            RIGHTS.failed(
                f"there is no namespace {store.namespace}, and no right to create it",
                f"Have an administrator run `kubectl create namespace {store.namespace}`.",
            )
        )
    if lacking := denied & of_foundation:
        findings.append(
            RIGHTS.warning(
                f"an `up` that creates or changes the foundation has to {_spell(lacking)}",
                "Have an administrator run those, such as one with roles/container.admin.",
            )
        )
    return findings or [RIGHTS.ok(f"{await _caller(store)} has all that `up` needs")]


def _of_foundation(parts: FoundationSpec) -> set[Right]:
    resources = []
    if parts.namespace or parts.roles or parts.autoscaler:
        resources.append(_MAKE_NAMESPACE.resource)
    if parts.roles or parts.autoscaler:
        for kind in ("roles", "rolebindings"):
            resources += (
                Resource(kind, rbac.RBAC, True),
                Resource(f"cluster{kind}", rbac.RBAC, False),
            )
    if parts.kueue:
        kinds = ["resourceflavors", *(["clusterqueues"] if parts.kueue.cluster_queue else [])]
        resources += (Resource(kind, kueue.GROUP, False) for kind in kinds)
    if parts.autoscaler:
        groups = {"serviceaccounts": "", "deployments": "apps", "poddisruptionbudgets": "policy"}
        resources += (Resource(kind, group, True) for kind, group in groups.items())
    return {Right(resource, verb) for resource in resources for verb in ("create", "patch")}


async def _denied(store: FleetStore, rights: set[Right]) -> set[Right]:
    async def allowed(resource: Resource, verb: str) -> bool:
        asked = {"group": resource.group, "resource": resource.name, "verb": verb}
        asked["namespace"] = store.namespace if resource.namespaced else ""
        review = await store.api.write("POST", _REVIEWS, {"spec": {"resourceAttributes": asked}})
        return bool(review["status"]["allowed"])

    async with together() as group:
        answers = {right: group.create_task(allowed(*right)) for right in rights}
    return {right for right, answer in answers.items() if not answer.result()}


async def _has_no_namespace(store: FleetStore) -> bool:
    with suppress(PermissionDenied):
        return await store.api.get(f"/api/v1/namespaces/{store.namespace}") is None
    return False


async def _caller(store: FleetStore) -> str:
    """Who Kubernetes takes us for, which is what a binding has to name. It tells from 1.28 on."""
    with suppress(CloudError):
        path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
        review = await store.api.write("POST", path, {"metadata": {}})
        return f"user:{review['status']['userInfo']['username']}"
    return "this user"


async def _kueue(store: FleetStore) -> Finding:
    if await store.api.get(f"/apis/{kueue.API_VERSION}"):
        return KUEUE.ok(f"the cluster serves {kueue.API_VERSION}")
    return KUEUE.failed(
        f"the cluster does not serve {kueue.API_VERSION}",
        "Install or upgrade Kueue, or turn foundation.kueue off.",
    )


def _spell(rights: set[Right]) -> str:
    verbs = rbac.by_resource(rights)
    return "; ".join(f"{', '.join(each)} {resource.name}" for resource, each in verbs.items())
