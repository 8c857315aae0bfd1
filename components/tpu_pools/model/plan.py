"""A plan: what a snapshot calls for, as plain data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any

from tpu_pools.model.asks import Assignment, Outcome
from tpu_pools.model.reasons import Reason, Undeclared
from tpu_pools.model.steps import Step
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.backoff import Backoff, Notes
from tpu_pools.model.stored.pins import Pins
from tpu_pools.model.stored.pool_lease import PODS, Cooling, State
from tpu_pools.model.stored.record import Record
from tpu_pools.model.views import Budget, FleetView, PoolView
from tpu_pools.spec.capacity import Offer
from tpu_pools.spec.pool_set import PoolSet

_SHORT_LEASE = 300.0
"""A run waits to see whether the holder of an overdue lease this short is alive."""


@dataclass(frozen=True)
class Options:
    """What a command such as `pulumi up` may do in its rounds, beyond what an autoscaler does."""

    force: frozenset[str] = frozenset()
    """Sets and pools whose leases are overridden."""
    adopt: bool = False
    strays: frozenset[str] = frozenset()
    """Sets that neither the record nor the stack's config knows, and whose pools are to go."""
    backoffs_as_of: float | None = None
    """A back-off in force at this time stays in force, so a run tries each capacity entry once."""


@dataclass(frozen=True)
class Target:
    """The number of pools that a set should have now."""

    pools: int = 0
    minimum: int = 0
    """The set's minimum."""
    limit: int = 0
    """The most that demand could raise `pools` to."""
    basis: Reason = field(default_factory=Undeclared)


class Disposition(StrEnum):
    KEEP = "keep"
    RETAIN = "retain"
    """Marked for deletion, but it stays for now and takes no new work."""
    DELETE = "delete"
    ABANDON = "abandon"


@dataclass(frozen=True, slots=True)
class Verdict:
    """The guard's decision on one pool. A pool that is not marked for deletion has the default."""

    disposition: Disposition = Disposition.KEEP
    reason: Reason | None = None
    """Why the pool is marked for deletion."""
    waits: Reason | None = None
    """Why the pool stays in service all the same."""
    forced: bool = False
    evicts: bool = False
    """Whether its notice or `drainAfter` has run out, so that any lease ends and its pods go."""
    obstacle: Reason | None = None
    """Why its delete cannot be sent for now."""


@dataclass(frozen=True, slots=True)
class InPlace:
    """The changes that a pool needs, and that GKE can make without re-creating it."""

    changes: Mapping[str, Any] = field(default_factory=dict)
    """Each setting's whole new value, in the order in which they are to be sent."""
    obstacle: Reason | None = None
    """Why the changes cannot be sent for now."""
    warning: Reason | None = None


@dataclass(frozen=True, slots=True)
class PoolPlan:
    """All that a round has decided for one pool."""

    view: PoolView
    verdict: Verdict
    update: InPlace
    waiter: AskLease | None = None
    """The waiting `acquire` that the pool is promised to."""
    kept_for: str | None = None
    """The job that counts on the pool, or `PODS`."""
    supersedes: str | None = None
    """The old pool that this one replaces, in a surge."""
    is_closed: bool = False

    @property
    def is_kept_for_pods(self) -> bool:
        """Whether pending pods count on the pool."""
        return self.kept_for == PODS

    @property
    def name(self) -> str:
        return self.view.name

    @property
    def disposition(self) -> Disposition:
        return self.verdict.disposition

    @property
    def reason(self) -> Reason | None:
        return self.verdict.reason

    @property
    def obstacle(self) -> Reason | None:
        return self.verdict.obstacle or self.update.obstacle

    @property
    def is_paused(self) -> bool:
        """Whether a freeze, or the fleet's recovery, holds up its delete."""
        return self.verdict.waits is not None and self.verdict.waits.is_pause

    @property
    def state(self) -> str:
        """The lease state that `status` shows."""
        view = self.view
        if view.deleting or view.returning:
            return State.DELETING if view.deleting else State.RETURNING
        if view.creating and self.waiter:
            return "assigned"
        return "held" if view.lease.is_held else "cooling" if view.lease.use.cooling else "free"


def awaits_renewal(view: PoolView, verdict: Verdict) -> bool:
    """Whether the pool stays only for the short time that a holder gets to renew."""
    use = view.lease.use
    if verdict.disposition is not Disposition.RETAIN or use.pod or use.cooling == Cooling.JOB:
        return verdict.waits is not None and verdict.waits.is_brief
    return use.hold is not None and bool(use.hold.reprieve) and use.hold.duration <= _SHORT_LEASE


