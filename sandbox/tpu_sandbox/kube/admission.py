"""What GKE puts into every cluster to vet its users: Warden's TPU rule, and the admins' role.

Warden is a webhook of Google's. Here its rule is a ValidatingAdmissionPolicy with the same words.
"""

import json
from collections import defaultdict

from tpu_sandbox.gke.machines import ACCELERATOR, MACHINES, TOPOLOGY, TPU, slice_hosts
from tpu_sandbox.kube.api import Api, unless, wait_for
from tpu_sandbox.tokens import ADMINS
from tpu_sandbox.types import Json

_NAME = "tpu-accelerator-topology-constraints"
_GROUP = "admissionregistration.k8s.io/v1"
_RBAC = "rbac.authorization.k8s.io"
_REJECTED = (
    "GKE Warden rejected the request because it violates one or more constraints. "
    f'Violations details: {{"[denied by {_NAME}]":["'
)
_MULTI_HOST_CHIPS = 4


def install(api: Api, admin_token: str) -> None:
    """Apply the rule and the role, and wait until the API server's caches have both."""
    for manifest in (_admins(), _policy(), _binding()):
        api.apply(manifest)
    container = {"name": "main", "image": "probe", "resources": {"limits": {TPU: "4"}}}
    probe = {"metadata": {"name": "probe"}, "spec": {"containers": [container]}}
    pods = "/api/v1/namespaces/default/pods"

    def refused() -> bool:
        return unless((422,), lambda: api.create(f"{pods}?dryRun=All", probe)) is None

    wait_for("the TPU admission rule to take effect", refused)
    wait_for("the admins' role to take effect", lambda: api.status(pods, admin_token) == 200)


def _admins() -> Json:
    """The admins' role binding.

    `system:masters` would be exempt from API Priority and Fairness, which no user of GKE is.
    """
    return {
        "apiVersion": f"{_RBAC}/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": ADMINS},
        "roleRef": {"apiGroup": _RBAC, "kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"apiGroup": _RBAC, "kind": "Group", "name": ADMINS}],
    }


def _binding() -> Json:
    return {
        "apiVersion": _GROUP,
        "kind": "ValidatingAdmissionPolicyBinding",
        "metadata": {"name": _NAME},
        "spec": {"policyName": _NAME, "validationActions": ["Deny"]},
    }


def _policy() -> Json:
    rules = [
        {"apiGroups": [group], "apiVersions": ["v1"], "resources": [kind], "operations": ["CREATE"]}
        for group, kind in (("", "pods"), ("batch", "jobs"))
    ]
    return {
        "apiVersion": _GROUP,
        "kind": "ValidatingAdmissionPolicy",
        "metadata": {"name": _NAME},
        "spec": {
            "matchConstraints": {"resourceRules": rules},
            "variables": [{"name": name, "expression": cel} for name, cel in _variables().items()],
            "validations": [
                _selects(ACCELERATOR, "accelerators"),
                _selects(TOPOLOGY, "topologies"),
                _asks_for_a_whole_host(),
            ],
        },
    }


def _variables() -> dict[str, str]:
    table = _chips_by_topology()
    counts = sorted({machine.chips for machine in MACHINES.values()})
    return {
        "pod": "request.kind.kind == 'Pod' ? object.spec : object.spec.template.spec",
        "asks": _chips_of("containers"),
        "initAsks": _chips_of("initContainers"),
        "exempt": "size(variables.asks) + size(variables.initAsks) == 0",
        "terms": "variables.pod.?affinity.?nodeAffinity"
        ".?requiredDuringSchedulingIgnoredDuringExecution.?nodeSelectorTerms.orValue([])",
        "accelerators": _selected(ACCELERATOR),
        "topologies": _selected(TOPOLOGY),
        "hostChips": f"{counts}.filter(n, variables.topologies.exists(t,"
        f" n in {json.dumps(table)}[?t].orValue([{_MULTI_HOST_CHIPS}])))",
    }


def _chips_of(containers: str) -> str:
    """CEL for the chips that each container asks for, without the zeros."""
    limit = f"c.?resources.?limits[?'{TPU}'].orValue('0')"
    every = f"variables.pod.?{containers}.orValue([])"
    return f"{every}.map(c, quantity(string({limit})).asInteger()).filter(n, n > 0)"


def _selected(label: str) -> str:
    """CEL for the label's values that the pod allows. Every affinity term must name some."""
    naming = f"t.?matchExpressions.orValue([]).filter(e, e.key == '{label}' && e.operator == 'In')"
    return (
        f"variables.pod.?nodeSelector[?'{label}'].hasValue()"
        f" ? [variables.pod.nodeSelector['{label}']]"
        f" : size(variables.terms) > 0 && variables.terms.all(t, size({naming}) > 0)"
        # Kubernetes' CEL has no `flatten`, and a label's value has no comma.
        f" ? variables.terms.map(t, {naming}[0].values.join(',')).join(',').split(',') : []"
    )


def _chips_by_topology() -> dict[str, list[int]]:
    """A host's chips, for each topology that one host can form. Some also exist as several."""
    table = defaultdict(set)
    for machine in MACHINES.values():
        table[machine.topology].add(machine.chips)
        if any(slice_hosts(other, machine.topology) for other in MACHINES.values()):
            table[machine.topology].add(_MULTI_HOST_CHIPS)
    return {topology: sorted(chips) for topology, chips in table.items()}


def _selects(label: str, variable: str) -> Json:
    return {
        "expression": f"variables.exempt || size(variables.{variable}) > 0",
        "message": f'{_REJECTED}Missing nodeSelector/nodeAffinity label {label}."]}}',
    }


def _asks_for_a_whole_host() -> Json:
    one_container = "size(variables.asks) <= 1 && variables.asks.all(n, n in variables.hostChips)"
    two_halves = (
        "variables.asks == [2, 2] && 4 in variables.hostChips && 'tpu7x' in variables.accelerators"
    )
    at_init = "variables.initAsks.all(n, n in variables.hostChips)"
    return {
        "expression": f"variables.exempt || (({one_container}) || ({two_halves})) && {at_init}",
        "messageExpression": (
            f"'{_REJECTED}Invalid resource requests for {TPU}. It should be equal to one of ['"
            " + variables.hostChips.map(n, string(n)).join(' ')"
            " + '] for accelerator ' + string(variables.accelerators[0])"
            " + ' and topology ' + string(variables.topologies[0]) + '.\"]}'"
        ),
    }
