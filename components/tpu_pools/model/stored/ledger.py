"""The fleet's history and usage. Tuples are stored as arrays, so their order is the wire format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from typing import ClassVar, NamedTuple

from tpu_pools.model.stored.base import Stored
from tpu_pools.model.stored.journal import JournalEntry

DAY = 86_400
NOBODY, UNKNOWN = "", "?"
"""The teams of idle time and of unwatched time. Unused reserved chips have `NOBODY` as set."""
EPOCH = date(1970, 1, 1)


def date_of(day: int) -> date:
    return EPOCH + timedelta(days=day)


class HistoryEvent(NamedTuple):
    time: float
    kind: str
    set: str | None = None
    pool: str | None = None
    holder: str | None = None
    team: str | None = None
    actor: str | None = None
    """The identity that Kubernetes knows, with the command. None if nobody of ours did it."""
    reason: str | None = None
    capacity: str | None = None
    chips: int | None = None
    """This and `capacity` describe the event's slice, where that is known."""
    waited: float | None = None
    """The seconds for which a job that is `leased` a slice, or has `started` on one, waited."""

    @property
    def key(self) -> tuple[object, ...]:
        """The event's identity: its fields, less those that a reader with fewer rights may lack."""
        return self[:8]


class Rate(NamedTuple):
    """Chips that bill together."""

    capacity: str
    chips: int
    price: float
    """One chip's price in USD an hour."""
    budget: str | None = None
    generation: str = ""


class PodJob(NamedTuple):
    """A job's pods on one slice."""

    name: str
    team: str
    chips: int


class Tracked(NamedTuple):
    """One pool, as it was when the ledger was last written."""

    set: str
    cursor: float
    """The stamp up to which the pool's journal entries have been recorded."""
    incarnation: str | None = None
    """None while GKE shows no such pool."""
    was_ready: bool = False
    rate: Rate | None = None
    """What the pool bills. None while it bills nothing."""
    holder: str | None = None
    team: str | None = None
    jobs: tuple[PodJob, ...] = ()
    intent: JournalEntry | None = None


class Sums(NamedTuple):
    """One day's usage for one key. `seconds` are chip-seconds."""

    set: str
    capacity: str
    team: str
    seconds: float
    cost: float
    generation: str = ""
    """Empty in sums of format 1."""

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.set, self.capacity, self.team, self.generation


Days = Mapping[int, Sequence[Sums]]
"""Sums by the number of the day since 1970, in UTC."""


@dataclass(frozen=True, kw_only=True)
class Ledger(Stored):
    """Usage and history. They are written with each pool's cursor, so nothing is counted twice."""

    KIND: ClassVar[str] = "ledger"
    NEWEST_FORMAT: ClassVar[int] = 2

    at: float = 0.0
    """Usage has been counted up to this time."""
    pools: Mapping[str, Tracked] = field(default_factory=dict)
    reserved: Sequence[Rate] = ()
    days: Days = field(default_factory=dict)
    events: Sequence[HistoryEvent] = ()
    """The latest events, as `days` has the latest sums. Older ones are moved to the archive."""
    segments: int = 0
    """How many segments of events have been archived, ever."""
