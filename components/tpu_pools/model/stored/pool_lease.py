"""A pool's state, as five records in one Lease. Only rounds and operators write it."""

from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from typing import Any, ClassVar

from tpu_pools.model import reasons
from tpu_pools.model.reasons import Reason
from tpu_pools.model.stored.base import TICK, Stored
from tpu_pools.model.stored.hold import Hold
from tpu_pools.model.stored.journal import LEASED, WRITER, JournalEntry
from tpu_pools.spec.values import clipped

PODS = "pending pods"


class State(StrEnum):
    OPEN = "open"
    RETURNING = "returning"
    DELETING = "deleting"


class Cooling(StrEnum):
    """Why a pool is cooling, which says what the cooling yields to."""

    JOB = "job"
    """The pool's job vanished or finished, and may come back. This yields to nothing."""
    RELEASED = "released"
    """The holder released the pool. This yields to `destroy` and to an ask that needs the room."""
    NEW = "new"
    """The pool is new, and its demand may not have landed. This only outlasts a drop in demand."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Notice:
    """The warning that a pool is being preempted. It stays until the job's pods have gone."""

    claimant: str
    """Who preempts it: a job's name, `pod NAMESPACE/NAME` or `set NAME`."""
    deadline: float
    served: bool = False
    """Whether a round has ended the lease."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Use:
    """Who has the pool, and who had it last."""

    hold: Hold | None = None
    former: Hold | None = None
    may_return: bool = False
    """Whether the former hold expired, and nobody has had the pool since."""
    pod: str | None = None
    """A workload's pod that was seen here. Deleted pods leave no other trace."""
    pod_ttl: float | None = None
    ended: float = 0.0
    """When its last job ended. Pods that finished by then have been accounted for."""
    cooling: str | None = None
    cooling_until: float | None = None
    kept_for: str | None = None
    """The job that counts on it while it is idle, or `PODS`."""
    kept_until: float = 0.0
    """When an ask last stopped counting on the pool."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Phase:
    """How far the pool's return, or a call to GKE for it, has come."""

    state: str = State.OPEN
    draining: str | None = None
    """Why the pool is marked for deletion and takes no new work."""
    outdated: bool = False
    """Whether it is draining only in order to be rolled or moved, which can wait."""
    outdated_since: float | None = None
    """When it was first seen outdated. Kept only in a set with `drainAfter`."""
    autoscaled: bool = False
    """Whether GKE's autoscaler is still on, and could remove the nodes while they have no pod."""
    notice: Notice | None = None
    reason: str | None = None
    """Why it is being returned or deleted."""
    tainted_at: float | None = None
    call: JournalEntry | None = None
    """The last call that was about to be sent to GKE."""
    awaited: bool = False
    """Whether an update or a delete may have been sent, and no round has seen how it ended."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Orders:
    """What an operator has asked for."""

    drained: bool = False
    condemned: bool = False
    """Whether the pool is ordered replaced, once it is free."""
    forced: bool = False
    """Whether the pool is being deleted whatever is on it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Facts:
    """What rounds have seen of the pool, so that a grant need not ask GKE."""

    incarnation: str | None = None
    """Which pool of that name it is. None until a round has seen the pool."""
    zone: str = ""
    hosts: int = 0
    chips: int = 0
    entry: str = ""
    """The key of its capacity entry."""
    dormant: bool = False
    """Whether it is a running flex-start pool, which gets its nodes only when pods ask."""
    failure: str | None = None
    waiting_since: float | None = None
    """Since when it has been without its nodes while work waited for them."""
    ready_at: float | None = None
    """When its hosts came up, at first or after a preemption. None until it has been ready."""
    open_at: float | None = None
    """Since when it has been ready with no start-up taint, so that pods could land."""
    unready_since: float | None = None
    preempted: bool = False
    """Whether it is a spot pool that was ready, and whose hosts Google has taken."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Applied:
    """What was declared when the pool was made or last updated."""

    budget: str | None = None
    index: int | None = None
    """The replica that an adopted pool serves. Any other pool's index is in its name."""
    settings: str | None = None
    labels: tuple[str, ...] = ()
    taints: tuple[str, ...] = ()
    supersedes: str | None = None
    """The pool that it was made to take the place of, in a surge."""


