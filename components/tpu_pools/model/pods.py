"""Pods, cut down to what decides whether they hold a pool or could land on one."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tpu_pools.spec.names import SET_LABEL, TOPOLOGY_LABEL, TPU_RESOURCE

TTL_ANNOTATIONS = (
    "tpu-pools/ttl-after-finished",
    "arena.kubeflow.org/pod.ttlSecondsAfterFinished",
)
TPU_TAINT = (TPU_RESOURCE, "present", "NoSchedule")
STARTUP_TAINTS = tuple(
    f"{it}-taint.cluster-autoscaler.kubernetes.io/" for it in ("startup", "ignore")
)
"""The prefixes of taints that a pool declares, and an agent lifts once its node has started."""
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
    """When it was placed on a node, or when it was created if it is pending."""
    waited: float = 0.0
    """The seconds from its creation until `started`."""
    finished: float | None = None
    ends: float | None = None
    """If it is being deleted, when its grace period is over."""
    ttl: str | None = None
    """The TTL annotation, as written."""
    chips: int = 0
    claims: tuple[str, ...] = ()
    """References to its resource claims or their templates. They stand for a host's chips."""
    group: str | None = None
    """The child Job, Ray replica or leader's group that it is in. A group shares no slice."""
    owner: str | None = None
    """The pod's Job or the like, as `namespace/name`. A Deployment's pods each stand alone."""
    job_set: str | None = None
    terms: tuple[tuple[Requirement, ...], ...] = ((),)
    """The node selector and affinity. A node must meet all the requirements of any one term."""
    tolerations: tuple[Toleration, ...] = ()
    fence: str | None = None
    """The holder's ID that its node selector names."""
    template: str = ""
    """A key shared by pending pods that ask the same of a node."""
    unschedulable_since: float | None = None
    message: str = ""
    """Why the scheduler has not placed it."""
    uid: str = field(default="", compare=False)

    @property
    def namespace(self) -> str:
        return self.name.partition("/")[0]

    @property
    def job(self) -> str:
        """The name of its job in history and `status`."""
        return self.job_set or self.owner or self.name

    @property
    def kin(self) -> str | None:
        """A key shared by pods that may need to be on one slice."""
        return self.group or self.owner

    @property
    def is_live(self) -> bool:
        """Whether it runs, and is not being deleted."""
        return self.is_running and self.ends is None

    @property
    def takes_a_host(self) -> bool:
        return bool(self.chips or self.claims)

    @property
    def is_running(self) -> bool:
        return self.node is not None and self.finished is None

    def selected(self, key: str) -> list[str]:
        """The values of a label that the pod confines itself to. Empty if any will do."""
        found = [[it for it in term if (it.key, it.operator) == (key, "In")] for term in self.terms]
        return [value for each in found for value in each[0].values] if all(found) else []

    def tolerates(self, key: str, value: str, effect: str) -> bool:
        return any(toleration.covers(key, value, effect) for toleration in self.tolerations)


def selects_a_slice(pod: Pod) -> bool:
    return bool(pod.selected(TOPOLOGY_LABEL) or pod.selected(SET_LABEL))


def is_workload(namespace: str, owner_kind: str | None, mirror: bool, chips: int) -> bool:
    """Whether a pod is somebody's job rather than part of every node."""
    if mirror or owner_kind == "DaemonSet":
        return False
    system = namespace in _SYSTEM_NAMESPACES or namespace.startswith("gke-managed-")
    return chips > 0 or not system
