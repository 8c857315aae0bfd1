"""Node labels, resource labels and taints: their syntax, and which are not the user's to set."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from tpu_pools.errors import SpecError
from tpu_pools.spec import names
from tpu_pools.spec.values import ReadError, map_of, matching, one_of, show, suggest, text

GKE_EFFECTS = {
    "NoSchedule": "NO_SCHEDULE",
    "PreferNoSchedule": "PREFER_NO_SCHEDULE",
    "NoExecute": "NO_EXECUTE",
}
GKE_TAINT_KEYS = (names.TPU_RESOURCE, "cloud.google.com/gke-queued")

_WORD = r"[A-Za-z0-9](?:[A-Za-z0-9._-]*[A-Za-z0-9])?"
_DNS_PART = r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?"
_WORD_RULE = "use letters, digits, '-', '_' and '.', with a letter or digit at each end"
_SYSTEM_DOMAINS = ("cloud.google.com", "kubernetes.io", "k8s.io", "gke.io", "gke.networks.io")
_COLLECTION_LABELS = (
    "cloud.google.com/gke-nodepool-group-name",
    "cloud.google.com/gke-workload-type",
)
OPEN_SYSTEM_LABELS = (
    "cloud.google.com/compute-class",
    "cloud.google.com/gke-networking-dra-driver",
    names.DRA_LABEL,
    *_COLLECTION_LABELS,
)
"""Labels in the system domains that GKE lets users set."""
CREATE_TIME_LABELS = (*_COLLECTION_LABELS, names.ICI_RESILIENCY_LABEL, names.LOCATION_HINT_LABEL)
"""Labels that GKE reads only when it makes a slice, so an update would have no effect."""
LABELS_WITH_KEYS = {
    names.LOCATION_HINT_LABEL: "locationHint",
    names.ICI_RESILIENCY_LABEL: "iciResiliency",
    names.SMART_REPAIR_LABEL: "smartRepair",
}

_effect = one_of("a taint effect", GKE_EFFECTS)


def _within_length(word: str, most: int) -> None:
    if len(word) > most:
        raise ValueError(f"{show(word)} has {len(word)} characters; use at most {most}")


def _key(value: object) -> str:
    key = text(value)
    domain, _, name = key.rpartition("/")
    _within_length(domain, 253)
    _within_length(name, 63)
    if not re.fullmatch(rf"(?:{_DNS_PART}(?:\.{_DNS_PART})*/)?{_WORD}", key):
        raise ValueError(f"{show(key)} is not a key; after an optional DOMAIN/, {_WORD_RULE}")
    if key.startswith(names.OUR_PREFIX):
        raise ValueError(f"{key} is reserved, like all of {names.OUR_PREFIX}; use another prefix")
    return key


def _label_key(value: object) -> str:
    key = _key(value)
    if key in LABELS_WITH_KEYS:
        raise ValueError(f"{key} is reserved; use the set's key {LABELS_WITH_KEYS[key]}")
    domain = f".{key.rpartition('/')[0]}"
    if key not in OPEN_SYSTEM_LABELS and any(domain.endswith(f".{d}") for d in _SYSTEM_DOMAINS):
        raise ValueError(f"{key} is reserved for GKE and Kubernetes; use a prefix of your own")
    return key


def _short_text(value: object) -> str:
    word = text(value)
    if re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:]+Z", word):
        raise ValueError(f"{show(word)} is a date to which YAML has added a time; quote the date")
    _within_length(word, 63)
    return word


def label_value(value: object) -> str:
    word = _short_text(value)
    if word and not re.fullmatch(_WORD, word):
        raise ValueError(f"{show(word)} is not a label value; {_WORD_RULE}")
    return word


_RESOURCE_RULE = "use up to 63 lower-case letters, digits, '-' and '_'"
_resource_key = matching(
    r"[a-z][a-z0-9_-]{0,62}", "a resource label key", f"{_RESOURCE_RULE}, with a letter first"
)
_resource_value = matching(r"[a-z0-9_-]*", "a resource label value", _RESOURCE_RULE)


def _resource_label_key(value: object) -> str:
    key = _resource_key(value)
    if key.startswith("goog-") or key in (names.FLEET_RESOURCE_LABEL, names.SET_RESOURCE_LABEL):
        raise ValueError(f"{key} is reserved, and is set for you; use another key")
    return key


read_labels = map_of(_label_key, label_value)
read_resource_labels = map_of(_resource_label_key, lambda v: _resource_value(_short_text(v)))


@dataclass(frozen=True, order=True)
class Taint:
    """A node taint. The effect may be given in GKE's spelling, and is kept in Kubernetes'."""

    key: str
    value: str = ""
    effect: str = "NoSchedule"

    def __post_init__(self) -> None:
        if self.effect not in GKE_EFFECTS:
            try:
                object.__setattr__(self, "effect", _effect(self.effect))
            except ValueError as error:
                raise SpecError.at("effect", str(error)) from None

    @classmethod
    def parse(cls, value: object) -> "Taint":
        """Read a taint that a user may set: `key=value:Effect`, a mapping or a Taint."""
        try:
            key, word, effect = _taint_parts(value)
            taint = cls(_key(key), label_value(word), _effect(effect))
        except ValueError as error:
            raise ReadError.at("", str(error)) from None
        if taint.key in GKE_TAINT_KEYS and taint != cls(names.TPU_RESOURCE, "present"):
            raise ReadError.at("", f"{taint.key} is a taint that GKE sets itself; remove it")
        return taint

    def to_wire(self) -> str:
        return str(self)

    def __str__(self) -> str:
        return f"{self.key}{'=' if self.value else ''}{self.value}:{self.effect}"


def _taint_parts(value: object) -> tuple[object, object, object]:
    if isinstance(value, Taint):
        return value.key, value.value, value.effect
    if isinstance(value, str) and (parts := re.fullmatch(r"([^=:]++)=?([^:]*+):(\w+)", value)):
        return parts[1], parts[2], parts[3]
    if isinstance(value, Mapping):
        keys = ("key", "value", "effect")
        for key in value:
            if key not in keys:
                raise ValueError(f"{show(key)} is not a key of a taint; {suggest(str(key), keys)}")
        if "key" in value and "effect" in value:
            return (
                value["key"],
                "" if value.get("value") is None else value["value"],
                value["effect"],
            )
    raise ValueError(
        f"{show(value)} is not a taint; write key=value:NoSchedule, or give key, value and effect"
    )
