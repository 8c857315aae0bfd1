"""What one set can offer pending pods in a round: free hosts, idle pools, and room for new ones."""

import sys
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

from tpu_pools.leasing.availability import is_on_offer
from tpu_pools.model.views import DeclaredSet, FleetView, PoolView
from tpu_pools.planner.pending.fit import Host, host_of, hosts, place_of
from tpu_pools.planner.pending.needs import Need
from tpu_pools.planner.pending.refusals import Refusals
from tpu_pools.spec.capacity import Offer


@dataclass(frozen=True)
class Pending:
    """What the pending pods that count towards one set ask of it."""

    pods: Sequence[str] = ()
    slices: int = 0
    loose_chips: int = 0
    replicas: int = 0
    """On a job-bound set, one more than the highest replica that waits."""
    pools: frozenset[str] = frozenset()
    """The idle pools that they count on, those still being created included."""
    new: Sequence[Sequence[str]] = ()
    """For each slice that has yet to be bought, the entries on which it would serve."""
    unfit: frozenset[str] = frozenset()
    """The idle pools that they cannot use."""


@dataclass
class _Vacancy:
    """A slice with free hosts: an idle pool, one in use, or one that this round has asked for."""

    hosts: int
    view: PoolView | None = None
    job_set: str | None = None
    """The JobSet that it is kept for, whose head is on it."""
    counted: bool = True
    """Whether the set's demand includes it already."""


