"""The changes that the API makes to a pool in place."""

from tpu_sandbox.gke import rules, wire
from tpu_sandbox.gke.labels import check_labels
from tpu_sandbox.gke.replies import Refusal, invalid
from tpu_sandbox.gke.runner import Runner
from tpu_sandbox.gke.state import State
from tpu_sandbox.types import Json

_UPDATABLE = {"labels": "labels", "resourceLabels": "labels", "taints": "taints", "tags": "tags"}
_UPDATE_ENVELOPE = {"name", "etag", "nodeVersion", "imageType", "nodePoolId"}


class Updates:
    def __init__(self, state: State, runner: Runner) -> None:
        self._state = state
        self._runner = runner

    def update(self, name: str, body: Json | None) -> Json:
        request = wire.parse("UpdateNodePoolRequest", body)
        pool = self._state.find(name)
        if others := sorted(request.keys() - _UPDATABLE.keys() - _UPDATE_ENVELOPE):
            raise invalid(f"The sandbox does not emulate updates of {', '.join(others)}.")
        changes = {
            field: request[field].get(inner, {} if inner == "labels" else [])
            for field, inner in _UPDATABLE.items()
            if field in request
        }
        if not changes:
            raise invalid("Must specify a field to update.")
        check_labels(changes)
        self._runner.admit(pool)
        if request.get("etag", pool.json["etag"]) != pool.json["etag"]:
            raise Refusal("ABORTED", f'The etag of node pool "{name}" is out of date.')

        def apply() -> None:
            before = pool.config.get("resourceLabels")
            pool.configure(changes)
            if pool.config.get("resourceLabels") != before:
                pool.generation += 1

        return self._runner.run(
            "UPGRADE_NODES", pool, "RECONCILING", self._state.timings.update, apply
        )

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
