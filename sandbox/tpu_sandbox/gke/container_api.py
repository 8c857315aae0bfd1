"""The URLs of the GKE API, and what each answers."""

from datetime import datetime

from tpu_sandbox.gke import versions
from tpu_sandbox.gke.lifecycle import Lifecycle
from tpu_sandbox.gke.replies import invalid, listing, not_found
from tpu_sandbox.gke.state import State
from tpu_sandbox.gke.updates import Updates
from tpu_sandbox.types import Json


class ContainerApi:
    def __init__(self, state: State, lifecycle: Lifecycle, updates: Updates) -> None:
        self._state = state
        self._lifecycle = lifecycle
        self._updates = updates

    def answer(
        self, api: str, method: str, project: str, location: str, rest: list[str], body: Json | None
    ) -> tuple[str, Json]:
        """The reply, with the name of its message type."""
        cluster = self._state.cluster
        here = location in (cluster.location, "-")
        ours = here and cluster.project_id(project) == cluster.project
        operations = self._state.operations.all if ours else {}
        match method, rest:
            case "GET", ["serverConfig"]:
                return "ServerConfig", versions.server_config(cluster)
            case "GET", ["operations"]:
                return "ListOperationsResponse", listing("operations", list(operations.values()))
            case "GET", ["operations", name] if name in operations:
                return "Operation", operations[name]
            case _, ["clusters", name, *tail]:
                if not (ours and name == cluster.name and self._state.cluster_exists):
                    raise not_found(f"projects/{project}/zones/{location}/clusters/{name}")
                return self._in_cluster(api, method, tail, body)
        raise not_found("/".join(["projects", project, "locations", location, *rest]))

    def _in_cluster(
        self, api: str, method: str, rest: list[str], body: Json | None
    ) -> tuple[str, Json]:
        match method, rest:
            case "GET", []:
                pools = [pool.json for pool in self._state.pools.values()]
                return "Cluster", self._state.cluster.describe(pools)
            case "GET", ["nodePools"]:
                pools = [pool.json for pool in self._state.pools.values()]
                return "ListNodePoolsResponse", listing("nodePools", pools)
            case "GET", ["nodePools", call] if call.endswith(":fetchNodePoolUpgradeInfo"):
                version = self._state.find(call.partition(":")[0]).spec["version"]
                today = datetime.fromisoformat(self._state.operations.timestamp()).date()
                info = versions.upgrade_info(version, self._state.cluster, today)
                return "NodePoolUpgradeInfo", info
            case "GET", ["nodePools", name]:
                return "NodePool", self._state.find(name).json
            case "POST", ["nodePools"]:
                return "Operation", self._lifecycle.create(body, api)
            case "DELETE", ["nodePools", name]:
                return "Operation", self._lifecycle.delete(name)
            case "PUT", ["nodePools", name]:
                return "Operation", self._updates.update(name, body)
            case "POST", ["nodePools", call] if call.endswith(":setManagement"):
                return "Operation", self._updates.set_management(call.partition(":")[0], body)
            case "POST", ["nodePools", call] if call.endswith(":setAutoscaling"):
                return "Operation", self._updates.set_autoscaling(call.partition(":")[0], body)
        raise invalid(f"The sandbox does not emulate {method} {'/'.join(['CLUSTER', *rest])}.")
