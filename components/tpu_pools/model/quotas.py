"""The chips that each team uses, against its cap."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tpu_pools.model.reasons import TeamOverCap
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.record import Record
from tpu_pools.model.supply import QuotaKey


@dataclass(frozen=True)
class Quotas:
    """Teams' use of chips. `leases` must be the whole fleet's, since a quota spans sets."""

    record: Record
    leases: Sequence[PoolLease]

    def team_on(self, lease: PoolLease) -> str | None:
        if not lease.is_open:
            return None
        if lease.holder and lease.use.hold:
            return self.record.spec.team_named(lease.use.hold.team)
        return self.record.spec.team_of(lease.use.pod.partition("/")[0]) if lease.use.pod else None

    def charge(self, lease: PoolLease) -> tuple[QuotaKey, int] | None:
        """The team and generation that a pool in use is charged to, and its chips."""
        team, spec = self.team_on(lease), self.record.last_spec(lease.set)
        if team is None or spec is None:
            return None
        return (team, spec.shape.generation), lease.facts.chips or spec.shape.chips

    @cached_property
    def used(self) -> Counter[QuotaKey]:
        used = Counter[QuotaKey]()
        for account, chips in filter(None, map(self.charge, self.leases)):
            used[account] += chips
        return used

    def is_within_cap(self, lease: PoolLease) -> bool:
        """Whether the team on this pool is within its cap, counting the pool."""
        account, _ = self.charge(lease) or (None, 0)
        cap = account and self.record.spec.cap(*account)
        return account is None or cap is None or self.used[account] <= cap

    def exceeded(self) -> Iterator[TeamOverCap]:
        for account, chips in sorted(self.used.items()) if self.record.spec.teams else ():
            if (cap := self.record.spec.cap(*account)) is not None and chips > cap:
                yield TeamOverCap(*account, chips, cap)
