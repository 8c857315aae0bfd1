"""A plan: what a snapshot calls for, as plain data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from tpu_pools.model.snapshot import Mark, Node
from tpu_pools.model.stored.backoff import Note, Notes
from tpu_pools.model.stored.pins import Pins
from tpu_pools.model.stored.pool_lease import Cooling, PoolLease, State
from tpu_pools.model.stored.record import Record
from tpu_pools.model.stored.request import Request
from tpu_pools.planner.budgets import Budget
from tpu_pools.planner.members import Member
from tpu_pools.planner.targets import Target
from tpu_pools.spec.capacity import Offer
from tpu_pools.spec.pool_set import PoolSet


@dataclass(frozen=True)
class Options:
    """What tells a Pulumi run's rounds from an autoscaler's."""

    force: frozenset[str] = frozenset()
    """Sets and pools whose leases are overridden."""
    adopt: bool = False
    notes_as_of: float | None = None
    """A note in force at this time stays in force, so a run tries each capacity entry once."""


class Why(StrEnum):
    """Why a pool is wanted back."""

    SLACK = "slack"
    """Demand has dropped, and could rise again."""
    SURPLUS = "surplus"
    OWED = "owed"
    REMOVED = "removed"
    FAILED = "failed"
    OUTDATED = "outdated"


class Fate(StrEnum):
    KEEP = "keep"
    RETAIN = "retain"
    """Wanted back, but in use."""
    DELETE = "delete"
    ABANDON = "abandon"


@dataclass(frozen=True, slots=True)
class Verdict:
    """What is to become of one pool."""

    member: Member
    fate: Fate = Fate.KEEP
    why: Why | None = None
    reason: str = ""
    waiter: Request | None = None
    """The waiting `acquire` that it is promised to."""
    forced: bool = False
    stuck: str | None = None
    """Why a pool that is to be deleted or updated cannot be for now."""
    update: Mapping[str, Any] | None = None
    """The changes that it needs in place, by kind, in order."""

    @property
    def state(self) -> str:
        """The lease state, as the documentation's table has it."""
        member = self.member
        if member.doomed or member.returning:
            return State.DELETING if member.doomed else State.RETURNING
        if member.creating and self.waiter:
            return "assigned"
        return State.HELD if member.lease.is_held else member.lease.state

    @property
    def in_grace(self) -> bool:
        """Whether all that retains it is the short grace of a pool found without a lease."""
        lease = self.member.lease
        only_grace = not (lease.holder or lease.pod or lease.cooling == Cooling.JOB)
        return self.fate is Fate.RETAIN and lease.grace_until is not None and only_grace


@dataclass(frozen=True, slots=True)
class NewPool:
    name: str
    index: int
    offer: Offer


@dataclass(frozen=True, kw_only=True)
class SetPlan:
    name: str
    spec: PoolSet | None = None
    """None once the set has been removed."""
    target: Target = field(default_factory=Target)
    pools: Sequence[Verdict] = ()
    requests: Sequence[Request] = ()
    creates: Sequence[NewPool] = ()
    deferred: int = 0
    """Further creates that wait for a delete to make room."""
    notes: Sequence[Note] = ()
    """The failures that stand in its way."""
    obstacles: Sequence[str] = ()
    """What else keeps it below its target."""
    frozen: str | None = None
    """Why the round leaves the set alone, if it does."""

    @property
    def running(self) -> int:
        return sum(v.member.running and v.fate is not Fate.DELETE for v in self.pools)

    @property
    def creating(self) -> int:
        return sum(v.member.creating and v.fate is Fate.KEEP for v in self.pools)

    def having(self, fate: Fate) -> list[Verdict]:
        return [verdict for verdict in self.pools if verdict.fate is fate]


@dataclass(frozen=True, slots=True)
class Create:
    body: Mapping[str, Any]
    entry: str


@dataclass(frozen=True, slots=True)
class Update:
    change: Mapping[str, Any]
    """One of `labels`, `taints` and `management`, with its whole new value."""
    etag: str = ""


@dataclass(frozen=True, slots=True)
class Delete:
    pass


Call = Create | Update | Delete


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """One pool's writes, in the order of these fields. Each needs the ones before it to succeed."""

    pool: str
    set: str
    note: str = ""
    """What the step does and why, for logs. Empty for bookkeeping."""
    cancel: Request | None = None
    """A waiter that has to hear first."""
    lease: PoolLease | None = None
    nodes: Sequence[Node] = ()
    marks: frozenset[Mark] = frozenset()
    """The taints that `nodes` are to have."""
    seal: PoolLease | None = None
    """The lease to stamp with the time by which every node was tainted."""
    call: Call | None = None
    forget: PoolLease | None = None


@dataclass(frozen=True, kw_only=True)
class Plan:
    now: float
    sets: Mapping[str, SetPlan] = field(default_factory=dict)
    budgets: Mapping[str, Budget] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    wake_at: float | None = None
    """When the plan would next change through the passing of time alone."""
    settling: bool = False
    """Whether some delete is only a settle time away."""

    # What to write. None or empty where nothing changes.
    record: Record | None = None
    notes: Notes | None = None
    pins: Pins | None = None
    cancelled: Sequence[Request] = ()
    expired: Sequence[Request] = ()
    steps: Sequence[Step] = ()

    @property
    def has_work(self) -> bool:
        writes = (self.record, self.notes, self.pins, self.cancelled, self.expired, self.steps)
        return any(writes)

    def verdicts(self) -> Iterator[Verdict]:
        for set_plan in self.sets.values():
            yield from set_plan.pools
