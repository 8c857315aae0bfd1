"""The check for PriorityClasses that make the scheduler preempt jobs before a set can grow."""

from tpu_pools.doctor.findings import Check, Finding
from tpu_pools.errors import PermissionDenied
from tpu_pools.kube.api import KubeApi
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.values import clipped

PRIORITIES = Check("priorities")
_SYSTEM_PREFIXES = ("system-", "gke-", "gmp-")


async def check_priorities(api: KubeApi, fleet: FleetSpec) -> list[Finding]:
    # A lease-only set is safe: a fenced slice takes no foreign pod, whatever its priority.
    growing = (it for it in fleet.sets.values() if it.scaling.follows_demand and not it.lease_only)
    if fleet.provisioning_requests or not any(growing):
        return []
    try:
        found = await api.items("/apis/scheduling.k8s.io/v1/priorityclasses")
    except PermissionDenied:
        return [PRIORITIES.skipped("this caller may not list PriorityClasses")]
    # A pod that names no class has the default class's value, or 0.
    default = next((it.get("value", 0) for it in found if it.get("globalDefault")), 0)
    lowest = min([default, *(it.get("value", 0) for it in found)])
    names = [
        name
        for it in found
        if it.get("value", 0) > lowest and it.get("preemptionPolicy") != "Never"
        if not (name := it["metadata"]["name"]).startswith(_SYSTEM_PREFIXES)
    ]
    detail = (
        f"for a pod of PriorityClass {clipped(', '.join(names), 400)}, the scheduler kills a"
        " running job before a new pool can exist"
    )
    fix = "Give each `preemptionPolicy: Never`, or submit through Kueue with provisioningRequests."
    return [PRIORITIES.warning(detail, fix)] if names else []
