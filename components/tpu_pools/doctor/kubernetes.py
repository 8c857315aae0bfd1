"""Checks of Kubernetes: that it answers, the caller's rights, and the fleet's state there."""

from collections.abc import Iterator
from contextlib import suppress

from tpu_pools.doctor.findings import Check, Finding
from tpu_pools.doctor.jobs import POLICY_KINDS, check_jobs
from tpu_pools.doctor.kueue import check_kueue
from tpu_pools.doctor.priorities import check_priorities
from tpu_pools.errors import CloudError, FleetError, PermissionDenied, SpecError
from tpu_pools.kube.identity import is_allowed, username
from tpu_pools.kube.nodes import NODES
from tpu_pools.kube.provisioning import KUEUE_GROUP
from tpu_pools.kube.source import listed
from tpu_pools.kube.store import FleetStore
from tpu_pools.model.stored.heartbeat import is_autoscaled
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.report.status import lacks_autoscaler
from tpu_pools.resources.foundation import admission, kueue, rbac
from tpu_pools.resources.foundation.rbac import Resource, Right
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.foundation import FoundationSpec
from tpu_pools.spec.names import FLEET_LABEL, asks_namespace, namespace
from tpu_pools.together import together

KUBERNETES, RIGHTS = Check("kubernetes"), Check("rights")
IDENTITY, MAINTENANCE = Check("identity"), Check("maintenance")
AUTOSCALER = Check("autoscaler")

_MAKE_NAMESPACE = Right(Resource("namespaces", ""), "create")


async def check_kubernetes(
    cloud: Cloud, spec: FleetSpec, foundation: FoundationSpec
) -> list[Finding]:
    try:
        store = await cloud.store()
        await cloud.traits()  # Refuses a kubeconfig that is for another cluster.
        # A role binding has to use this name.
        caller = f"user:{name}" if (name := await username(store.api)) else "this user"
        return [
            await _fleet(store),
            *_identity(caller),
            *await _rights(store, spec, foundation, caller),
            *await _maintenance(store),
            *await _autoscaler(store, foundation),
            *await check_jobs(store, spec, foundation),
            *await check_kueue(store.api, spec, foundation),
            *await check_priorities(store.api, spec),
        ]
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


def _identity(caller: str) -> Iterator[Finding]:
    if caller.removeprefix("user:").isdigit():
        yield IDENTITY.warning(
            f"Kubernetes knows this caller only by number, as {caller}, so bindings that name its"
            " email address do not apply",
            "Give its token, or its VM, the scope https://www.googleapis.com/auth/userinfo.email.",
        )


async def _autoscaler(store: FleetStore, foundation: FoundationSpec) -> list[Finding]:
    with suppress(PermissionDenied, FleetError):  # Reported by other checks, or a new fleet.
        spec, beats = (await store.record()).spec, (await store.servers()).heartbeats
        fix = "Run `tpu-pools autoscale`, or turn on foundation.autoscaler."
        if lacks_autoscaler(spec, beats, store.clock.now()):
            detail = "the fleet follows demand or the clock, and no autoscaler is alive"
            return [AUTOSCALER.warning(detail, fix)]
        if (
            foundation.roles
            and foundation.roles.jobs
            and not is_autoscaled(beats, store.clock.now())
        ):
            detail = "callers with the job role get no lease while no autoscaler is alive"
            return [AUTOSCALER.warning(detail, fix)]
    return []


async def _maintenance(store: FleetStore) -> list[Finding]:
    try:
        nodes = await listed(store.api, NODES.where(FLEET_LABEL, store.fleet))
    except PermissionDenied:
        return []  # The check of rights says so.
    pools = {node.pool for node in nodes if node.maintenance}
    detail = f"GKE's maintenance taints keep new work off {', '.join(sorted(pools))}"
    fix = "Wait. If one outlasts the maintenance, as on some versions, remove it with kubectl."
    return [MAINTENANCE.warning(detail, fix)] if pools else []


async def _rights(
    store: FleetStore, spec: FleetSpec, foundation: FoundationSpec, caller: str
) -> list[Finding]:
    of_foundation = _foundation_rights(spec, foundation)
    needed = rbac.Features.of(spec).rights("provisioner")
    denied = await _denied(store, {*needed, *of_foundation, _MAKE_NAMESPACE})
    findings = []
    if lacking := denied & needed:
        enough = "" if lacking & rbac.VIEWER else " (a preview will work)"
        findings.append(
            RIGHTS.failed(
                f"{caller} may not {_in_words(lacking)}{enough}",
                "List that user in foundation.roles.provisioners, and have an administrator run"
                " `pulumi up`.",
            )
        )
    for name in (store.namespace, asks_namespace(store.fleet)):
        if _MAKE_NAMESPACE in denied and await _lacks_namespace(store, name):
            fix = f"Have an administrator run `kubectl create namespace {name}`."
            detail = f"there is no namespace {name}, and no right to create it"
            findings.append(RIGHTS.failed(detail, fix))
    if lacking := denied & of_foundation:
        findings.append(
            RIGHTS.warning(
                f"an `up` that creates or changes the foundation has to {_in_words(lacking)}",
                "Have an administrator run those, such as one with roles/container.admin.",
            )
        )
    return findings or [RIGHTS.ok(f"{caller} has all that `up` needs")]


def _foundation_rights(spec: FleetSpec, foundation: FoundationSpec) -> set[Right]:
    resources = []
    if foundation.namespace or foundation.roles or foundation.autoscaler:
        resources.append(_MAKE_NAMESPACE.resource)
    if foundation.roles or foundation.autoscaler:
        for kind in ("roles", "rolebindings"):
            resources += (
                Resource(kind, rbac.RBAC, namespace),
                Resource(f"cluster{kind}", rbac.RBAC),
            )
    if foundation.roles:
        resources += (Resource(kind, admission.GROUP) for kind in POLICY_KINDS)
    if foundation.kueue:
        kinds = {it["kind"] for it in kueue.kueue_objects(spec, foundation.kueue)}
        resources += (Resource(kueue.plural(kind), KUEUE_GROUP) for kind in kinds)
    if foundation.autoscaler:
        groups = {"serviceaccounts": "", "deployments": "apps", "poddisruptionbudgets": "policy"}
        resources += (Resource(kind, group, namespace) for kind, group in groups.items())
    return {Right(resource, verb) for resource in resources for verb in ("create", "patch")}


async def _denied(store: FleetStore, rights: set[Right]) -> set[Right]:
    async def allowed(resource: Resource, verb: str) -> bool:
        name, _, part = resource.name.partition("/")
        asked = {"group": resource.group, "resource": name, "subresource": part, "verb": verb}
        asked["namespace"] = resource.namespace(store.fleet) if resource.namespace else ""
        return await is_allowed(store.api, **asked)

    async with together() as group:
        answers = {right: group.create_task(allowed(*right)) for right in rights}
    return {right for right, answer in answers.items() if not answer.result()}


async def _lacks_namespace(store: FleetStore, name: str) -> bool:
    with suppress(PermissionDenied):
        return await store.api.get(f"/api/v1/namespaces/{name}") is None
    return False


def _in_words(rights: set[Right]) -> str:
    verbs = rbac.by_resource(rights)
    names = {it: "the Leases of asks" if it == rbac.ASKS else it.name for it in verbs}
    return "; ".join(f"{', '.join(each)} {names[resource]}" for resource, each in verbs.items())
