"""Pending pods as asks. Pods that fit on the free hosts of slices in use need none."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice

from tpu_pools.model.asks import Ask, Fit, Kind
from tpu_pools.model.pods import Pod
from tpu_pools.model.reasons import Reason
from tpu_pools.model.views import FleetView, PoolView
from tpu_pools.planner.pending.fit import host_of, hosts, variant_of, variants
from tpu_pools.planner.pending.groups import PodGroup, pod_groups
from tpu_pools.planner.pending.refusals import Refusals
from tpu_pools.planner.pending.unplaced import why_unplaced

_Fits = tuple[Fit, ...]
_LATER = 60.0
"""How far ahead a passed-over pod's age is set. Jobs' clocks can be ahead of a round's."""


@dataclass
class _Vacancy:
    """A slice in use with room: ungrouped pods share it, or a JobSet's head awaits its workers."""

    view: PoolView
    hosts: int
    job_set: str | None
    kin: Set[str | None] | None = None
    """On an outdated slice, the `Pod.kin` of the only pods that may join. None for any."""

    def takes(self, pod: Pod) -> bool:
        return self.kin is None or pod.kin in self.kin


@dataclass
class PodAsks:
    asks: dict[Ask, Sequence[PodGroup]] = field(default_factory=dict)
    housed: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """By set, the pods that count towards it and need no further slice."""
    unplaced: dict[str, Reason] = field(default_factory=dict)


def of_pods(fleet: FleetView, refusals: Refusals) -> PodAsks:
    if not fleet.snapshot.sees_pods:
        return PodAsks(dict.fromkeys(_as_noted(fleet), ()))
    found = pod_groups(fleet.snapshot)
    return _AskBuilder(fleet, refusals).build(found) if found else PodAsks()


def _as_noted(fleet: FleetView) -> Iterator[Ask]:
    for name in fleet.notes.pending.keys() & fleet.declared.keys():
        slices = fleet.notes.pending[name]
        yield Ask(Kind.PODS, "pending pods", (Fit(name),), slices, since=fleet.now, is_gang=False)


