"""The URLs of the GKE and Compute APIs, and what each answers."""

import re
from collections.abc import Mapping

from tpu_sandbox.gke import wire
from tpu_sandbox.gke.lifecycle import Lifecycle
from tpu_sandbox.gke.pool import COMPUTE
from tpu_sandbox.gke.replies import Refusal, invalid, listing, not_found
from tpu_sandbox.gke.settings import PROJECT_NUMBER
from tpu_sandbox.types import Json

Query = Mapping[str, str]

_POLICY_FIELDS = {"name", "description", "region", "workloadPolicy", "groupPlacementPolicy"}
_WORKLOAD_FIELDS = {"type", "acceleratorTopology", "acceleratorTopologyMode", "maxTopologyDistance"}


class Routes(Lifecycle):
    def _reset(self) -> None:
        super()._reset()
        self._cluster_exists = True
        self._compute_operations: dict[str, Json] = {}

    def _route(self, method: str, path: str, query: Query, body: Json | None) -> Json:
        match path.strip("/").split("/"):
            case ["v1", "projects", project, "locations" | "zones", location, *rest]:
                message, reply = self._container(method, project, location, rest, body)
                if "enum-encoding=int" in query.get("$alt", ""):
                    return wire.with_integer_enums(message, reply)
                return reply
            case ["compute", "v1", "projects", project, *rest]:
                return self._compute(method, self._project(project), rest, query, body)
        raise not_found(f"{method} {path}")

    def _project(self, name_or_number: str) -> str:
        return self.cluster.project if name_or_number == PROJECT_NUMBER else name_or_number

    def _container(
        self, method: str, project: str, location: str, rest: list[str], body: Json | None
    ) -> tuple[str, Json]:
        """The reply, with the name of its message type."""
        cluster = self.cluster
        ours = self._project(project) == cluster.project and location in (cluster.location, "-")
        operations = self._operations.all if ours else {}
        match method, rest:
            case "GET", ["operations"]:
                return "ListOperationsResponse", listing("operations", list(operations.values()))
            case "GET", ["operations", name] if name in operations:
                return "Operation", operations[name]
            case _, ["clusters", name, *tail]:
                if not (ours and name == cluster.name and self._cluster_exists):
                    raise not_found(f"projects/{project}/zones/{location}/clusters/{name}")
                return self._in_cluster(method, tail, body)
        raise not_found("/".join(["projects", project, "locations", location, *rest]))

    def _in_cluster(self, method: str, rest: list[str], body: Json | None) -> tuple[str, Json]:
        match method, rest:
            case "GET", []:
                return "Cluster", self.cluster.describe([p.json for p in self._pools.values()])
            case "GET", ["nodePools"]:
                pools = [pool.json for pool in self._pools.values()]
                return "ListNodePoolsResponse", listing("nodePools", pools)
            case "GET", ["nodePools", name]:
                return "NodePool", self._find(name).json
            case "POST", ["nodePools"]:
                return "Operation", self._create(body)
            case "DELETE", ["nodePools", name]:
                return "Operation", self._delete(name)
            case "PUT", ["nodePools", name]:
                return "Operation", self._update(name, body)
            case "POST", ["nodePools", call] if call.endswith(":setManagement"):
                return "Operation", self._set_management(call.partition(":")[0], body)
        raise invalid(f"The sandbox does not emulate {method} {'/'.join(['CLUSTER', *rest])}.")

    def _compute(
        self, method: str, project: str, rest: list[str], query: Query, body: Json | None
    ) -> Json:
        found: Json | None = None
        match method, rest:
            case "GET", ["aggregated", "reservations"]:
                page = _page(self._reservations(project, None), query)
                zones: Json = {}
                for item in page.get("items", []):
                    scope = "zones/" + item["zone"].rpartition("/")[2]
                    zones.setdefault(scope, {"reservations": []})["reservations"].append(item)
                found = page | {"items": zones}
            case "GET", ["zones", zone, "reservations", name, "reservationBlocks", *tail]:
                found = self._blocks((project, zone, name), tail, query)
            case "GET", ["zones", zone, "reservations", *tail]:
                found = _select(self._reservations(project, zone), tail, query)
            case "GET", ["zones", zone, "instanceGroupManagers", *tail]:
                pools = self._pools.values() if project == self.cluster.project else []
                groups = [p.instance_group(project, zone) for p in pools if zone in p.zones]
                found = _select(groups, tail, query)
            case "GET", ["regions", region, "resourcePolicies", *tail]:
                policies = [p for key, p in self._policies.items() if key[:2] == (project, region)]
                found = _select(policies, tail, query)
            case "POST", ["regions", region, "resourcePolicies"]:
                found = self._create_policy(project, region, body or {})
            case ("GET", ["regions", _, "operations", name]) | (
                "POST",
                ["regions", _, "operations", name, "wait"],
            ):
                found = self._compute_operations.get(name)
        if found is None:
            path = "/".join(["projects", project, *rest])
            raise Refusal("NOT_FOUND", f"The resource '{path}' was not found")
        return found

    def _reservations(self, project: str, zone: str | None) -> list[Json]:
        return [
            reservation.describe(self._pools.values(), self.cluster.project)
            for reservation in self._capacity.reservations.values()
            if reservation.project == project and zone in (None, reservation.zone)
        ]

    def _blocks(self, key: tuple[str, str, str], rest: list[str], query: Query) -> Json | None:
        reservation, pools = self._capacity.reservations.get(key), self._pools.values()
        if reservation is None:
            return None
        match rest:
            case [block, "reservationSubBlocks", *rest] if block in reservation.blocks:
                parts = reservation.blocks[block]
                items = [reservation.describe_block(pools, block, part) for part in parts]
            case _:
                items = [reservation.describe_block(pools, name) for name in reservation.blocks]
        found = _select(items, rest, query)
        # Unlike the rest of Compute, a get of a block wraps what it returns.
        return {"resource": found} if found and rest else found

    def _create_policy(self, project: str, region: str, body: Json) -> Json:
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
        self._compute_operations[operation] = {
            "kind": "compute#operation",
            "name": operation,
            "operationType": "insert",
            "status": "DONE",
            "targetLink": f"{COMPUTE}/{path}",
            "selfLink": f"{COMPUTE}/{root}/operations/{operation}",
        }
        return self._compute_operations[operation]


def _select(items: list[Json], rest: list[str], query: Query) -> Json | None:
    """A page of a Compute collection, or the one item that the rest of the path names."""
    if not rest:
        return _page(items, query)
    return next((item for item in items if [item["name"]] == rest), None)


def _page(items: list[Json], query: Query) -> Json:
    token, size = query.get("pageToken", "0"), query.get("maxResults", "500")
    if not (token.isdecimal() and size.isdecimal() and int(size) <= 500):
        raise invalid(f"Invalid value for pageToken ('{token}') or maxResults ('{size}').")
    end = int(token) + (int(size) or 500)
    more = {"nextPageToken": str(end)} if end < len(items) else {}
    return listing("items", items[int(token) : end]) | more
