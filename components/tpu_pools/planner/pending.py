"""Which set each pending pod counts towards, and how many slices they wait for."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tpu_pools.model.pods import Pod, Requirement
from tpu_pools.model.reasons import NoSetFits, Reason
from tpu_pools.model.views import DeclaredSet, FleetView
from tpu_pools.spec.body import node_labels, pool_taints
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import JOB_KEY_LABEL, POOL_LABEL, TPU_RESOURCE, job_key

_UNNAMED = dict.fromkeys((POOL_LABEL, "kubernetes.io/hostname"), "(new)")
"""Labels that a new node has, with a value that no selector can name."""
_TPU_TAINT = (TPU_RESOURCE, "present", "NoSchedule")


@dataclass(frozen=True)
class Pending:
    """The pending pods that count towards one set."""

    groups: Mapping[str, int] = field(default_factory=dict)
    """Chips by child Job or Ray replica."""
    loose_chips: int = 0
    replicas: int = 0
    """On a job-bound set, one more than the highest replica that waits."""

    def slices(self, chips: int) -> int:
        return sum(math.ceil(n / chips) for n in (*self.groups.values(), self.loose_chips))


class _Fit(NamedTuple):
    set: str
    replicas: int


def pending_pods(fleet: FleetView) -> tuple[dict[str, Pending], dict[str, Reason]]:
    """Each set's pending pods, and those that count towards none.

    A pod counts once, for the first set whose next pool it would fit. One that is aimed at a named
    pool, as a leaseholder's is, fits no set: no new pool would have that name. Nor does a pod count
    if part of its group has a slice already.
    """
    pods = fleet.snapshot.pods
    placed = {pod.group for pod in pods if pod.group and pod.node and pod.finished is None}
    waiting = [pod for pod in pods if pod.node is None and pod.group not in placed]
    nodes = [_NewNode(fleet.spec, each) for each in fleet.declared.values()] if waiting else []
    fits: dict[object, _Fit | None] = {}
    by_set: dict[str, list[tuple[Pod, int]]] = defaultdict(list)
    unplaced: dict[str, Reason] = {}
    for pod in waiting:
        kind = (pod.chips, pod.terms, pod.tolerations)
        if kind not in fits:
            fits[kind] = next(filter(None, (node.fit(pod) for node in nodes)), None)
        if fit := fits[kind]:
            by_set[fit.set].append((pod, fit.replicas))
        else:
            unplaced[pod.name] = NoSetFits(pod.chips)
    return {name: _tally(counted) for name, counted in by_set.items()}, unplaced


def _tally(pods: Sequence[tuple[Pod, int]]) -> Pending:
    chips: Counter[str] = Counter()
    for pod, _ in pods:
        chips[pod.group or ""] += pod.chips
    loose = chips.pop("", 0)
    return Pending(chips, loose, max(replicas for _, replicas in pods))


class _NewNode:
    """What a node of one set's next pool would look like to the scheduler."""

    def __init__(self, fleet: FleetSpec, each: DeclaredSet) -> None:
        spec, offers = each.spec, each.offers
        offer = next((offer for offer in offers if offer.key not in each.backoffs), offers[0])
        self._set = each.name
        self._chips = spec.shape.chips_per_host
        self._labels = node_labels(fleet, each.name, offer) | _UNNAMED
        own = ((t.key, t.value, t.effect) for t in pool_taints(fleet, each.name))
        self._taints = [taint for taint in (_TPU_TAINT, *own) if taint[2] != "PreferNoSchedule"]
        job = spec.job
        self._replicas = {job_key(job, i): i for i in range(spec.scaling.bounds[1])} if job else {}

    def fit(self, pod: Pod) -> _Fit | None:
        if pod.chips > self._chips or not all(self._tolerated(pod, t) for t in self._taints):
            return None
        for term in pod.terms:
            for replicas, extra in self._variants(term):
                if all(requirement.holds(self._labels | extra) for requirement in term):
                    return _Fit(self._set, replicas)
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
