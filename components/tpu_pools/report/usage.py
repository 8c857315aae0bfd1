"""Chip-hours and their cost, summed over days."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from tpu_pools.model.stored.ledger import NOBODY, UNKNOWN, Sums

By = Literal["team", "set", "capacity"]
_NAMES = {
    ("team", NOBODY): "(idle)",
    ("team", UNKNOWN): "(unknown)",
    ("set", NOBODY): "(unused reservations)",
}


@dataclass(frozen=True, kw_only=True)
class UsageRow:
    key: str
    used_chip_hours: float
    idle_chip_hours: float
    unknown_chip_hours: float
    """No autoscaler was watching, so pods may have come and gone."""
    cost: float
    """In USD, at the prices of the time."""


def usage_rows(sums: Iterable[Sums], by: By) -> list[UsageRow]:
    """The dearest first."""
    groups: dict[str, list[Sums]] = defaultdict(list)
    for each in sums:
        if each.seconds > 0:  # A reservation's unused chips are below zero while it is overdrawn.
            key = getattr(each, by)
            groups[_NAMES.get((by, key), key)].append(each)
    rows = (
        UsageRow(
            key=key,
            used_chip_hours=_hours(it for it in group if it.team not in (NOBODY, UNKNOWN)),
            idle_chip_hours=_hours(it for it in group if it.team == NOBODY),
            unknown_chip_hours=_hours(it for it in group if it.team == UNKNOWN),
            cost=round(sum((it.cost for it in group), 0.0), 4),
        )
        for key, group in groups.items()
    )
    return sorted(rows, key=lambda row: (-row.cost, row.key))


def _hours(sums: Iterable[Sums]) -> float:
    return round(sum(it.seconds for it in sums) / 3600, 6)
