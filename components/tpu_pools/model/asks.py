"""The one form that all demand takes, and what the allocator makes of it."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import NamedTuple

from tpu_pools.model.reasons import Reason
from tpu_pools.model.supply import Slice
from tpu_pools.spec.names import DEFAULT_TEAM
from tpu_pools.spec.scaling import Load


class Kind(IntEnum):
    FIRM_MINIMUM = auto()
    """The part of a set's minimum that only reservations can meet."""
    MINIMUM = auto()
    PIN = auto()
    """These three ask that a set have so many slices, whoever uses them."""
    SUCCESSOR = auto()
    """A new slice to take an old one's place. With a least of 1, it is part of a minimum."""
    JOB = auto()
    PODS = auto()

    @property
    def sizes_a_set(self) -> bool:
        return self <= Kind.PIN


class Fit(NamedTuple):
    """Where in one set an ask can be served."""

    set: str
    variants: frozenset[str] | None = None
    """The entries and other variants of slice that will do. None for all."""
    unit: int = 1
    """How much of the ask one slice serves. Pods count in hosts."""
    only_new: bool = False


Key = tuple[Kind, str, str]


@dataclass(slots=True, eq=False)
class Ask:
    kind: Kind
    owner: str
    fits: tuple[Fit, ...]
    """In order of preference."""
    least: int
    most: int = 0
    """What an elastic job could use, if that is more."""
    team: str = DEFAULT_TEAM
    priority: int = 0
    since: float = 0.0
    held: tuple[str, ...] = ()
    """The slices that it has. They count towards `least` and `most`."""
    is_gang: bool = True
    """Whether less than its least is of no use."""
    one_zone: bool = False
    waits: bool = True
    """Otherwise it takes ready slices at once, or nothing."""
    is_running: bool = False
    """Its job has been admitted, and can neither go on nor ask again without what it has lost."""
    replicas: int = 0
    """On a job-bound set, one more than the index of the slice that it needs."""
    home: str = ""
    """The set under which it is stored, if that may be another than its first."""

    @property
    def set(self) -> str:
        return self.fits[0].set

    @property
    def key(self) -> Key:
        return self.kind, self.home or self.set, self.owner

    def need(self, fit: Fit) -> int:
        """How many more slices its least takes there."""
        return max(0, -(-self.least // fit.unit) - len(self.held))


class Status(IntEnum):
    WHOLE = auto()
    """Its least is held, idle, or on its way."""
    WAITING = auto()
    CAPPED = auto()
    """It waits only for room under its team's cap, and sets aside nothing else."""
    OUT = auto()
    """It cannot be served, so it buys nothing, blocks nobody and is not charged to its team."""


@dataclass(slots=True)
class Outcome:
    ask: Ask
    status: Status = Status.WHOLE
    slices: list[Slice] = field(default_factory=list)
    """What it gets or sets aside towards its least: idle slices, victims', and ones to buy."""
    extras: list[Slice] = field(default_factory=list)
    lacking: int = 0
    """The slices that it still waits for."""
    borrows: bool = False
    awaits_victims: bool = False
    """Its team's quota allows its grant only once some victims have gone."""
    place: int | None = None
    """How many asks wait ahead of it, if it waits in line."""
    line: Sequence[str] = ()
    """The owners of all that wait there, for its set or its set's reservation."""
    why: Reason | None = None
    """What the rules of the line have against it."""

    @property
    def set(self) -> str:
        """Where it is served, or waits."""
        return self.slices[0].bucket.set if self.slices else self.ask.set

    @property
    def is_ready(self) -> bool:
        """Whether its least can be granted at once."""
        is_free = all(it.ready and not it.occupant for it in self.slices)
        return self.status is Status.WHOLE and is_free and not self.awaits_victims

    @property
    def is_demand(self) -> bool:
        return bool(self.slices or self.demand)

    @property
    def demand(self) -> int:
        """What it still lacks, as far as that counts towards its first set's load."""
        return 0 if self.status is Status.CAPPED else self.lacking


@dataclass(frozen=True, slots=True)
class Share:
    """How large one set is to be."""

    load: Load
    target: int
    surplus: Mapping[str, int]
    """The slices beyond that, each with its place among the set's, from 0."""
    dipping: Set[str]
    """Those of them that stay, since demand was higher a moment ago."""


@dataclass(frozen=True, kw_only=True)
class Assignment:
    outcomes: Mapping[Key, Outcome] = field(default_factory=dict)
    """In the order of the line."""
    shares: Mapping[str, Share] = field(default_factory=dict)
    new: Sequence[Slice] = ()
    """The slices to buy, most urgent first."""
    given_up: Mapping[str, Reason] = field(default_factory=dict)
    """Slices that go to make room, or are over their budget."""
    owed: Mapping[str, Reason] = field(default_factory=dict)
    """Slices in use whose chips an ask has the better right to. They take no new work."""
    victims: Mapping[str, Ask] = field(default_factory=dict)
    """By slice, the ask for which its job is preempted."""
    deadlines: Sequence[float] = ()

    def of_job(self, set_name: str, holder: str) -> Outcome | None:
        return self.outcomes.get((Kind.JOB, set_name, holder))
