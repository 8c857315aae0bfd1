"""Bringing the ledger up to date."""

from dataclasses import dataclass, replace

from tpu_pools.accounting.meter import Meter
from tpu_pools.accounting.observation import Observation, unwatched
from tpu_pools.accounting.tracking import PoolTracker
from tpu_pools.model.stored.ledger import HistoryEvent, Ledger, Tracked

_LATEST_ENTRY = 60.0
"""How far behind the ledger a new Lease's entries can be. Older ones are from a backup."""


@dataclass(frozen=True)
class CatchUp:
    """The events and usage between the stored ledger and an observation."""

    ledger: Ledger
    seen: Observation
    trackers: list[PoolTracker]

    @classmethod
    def of(cls, ledger: Ledger, seen: Observation) -> "CatchUp":
        seen = replace(seen, now=max(seen.now, ledger.at))
        cursor = ledger.at - _LATEST_ENTRY
        new = {name: Tracked(lease.set, cursor) for name, lease in seen.cluster.leases.items()}
        start = _start(ledger, seen)
        states = sorted({**new, **ledger.pools}.items())
        trackers = [PoolTracker(name, it, start, seen).advance() for name, it in states]
        return cls(ledger, seen, trackers)

    @property
    def events(self) -> list[HistoryEvent]:
        return sorted(
            (it for tracker in self.trackers for it in tracker.events), key=lambda it: it.time
        )

    @property
    def is_due(self) -> bool:
        """Whether to write the ledger now, because something could not be worked out later."""
        ledger, now = self.ledger, self.seen.now
        ended = (use.end for tracker in self.trackers for use in tracker.uses if use.end < now)
        return (
            self._pools() != ledger.pools
            or self.seen.reserved not in (None, list(ledger.reserved))
            or any(end > ledger.at for end in ended)
            or any(not it.is_live(now) for it in self.seen.cluster.heartbeats)
        )

    def emptied(self) -> dict[tuple[str, str], float]:
        """When deleted pods ended, for the next observation in case this one is not recorded."""
        return {
            (tracker.name, job): at
            for tracker in self.trackers
            for job, at in tracker.job_ends.items()
        }

    def result(self) -> Ledger:
        """The updated ledger."""
        ledger, seen = self.ledger, self.seen
        start = _start(ledger, seen)
        meter = Meter(ledger.reserved, unwatched(seen.cluster.heartbeats, start, seen.now))
        meter.add_reservations(start, seen.now)
        for tracker in self.trackers:
            spec = seen.fleet.sets.get(tracker.state.set)
            for bill in tracker.bills:
                lease_only = spec is not None and spec.lease_only
                meter.add_pool(tracker.state.set, bill, tracker.uses, lease_only=lease_only)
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
            tracker.name: tracker.state
            for tracker in self.trackers
            if tracker.name in self.seen.cluster.leases or tracker.state.incarnation is not None
        }


def _start(ledger: Ledger, seen: Observation) -> float:
    """Where counting resumes. A new ledger starts at the Leases' earliest entry."""
    times = (it.time for lease in seen.cluster.leases.values() for it in lease.entries)
    return ledger.at or min([seen.now, *times])