@dataclass
class Room:
    """Is used up as needs are given to the set. `slots` is how far its demand may still rise."""

    fleet: FleetView
    set: DeclaredSet
    slots: int
    promised: Container[str]
    refusals: Refusals
    free_chips: Counter[str]
    """By budget, and shared with the other sets."""
    _pods: list[str] = field(default_factory=list)
    _pools: list[str] = field(default_factory=list)
    _new: list[Sequence[str]] = field(default_factory=list)
    _slices: int = 0
    _loose_hosts: int = 0
    _replicas: int = 0

    def __post_init__(self) -> None:
        self._hosts = hosts(self.fleet.spec, self.set.name)
        self._size = self.set.spec.shape.hosts
        self._on_entry = Counter(
            view.lease.facts.entry for view in self.set.pools if not view.deleting
        )
        self._vacancies: dict[tuple[str, Host], list[_Vacancy]] = defaultdict(list)
        for view in sorted(self.set.pools, key=lambda view: (view.returning, not view.ready)):
            if view.name not in self.promised and (vacancy := _vacancy(view)):
                self._vacancies[place_of(view), host_of(self.fleet.spec, view)].append(vacancy)

    def entries(self, need: Need) -> list[str]:
        """Those on which a new pool would serve, after judging the pools that it waits beside."""
        # A gang scheduler places no pod until every slice is there.
        if self.wants(need) and not any(view.creating for view in self.set.pools):
            for vacancies in self._fitting(need):
                idle = (it.view for it in vacancies if it.view and not it.view.lease.is_held)
                self.refusals.judge(need, (view for view in idle if self._is_its(need, view)))
        return [
            key
            for key, host in self._hosts.items()
            if not (host.misfit(need.pod) or self.refusals.against(need, self.set.name, key))
        ]

    def wants(self, need: Need) -> int:
        """The slices of a group, or the hosts of loose pods."""
        return need.slices(self._size) if need.is_group else max(need.hosts, 1)

    def at_hand(self, need: Need) -> int:
        """How much of what it wants there is without buying anything."""
        wanted, found = self.wants(need), 0
        for vacancy in self._usable(need):
            found += 1 if need.is_group else vacancy.hosts
            if found >= wanted:
                break
        return found

    def can_buy(self, need: Need, entries: Sequence[str]) -> int:
        """How much it could have on new pools, in the unit of `wants`."""
        pools = sum(map(self._room_on, entries))
        if not self.set.spec.scaling.follows_demand:
            pools = min(pools, self.set.spec.scaling.bounds[1] - self._on_entry.total())
        return max(0, min(pools, self.slots)) * (1 if need.is_group else self._size)

    def give(self, need: Need, amount: int, entries: Sequence[str]) -> None:
        """Count so much of a need towards the set: on what is at hand, and then on new pools."""
        self._pods += (pod.name for pod in need.pods)
        if entries:
            replicas = (self._hosts[entries[0]].replicas_needed(pod) or 0 for pod in need.pods)
            self._replicas = max(self._replicas, *replicas) if self.set.spec.job else 0
        for vacancy in self._usable(need):
            if amount > 0:
                amount -= self._take(need, vacancy, amount)
        while amount > 0 and entries:
            amount -= self._take(need, self._buy(entries), amount)

    def pending(self) -> Pending:
        idle = (it.view for each in self._vacancies.values() for it in each if not it.counted)
        return Pending(
            pods=list(dict.fromkeys(self._pods)),
            slices=self._slices,
            loose_chips=self._loose_hosts * self.set.spec.shape.chips_per_host,
            replicas=self._replicas,
            pools=frozenset(self._pools),
            new=self._new,
            unfit=frozenset(view.name for view in idle if view and self._new),
        )

    def _fitting(self, need: Need) -> Iterator[list[_Vacancy]]:
        for (place, host), vacancies in list(self._vacancies.items()):
            if not (host.misfit(need.pod) or self.refusals.against(need, self.set.name, place)):
                yield vacancies

    def _usable(self, need: Need) -> Iterator[_Vacancy]:
        """Slices that are paid for already come first."""
        fitting = [it for each in self._fitting(need) for it in each if self._suits(need, it)]
        return iter(sorted(fitting, key=lambda vacancy: not vacancy.counted))

    def _suits(self, need: Need, vacancy: _Vacancy) -> bool:
        if vacancy.view and not self._is_its(need, vacancy.view):
            return False
        if not need.is_group:
            return vacancy.job_set is None and (vacancy.hosts > 0 or not need.hosts)
        return vacancy.hosts >= self._size and vacancy.job_set in (None, need.pod.job_set)

    def _is_its(self, need: Need, view: PoolView) -> bool:
        """On a job-bound set, replica i can only use pool i."""
        if self.set.spec.job is None:
            return True
        replicas = host_of(self.fleet.spec, view).replicas_needed(need.pod)
        return not replicas or replicas - 1 == view.index

    def _take(self, need: Need, vacancy: _Vacancy, amount: int) -> int:
        if not vacancy.counted:
            vacancy.counted, self.slots, self._slices = True, self.slots - 1, self._slices + 1
            self._pools += [vacancy.view.name] if vacancy.view else []
        if need.is_group or not need.hosts:
            vacancy.hosts = 0 if need.is_group else vacancy.hosts
            return 1
        taken = min(amount, vacancy.hosts)
        vacancy.hosts -= taken
        if not (vacancy.view and vacancy.view.lease.is_held):
            self._loose_hosts += taken
        return taken

    def _buy(self, entries: Sequence[str]) -> _Vacancy:
        key = next(filter(self._room_on, entries), entries[0])
        self._new.append(entries)
        self._on_entry[key] += 1
        if budget := self._offer(key).budget:
            self.free_chips[budget] -= self.set.spec.shape.chips
        self._vacancies[key, self._hosts[key]].append(new := _Vacancy(self._size, counted=False))
        return new

    def _room_on(self, key: str) -> int:
        if key in self.set.blocked:
            return 0
        offer = self._offer(key)
        room = sys.maxsize if offer.max is None else offer.max - self._on_entry[key]
        if offer.budget:
            room = min(room, self.free_chips[offer.budget] // self.set.spec.shape.chips)
        return max(0, room)

    def _offer(self, key: str) -> Offer:
        return next(offer for offer in self.set.offers if offer.key == key)


def _vacancy(view: PoolView) -> _Vacancy | None:
    lease, running = view.lease, [pod for pod in view.pods if pod.finished is None]
    if view.deleting or view.failure or view.overdue or view.cordoned or lease.holder:
        return None
    if not running:
        # A pool whose nodes are still joining will do; one that has lost them will not.
        coming = not view.down and is_on_offer(lease, view.nodes)
        return _Vacancy(lease.facts.hosts, view, counted=False) if coming else None
    heads = {pod.job_set for pod in running if pod.job_set and not pod.takes_a_host}
    shared = all(pod.group is None or (pod.job_set and not pod.takes_a_host) for pod in running)
    if not (shared and lease.accepts_work):
        return None
    free = lease.facts.hosts - sum(pod.takes_a_host for pod in running)
    return _Vacancy(max(0, free), view, min(heads, default=None))
