"""Pods as the planner sees them: which ones hold a pool, and how many slices the rest wait for."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tpu_pools.spec.body import node_labels, pool_taints
from tpu_pools.spec.capacity import Offer
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import JOB_KEY_LABEL, POOL_LABEL, TPU_RESOURCE, job_key

TTL_ANNOTATIONS = (
    "tpu-pools/ttl-after-finished",
    "arena.kubeflow.org/pod.ttlSecondsAfterFinished",
)
_SYSTEM_NAMESPACES = frozenset({"kube-system", "gmp-system", "gke-gmp-system", "gke-system"})
_UNNAMED = dict.fromkeys((POOL_LABEL, "kubernetes.io/hostname"), "(new)")
"""Labels that a new node has, with a value that no selector can name."""
_TPU_TAINT = (TPU_RESOURCE, "present", "NoSchedule")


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


@dataclass
class Pending:
    """The pending pods that count towards one set."""

    groups: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    """Chips by child Job or Ray replica."""
    loose_chips: int = 0
    replicas: int = 0
    """On a job-bound set, one more than the highest replica that waits."""

    def slices(self, chips: int) -> int:
        return sum(math.ceil(n / chips) for n in (*self.groups.values(), self.loose_chips))


def pending_by_set(
    fleet: FleetSpec, pods: Sequence[Pod], next_offers: Mapping[str, Offer]
) -> dict[str, Pending]:
    """Count each pending pod once, for the first set whose next pool it would fit.

    `next_offers` has the sets in order, each with the capacity entry that it would create on.

    A pod aimed at a named pool, as a leaseholder's is, fits no set: no new pool would have that
    name. Nor does a pod count if part of its group has a slice already.
    """
    placed = {pod.group for pod in pods if pod.group and pod.node and pod.finished is None}
    waiting = [pod for pod in pods if pod.node is None and pod.group not in placed]
    if not waiting:
        return {}
    targets = [_Landing(fleet, name, offer) for name, offer in next_offers.items()]
    fits: dict[object, tuple[str, int] | None] = {}
    pending: dict[str, Pending] = defaultdict(Pending)
    for pod in waiting:
        kind = (pod.chips, pod.terms, pod.tolerations)
        if kind not in fits:
            fits[kind] = next(filter(None, (target.fit(pod) for target in targets)), None)
        if (fit := fits[kind]) is None:
            continue
        tally = pending[fit[0]]
        tally.replicas = max(tally.replicas, fit[1])
        if pod.group:
            tally.groups[pod.group] += pod.chips
        else:
            tally.loose_chips += pod.chips
    return dict(pending)


class _Landing:
    """What a new node of one set would look like to the scheduler."""

    def __init__(self, fleet: FleetSpec, name: str, offer: Offer) -> None:
        spec = fleet.sets[name]
        self._name = name
        self._chips = spec.shape.chips_per_host
        self._labels = node_labels(fleet, name, offer) | _UNNAMED
        own = ((t.key, t.value, t.effect) for t in pool_taints(fleet, name))
        self._taints = [taint for taint in (_TPU_TAINT, *own) if taint[2] != "PreferNoSchedule"]
        job = spec.job
        self._replicas = {job_key(job, i): i for i in range(spec.scaling.bounds[1])} if job else {}

    def fit(self, pod: Pod) -> tuple[str, int] | None:
        """The set's name and how many replicas the pod implies, if the pod could land here."""
        if pod.chips > self._chips or not all(self._tolerated(pod, t) for t in self._taints):
            return None
        for term in pod.terms:
            for replicas, extra in self._variants(term):
                if all(requirement.holds(self._labels | extra) for requirement in term):
                    return self._name, replicas
        return None

    @staticmethod
    def _tolerated(pod: Pod, taint: tuple[str, str, str]) -> bool:
        return any(toleration.covers(*taint) for toleration in pod.tolerations)

    def _variants(self, term: Iterable[Requirement]) -> Iterable[tuple[int, dict[str, str]]]:
        yield 0, {}
        for requirement in term:
            if requirement.key == JOB_KEY_LABEL:
                for key in filter(self._replicas.__contains__, requirement.values):
                    yield self._replicas[key] + 1, {JOB_KEY_LABEL: key}
