"""Bringing the ledger up to date."""

from dataclasses import dataclass, replace

from tpu_pools.accounting.meter import Meter
from tpu_pools.accounting.observation import Observation, unwatched
from tpu_pools.accounting.tracking import PoolTracker
from tpu_pools.model.stored.ledger import HistoryEvent, Ledger, Tracked

_LATEST_ENTRY = 60.0
"""A Lease that the ledger does not know has no older entry, unless it is from a backup."""


@dataclass(frozen=True)
class CatchUp:
    ledger: Ledger
    seen: Observation
    trails: list[PoolTracker]

    @classmethod
    def of(cls, ledger: Ledger, seen: Observation) -> "CatchUp":
        seen = replace(seen, now=max(seen.now, ledger.at))
        cursor = ledger.at - _LATEST_ENTRY
        new = {name: Tracked(lease.set, cursor) for name, lease in seen.cluster.leases.items()}
        start = _start(ledger, seen)
        states = sorted({**new, **ledger.pools}.items())
        return cls(
            ledger, seen, [PoolTracker(name, it, start, seen).follow() for name, it in states]
        )

    @property
    def events(self) -> list[HistoryEvent]:
        return sorted((it for trail in self.trails for it in trail.events), key=lambda it: it.time)

    @property
    def is_due(self) -> bool:
        """Whether anything is known now that could not be worked out later."""
        ledger, now = self.ledger, self.seen.now
        ended = (use.end for trail in self.trails for use in trail.uses if use.end < now)
        return (
            self._pools() != ledger.pools
            or self.seen.reserved not in (None, list(ledger.reserved))
            or any(end > ledger.at for end in ended)
            or any(not it.is_live(now) for it in self.seen.cluster.heartbeats)
        )

    def emptied(self) -> dict[tuple[str, str], float]:
        """For the next sight, should this one not get on record."""
        return {(trail.name, job): at for trail in self.trails for job, at in trail.gone.items()}

    def result(self) -> Ledger:
        ledger, seen = self.ledger, self.seen
        start = _start(ledger, seen)
        meter = Meter(ledger.reserved, unwatched(seen.cluster.heartbeats, start, seen.now))
        meter.add_reservations(start, seen.now)
        for trail in self.trails:
            spec = seen.fleet.sets.get(trail.state.set)
            for bill in trail.bills:
                lease_only = spec is not None and spec.lease_only
                meter.add_pool(trail.state.set, bill, trail.uses, lease_only=lease_only)
        return replace(
            ledger,
            at=seen.now,
            pools=self._pools(),
            reserved=ledger.reserved if seen.reserved is None else seen.reserved,
            days=meter.added_to(ledger.days, seen.now),
            events=[*ledger.events, *self.events],
        )

    def _pools(self) -> dict[str, Tracked]:
        return {
            trail.name: trail.state
            for trail in self.trails
            if trail.name in self.seen.cluster.leases or trail.state.incarnation is not None
        }


def _start(ledger: Ledger, seen: Observation) -> float:
    """A ledger that has counted nothing yet begins with the first thing that was done."""
    times = (it.time for lease in seen.cluster.leases.values() for it in lease.entries)
    return ledger.at or min([seen.now, *times])
