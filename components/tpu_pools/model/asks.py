"""The allocator's demand and its result: an `Ask` for each unit of demand, and its `Outcome`."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import NamedTuple

from tpu_pools.model.reasons import Reason
from tpu_pools.model.supply import Slice
from tpu_pools.spec.names import DEFAULT_TEAM
from tpu_pools.spec.scaling import Load


class Kind(IntEnum):
    """Where an ask comes from. The first three size a set, whoever uses its slices."""

    FIRM_MINIMUM = auto()
    """The part of a set's minimum that only reservations can meet."""
    MINIMUM = auto()
    PIN = auto()
    """A pin's floor."""
    SUCCESSOR = auto()
    """A new slice to take an old one's place. With a least of 1, it is part of a minimum."""
    JOB = auto()
    PODS = auto()

    @property
    def sizes_a_set(self) -> bool:
        return self <= Kind.PIN


class Fit(NamedTuple):
    """The slices of one set that can serve an ask."""

    set: str
    variants: frozenset[str] | None = None
    """The values of `Bucket.variant` that will do. None for all."""
    unit: int = 1
    """How much of the ask one slice serves. Pods count in hosts."""
    only_new: bool = False


Key = tuple[Kind, str, str]
"""An ask's kind, set and owner."""


@dataclass(slots=True, eq=False)
class Ask:
    """A unit of demand in the line. Only its `least` stands in line."""

    kind: Kind
    owner: str
    fits: tuple[Fit, ...]
    """The sets that could serve it, in order of preference."""
    least: int
    most: int = 0
    """What an elastic job could use, if that is more than `least`."""
    team: str = DEFAULT_TEAM
    priority: int = 0
    since: float = 0.0
    held: tuple[str, ...] = ()
    """The slices that it has already. They count towards `least` and `most`."""
    is_gang: bool = True
    """Whether anything less than `least` is of no use."""
    one_zone: bool = False
    waits: bool = True
    """False for a single try, which takes ready slices at once or nothing."""
    is_running: bool = False
    """Whether it replaces a lost slice of a job that Kueue admitted. It precedes other jobs."""
    replicas: int = 0
    """On a job-bound set, one more than the index of the slice that it needs."""
    home: str = ""
    """The set that it is stored under, where that may differ from its first fit."""

    @property
    def set(self) -> str:
        return self.fits[0].set

    @property
    def key(self) -> Key:
        return self.kind, self.home or self.set, self.owner

    def need(self, fit: Fit) -> int:
        """How many more slices of this fit would make up `least`."""
        return max(0, -(-self.least // fit.unit) - len(self.held))


class Status(IntEnum):
    WHOLE = auto()
    """The ask's least is held, idle, or on its way."""
    WAITING = auto()
    CAPPED = auto()
    """The ask waits only for room under its team's cap, and sets aside nothing else."""
    OUT = auto()
    """The ask stands aside: it creates nothing, blocks nobody and is not charged to its team."""


@dataclass(slots=True)
class Outcome:
    """What the allocator decided for one ask."""

    ask: Ask
    status: Status = Status.WHOLE
    slices: list[Slice] = field(default_factory=list)
    """What the ask gets or sets aside towards its least: idle slices, victims', and new ones."""
    extras: list[Slice] = field(default_factory=list)
    lacking: int = 0
    """How many slices the ask still waits for."""
    borrows: bool = False
    awaits_victims: bool = False
    """Whether the team's quota allows the grant only once some victims have gone."""
    place: int | None = None
    """How many asks wait ahead of it, if it waits in line."""
    line: Sequence[str] = ()
    """The owners of all the asks that wait for the same set or reservation, in order."""
    why: Reason | None = None
    """The rule of the line that holds the ask back."""

    @property
    def set(self) -> str:
        """The set in which the ask is served, or waits."""
        return self.slices[0].bucket.set if self.slices else self.ask.set

    @property
    def is_ready(self) -> bool:
        """Whether the ask's least can be granted at once."""
        is_free = all(it.ready and not it.occupant for it in self.slices)
        return self.status is Status.WHOLE and is_free and not self.awaits_victims

    @property
    def is_demand(self) -> bool:
        return bool(self.slices or self.demand)

    @property
    def demand(self) -> int:
        """How many of the lacking slices count towards the load of the ask's first set."""
        return 0 if self.status is Status.CAPPED else self.lacking


@dataclass(frozen=True, slots=True)
class Share:
    """One set's load and target, and the slices that it has no use for."""

    load: Load
    target: int
    surplus: Mapping[str, int]
    """The slices that it need not keep, each with its place among the set's, from 0."""
    dipping: Set[str]
    """The surplus slices that stay for now, since demand was higher a moment ago."""


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """The allocator's whole result."""

    outcomes: Mapping[Key, Outcome] = field(default_factory=dict)
    """Each ask's outcome, in the order of the line."""
    shares: Mapping[str, Share] = field(default_factory=dict)
    new: Sequence[Slice] = ()
    """The slices to create, most urgent first."""
    given_up: Mapping[str, Reason] = field(default_factory=dict)
    """Idle slices that are deleted to make room, or are over their budget."""
    draining: Mapping[str, Reason] = field(default_factory=dict)
    """Slices in use whose chips another set needs, or are over budget. They take no new work."""
    victims: Mapping[str, Ask] = field(default_factory=dict)
    """By slice, the ask for which its job is preempted."""
    deadlines: Sequence[float] = ()

    def of_job(self, set_name: str, holder: str) -> Outcome | None:
        return self.outcomes.get((Kind.JOB, set_name, holder))
