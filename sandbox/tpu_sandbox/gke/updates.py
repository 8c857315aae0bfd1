"""The changes that the API makes to a pool in place."""

from tpu_sandbox.gke import rules, versions, wire
from tpu_sandbox.gke.labels import check_labels
from tpu_sandbox.gke.pool import Pool
from tpu_sandbox.gke.replies import Refusal, invalid
from tpu_sandbox.gke.runner import Runner
from tpu_sandbox.gke.state import State
from tpu_sandbox.gke.upgrades import Upgrades
from tpu_sandbox.types import Json

_OF_THE_NODES = {"labels": "labels", "resourceLabels": "labels", "taints": "taints", "tags": "tags"}
"""Fields of the node config, each with the field that wraps it in a request."""
_OF_THE_POOL = {"maintenancePolicy", "upgradeSettings"}
_KNOWN = {*_OF_THE_NODES, *_OF_THE_POOL, "name", "etag", "nodeVersion", "imageType", "nodePoolId"}


class Updates:
    def __init__(self, state: State, runner: Runner, upgrades: Upgrades) -> None:
        self._state = state
        self._runner = runner
        self._upgrades = upgrades

    def update(self, name: str, body: Json | None) -> Json:
        state, request = self._state, wire.parse_update(body)
        pool = state.find(name)
        if others := sorted(request.keys() - _KNOWN):
            raise invalid(f"The sandbox does not emulate updates of {', '.join(others)}.")
        config = {
            field: request[field].get(inner, {} if inner == "labels" else [])
            for field, inner in _OF_THE_NODES.items()
            if field in request
        }
        settings = {field: value for field, value in request.items() if field in _OF_THE_POOL}
        if not (config or settings or "nodeVersion" in request):
            raise invalid("Must specify a field to update.")
        check_labels(config)
        version = pool.spec["version"]
        if "nodeVersion" in request:
            version = versions.resolve(request["nodeVersion"], state.cluster)
            versions.check(version, state.cluster)
        self._runner.admit(pool)
        if request.get("etag", pool.json["etag"]) != pool.json["etag"]:
            raise Refusal("ABORTED", f'The etag of node pool "{name}" is out of date.')

        def apply() -> None:
            pool.spec = pool.spec | state.with_exclusion_dates(settings)
            self._configure(pool, config)

        if version != pool.spec["version"]:
            return self._upgrades.upgrade(pool, version, also=apply)
        return self._runner.run("UPGRADE_NODES", pool, "RECONCILING", state.timings.update, apply)

    def _configure(self, pool: Pool, changes: Json) -> None:
        disruptive = ["resourceLabels"]
        if self._state.settings.quirks.label_updates_recreate_nodes:
            disruptive.append("labels")
        before = pool.config
        pool.configure(changes)
        if any(pool.config.get(field) != before.get(field) for field in disruptive):
            pool.renew_nodes()

    def set_management(self, name: str, body: Json | None) -> Json:
        management = wire.parse("SetNodePoolManagementRequest", body).get("management", {})
        pool = self._state.find(name)
        rules.check_management(pool, management, self._state.cluster)
        self._runner.admit(pool, exclusive=False)
        operation = self._runner.start("SET_NODE_POOL_MANAGEMENT", pool)

        def apply() -> None:
            pool.spec = pool.spec | {"management": management}
            pool.show(pool.json["status"] if pool.operation else None)
            self._state.operations.finish(operation["name"])

        self._state.timeline.after(self._state.timings.update, apply)
        return operation

    def set_autoscaling(self, name: str, body: Json | None) -> Json:
        autoscaling = wire.parse("SetNodePoolAutoscalingRequest", body).get("autoscaling", {})
        pool = self._state.find(name)
        rules.check_autoscaling(pool, autoscaling)
        self._runner.admit(pool)

        def apply() -> None:
            pool.spec = pool.spec | {"autoscaling": autoscaling}

        seconds = self._state.timings.update
        return self._runner.run("UPDATE_CLUSTER", pool, "RECONCILING", seconds, apply)
