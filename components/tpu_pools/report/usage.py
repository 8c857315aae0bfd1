"""Chip-hours and their cost, summed over days."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Literal, get_args

from tpu_pools.model.stored.ledger import NOBODY, UNKNOWN, Days, Sums, date_of

By = Literal["team", "set", "capacity", "generation", "day"]
KEYS: tuple[By, ...] = get_args(By)
_NAMES = {
    ("team", NOBODY): "(idle)",
    ("team", UNKNOWN): "(unknown)",
    ("set", NOBODY): "(unused reservations)",
    ("generation", ""): "(unknown)",
}


@dataclass(frozen=True, kw_only=True)
class UsageRow:
    """Chip-hours and cost for one group, from the day `since` to the day `until`, both in UTC.

    key: The group's values, joined by ` / `. Each is also in its own field: `team`, `set`,
        `capacity`, `generation` or `day`. Those that were not asked for are None.
    used_chip_hours: Time under a lease, or else under pods that ask for chips.
    idle_chip_hours: Running slices with neither, and reserved chips that nobody uses.
    unknown_chip_hours: Unleased time that no autoscaler watched, so pods may have come and gone.
    cost: In `currency`, at the prices that applied at the time.
    """

    key: str
    used_chip_hours: float
    idle_chip_hours: float
    unknown_chip_hours: float
    cost: float
    fleet: str
    since: str
    until: str
    currency: str = "USD"
    team: str | None = None
    set: str | None = None
    capacity: str | None = None
    generation: str | None = None
    day: str | None = None


def usage_rows(
    fleet: str, days: Days, since: date, until: date, by: Sequence[By]
) -> list[UsageRow]:
    """One row for each group, sorted by day if that is a key, and then dearest first."""
    groups: dict[tuple[str, ...], list[Sums]] = defaultdict(list)
    for day, sums in ((date_of(day), sums) for day, sums in days.items()):
        # A reservation's unused chips are below zero while it is overdrawn.
        for daily in (it for it in sums if it.seconds > 0) if since <= day <= until else ():
            values = [str(day) if key == "day" else getattr(daily, key) for key in by]
            groups[tuple(values)].append(daily)

    def row(values: tuple[str, ...], group: Sequence[Sums]) -> UsageRow:
        named = {str(key): _NAMES.get((key, it), it) for key, it in zip(by, values, strict=True)}
        return UsageRow(
            key=" / ".join(named.values()),
            used_chip_hours=_hours(it for it in group if it.team not in (NOBODY, UNKNOWN)),
            idle_chip_hours=_hours(it for it in group if it.team == NOBODY),
            unknown_chip_hours=_hours(it for it in group if it.team == UNKNOWN),
            cost=round(sum((it.cost for it in group), 0.0), 4),
            fleet=fleet,
            since=named.get("day", str(since)),
            until=named.get("day", str(until)),
            **named,
        )

    rows = map(row, groups, groups.values())
    return sorted(rows, key=lambda it: (it.day or "", -it.cost, it.key))


def _hours(sums: Iterable[Sums]) -> float:
    return round(sum(it.seconds for it in sums) / 3600, 6)
