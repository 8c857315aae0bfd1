"""Adding chip time to the daily sums."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from tpu_pools.accounting.observation import Span
from tpu_pools.accounting.tracking import Bill, PoolUsage
from tpu_pools.model.stored.ledger import DAY, NOBODY, UNKNOWN, Days, Rate, Sums

KEPT_DAYS = 400
_MOST_ROWS = 1000
_OTHER_TEAMS = "(others)"
"""The team name for further teams once a day has `_MOST_ROWS`."""


class Meter:
    """Collects chip time by set, team and rate."""

    def __init__(self, reserved: Sequence[Rate], unwatched: Sequence[Span]) -> None:
        self._reserved = {rate.budget: rate for rate in reserved}
        self._unwatched = unwatched
        self._pools = defaultdict[tuple[str, str, Rate, Span, bool], float](float)

    def add_reservations(self, start: float, end: float) -> None:
        """Count all of each budget as unused. `add_pool` then subtracts its pools' time."""
        for rate in self._reserved.values():
            self._pools[NOBODY, NOBODY, rate, (start, end), True] += 1

    def add_pool(
        self, set_name: str, bill: Bill, uses: Sequence[PoolUsage], *, lease_only: bool
    ) -> None:
        spans = (*((use.start, use.end) for use in uses), *self._unwatched)
        edges = {edge for span in spans for edge in span}
        inner = (edge for edge in edges if bill.start < edge < bill.end)
        for span in pairwise(sorted({bill.start, max(bill.start, bill.end), *inner})):
            watched = not any(start <= span[0] < end for start, end in self._unwatched)
            now = [it for it in uses if it.start <= span[0] < it.end]
            shares = _shares([it for it in now if watched or it.is_proven])
            is_known = watched or bool(shares) or (not now and lease_only and bill.is_proven)
            billed = is_known or bill.is_proven
            for team, share in shares or [(NOBODY if is_known else UNKNOWN, 1.0)]:
                self._pools[set_name, team, bill.rate, span, billed] += share
            if billed and (whole := self._reserved.get(bill.rate.budget)):
                self._pools[NOBODY, NOBODY, whole._replace(chips=bill.rate.chips), span, True] -= 1

    def added_to(self, days: Days, now: float) -> Days:
        sums: dict[int, dict[tuple[str, ...], Sums]] = defaultdict(dict)
        for day, rows in days.items():
            sums[day] = {row.key: row for row in rows}
        for (set_name, team, rate, (start, end), billed), count in self._pools.items():
            for day, seconds in _by_day(max(start, now - KEPT_DAYS * DAY), end):
                row = Sums(set_name, rate.capacity, team, 0, 0, rate.generation)
                is_one_too_many = row.key not in sums[day] and len(sums[day]) >= _MOST_ROWS
                if is_one_too_many and team not in (NOBODY, UNKNOWN):
                    row = row._replace(team=_OTHER_TEAMS)
                row, added = sums[day].get(row.key, row), count * rate.chips * seconds
                cost = round(row.cost + billed * added * rate.price / 3600, 6)
                sums[day][row.key] = row._replace(seconds=round(row.seconds + added, 3), cost=cost)
        return {day: list(rows.values()) for day, rows in sums.items()}


def _shares(uses: Sequence[PoolUsage]) -> list[tuple[str, float]]:
    """Each team's share of a slice: all for a lease, or else by the chips that pods ask for."""
    if lease := next((it for it in uses if it.chips is None), None):
        return [(lease.team, 1.0)]
    asked = sum(it.chips or 0 for it in uses)
    return [(it.team, it.chips / asked) for it in uses if it.chips]


def _by_day(start: float, end: float) -> Iterator[tuple[int, float]]:
    while start < end:
        day = int(start // DAY)
        until = min(end, (day + 1) * DAY)
        yield day, until - start
        start = until
