"""Compute's resource policies, through which a tpu7x pool gets its topology."""

import re
from collections.abc import Iterator

from tpu_sandbox.gke.pool import COMPUTE
from tpu_sandbox.gke.replies import Refusal, invalid
from tpu_sandbox.gke.settings import ClusterSettings
from tpu_sandbox.types import Json

_POLICY_FIELDS = {"name", "description", "region", "workloadPolicy", "groupPlacementPolicy"}
_WORKLOAD_FIELDS = {"type", "acceleratorTopology", "acceleratorTopologyMode", "maxTopologyDistance"}


class WorkloadPolicies:
    def __init__(self, serials: Iterator[int]) -> None:
        self._serials = serials
        self._policies: dict[tuple[str, str, str], Json] = {}
        self.operations: dict[str, Json] = {}

    def within(self, project: str, region: str) -> list[Json]:
        return [policy for key, policy in self._policies.items() if key[:2] == (project, region)]

    def check(self, cluster: ClusterSettings, placement: Json) -> None:
        """Refuse a placement that names a policy which does not exist."""
        name = placement.get("policyName")
        if name and (cluster.project, cluster.region, name) not in self._policies:
            raise invalid(f'Resource policy "{name}" not found in region "{cluster.region}".')

    def topology(self, cluster: ClusterSettings, placement: Json) -> str | None:
        key = (cluster.project, cluster.region, placement.get("policyName", ""))
        policy = self._policies.get(key, {})
        topology: str | None = policy.get("workloadPolicy", {}).get("acceleratorTopology")
        return topology

    def create(self, project: str, region: str, body: Json) -> Json:
        name, workload = body.get("name"), body.get("workloadPolicy", {})
        if not isinstance(name, str) or not re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name):
            raise invalid(f"Invalid value for field 'resource.name': '{name}'.")
        if not isinstance(workload, dict):
            raise invalid(f"Invalid value for field 'resource.workloadPolicy': '{workload}'.")
        if unknown := (body.keys() - _POLICY_FIELDS) | (workload.keys() - _WORKLOAD_FIELDS):
            raise invalid(f'Invalid JSON payload received. Unknown name "{min(unknown)}".')
        root = f"projects/{project}/regions/{region}"
        path = f"{root}/resourcePolicies/{name}"
        if (project, region, name) in self._policies:
            raise Refusal("ALREADY_EXISTS", f"The resource '{path}' already exists")
        self._policies[project, region, name] = body | {
            "kind": "compute#resourcePolicy",
            "status": "READY",
            "region": f"{COMPUTE}/{root}",
            "selfLink": f"{COMPUTE}/{path}",
        }
        operation = f"operation-{next(self._serials)}"
        self.operations[operation] = {
            "kind": "compute#operation",
            "name": operation,
            "operationType": "insert",
            "status": "DONE",
            "targetLink": f"{COMPUTE}/{path}",
            "selfLink": f"{COMPUTE}/{root}/operations/{operation}",
        }
        return self.operations[operation]
