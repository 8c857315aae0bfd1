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
    """How soon a slice can be used or deleted."""

    NOW = 0
    SOON = 1
    """Once a TTL has run out, or a repair or a roll is done."""
    NEVER = 2
    """Not until somebody acts."""


class Bucket(NamedTuple):
    """What interchangeable slices have in common, apart from who is on them."""

    set: str
    entry: str
    variant: str
    """What pods are matched against: the entry, unless new slices there would differ."""
    zone: str
    budget: str | None
    chips: int
    usable: When = When.NOW
    deletable: When = When.NOW
    is_marked: bool = False
    """Whether an earlier round marked it for deletion. That stands, so that rounds agree."""
    is_extra: bool = False
    """Whether it lies beyond its set's size and maximum, as in a surge."""


class Occupant(NamedTuple):
    """The job or the pods on a slice."""

    job: str | None
    """The lease's holder. None for pods without a lease."""
    team: str = DEFAULT_TEAM
    priority: int = 0
    since: float = 0.0
    has_pods: bool = False
    preemptible: bool = False
    has_notice: bool = False
    is_leaving: bool = False
    """Whether the job has been preempted, and its pods are being evicted."""


@dataclass(slots=True, eq=False)
class Slice:
    """A pool as the allocator sees it. One that is being deleted is left out: its room is free."""

    name: str
    bucket: Bucket
    occupant: Occupant | None = None
    ready: bool = False
    ready_at: float | None = None
    index: int | None = None
    keep_rank: tuple[int, ...] = ()
    """A sort key. Of the slices that nobody needs, a set keeps those with the lowest."""
    is_sound: bool = True
    """False if it will never serve again. It takes up room, but is not part of its set's size."""
    is_cooling: bool = False
    needed_until: float = 0.0
    """The end of the dip after a job last held the slice, or counted on it."""


@dataclass(frozen=True, slots=True)
class CapacityEntry:
    """A place from which a set gets new slices."""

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
    """One set as the allocator sees it."""

    name: str
    chips: int
    generation: str
    most: int
    """The most slices that the set may have for now."""
    policy: Callable[[Load], int]
    """The scaling policy, which gives the target for a load."""
    entries: Sequence[CapacityEntry] = ()
    priority: int = 0
    follows_demand: bool = False
    is_indexed: bool = False
    """Whether slice i serves replica i of a job."""
    is_rolling: bool = False
    can_shrink: bool = True

    @property
    def line(self) -> str:
        """The key of the line that its waiters are shown. Sets on one reservation share one."""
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
    """The fleet's name. It seeds the jitter, so that differs by fleet and not by process."""
