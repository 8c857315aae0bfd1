"""A set's own keys merged with its `nodePool`, before any default is added."""

from typing import TYPE_CHECKING, Any

from tpu_pools.spec import names
from tpu_pools.spec.labels import GKE_TAINT_KEYS, Taint
from tpu_pools.spec.node_pool import merge

if TYPE_CHECKING:
    from tpu_pools.spec.pool_set import PoolSet


def explicit_fields(spec: "PoolSet") -> dict[str, Any]:
    """The NodePool fields that the user set, apart from node labels and taints."""
    config = {
        "serviceAccount": spec.service_account,
        "oauthScopes": list(spec.oauth_scopes) if spec.oauth_scopes else None,
        "diskType": spec.disk_type,
        "diskSizeGb": spec.disk_size_gb,
        "bootDiskKmsKey": spec.boot_disk_kms_key,
        "enableConfidentialStorage": spec.confidential_storage,
        "resourceLabels": dict(spec.resource_labels) or None,
    }
    management = {"autoRepair": spec.auto_repair, "autoUpgrade": spec.auto_upgrade}
    fields: dict[str, Any] = {
        name: {key: value for key, value in group.items() if value is not None}
        for name, group in (("config", config), ("management", management))
    }
    if spec.max_pods_per_node is not None:
        fields["maxPodsConstraint"] = {"maxPodsPerNode": str(spec.max_pods_per_node)}
    fields = merge(fields, spec.node_pool)
    for key in ("labels", "taints"):
        fields["config"].pop(key, None)
    return fields


def user_labels(spec: "PoolSet") -> dict[str, str]:
    return {**spec.labels, **spec.node_pool.get("config", {}).get("labels", {})}


def set_labels(fleet: str, set: str, spec: "PoolSet", index: int | None) -> dict[str, str]:
    """Every node label that we send. Without an index, those that all the set's pools share."""
    labels = user_labels(spec) | {names.FLEET_LABEL: fleet, names.SET_LABEL: set}
    if spec.location_hint is not None:
        labels[names.LOCATION_HINT_LABEL] = spec.location_hint
    if spec.ici_resiliency is not None:
        labels[names.ICI_RESILIENCY_LABEL] = str(spec.ici_resiliency).lower()
    if spec.smart_repair:
        labels[names.SMART_REPAIR_LABEL] = "true"
    if spec.job:
        labels[names.JOB_NAME_LABEL] = spec.job.name
        labels[names.JOB_PRIORITY_LABEL] = spec.job.priority_label or str(spec.priority)
        if index is not None:
            labels[names.JOB_KEY_LABEL] = names.job_key(spec.job, index)
    return labels


def user_taints(spec: "PoolSet") -> tuple[Taint, ...]:
    """The user's taints, each once, less the TPU taint, which GKE adds in any case."""
    raw = map(Taint.parse, spec.node_pool.get("config", {}).get("taints", ()))
    return tuple(t for t in dict.fromkeys((*spec.taints, *raw)) if t.key not in GKE_TAINT_KEYS)
