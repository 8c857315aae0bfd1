"""What the allocator shares out: slices, room for more of them, and teams' quotas."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from tpu_pools.spec.names import DEFAULT_TEAM
from tpu_pools.spec.scaling import Load

QuotaKey = tuple[str, str]
"""A team and a generation."""


class When(IntEnum):
    NOW = 0
    SOON = 1
    """Once a TTL has run out, or a repair or a roll is done."""
    NEVER = 2
    """Not until somebody acts."""


class Bucket(NamedTuple):
    """What slices have in common if they are interchangeable, once nobody holds them."""

    set: str
    entry: str
    variant: str
    """What pods are matched against: the entry, unless new slices there would differ."""
    zone: str
    budget: str | None
    chips: int
    usable: When = When.NOW
    deletable: When = When.NOW
    wanted_back: bool = False
    """An earlier round chose it to go. That stands, so that rounds do not undo each other."""
    is_extra: bool = False
    """It lies beyond its set's size and maximum, as in a surge."""


class Occupant(NamedTuple):
    """Who is on a slice."""

    job: str | None
    """None for plain pods."""
    team: str = DEFAULT_TEAM
    priority: int = 0
    since: float = 0.0
    has_pods: bool = False
    preemptible: bool = False
    has_notice: bool = False
    is_leaving: bool = False
    """Its lease has been ended, and its pods are being evicted."""


@dataclass(slots=True, eq=False)
class Slice:
    """One that is being deleted is no part of the supply: its room counts as free."""

    name: str
    bucket: Bucket
    occupant: Occupant | None = None
    ready: bool = False
    ready_at: float | None = None
    index: int | None = None
    worth: tuple[int, ...] = ()
    """Of slices that nobody needs, a set keeps those with the lowest."""
    is_sound: bool = True
    """Otherwise it takes up room, and does not count towards its set's size."""
    is_cooling: bool = False
    needed_until: float = 0.0
    """It counts as needed for a short while after a job has held it, or counted on it."""


@dataclass(frozen=True, slots=True)
class CapacityEntry:
    """A capacity entry, from which a set buys new slices."""

    key: str
    zone: str
    budget: str | None = None
    max: int | None = None
    is_open: bool = True
    refusals: int = 0
    """While it is in back-off, how many tries in a row have failed."""
    is_shared: bool = False
    """Whether others use its reservation too."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SetSupply:
    name: str
    chips: int
    generation: str
    most: int
    """The most slices that it may have for now."""
    policy: Callable[[Load], int]
    """Gives its target."""
    entries: Sequence[CapacityEntry] = ()
    priority: int = 0
    follows_demand: bool = False
    is_indexed: bool = False
    """Whether slice i serves replica i of a job."""
    is_rolling: bool = False
    can_shrink: bool = True

    @property
    def line(self) -> str:
        """Sets on one reservation show their asks one line."""
        return next((entry.budget for entry in self.entries if entry.budget), self.name)


@dataclass(frozen=True, kw_only=True)
class Supply:
    now: float
    sets: Mapping[str, SetSupply]
    slices: Sequence[Slice] = ()
    budgets: Mapping[str, int] = field(default_factory=dict)
    """The fleet's chips on each reservation."""
    guarantees: Mapping[QuotaKey, int] = field(default_factory=dict)
    caps: Mapping[QuotaKey, int] = field(default_factory=dict)
    patience: float = 21_600.0
    retry_after: float = 60.0
    fleet: str = ""
    """It seeds the jitter, which so differs between fleets and not between processes."""
