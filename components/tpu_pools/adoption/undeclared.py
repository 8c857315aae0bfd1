"""The settings of a pool that its replacement would not have."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from tpu_pools.spec.node_pool import Path

Json = Mapping[str, Any]

# Output-only fields, and those that a set declares in another form.
_NOT_SETTINGS = frozenset(
    """
    name status statusMessage conditions etag selfLink instanceGroupUrls updateInfo kubeletCertInfo
    podIpv4CidrSize initialNodeCount autoscaling locations management.autoUpgrade
    management.upgradeOptions maintenancePolicy placementPolicy.type networkConfig.network
    networkConfig.podIpv4CidrBlock networkConfig.podIpv4RangeUtilization
    config.effectiveCgroupMode config.taints
    config.reservationAffinity.values config.bootDisk.diskType config.bootDisk.sizeGb
    """.split()  # noqa: SIM905
)


def undeclared(pool: Json, replacement: Json, cluster: Json) -> list[str]:
    """The pool's settings that the replacement lacks, as `path: value`, unknown fields too."""
    expected = _filled_in_by_gke(cluster) | dict(_settings((), replacement))
    return [
        f"{name}: {json.dumps(value)}"
        for name, value in _settings((), pool)
        if value and value != expected.get(name)
    ]


def _filled_in_by_gke(cluster: Json) -> dict[str, Any]:
    addresses = cluster.get("ipAllocationPolicy", {})
    return {
        "version": cluster.get("currentMasterVersion"),
        "config.imageType": "COS_CONTAINERD",
        "config.serviceAccount": "default",
        "config.metadata.disable-legacy-endpoints": "true",
        "networkConfig.podRange": addresses.get("clusterSecondaryRangeName"),
        "networkConfig.subnetwork": cluster.get("networkConfig", {}).get("subnetwork"),
    }


def _settings(path: Path, value: Any) -> Iterator[tuple[str, Any]]:
    name = ".".join(path)
    if name in _NOT_SETTINGS or name.startswith("config.resourceLabels.goog-"):
        return
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _settings((*path, key), item)
    else:
        yield name, sorted(value) if name == "config.oauthScopes" else value
