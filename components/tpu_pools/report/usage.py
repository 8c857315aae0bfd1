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
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0] * 4)
    for row in sums:
        if row.seconds > 0:  # A reservation's unused chips are below zero while it is overdrawn.
            key = getattr(row, by)
            total = totals[_NAMES.get((by, key), key)]
            total[1 if row.team == NOBODY else 2 if row.team == UNKNOWN else 0] += (
                row.seconds / 3600
            )
            total[3] += row.cost
    rows = (
        UsageRow(
            key=key,
            used_chip_hours=round(used, 6),
            idle_chip_hours=round(idle, 6),
            unknown_chip_hours=round(unknown, 6),
            cost=round(cost, 4),
        )
        for key, (used, idle, unknown, cost) in totals.items()
    )
    return sorted(rows, key=lambda row: (-row.cost, row.key))
