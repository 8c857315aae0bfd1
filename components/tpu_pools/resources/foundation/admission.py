"""The admission policy for asks. RBAC cannot say that a job may change only its own."""

import json
from collections.abc import Mapping, Sequence

from tpu_pools.kube.formats import OWNER, TEAM
from tpu_pools.resources.foundation import rbac
from tpu_pools.resources.foundation.plain import Manifest, derive, manifest
from tpu_pools.spec.names import asks_namespace, namespace
from tpu_pools.spec.sharing import Team

GROUP = "admissionregistration.k8s.io"
KINDS = ("ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding")


def policy_name(fleet: str) -> str:
    return f"tpu-pools.{fleet}.asks"


def policy_objects(fleet: str, project: str, teams: Mapping[str, Team]) -> list[Manifest]:
    leases = rbac.LEASES
    is_operator = (
        f"authorizer.group('{leases.group}').resource('{leases.name}')"
        f".namespace('{namespace(fleet)}').check('update').allowed()"
    )
    rule = {"apiGroups": [leases.group], "apiVersions": ["*"], "resources": [leases.name]}
    owns_new, owns_old = (
        f"{_annotation(it, OWNER)} == request.userInfo.username" for it in ("object", "oldObject")
    )
    members = {name: team.members for name, team in teams.items() if team.members}
    policy = {
        "failurePolicy": "Fail",
        "matchConstraints": {
            "namespaceSelector": {
                "matchLabels": {"kubernetes.io/metadata.name": asks_namespace(fleet)}
            },
            "resourceRules": [rule | {"operations": ["CREATE", "UPDATE"]}],
        },
        "matchConditions": [{"name": "is-a-job", "expression": f"!{is_operator}"}],
        "validations": [
            {
                "expression": f"{owns_new} && (oldObject == null || {owns_old})",
                "message": "a job may change only the asks that its own identity made",
                "reason": "Forbidden",
            },
            *(
                {
                    "expression": derive(_membership_rule, team, subjects, project),
                    "message": f"only the members of team {team} may ask in its name",
                    "reason": "Forbidden",
                }
                for team, subjects in members.items()
            ),
        ],
    }
    name, binding = policy_name(fleet), {"validationActions": ["Deny"]}
    specs = policy, binding | {"policyName": name}
    return [
        manifest(fleet, f"{GROUP}/v1", kind, name, spec=spec)
        for kind, spec in zip(KINDS, specs, strict=True)
    ]


def _annotation(of: str, key: str) -> str:
    return f"{of}.metadata.?annotations[?'{key}'].orValue('')"


def _membership_rule(team: str, members: Sequence[str], project: str) -> str:
    """CEL that lets only members ask as `team`. A former member may renew, and keep its slices."""
    subjects = rbac.subjects_of(members, project)
    groups = [it["name"] for it in subjects if it["kind"] == "Group"]
    users = [
        f"system:serviceaccount:{it['namespace']}:{it['name']}" if "namespace" in it else it["name"]
        for it in subjects
        if it["kind"] != "Group"
    ]
    return (
        f"{_annotation('object', TEAM)} != '{team}'"
        f" || (oldObject != null && {_annotation('oldObject', TEAM)} == '{team}')"
        f" || request.userInfo.username in {json.dumps(users, ensure_ascii=False)}"
        f" || request.userInfo.groups.exists(g, g in {json.dumps(groups, ensure_ascii=False)})"
    )