RECORDS = {"use": Use, "phase": Phase, "orders": Orders, "facts": Facts, "applied": Applied}
RECORD_OF = {it.name: name for name, record in RECORDS.items() for it in fields(record)}
"""By field, the record that has it. No two records have a field of the same name."""
_KNOWN = frozenset(State)


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolLease(Stored):
    KIND: ClassVar[str] = "pool"
    NEWEST_FORMAT: ClassVar[int] = 2

    pool: str
    set: str
    parent: str | None = None
    """The shared pool that it is a node of."""
    is_shared: bool = False
    """Whether it is a shared pool, and so not a slice itself."""
    use: Use = Use()
    phase: Phase = Phase()
    orders: Orders = Orders()
    facts: Facts = Facts()
    applied: Applied = Applied()
    restored_at: float = 0.0
    """When it turned out to be from a backup, or to have lost a hold."""
    journal: tuple[JournalEntry, ...] = field(default=(), compare=False)
    """The entries of format 1, which may not be in the ledger yet. Nothing adds to them."""

    def having(self, **values: Any) -> "PoolLease":
        """A copy with these fields set, each in its own record; or itself, if nothing differs."""
        changed: dict[str, Any] = {}
        for name, value in values.items():
            record = changed.get(key := RECORD_OF[name]) or getattr(self, key)
            if getattr(record, name) != value:
                changed[key] = replace(record, **{name: value})
        return replace(self, **changed) if changed else self

    @property
    def entries(self) -> list[JournalEntry]:
        """The last call, and the start and end of the last two holds, oldest first."""
        holds = [it for it in (self.use.former, self.use.hold) if it and it.granted]
        starts = (
            JournalEntry(h.granted, h.granted, LEASED, h.actor, h.holder, h.team) for h in holds
        )
        others = filter(None, (self.use.former.end if self.use.former else None, self.phase.call))
        return sorted([*self.journal, *starts, *others], key=lambda entry: entry.stamp)

    @property
    def last_stamp(self) -> float:
        return max((entry.stamp for entry in self.entries), default=0.0)

    def stamp(self, now: float) -> float:
        """The stamp for the next entry. It always rises, though clocks can differ by a second."""
        return round(max(now, self.last_stamp) + TICK, 3)

    def calling(self, kind: str, now: float, reason: str | None = None) -> "PoolLease":
        """A copy that records a call to GKE as about to be sent."""
        stamp = self.stamp(now)
        why = reason and clipped(reason, 300)
        return self.having(call=JournalEntry(stamp, stamp, kind, WRITER, reason=why))

    def signed(self, actor: str) -> "PoolLease":
        """A copy with the actor's name in place of each `WRITER`."""
        lease, call, former = self, self.phase.call, self.use.former
        if call and call.actor == WRITER:
            lease = lease.having(call=call._replace(actor=actor))
        if former and former.end and former.end.actor == WRITER:
            lease = lease.having(former=replace(former, end=former.end._replace(actor=actor)))
        return lease

    @property
    def node_pool(self) -> str:
        return self.parent or self.pool

    @property
    def holder(self) -> str | None:
        return (self.use.hold and self.use.hold.holder) or None

    @property
    def has_unknown_holder(self) -> bool:
        return self.use.hold is not None and not self.use.hold.holder

    @property
    def expired_holder(self) -> str | None:
        """The last holder, if it neither gave the pool up nor had it taken away."""
        return self.use.former.holder if self.use.former and self.use.may_return else None

    @property
    def is_open(self) -> bool:
        """Whether the pool is neither being returned nor deleted, and its state can be read."""
        return self.phase.state == State.OPEN

    @property
    def is_unreadable(self) -> bool:
        """Whether the Lease is damaged, or from a later release. The pool then counts as held."""
        return self.phase.state not in _KNOWN

    @property
    def is_held(self) -> bool:
        return bool(self.use.hold or self.use.pod) or self.is_unreadable

    @property
    def in_use(self) -> bool:
        """Whether the pool is held, or cooling for a job that may come back."""
        return self.is_held or self.use.cooling == Cooling.JOB

    @property
    def accepts_work(self) -> bool:
        orders = self.orders
        return not (orders.condemned or orders.drained or self.facts.failure or self.phase.draining)

    @property
    def why_no_work(self) -> Reason | None:
        if self.orders.condemned:
            return reasons.ReplaceOrdered()
        if self.facts.failure:
            return reasons.Failed(self.facts.failure)
        if self.phase.draining:
            return reasons.Draining(self.phase.draining)
        return reasons.Drained() if self.orders.drained else None

    @property
    def is_takeable(self) -> bool:
        return self.is_open and self.accepts_work and not (self.is_held or self.phase.autoscaled)

    @property
    def user(self) -> Reason:
        """Who or what keeps the pool, given that something does."""
        if self.is_unreadable:
            return reasons.UnreadableLease(clipped(self.phase.state))
        if self.holder:
            return reasons.Leased(self.holder)
        if self.use.pod:
            return reasons.PodRunning(self.use.pod)
        if self.has_unknown_holder:
            return reasons.FoundWithoutLease()
        return reasons.CoolingDown(new=self.use.cooling == Cooling.NEW)
