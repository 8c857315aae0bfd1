"""What each role may do in Kubernetes: exactly the requests that its code makes."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tpu_pools.kube.provisioning import KUEUE_GROUP, REQUEST_GROUP
from tpu_pools.resources.foundation.identities import workload_identity
from tpu_pools.resources.foundation.plain import Manifest, manifest
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.foundation import Roles
from tpu_pools.spec.names import asks_namespace, namespace

RBAC = "rbac.authorization.k8s.io"


class Resource(NamedTuple):
    name: str
    group: str
    namespace: Callable[[str], str] | None = None
    """From a fleet's name to the namespace where the right is needed. None for all."""


class Right(NamedTuple):
    resource: Resource
    verb: str


CONFIG_MAPS = Resource("configmaps", "", namespace)
LEASES = Resource("leases", "coordination.k8s.io", namespace)
ASKS = LEASES._replace(namespace=asks_namespace)
NODES, PODS, EVENTS = (Resource(name, "") for name in ("nodes", "pods", "events"))
CLAIMS = Resource("resourceclaims", "resource.k8s.io")
CLAIM_TEMPLATES = CLAIMS._replace(name="resourceclaimtemplates")


def _may(verbs: str, *resources: Resource) -> frozenset[Right]:
    return frozenset(Right(resource, verb) for resource in resources for verb in verbs.split())


_READER = (
    _may("list", CONFIG_MAPS, LEASES, ASKS, NODES)
    | _may("get", LEASES)
    | _may("watch", CONFIG_MAPS, LEASES)
)
VIEWER = _READER | _may("list", PODS) | _may("get", CLAIMS, CLAIM_TEMPLATES)
JOB = _READER | _may("get create update watch", ASKS) | _may("watch", NODES)
AUTOSCALER = (
    VIEWER
    | JOB
    | _may("create update", CONFIG_MAPS, LEASES)
    | _may("delete", LEASES, ASKS)
    | _may("watch", PODS)
    | _may("patch", NODES)
    | _may("create", EVENTS)
)
PROVISIONER = AUTOSCALER | _may("delete", CONFIG_MAPS)

FOR_PREEMPTION = _may("create", Resource("pods/eviction", ""))
REQUESTS = Resource("provisioningrequests", REQUEST_GROUP)
WORKLOADS = Resource("workloads", KUEUE_GROUP)
TO_EXPLAIN_REQUESTS = _may("list", REQUESTS, WORKLOADS)
FOR_REQUESTS = (
    _may("get list watch", REQUESTS, WORKLOADS)
    | _may("patch", REQUESTS._replace(name="provisioningrequests/status"))
    | _may("get", Resource("podtemplates", ""))
)
RIGHTS = {"provisioner": PROVISIONER, "autoscaler": AUTOSCALER, "job": JOB, "viewer": VIEWER}


class Features(NamedTuple):
    """The features of a fleet that need extra rights."""

    evicts: bool = False
    serves_requests: bool = False

    @classmethod
    def of(cls, fleet: FleetSpec) -> "Features":
        evicts = any(each.preemption or each.drain_after for each in fleet.sets.values())
        return cls(evicts, fleet.provisioning_requests)

    def rights(self, role: str) -> frozenset[Right]:
        rights = RIGHTS[role]
        if self.evicts and rights >= AUTOSCALER:
            rights |= FOR_PREEMPTION
        if self.serves_requests and rights >= VIEWER:
            rights |= FOR_REQUESTS if rights >= AUTOSCALER else TO_EXPLAIN_REQUESTS
        return rights


def role_objects(fleet: str, project: str, roles: Roles, features: Features) -> list[Manifest]:
    bound = {"provisioner": roles.provisioners, "job": roles.jobs, "viewer": roles.viewers}
    return [
        declared
        for role, members in bound.items()
        for declared in grant(fleet, role, subjects_of(members, project), features)
    ]


def grant(
    fleet: str, role: str, subjects: list[Manifest], features: Features
) -> Iterator[Manifest]:
    """A Role in each namespace and a ClusterRole, and their bindings if there is anyone to bind."""
    name, version = f"tpu-pools:{fleet}:{role}", f"{RBAC}/v1"
    rights = features.rights(role)
    for within in (namespace, asks_namespace, None):
        kind, where = ("Role", within(fleet)) if within else ("ClusterRole", None)
        rules = [
            {"apiGroups": [resource.group], "resources": [resource.name], "verbs": verbs}
            for resource, verbs in by_resource(rights).items()
            if resource.namespace is within
        ]
        called = f"{name}-asks" if within is asks_namespace else name
        yield manifest(fleet, version, kind, called, where, rules=rules)
        if subjects:
            binding = {"roleRef": subject(kind, called), "subjects": subjects}
            yield manifest(fleet, version, f"{kind}Binding", called, where, **binding)


def subject(kind: str, name: str) -> Manifest:
    return {"apiGroup": RBAC, "kind": kind, "name": name}


def subjects_of(members: Iterable[str], project: str) -> list[Manifest]:
    """The RBAC subjects for `user:EMAIL`, `group:EMAIL` and `serviceAccount:NAMESPACE/NAME`."""
    subjects = []
    for kind, _, name in (member.partition(":") for member in members):
        if kind == "serviceAccount":
            where, _, name = name.partition("/")
            # A pod signs in with its Google token, unless it is given a kubeconfig with its own.
            subjects.append(subject("User", workload_identity(project, where, name)))
            subjects.append({"kind": "ServiceAccount", "namespace": where, "name": name})
        else:
            subjects.append(subject(kind.capitalize(), name))
    return subjects


def by_resource(rights: Iterable[Right]) -> dict[Resource, list[str]]:
    verbs: dict[Resource, list[str]] = {}
    for resource, verb in sorted(
        rights, key=lambda it: (it.resource.name, it.resource is ASKS, it.verb)
    ):
        verbs.setdefault(resource, []).append(verb)
    return verbs