class _AskBuilder:
    def __init__(self, fleet: FleetView, refusals: Refusals) -> None:
        self._fleet, self._refusals, self._found = fleet, refusals, PodAsks()
        self._known: dict[object, _Fits] = {}
        self._held = {
            it.name: it.lease.set for it in fleet.pools() if it.lease.is_held and not it.deleting
        }
        self._hosts, self._vacancies = cache(partial(variants, fleet)), cache(self._vacancies_of)
        self._ungrouped: dict[tuple[_Fits, str], list[tuple[Pod, PodGroup]]] = defaultdict(list)
        self._asked = Counter[str]()

    def build(self, found: Sequence[PodGroup]) -> PodAsks:
        for group in found:
            if not (fits := self._fits(group)):
                why = why_unplaced(self._fleet, group, self._refusals)
                self._found.unplaced |= {pod.name: why for pod in group.pods}
            elif group.is_group:
                self._add_group(group, fits)
            else:
                self._add_ungrouped(group, fits)
        for (fits, _), waiting in self._ungrouped.items():
            waiting.sort(key=lambda it: (it[0].started, it[0].name))
            # Each slice's worth is an ask of its own, so that it has its own age.
            size = max(fit.unit for fit in fits)
            for chunk in (waiting[at : at + size] for at in range(0, len(waiting), size)):
                alike = defaultdict(list)
                for pod, group in chunk:
                    alike[id(group)].append(pod)
                self._ask([PodGroup(pods) for pods in alike.values()], fits, len(chunk))
        return self._found

    def _add_group(self, group: PodGroup, fits: _Fits) -> None:
        own = {self._held.get(pool) for pool in group.pools}
        fits = tuple(sorted(fits, key=lambda fit: fit.set not in own))
        if not group.slices(fits[0].unit):
            return self._house(fits[0].set, group.pods)
        for fit, vacancy in self._vacant(group, fits):
            is_open = vacancy.job_set in (None, group.pod.job_set) and vacancy.takes(group.pod)
            if is_open and vacancy.hosts >= fit.unit and group.slices(fit.unit) == 1:
                vacancy.hosts = 0
                return self._house(fit.set, group.pods)
        fits = tuple(fit for fit in fits if group.slices(fit.unit))
        held = len(group.pools - self._held.keys())  # Slices outside the fleet count as well.
        return self._ask([group], fits, max(1, group.hosts + group.placed - held * fits[0].unit))

    def _add_ungrouped(self, group: PodGroup, fits: _Fits) -> None:
        pods = list(group.pods)
        for fit, vacancy in self._vacant(group, fits):
            if pods and vacancy.job_set is None:
                room = vacancy.hosts if group.hosts else None
                joining = {it.name: it for it in islice(filter(vacancy.takes, pods), room)}
                vacancy.hosts -= len(joining) if group.hosts else 0
                self._house(fit.set, list(joining.values()))
                pods = [pod for pod in pods if pod.name not in joining]
        if pods and not group.hosts:
            # It takes no host, so any slice that other pods get will do.
            if shared := next((fit.set for fit in fits if self._asked[fit.set]), None):
                return self._house(shared, pods)
            self._asked[fits[0].set] += 1
            return self._ask([PodGroup(pods)], fits, 1)
        self._asked[fits[0].set] += len(pods)
        self._ungrouped[fits, self._team(group)] += ((pod, group) for pod in pods)
        return None

    def _house(self, set_name: str, pods: Sequence[Pod]) -> None:
        self._found.housed[set_name] += (pod.name for pod in pods)

    def _ask(self, parts: Sequence[PodGroup], fits: _Fits, hosts: int) -> None:
        group, oldest = parts[0], parts[0].pods[0]
        # Pods that do not take what they are given must not keep it from those behind them.
        is_late = self._refusals.is_passed_over(oldest, fits[0].set)
        ask = Ask(
            Kind.PODS,
            f"pod {oldest.name}",
            fits,
            hosts,
            team=self._team(group),
            since=self._fleet.now + _LATER if is_late else oldest.started,
            held=tuple(sorted(group.pools & self._held.keys())),
            is_gang=group.is_group,
        )
        if self._fleet.declared[ask.set].spec.job:
            host = next(iter(self._hosts(ask.set).values()))
            ask.replicas = max(host.replicas_needed(it) or 0 for each in parts for it in each.pods)
        self._found.asks[ask] = parts

    def _team(self, group: PodGroup) -> str:
        return self._fleet.spec.team_named(self._fleet.spec.team_of(group.pod.namespace))

    def _fits(self, group: PodGroup) -> _Fits:
        """The sets that a group fits. A set counts only if a new slice of it would do."""
        pod = group.pod
        key = pod.chips, pod.terms, pod.tolerations, self._refusals.any_for(group) and group.key
        if key not in self._known:
            fits = []
            for name, set_view in self._fleet.declared.items():
                fitting = (it for it, host in self._hosts(name).items() if not host.misfit(pod))
                kinds = frozenset(
                    it for it in fitting if not self._refusals.against(group, name, it)
                )
                if not kinds.isdisjoint(hosts(self._fleet.spec, name)):
                    fits.append(Fit(name, kinds, set_view.spec.shape.hosts))
            self._known[key] = tuple(fits)
        return self._known[key]

    def _vacant(self, group: PodGroup, fits: _Fits) -> Iterator[tuple[Fit, _Vacancy]]:
        for fit in fits:
            is_indexed = self._fleet.declared[fit.set].spec.job is not None
            for vacancy in self._vacancies(fit.set):
                view = vacancy.view
                if (vacancy.hosts or not group.hosts) and variant_of(view) in (fit.variants or ()):
                    host = host_of(self._fleet.spec, view) if is_indexed else None
                    replicas = host and host.replicas_needed(group.pod)
                    if not replicas or replicas - 1 == view.index:
                        yield fit, vacancy

    def _vacancies_of(self, set_name: str) -> list[_Vacancy]:
        return list(filter(None, map(_vacancy, self._fleet.declared[set_name].pools)))


def _vacancy(view: PoolView) -> _Vacancy | None:
    lease, running = view.lease, [pod for pod in view.pods if pod.finished is None]
    if not running or lease.holder or view.deleting or view.down or view.cordoned:
        return None
    heads = {pod.job_set for pod in running if pod.job_set and not pod.takes_a_host}
    shared = all(pod.group is None or (pod.job_set and not pod.takes_a_host) for pod in running)
    if not (shared and (lease.accepts_work or lease.phase.outdated)):
        return None
    free = lease.facts.hosts - sum(pod.takes_a_host for pod in running)
    kin = None if lease.accepts_work else {pod.kin for pod in running if pod.is_live} - {None}
    return _Vacancy(view, max(0, free), min(heads, default=None), kin)
