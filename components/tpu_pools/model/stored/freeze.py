"""An operator's order that nothing be written to GKE, for one set or for the whole fleet."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

MOST_FREEZES = 100
LONGEST_REASON = 500
"""In bytes of UTF-8."""


class Write(StrEnum):
    CREATES = "creates"
    UPDATES = "updates"
    DELETES = "deletes"


@dataclass(frozen=True, slots=True, kw_only=True)
class Freeze:
    set: str | None = None
    only: str | None = None
    """The one kind of write that it stops, `creates` or `deletes`. None stops every write."""
    reason: str
    by: str
    since: float
    until: float | None = None

    def is_in_force(self, now: float) -> bool:
        return self.until is None or now < self.until


def against(freezes: Iterable[Freeze], set_name: str, write: Write) -> Freeze | None:
    """The first of the freezes that forbids this kind of write to the set."""
    stopping = (it for it in freezes if it.set in (None, set_name) and it.only in (None, write))
    return next(stopping, None)
