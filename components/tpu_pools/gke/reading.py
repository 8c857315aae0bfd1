"""From Google's JSON to the planner's values."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from tpu_pools.gke.errors import failure_of
from tpu_pools.model.snapshot import Pool, ReservationUse
from tpu_pools.model.stored.backoff import Cause, Failure
from tpu_pools.spec.body import ClusterTraits
from tpu_pools.spec.live import read_pool
from tpu_pools.spec.versions import is_older

Json = Mapping[str, Any]

FAILED = frozenset({"ERROR", "RUNNING_WITH_ERROR"})
_CHANGING = frozenset({"PROVISIONING", "RECONCILING", "STOPPING"})
_UPDATES = frozenset({"UPGRADE_NODES", "SET_NODE_POOL_MANAGEMENT", "UPDATE_CLUSTER"})


def latest_operations(operations: Iterable[Json], cluster: str) -> dict[str, Json]:
    """Each pool's running operation, or else its last.

    Links name the project by number, and a repair's can go on to a node.
    """
    target = re.compile(rf"/clusters/{re.escape(cluster)}/nodePools/([^/]+)(/node/[^/]+)?$")
    latest = {}
    for operation in sorted(operations, key=_recency):
        if match := target.search(operation.get("targetLink", "")):
            latest[match[1]] = operation
    return latest


def pool(body: Json, project: str, operations: Mapping[str, Json] | None) -> Pool:
    """Decode a pool. If `operations` were not read, its status alone says whether it is busy."""
    name, status = body["name"], body.get("status", "STATUS_UNSPECIFIED")
    operation = (operations or {}).get(name, {})
    busy = status in _CHANGING if operations is None else operation.get("status", "DONE") != "DONE"
    # A TPU request that is queued for capacity stays PROVISIONING after its operation has failed.
    queued = status == "PROVISIONING" and not busy and "error" in operation
    sources = [body, operation] if "error" in operation else [body]
    kind = operation.get("operationType") if "error" in operation else None
    return Pool(
        name,
        status,
        body,
        read_pool(body, project),
        # An operation that has ended since the pool was listed may have changed its labels.
        busy=busy or status in ("RECONCILING", "STOPPING"),
        failure=_failure(*sources) if status in FAILED or queued else None,
        failed_update=_failed_call(operation) if kind in _UPDATES else None,
        failed_delete=_failed_call(operation) if kind == "DELETE_NODE_POOL" else None,
    )


def _failed_call(operation: Json) -> Failure:
    """A failed update or delete. GKE accepted it, perhaps under an older spec, so it is retried."""
    return Failure(Cause.ERROR, _failure(operation).message, operation.get("name", ""))


def _failure(*sources: Json) -> Failure:
    """The failure in a pool's or an operation's messages. An operation must be the last source."""
    keys = ("conditions", "nodepoolConditions", "clusterConditions")
    conditions = [it for source in sources for key in keys for it in source.get(key, ())]
    error = sources[-1].get("error", {})
    parts = [*sources, *conditions, error]
    texts = [p[key] for p in parts for key in ("message", "statusMessage", "detail") if p.get(key)]
    codes = [str(it.get(key, "")) for it in conditions for key in ("code", "canonicalCode")]
    return failure_of(texts, codes, error.get("code"))


def traits(cluster: Json) -> ClusterTraits:
    channel = _channel(cluster)
    return ClusterTraits(
        workload_identity=bool(cluster.get("workloadIdentityConfig", {}).get("workloadPool")),
        release_channel=channel != "UNSPECIFIED",
        extended_support=channel == "EXTENDED",
        routes_based=not cluster.get("ipAllocationPolicy", {}).get("useIpAliases"),
        version=cluster.get("currentMasterVersion", ""),
    )


def valid_versions(config: Json, cluster: Json) -> tuple[str, ...]:
    """A ServerConfig's node versions, down to two minor versions behind the control plane."""
    by_channel = {
        it.get("channel"): it.get("validVersions", ()) for it in config.get("channels", ())
    }
    listed = [*config.get("validNodeVersions", ()), *by_channel.get(_channel(cluster), ())]
    major, minor, *_ = cluster["currentMasterVersion"].split(".")
    return tuple(it for it in listed if not is_older(it, f"{major}.{int(minor) - 2}"))


def _channel(cluster: Json) -> str:
    return str(cluster.get("releaseChannel", {}).get("channel", "UNSPECIFIED"))


def reservation(body: Json) -> ReservationUse:
    """A reservation's use in chips. An aggregate one counts chips, and a specific one VMs."""
    if body.get("status") not in ("READY", "UPDATING"):
        return ReservationUse(0, 0, f"reservation {body.get('name')} is {body.get('status')}")
    if specific := body.get("specificReservation"):
        machine_type = specific.get("instanceProperties", {}).get("machineType", "")
        if not (chips := re.search(r"-(\d+)t$", machine_type)):
            unnamed = "does not name its machine type; give it an alias with `chips`"
            why = f"is for {machine_type}, not TPUs" if machine_type else unnamed
            return ReservationUse(0, 0, f"reservation {body['name']} {why}")
        total, in_use = (
            int(specific.get(key, 0)) * int(chips[1]) for key in ("count", "inUseCount")
        )
        return ReservationUse(total, in_use, family=machine_type.partition("-")[0])
    aggregate = body.get("aggregateReservation", {})
    total, in_use = (
        sum(
            int(it.get("accelerator", {}).get("acceleratorCount", 0))
            for it in aggregate.get(key, ())
        )
        for key in ("reservedResources", "inUseResources")
    )
    reserved: Json = next(iter(aggregate.get("reservedResources", ())), {})
    family = reserved.get("accelerator", {}).get("acceleratorType", "").rpartition("/")[2]
    return ReservationUse(total, in_use, family=family or None)


def _recency(operation: Json) -> tuple[bool, str]:
    return operation.get("status") != "DONE", operation.get("startTime", "")
