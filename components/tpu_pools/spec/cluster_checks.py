"""Settings that the cluster would refuse a create for. A roll finds that out after its delete."""

from collections.abc import Iterator

from tpu_pools.errors import Problem
from tpu_pools.spec.body import ClusterTraits
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.settings import explicit_fields
from tpu_pools.spec.versions import is_older


def cluster_problems(fleet: FleetSpec, traits: ClusterTraits) -> Iterator[Problem]:
    for name, spec in fleet.sets.items():
        if traits.routes_based and "maxPodsConstraint" in explicit_fields(spec):
            key = "maxPodsPerNode" if spec.max_pods_per_node else "nodePool.maxPodsConstraint"
            yield Problem(
                f"sets.{name}.{key}",
                "needs a VPC-native cluster, and this one is routes-based; remove it",
            )
        version = spec.node_pool.get("version", "")
        if traits.version and is_older(traits.version, version):
            yield Problem(
                f"sets.{name}.nodePool.version",
                f"{version} is newer than the control plane's {traits.version}, which GKE does not"
                " allow; upgrade the control plane first",
            )
