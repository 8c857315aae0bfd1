"""Teams' use of a fleet, and what their quotas make of each request."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tpu_pools.model.reasons import OverCap, TeamOverCap
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.record import Record
from tpu_pools.model.stored.request import SliceRequest

Account = tuple[str, str]
"""A team and a generation."""


@dataclass(frozen=True)
class Line:
    admitted: Sequence[SliceRequest]
    """Each marked if it borrows, and with no higher `max` than its team's cap leaves it."""
    over_cap: Sequence[SliceRequest]
    claimed: Counter[Account]
    """Chips in use, and those that the admitted ones ask for."""


@dataclass(frozen=True)
class Quotas:
    """It takes the whole fleet's leases and requests, since a quota spans sets."""

    record: Record
    leases: Sequence[PoolLease]
    requests: Sequence[SliceRequest]
    now: float

    def team_on(self, lease: PoolLease) -> str | None:
        if not lease.is_open:
            return None
        if lease.holder and lease.use.hold:
            return self.record.spec.team_named(lease.use.hold.team)
        return self.record.spec.team_of(lease.use.pod.partition("/")[0]) if lease.use.pod else None

    def charge(self, lease: PoolLease) -> tuple[Account, int] | None:
        """Whose the pool's chips are, if it is in use."""
        team, spec = self.team_on(lease), self.record.last_spec(lease.set)
        if team is None or spec is None:
            return None
        return (team, spec.shape.generation), lease.facts.chips or spec.shape.chips

    @cached_property
    def used(self) -> Counter[Account]:
        used = Counter[Account]()
        for account, chips in filter(None, map(self.charge, self.leases)):
            used[account] += chips
        return used

    @cached_property
    def line(self) -> Line:
        return self._judge(self.requests)

    def is_within_cap(self, lease: PoolLease) -> bool:
        """Whether the team that has the pool is, with it."""
        account, _ = self.charge(lease) or (None, 0)
        cap = account and self.record.spec.cap(*account)
        return account is None or cap is None or self.used[account] <= cap

    def cap_on(self, team: str, set_name: str) -> OverCap:
        generation = self.record.spec.sets[set_name].shape.generation
        return OverCap(team, generation, self.record.spec.cap(team, generation) or 0)

    def exceeded(self) -> Iterator[TeamOverCap]:
        for account, chips in sorted(self.used.items()) if self.record.spec.teams else ():
            if (cap := self.record.spec.cap(*account)) is not None and chips > cap:
                yield TeamOverCap(*account, chips, cap)

    def _judge(self, requests: Iterable[SliceRequest]) -> Line:
        """Minimums are counted by priority and age, and then what elastic jobs would like too."""
        fleet = self.record.spec
        live = [it for it in requests if it.wants(self.now) and it.set in fleet.sets]
        if not fleet.teams:
            return Line(live, (), Counter())
        live = [replace(it, team=fleet.team_named(it.team)) for it in live]
        claimed, admitted, over_cap = self.used.copy(), [], []
        counted = self._slices_had(live)

        def raise_to(request: SliceRequest, least: int, most: int) -> int | None:
            """The slices that the cap leaves its holder in all. None if that is below `least`."""
            shape, holder = fleet.sets[request.set].shape, (request.set, request.holder)
            account, has = (request.team, shape.generation), counted[holder]
            if (cap := fleet.cap(*account)) is not None:
                most = min(most, has + max(0, cap - claimed[account]) // shape.chips)
            if most < least:
                return None
            claimed[account] += max(0, most - has) * shape.chips
            counted[holder] = max(has, most)
            return most

        for request in sorted(live, key=lambda it: (-it.priority, it.since, it.holder)):
            account = request.team, fleet.sets[request.set].shape.generation
            if raise_to(request, request.min, request.min) is None:
                over_cap.append(request)
            else:
                borrows = claimed[account] > fleet.guarantee(*account) or not claimed[account]
                admitted.append(replace(request, borrows=borrows))
        clamped = [replace(it, max=raise_to(it, 0, it.max) or it.min) for it in admitted]
        return Line(clamped, over_cap, claimed)

    def _slices_had(self, requests: Sequence[SliceRequest]) -> Counter[tuple[str, str | None]]:
        """By set and holder. A requester that runs without leases is credited its team's pods."""
        had = Counter((it.set, it.holder) for it in self.leases)
        unleased = Counter((it.set, self.team_on(it)) for it in self.leases if not it.holder)
        for it in requests:
            credit = it.credit(had[it.set, it.holder], unleased[it.set, it.team])
            had[it.set, it.holder] += credit
            unleased[it.set, it.team] -= credit
        return had
