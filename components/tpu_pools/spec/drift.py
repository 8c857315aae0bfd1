"""Whether an existing pool needs new nodes to match its set.

Only the shape and what the user set are compared. So neither a default of ours nor anything that
GKE fills in can ever cost a running slice.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from hashlib import sha256
from typing import Any

from tpu_pools.spec.deferred import UNKNOWN, has_unknowns
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.labels import CREATE_TIME_LABELS, LABELS_WITH_KEYS
from tpu_pools.spec.live import read_shape
from tpu_pools.spec.node_pool import Path
from tpu_pools.spec.settings import explicit_fields, set_labels
from tpu_pools.spec.shapes import Shape
from tpu_pools.spec.values import clipped
from tpu_pools.spec.versions import is_older

# GKE changes these in place, or never returns them; resource labels are set once, at create.
_NEVER_RECREATE = {
    ("management",),
    ("maintenancePolicy",),
    ("nodeDrainConfig",),
    ("upgradeSettings",),
    ("networkConfig", "createPodRange"),
    ("config", "hostMaintenancePolicy"),
    ("config", "resourceLabels"),
    ("config", "resourceManagerTags"),
    ("config", "tags"),
    ("config", "taintConfig"),
}
_ADDED_SCOPES = {
    "https://www.googleapis.com/auth/logging.write",
    "https://www.googleapis.com/auth/monitoring",
}
_SET_KEYS: dict[Path, str] = {
    ("placementPolicy", "policyName"): "workloadPolicy",
    ("maxPodsConstraint", "maxPodsPerNode"): "maxPodsPerNode",
    ("config", "enableConfidentialStorage"): "confidentialStorage",
}


def recreate_reasons(fleet: FleetSpec, set: str, body: Mapping[str, Any]) -> tuple[str, ...]:
    """Each difference that needs new nodes, as `setting old → new`. Empty if there is none."""
    reasons = []
    shape, live_shape = fleet.sets[set].shape, read_shape(body)
    if live_shape != shape:
        reasons.append(f"shape {_describe(live_shape, shape)} → {_describe(shape, live_shape)}")
    for path, wanted in fleet.remember(_settings, set):
        live: Any = body
        for key in path:
            live = live.get(key) if isinstance(live, Mapping) else None
        if not _satisfies(path[-1], live, wanted):
            name = _SET_KEYS.get(path) or ".".join(path).removeprefix("config.")
            reasons.append(f"{name} {_spell(live)} → {_spell(wanted)}")
    return tuple(reasons)


def label_reasons(
    fleet: FleetSpec, set: str, labels: Mapping[str, str], declared_before: Collection[str] = ()
) -> tuple[str, ...]:
    """Each difference in the labels that GKE reads only at a create, bar those never declared.

    Labels stay out of the fingerprint. The pool itself shows whether it has them, and a
    fingerprint that changed with the release would have adopted pools compared in full, and rolled.
    """
    wanted = fleet.remember(_shared_labels, set)
    return tuple(
        f"{LABELS_WITH_KEYS.get(key, key)} {_spell(labels.get(key))} → {_spell(wanted.get(key))}"
        for key in CREATE_TIME_LABELS
        if (key in wanted or key in declared_before) and labels.get(key) != wanted.get(key)
    )


def _shared_labels(fleet: FleetSpec, set: str) -> dict[str, str]:
    return set_labels(fleet.fleet, set, fleet.sets[set], None)


def settings_fingerprint(fleet: FleetSpec, set: str) -> str:
    """A short hash that changes just when what `recreate_reasons` compares does.

    Leases store it, so the same set must give the same hash in every release.
    """
    return fleet.remember(_fingerprint, set)


def _fingerprint(fleet: FleetSpec, set: str) -> str:
    shape = fleet.sets[set].shape
    inputs = [shape.machine_type, shape.topology, fleet.remember(_settings, set)]
    return sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:12]


def _settings(fleet: FleetSpec, set: str) -> list[tuple[Path, Any]]:
    """The NodePool fields that only new nodes can change, as the user set them, by path."""
    spec = fleet.sets[set]
    fields = explicit_fields(spec)
    if spec.workload_policy is not None:
        fields["placementPolicy"] = {"policyName": spec.workload_policy}
    if scopes := fields["config"].get("oauthScopes"):
        fields["config"]["oauthScopes"] = sorted(scopes)
    return list(_leaves((), fields))


def _leaves(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    if path in _NEVER_RECREATE:
        return
    if isinstance(value, Mapping):
        for key in sorted(value):
            yield from _leaves((*path, key), value[key])
    else:
        yield path, UNKNOWN if has_unknowns(value) else value


def _satisfies(key: str, live: Any, wanted: Any) -> bool:
    """Whether GKE's value of a field means what the user asked for."""
    if isinstance(wanted, bool):
        return bool(live) == wanted
    if live == wanted or not wanted or wanted == UNKNOWN:
        return True  # An empty value asks GKE to choose, and an unknown one is no change.
    if isinstance(wanted, Mapping):
        fields = live if isinstance(live, Mapping) else {}
        return all(_satisfies(name, fields.get(name), item) for name, item in wanted.items())
    if key == "oauthScopes":
        return {*wanted} <= {*(live or ())} <= {*wanted, *_ADDED_SCOPES}
    if isinstance(wanted, list):
        # GKE may append entries of its own, such as an accelerator profile's networks.
        items = live if isinstance(live, list) else []
        return all(any(_satisfies(key, item, each) for item in items) for each in wanted)
    if live is None:
        return wanted == "0" or str(wanted).endswith("_UNSPECIFIED")
    return _same_scalar(key, str(live), wanted)


def _same_scalar(key: str, live: str, wanted: str | float) -> bool:
    if key == "version":
        # Upgrades move a pool past the version that it was created with.
        return not is_older(live, str(wanted))
    if key == "imageType":
        return live.lower() == str(wanted).lower()
    if key == "podIpv4CidrBlock" and str(wanted).startswith("/"):
        return live.endswith(str(wanted))
    if isinstance(wanted, int) and re.fullmatch(r"[A-Z][A-Z0-9_]*", live):
        return True  # An enum given by number, which only Google's library could compare.
    # 64-bit numbers come back as text, and a name may come back as a path or the reverse.
    return f"/{live}".endswith(f"/{wanted}") or str(wanted).endswith(f"/{live}")


def _describe(shape: Shape | None, other: Shape | None) -> str:
    if shape is None:
        return "not one known slice"
    if other is None or shape.name != other.name:
        return shape.name
    return f"{shape.topology} on {shape.machine_type}"


def _spell(value: object) -> str:
    if value is None:
        return "unset"
    plain = isinstance(value, str) and value.isprintable()
    spelt = str(value) if plain else json.dumps(value)
    return clipped(spelt, 120)
