"""GKE's rules for Kubernetes labels, taints and resource labels."""

import re

from tpu_sandbox.gke.replies import invalid
from tpu_sandbox.types import Json

_NAME = r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
_DNS_LABEL = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_KEY = re.compile(rf"((?=[^/]{{1,253}}/){_DNS_LABEL}(\.{_DNS_LABEL})*/)?{_NAME}")
_VALUE = re.compile(f"({_NAME})?")
_SYSTEM = re.compile(r"(.*\.)?(cloud\.google\.com|kubernetes\.io|k8s\.io|gke(\.networks)?\.io)/")
_SETTABLE = {
    "cloud.google.com/compute-class",
    "cloud.google.com/gke-location-hint",
    "cloud.google.com/gke-networking-dra-driver",
    "cloud.google.com/gke-nodepool-group-name",
    "cloud.google.com/gke-tpu-auto-restart",
    "cloud.google.com/gke-tpu-dra-driver",
    "cloud.google.com/gke-tpu-ici-resiliency",
    "cloud.google.com/gke-workload-type",
}
EFFECTS = {
    "NO_SCHEDULE": "NoSchedule",
    "PREFER_NO_SCHEDULE": "PreferNoSchedule",
    "NO_EXECUTE": "NoExecute",
}


def check_labels(config: Json) -> None:
    """Refuse a node config whose labels, taints or resource labels GKE would refuse."""
    labels = config.get("labels", {})
    for key, value in labels.items():
        _check_pair("label", key, value)
        if _SYSTEM.match(key) and key not in _SETTABLE:
            raise invalid(
                f'Node labels with key "{key}" are managed by GKE or Kubernetes '
                "and must not be manually specified."
            )
    if (size := sum(len(key) + len(value) for key, value in labels.items())) > 1024:
        raise invalid(f"Node labels are {size} characters in total; the limit is 1024.")

    seen = set()
    for taint in config.get("taints", []):
        key, effect = taint.get("key", ""), taint.get("effect")
        _check_pair("taint", key, taint.get("value", ""))
        if effect not in EFFECTS or (key, effect) in seen:
            raise invalid(f'Node taint "{key}" needs an effect, and may have each only once.')
        seen.add((key, effect))

    resource_labels = config.get("resourceLabels", {})
    if len(resource_labels) > 64:
        raise invalid(f"There are {len(resource_labels)} resource labels; the limit is 64.")
    for key, value in resource_labels.items():
        well_formed = re.fullmatch(r"[a-z][a-z0-9_-]{0,62}=[a-z0-9_-]{0,63}", f"{key}={value}")
        # Clients send GKE's own labels back when they update the rest.
        if not well_formed or (key.startswith("goog-") and not key.startswith("goog-gke-")):
            raise invalid(f'Invalid resource label "{key}={value}".')


def _check_pair(kind: str, key: str, value: str) -> None:
    if not _KEY.fullmatch(key) or not _VALUE.fullmatch(value):
        raise invalid(f'Invalid node {kind} "{key}={value}": it must follow Kubernetes syntax.')
