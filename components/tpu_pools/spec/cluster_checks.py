"""Settings for which GKE would refuse a create. A roll would learn that only after its delete."""

from collections.abc import Iterator

from tpu_pools.errors import Problem
from tpu_pools.spec.body import ClusterTraits
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.settings import explicit_fields
from tpu_pools.spec.versions import is_older, minor_of


def cluster_problems(fleet: FleetSpec, traits: ClusterTraits) -> Iterator[Problem]:
    """The sets' settings that this cluster cannot take."""
    for name, spec in fleet.sets.items():
        if traits.routes_based and "maxPodsConstraint" in explicit_fields(spec):
            key = "maxPodsPerNode" if spec.max_pods_per_node else "nodePool.maxPodsConstraint"
            yield Problem(
                f"sets.{name}.{key}",
                "needs a VPC-native cluster, and this one is routes-based; remove it",
            )
        if traits.version and is_older(traits.version, spec.version):
            yield Problem(
                f"sets.{name}.nodePool.version",
                f"{spec.version} is newer than the control plane's {traits.version}, which GKE does"
                " not allow; upgrade the control plane first",
            )


def version_problem(version: str, traits: ClusterTraits) -> str | None:
    """Why GKE might refuse a set's version, or None if it is known to offer it."""
    if version in ("", "-", "latest") or not traits.version:
        return None
    offered = (traits.version, *traits.valid_versions)
    if any(version in (it, it.partition("-")[0], minor_of(it)) for it in offered):
        return None
    if not traits.valid_versions:
        return f"{version} cannot be checked without container.clusters.list; grant that"
    return (
        f"GKE does not offer {version} for this cluster; name the control plane's {traits.version},"
        " or one from `gcloud container get-server-config` at most two minor versions older"
    )
