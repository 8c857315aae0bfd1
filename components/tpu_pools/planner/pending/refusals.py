"""Pods that stay Unschedulable beside an idle pool that they seemed to fit.

We do not copy the scheduler, so memory, volumes and affinities are judged by their outcome alone.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tpu_pools.model.asks import Ask, Assignment
from tpu_pools.model.pods import Pod
from tpu_pools.model.stored.pool_lease import PODS
from tpu_pools.model.stored.refusal import MOST_REFUSALS, Refusal
from tpu_pools.model.views import FleetView, PoolView
from tpu_pools.planner.pending.fit import in_any_pool, variant_of
from tpu_pools.planner.pending.groups import PodGroup
from tpu_pools.planner.readiness import TIME_TO_START


class Refusals:
    """The refusals of earlier rounds, and those that this round finds."""

    def __init__(self, fleet: FleetView) -> None:
        self._fleet, self._now, self._retry_after = fleet, fleet.now, fleet.spec.limits.retry_after
        placed = _last_placed(fleet) if fleet.notes.refusals else {}
        self._all = {
            (it.pods, it.set, it.entry): it
            for it in fleet.notes.refusals
            if not it.is_forgotten(self._now, self._retry_after)
            if placed.get((it.pods.partition("/")[0], it.set, it.entry), 0) < math.floor(it.at)
        }
        self._kept_since: dict[str, float] = {}
        self.deadlines: list[float] = []

    def is_passed_over(self, pod: Pod, set_name: str) -> bool:
        """Whether a pool of the set has been kept for pods in vain while this one was pending."""
        if set_name not in self._kept_since:
            views = self._fleet.declared[set_name].pools
            kept = (it for it in views if it.lease.use.kept_for == PODS and _is_open(it))
            self._kept_since[set_name] = min(map(_idle_since, kept), default=math.inf)
        due = max(self._kept_since[set_name], pod.started) + self._retry_after
        self.deadlines.append(due)
        return self._now >= due

    def any_for(self, group: PodGroup) -> bool:
        return any(key[0] == group.key for key in self._all)

    def against(self, group: PodGroup, set_name: str, place: str) -> Refusal | None:
        """The refusal in force for these pods on one variant of a set."""
        refusal = self._all.get((group.key, set_name, in_any_pool(place)))
        if refusal is None or self._now >= (ends := refusal.ends(self._retry_after)):
            return None
        self.deadlines.append(ends)
        return refusal

    def note_new(self, asks: Mapping[Ask, Sequence[PodGroup]], assignment: Assignment) -> bool:
        """Note the pods that have not landed on the pools that they were given. False if none."""
        before, sets = dict(self._all), self._fleet.declared if asks else {}
        # A gang scheduler places no pod until every slice is there.
        whole = (it for it in sets.values() if not any(view.creating for view in it.pools))
        idle = {view.name: view for it in whole for view in it.pools if not view.lease.is_held}
        replicas = {(view.lease.set, view.index): view for view in idle.values()}
        for ask, groups in asks.items():
            views = [idle.get(it.name) for it in assignment.outcomes[ask.key].slices]
            if ask.replicas:  # On a job-bound set, replica i can only use pool i.
                views = [replicas.get((ask.set, ask.replicas - 1))]
            for group in groups if views else ():
                self._note(group, filter(None, views))
        return self._all != before

    def _note(self, group: PodGroup, idle: Iterable[PoolView]) -> None:
        tried = [pod for pod in group.pods if pod.unschedulable_since is not None]
        view = min(filter(_is_open, idle), key=_idle_since, default=None) if tried else None
        if view is None or self.against(group, view.lease.set, variant_of(view)):
            return
        pod = tried[0]
        due = max(pod.unschedulable_since or 0, _idle_since(view)) + self._retry_after
        if self._now < due:
            self.deadlines.append(due)
            return
        key = group.key, view.lease.set, in_any_pool(variant_of(view))
        new, last = Refusal(*key, pod.message, self._now), self._all.get(key)
        self._all[key] = replace(new, count=last.count + 1) if last else new

    def to_store(self) -> tuple[Refusal, ...]:
        return tuple(sorted(self._all.values(), key=lambda it: it.at)[-MOST_REFUSALS:])


def _last_placed(fleet: FleetView) -> dict[tuple[str, str, str], float]:
    """When a pod last landed, by template, set and place. That ends a refusal from before."""
    placed = ((pod, view) for view in fleet.pools() for pod in view.pods)
    return {
        (pod.template, view.lease.set, in_any_pool(variant_of(view))): pod.started
        for pod, view in sorted(placed, key=lambda it: it[0].started)
    }


def _is_open(view: PoolView) -> bool:
    """Whether pods could land now. A flex-start pool with no nodes is ready, but not open."""
    whole = view.ready and len(view.nodes) >= view.lease.facts.hosts
    is_for_pods = view.lease.use.kept_for in (None, PODS)
    return whole and is_for_pods and not any(node.taints or node.fence for node in view.nodes)


def _idle_since(view: PoolView) -> float:
    """Since when the pool could take pods. Nodes do not show when a DRA driver has started."""
    lease = view.lease
    opened = None if any(node.uses_dra for node in view.nodes) else lease.facts.open_at
    started = max([lease.facts.ready_at or 0, *(node.since for node in view.nodes)]) + TIME_TO_START
    ends = lease.use.ended, lease.use.kept_until, *(pod.finished or 0 for pod in view.pods)
    return max(opened or started, *ends)
