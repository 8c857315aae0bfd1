"""What a replay cost, and how long its jobs waited."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from tpu_pools.model.stored.ledger import HistoryEvent
from tpu_pools.report.timeline import percentile
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.prices import chip_price

_HOUR = 3600


@dataclass(frozen=True, kw_only=True)
class Waits:
    """The mean, 95th-percentile and longest wait of some jobs, in seconds."""

    mean_wait: float
    p95_wait: float
    max_wait: float


@dataclass(frozen=True, kw_only=True)
class Outcome(Waits):
    """A replay's totals, from the first job's submission to the last one's end."""

    used_chip_hours: float
    idle_chip_hours: float
    cost: float
    creates: int
    preemptions: int
    sets: Mapping[str, Waits]
    events: Sequence[HistoryEvent] = field(compare=False, repr=False)


class Tally:
    def __init__(self, fleet: FleetSpec, start: float) -> None:
        self._fleet, self._at = fleet, start
        self._used = self._running = self._cost = 0.0
        self._prices: dict[tuple[str, str], float] = {}
        """A pool's price, by set and entry. Zero on a stated budget, which is paid for whole."""
        budgets = {}
        for name, spec in fleet.sets.items():
            for offer in fleet.offers(name):
                price = chip_price(spec.shape, offer.type, offer.zone, fleet.prices)
                self._prices[name, offer.key] = price * spec.shape.chips * (offer.chips is None)
                budgets[offer.budget] = price * (offer.chips or 0)
        self._reserved = sum(budgets.values())
        self.waits: dict[str, list[float]] = defaultdict(list)
        """The finished jobs' waits, by set."""
        self.preemptions = 0

    @property
    def finished(self) -> int:
        return sum(map(len, self.waits.values()))

    def advance(
        self, to: float, running: Mapping[tuple[str, str], int], held: Mapping[str, int]
    ) -> None:
        hours, sets = max(0.0, to - self._at) / _HOUR, self._fleet.sets
        self._at = max(to, self._at)
        self._used += hours * sum(sets[name].shape.chips * n for name, n in held.items())
        self._running += hours * sum(sets[name].shape.chips * n for (name, _), n in running.items())
        price = self._reserved + sum(self._prices[key] * n for key, n in running.items())
        self._cost += hours * price

    def outcome(self, creates: int, events: Sequence[HistoryEvent]) -> Outcome:
        return Outcome(
            used_chip_hours=round(self._used, 2),
            idle_chip_hours=round(max(0.0, self._running - self._used), 2),
            cost=round(self._cost, 2),
            creates=creates,
            events=events,
            preemptions=self.preemptions,
            sets={name: _waits(self.waits[name]) for name in sorted(self.waits)},
            **vars(_waits([wait for each in self.waits.values() for wait in each])),
        )


def _waits(waits: Sequence[float]) -> Waits:
    return Waits(
        mean_wait=round(fmean(waits), 1),
        p95_wait=round(percentile(sorted(waits), 0.95), 1),
        max_wait=round(max(waits), 1),
    )
