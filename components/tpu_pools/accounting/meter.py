"""Adding chip time to the daily sums."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from tpu_pools.accounting.sight import Span
from tpu_pools.accounting.tracking import Bill, Use
from tpu_pools.model.stored.ledger import DAY, NOBODY, UNKNOWN, Days, Rate, Sums

KEPT_DAYS = 400
_MOST_ROWS = 1000
_OTHER_TEAMS = "(others)"
"""Takes the place of further teams once a day has `_MOST_ROWS`."""


class Meter:
    def __init__(self, reserved: Sequence[Rate], unwatched: Sequence[Span]) -> None:
        self._reserved = {rate.budget: rate for rate in reserved}
        self._unwatched = unwatched
        self._pools = Counter[tuple[str, str, Rate, Span, bool]]()

    def add_reservations(self, start: float, end: float) -> None:
        """All of a budget counts as unused. The pools on it then take their time away."""
        for rate in self._reserved.values():
            self._pools[NOBODY, NOBODY, rate, (start, end), True] += 1

    def add_pool(self, set_name: str, bill: Bill, uses: Sequence[Use], *, lease_only: bool) -> None:
        spans = (*((use.start, use.end) for use in uses), *self._unwatched)
        edges = {edge for span in spans for edge in span}
        inner = (edge for edge in edges if bill.start < edge < bill.end)
        for span in pairwise(sorted({bill.start, max(bill.start, bill.end), *inner})):
            use = next((it for it in uses if it.start <= span[0] < it.end), None)
            watched = not any(start <= span[0] < end for start, end in self._unwatched)
            proven = use.is_proven if use else lease_only and bill.is_proven
            team = UNKNOWN if not (watched or proven) else use.team if use else NOBODY
            billed = watched or proven or bill.is_proven
            self._pools[set_name, team, bill.rate, span, billed] += 1
            if billed and (whole := self._reserved.get(bill.rate.budget)):
                self._pools[NOBODY, NOBODY, whole._replace(chips=bill.rate.chips), span, True] -= 1

    def added_to(self, days: Days, now: float) -> Days:
        sums: dict[int, dict[tuple[str, str, str], Sums]] = defaultdict(dict)
        for day, rows in days.items():
            sums[day] = {row[:3]: row for row in rows}
        for (set_name, team, rate, (start, end), billed), count in self._pools.items():
            for day, seconds in _by_day(max(start, now - KEPT_DAYS * DAY), end):
                key = set_name, rate.capacity, team
                if (
                    key not in sums[day]
                    and len(sums[day]) >= _MOST_ROWS
                    and team not in (NOBODY, UNKNOWN)
                ):
                    key = set_name, rate.capacity, _OTHER_TEAMS
                row, added = sums[day].get(key) or Sums(*key, 0, 0), count * rate.chips * seconds
                cost = row.cost + billed * added * rate.price / 3600
                sums[day][key] = Sums(*key, round(row.seconds + added, 3), round(cost, 6))
        return {day: list(rows.values()) for day, rows in sums.items()}


def _by_day(start: float, end: float) -> Iterator[tuple[int, float]]:
    while start < end:
        day = int(start // DAY)
        until = min(end, (day + 1) * DAY)
        yield day, until - start
        start = until
