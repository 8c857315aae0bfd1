"""Where a GKE cluster's Kubernetes API is, and whom to trust there."""

import base64
from dataclasses import dataclass

from tpu_pools.errors import SpecError, Unavailable
from tpu_pools.gke.reading import Json


@dataclass(frozen=True)
class ControlPlane:
    url: str
    ca: str | None
    """The cluster's own certificate authority, as PEM. None for the public roots."""


def cluster_ca(cluster: Json) -> str:
    return base64.b64decode(cluster.get("masterAuth", {}).get("clusterCaCertificate", "")).decode()


def control_plane(cluster: Json, choice: str) -> ControlPlane:
    """`auto` takes the DNS endpoint if it is open to users, else the cluster's main address."""
    config = cluster.get("controlPlaneEndpointsConfig", {})
    dns, ips = config.get("dnsEndpointConfig", {}), config.get("ipEndpointsConfig")
    legacy = cluster.get("privateClusterConfig", {})
    by_ip = ips is None or ips.get("enabled", False)
    public = (
        not legacy.get("enablePrivateEndpoint") if ips is None else ips.get("enablePublicEndpoint")
    )

    def address(key: str) -> str | None:
        return (ips or {}).get(key) or legacy.get(key) if by_ip else None

    hosts = {
        "dns": dns.get("endpoint") if dns.get("allowExternalTraffic") else None,
        "private": address("privateEndpoint"),
        "public": by_ip and public and (address("publicEndpoint") or cluster.get("endpoint")),
    }
    offered = [name for name in ("dns", "public", "private") if hosts[name]]
    if dns.get("endpoint") and not hosts["dns"] and (choice == "dns" or not by_ip):
        fix = "open it with `gcloud container clusters update --enable-dns-access`"
        raise SpecError.at("cluster.controlPlane", f"the cluster's dns endpoint is closed; {fix}")
    if not offered:
        raise Unavailable(f"cluster {cluster.get('name')} has no control plane address yet")
    choice = offered[0] if choice == "auto" else choice
    if choice not in offered:
        message = f"the cluster has no {choice} endpoint; use {' or '.join(offered)}"
        raise SpecError.at("cluster.controlPlane", message)
    return ControlPlane(
        f"https://{hosts[choice]}", None if choice == "dns" else cluster_ca(cluster)
    )
