"""Choosing whose leases to end, once it is known which may be and how much is needed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass

from tpu_pools.leasing.queue import by_number
from tpu_pools.leasing.transitions import holders_pods
from tpu_pools.model.quotas import Account
from tpu_pools.model.views import DeclaredSet, FleetView, PoolView


@dataclass(frozen=True)
class Victim:
    """Pools that go together: one that an elastic job can do without, or a whole gang."""

    pools: frozenset[PoolView]
    team: str | None
    """None once the lease has ended, and only its pods are left."""
    priority: int = 0
    since: float = 0.0
    is_gang: bool = False


def victims(
    fleet: FleetView, each: DeclaredSet, pools: Iterable[PoolView], taken: Container[PoolView]
) -> Iterator[Victim]:
    """Those among some of a set's pools that its `preemption` allows, once `taken` are gone."""
    if (terms := each.spec.preemption) is None:
        return
    gangs: dict[str, list[PoolView]] = defaultdict(list)
    for view in (it for it in pools if it.lease.is_open and it not in taken):
        lease, running = view.lease, [pod for pod in view.pods if pod.finished is None]
        if lease.holder:
            gangs[lease.holder].append(view)
        elif lease.phase.notice and running and running == holders_pods(lease, running):
            yield Victim(frozenset([view]), None)
    holding = Counter(view.lease.holder for view in each.pools if view not in taken)
    for holder, own in gangs.items():
        holds = {view: view.lease.use.hold for view in own if view.lease.use.hold}
        asks = [request for request in each.requests if request.holder == holder]
        team = fleet.spec.team_named(holds[own[0]].team)
        priority = max([*(it.priority for it in holds.values()), *(it.priority for it in asks)])
        aged = [view for view in own if fleet.now >= holds[view].since + terms.min_runtime]
        least = min((max(it.min, 1) for it in asks if not it.waiter), default=holding[holder])
        for view in sorted(aged, key=_dispensable, reverse=True)[: max(0, holding[holder] - least)]:
            yield Victim(frozenset([view]), team, priority, holds[view].since)
        if len(aged) == holding[holder]:
            since = min(hold.since for hold in holds.values())
            yield Victim(frozenset(own), team, priority, since, is_gang=True)


def choose(
    fleet: FleetView,
    candidates: Iterable[Victim],
    team: str | None,
    used: Mapping[Account, int],
    is_enough: Callable[[Collection[PoolView]], bool],
) -> frozenset[PoolView]:
    """The pools to take for `team`, or none if all that may be taken would not be enough."""

    def order(victim: Victim) -> tuple[object, ...]:
        fresh = not all(view.lease.phase.notice for view in victim.pools)
        kind = victim.team is not None, fresh, victim.is_gang, victim.team == team
        return *kind, victim.priority, -victim.since

    chosen: list[Victim] = []
    for victim in sorted(candidates, key=order):
        if is_enough(_pools(chosen)):
            break
        if _leaves_guarantees(fleet, _pools([*chosen, victim]), team, used):
            chosen.append(victim)
    if not is_enough(_pools(chosen)):
        return frozenset()
    for victim in reversed(list(chosen)):
        if is_enough(_pools(it for it in chosen if it is not victim)):
            chosen.remove(victim)
    return _pools(chosen)


def chips_of(fleet: FleetView, pools: Iterable[PoolView]) -> Counter[Account]:
    chips = Counter[Account]()
    for account, count in filter(None, (fleet.quotas.charge(view.lease) for view in pools)):
        chips[account] += count
    return chips


def _leaves_guarantees(
    fleet: FleetView, pools: Iterable[PoolView], team: str | None, used: Mapping[Account, int]
) -> bool:
    return all(
        account[0] == team or used[account] - chips >= fleet.spec.guarantee(*account)
        for account, chips in chips_of(fleet, (it for it in pools if it.lease.holder)).items()
    )


def _pools(chosen: Iterable[Victim]) -> frozenset[PoolView]:
    return frozenset(view for victim in chosen for view in victim.pools)


def _dispensable(view: PoolView) -> tuple[object, ...]:
    return view.lease.phase.notice is not None, view.lease.use.pod is None, by_number(view.name)
