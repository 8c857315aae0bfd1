"""Pods, cut down to what decides whether they hold a pool or could land on one."""

from collections.abc import Mapping
from dataclasses import dataclass

TTL_ANNOTATIONS = (
    "tpu-pools/ttl-after-finished",
    "arena.kubeflow.org/pod.ttlSecondsAfterFinished",
)
_SYSTEM_NAMESPACES = frozenset({"kube-system", "gmp-system", "gke-gmp-system", "gke-system"})


@dataclass(frozen=True, slots=True)
class Requirement:
    """One expression of a node selector."""

    key: str
    operator: str
    values: tuple[str, ...] = ()

    def holds(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
        return False


@dataclass(frozen=True, slots=True)
class Toleration:
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def covers(self, key: str, value: str, effect: str) -> bool:
        return (
            self.effect in ("", effect)
            and self.key in ("", key)
            and (self.operator == "Exists" or self.value == value)
        )


@dataclass(frozen=True, slots=True)
class Pod:
    """A workload's pod that is on a node, or that waits for TPUs."""

    name: str
    """`namespace/name`."""
    node: str | None = None
    started: float = 0.0
    finished: float | None = None
    ttl: str | None = None
    """Its TTL annotation, as written."""
    chips: int = 0
    group: str | None = None
    """The JobSet child Job or Ray replica that it belongs to, which has a slice to itself."""
    terms: tuple[tuple[Requirement, ...], ...] = ((),)
    """A node must meet all the requirements of any one term."""
    tolerations: tuple[Toleration, ...] = ()


def is_workload(namespace: str, owner_kind: str | None, mirror: bool, chips: int) -> bool:
    """Whether a pod is somebody's job rather than part of every node."""
    if mirror or owner_kind == "DaemonSet":
        return False
    system = namespace in _SYSTEM_NAMESPACES or namespace.startswith("gke-managed-")
    return chips > 0 or not system