@dataclass(frozen=True, slots=True)
class NewPool:
    name: str
    index: int | None
    """None for a slice of a shared pool."""
    offer: Offer
    supersedes: str | None = None
    parent: str | None = None
    is_shared: bool = False


@dataclass(frozen=True, kw_only=True)
class SetPlan:
    name: str
    spec: PoolSet | None = None
    """None once the set has been removed."""
    target: Target = field(default_factory=Target)
    pools: Sequence[PoolPlan] = ()
    """The set's slices, each a whole GKE pool or one VM of a shared pool."""
    shared: Sequence[PoolPlan] = ()
    new_shared: Sequence[NewPool] = ()
    """The shared pools that have to be created before some of `creates` can be."""
    asks: Sequence[AskLease] = ()
    pods: Sequence[str] = ()
    """The pending pods that count towards the set."""
    creates: Sequence[NewPool] = ()
    deferred: int = 0
    """How many more creates wait for a delete to make room."""
    backoffs: Sequence[Backoff] = ()
    obstacles: Sequence[Reason] = ()
    """What else keeps the set below its target."""
    awaits_capacity: Reason | None = None
    """The shortage that a command waits out under `waitForCapacity`."""
    skipped: Reason | None = None
    """Why the round skips the set, if it does."""

    @property
    def running(self) -> int:
        return sum(it.view.running for it in self.pools if it.disposition is not Disposition.DELETE)

    @property
    def creating(self) -> int:
        return sum(it.view.creating for it in self.pools if it.disposition is Disposition.KEEP)

    @property
    def everything(self) -> Sequence[PoolPlan]:
        """The set's slices and its shared pools."""
        return (*self.pools, *self.shared) if self.shared else self.pools

    def having(self, disposition: Disposition) -> list[PoolPlan]:
        return [pool for pool in self.everything if pool.verdict.disposition is disposition]


@dataclass(frozen=True, kw_only=True)
class Bookkeeping:
    """A round's writes that concern no single pool. None or empty where nothing changes."""

    record: Record | None = None
    notes: Notes | None = None
    pins: Pins | None = None


@dataclass(frozen=True, kw_only=True)
class Plan:
    now: float
    fleet: FleetView | None = None
    """The view that the plan was made from. None if no fleet is declared."""
    assignment: Assignment = field(default_factory=Assignment)
    sets: Mapping[str, SetPlan] = field(default_factory=dict)
    budgets: Mapping[str, Budget] = field(default_factory=dict)
    unplaced: Mapping[str, Reason] = field(default_factory=dict)
    """By pending pod, why it counts towards no set."""
    at_rest: Mapping[str, PoolPlan] = field(default_factory=dict)
    """The pools' plans that were reused from the plan before."""
    pod_outcomes: Mapping[str, Outcome] = field(default_factory=dict)
    """By pending pod, the outcome of its ask."""
    missing: Mapping[str, Reason] = field(default_factory=dict)
    """The pools that GKE says do not exist, and whose Leases are kept."""
    outage: Reason | None = None
    warnings: Sequence[Reason] = ()
    steps: Sequence[Step] = ()
    held_back: Mapping[str, Reason] = field(default_factory=dict)
    """The pools whose call the limits leave for a later round."""
    bookkeeping: Bookkeeping = field(default_factory=Bookkeeping)
    wake_at: float | None = None
    """When the plan would next change through the passing of time alone."""
    settling: bool = False
    """Whether some delete waits only for `limits.settle` to pass."""

    @property
    def has_work(self) -> bool:
        return bool(self.steps) or any(vars(self.bookkeeping).values())

    @cached_property
    def awaits_deletes(self) -> bool:
        """Whether a round could do more once the deletes under way have finished."""
        sets = self.sets.values()
        is_short = any(it.deferred or it.obstacles or (it.spec and it.spec.surge) for it in sets)
        return is_short or bool(self.held_back) or any(it.verdict.waits for it in self.pools())

    def pools(self) -> Iterator[PoolPlan]:
        for set_plan in self.sets.values():
            yield from set_plan.pools

    def everything(self) -> Iterator[PoolPlan]:
        """Every set's slices and shared pools."""
        for set_plan in self.sets.values():
            yield from set_plan.everything
