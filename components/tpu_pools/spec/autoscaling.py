"""GKE's own autoscaling of a pool, which adoption turns off and saves in a label."""

import re
from collections.abc import Mapping
from typing import Any

_KEYS = {
    "zone": ("minNodeCount", "maxNodeCount"),
    "total": ("totalMinNodeCount", "totalMaxNodeCount"),
}
_LABEL = re.compile(r"(zone|total)\.(\d+)\.(\d+)(?:\.(ANY|BALANCED))?(\.auto)?")


def autoscaling_of(body: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """A pool's autoscaling. None if it is off, or is only how flex-start gets its nodes."""
    found: Mapping[str, Any] = body.get("autoscaling", {})
    return found if found.get("enabled") and not body.get("config", {}).get("flexStart") else None


def bounds_of(autoscaling: Mapping[str, Any]) -> tuple[str, int, int]:
    """The limits' scope (`zone` or `total`), and the fewest and the most nodes."""
    scope = "total" if autoscaling.get("totalMaxNodeCount") else "zone"
    least, most = (autoscaling.get(key, 0) for key in _KEYS[scope])
    return scope, least, most


def as_label(autoscaling: Mapping[str, Any]) -> str:
    """The settings as a label value, such as `total.0.128.ANY`."""
    policy = [it for it in ("ANY", "BALANCED") if it == autoscaling.get("locationPolicy")]
    auto = ["auto"] if autoscaling.get("autoprovisioned") else []
    return ".".join([*map(str, bounds_of(autoscaling)), *policy, *auto])


def from_label(value: str) -> dict[str, Any] | None:
    """The settings that `as_label` saved, or None for any other value."""
    if not (parts := _LABEL.fullmatch(value)):
        return None
    least, most = _KEYS[parts[1]]
    found = {least: int(parts[2]), most: int(parts[3]), "locationPolicy": parts[4]}
    found |= {"enabled": True, "autoprovisioned": bool(parts[5])}
    return {key: it for key, it in found.items() if it}
