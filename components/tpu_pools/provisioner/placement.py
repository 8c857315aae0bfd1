"""Refusing a workload policy under which a pool is not a slice."""

from contextlib import suppress

from tpu_pools.errors import CloudError, SpecError
from tpu_pools.gke.api import Gke
from tpu_pools.gke.reading import Json
from tpu_pools.spec.body import workload_policy_name
from tpu_pools.spec.deferred import UNKNOWN
from tpu_pools.spec.fleet import FleetSpec


async def check_placement(gke: Gke, spec: FleetSpec) -> None:
    """Refuse a policy for dynamic slicing. One that cannot be read is left for GKE to judge."""
    users = {workload_policy_name(spec, name): name for name in reversed(list(spec.sets))}
    for policy, name in users.items():
        if policy and policy != UNKNOWN:
            with suppress(CloudError):
                if why := dynamic_slicing(await gke.resource_policy(policy)):
                    raise SpecError.at(f"sets.{name}.workloadPolicy", f"{why}; name another policy")


def dynamic_slicing(policy: Json) -> str | None:
    """If the policy is for dynamic slicing, why no set can use it."""
    if policy.get("workloadPolicy", {}).get("acceleratorTopologyMode") != "PROVISION_ONLY":
        return None
    return (
        f"{policy['name']} is PROVISION_ONLY, so slices span its pools, and a set would replace a"
        " partly healthy pool under them"
    )
