"""The fleet as a round sees it: each pool joined with its lease, nodes and pods."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tpu_pools.model.pods import Pod
from tpu_pools.model.quotas import Quotas
from tpu_pools.model.reasons import Frozen, Outage, Reason, Recovering, Unready
from tpu_pools.model.snapshot import FleetTaint, Node, Pool, Snapshot
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.backoff import Backoff, Failure, Notes, is_invalid
from tpu_pools.model.stored.freeze import Write, against
from tpu_pools.model.stored.pool_lease import PoolLease, State
from tpu_pools.model.stored.record import Record
from tpu_pools.model.supply import Slice
from tpu_pools.spec.capacity import Offer
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import MADE, SHARED_LABEL
from tpu_pools.spec.pool_set import PoolSet
from tpu_pools.spec.prices import price_per_hour

_KEEPING_OFF = frozenset({FleetTaint.RETURNING, FleetTaint.DRAINED})


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class PoolView:
    """One pool, joined with its Lease, nodes and pods."""

    name: str
    pool: Pool | None
    """None while a create that went unanswered may still land, and in a grant pass."""
    status: str
    """GKE's status of the pool. Empty for an unanswered create."""
    stored: PoolLease | None
    lease: PoolLease
    """`stored`, brought up to date. A return that is under way is shown as undone."""
    offer: Offer | None
    """The capacity entry that it is on. None if the set has no such entry any more."""
    index: int | None
    chips: int
    budget: str | None
    nodes: Sequence[Node] = ()
    pods: Sequence[Pod] = ()
    ready: bool = False
    failure: Failure | None = None
    down: bool = False
    """Whether it is running and short of hosts, and not merely because it is new."""
    overdue: Unready | None = None
    """Why it is due for replacement, once it has been short of hosts for long enough."""
    outdated: tuple[Reason, ...] = ()
    adopting: bool = False
    """Whether it is named in `adopt` and counts towards the set, but lacks our labels so far."""
    slices: list[Slice] = field(default_factory=list, init=False)
    """A cache of the pool's `Slice`, for later plans that reuse this view."""

    @property
    def is_shared(self) -> bool:
        """Whether it is a shared pool, and so not a slice itself."""
        return self.lease.is_shared

    @property
    def is_adopted(self) -> bool:
        """For a shared pool, whether somebody else created it."""
        return self.pool is not None and self.pool.live.labels.get(SHARED_LABEL) != MADE

    @property
    def running(self) -> bool:
        return self.status in ("RUNNING", "RECONCILING")

    @property
    def provisioning(self) -> bool:
        return self.status == "PROVISIONING"

    @property
    def creating(self) -> bool:
        return not self.failure and self.status in ("", "PROVISIONING")

    @property
    def awaits_nodes(self) -> bool:
        """Whether GKE has yet to find it hosts: it is being created, or is a flex-start pool."""
        coming = self.provisioning or (self.running and self.lease.facts.dormant)
        return coming and len(self.nodes) < self.lease.facts.hosts

    @property
    def hung(self) -> bool:
        """Whether its create has been given up, but still runs, so that GKE refuses a delete."""
        return bool(self.failure and self.provisioning and self.pool and self.pool.busy)

    @property
    def returning(self) -> bool:
        stored = self.stored
        if stored is None or stored.phase.state != State.RETURNING:
            return False
        return stored.facts.incarnation in (None, self.lease.facts.incarnation)

    @property
    def stopping(self) -> bool:
        """Whether GKE is deleting it, for us or for somebody else."""
        return self.status == "STOPPING"

    @property
    def deleting(self) -> bool:
        """Whether its delete may have been sent."""
        return self.stopping or self.lease.phase.state == State.DELETING

    @property
    def newly_failed(self) -> bool:
        """Whether it has failed, and its Lease does not say so yet."""
        return self.failure is not None and not (self.stored and self.stored.facts.failure)

    @property
    def newly_preempted(self) -> bool:
        return self.lease.facts.preempted and not (self.stored and self.stored.facts.preempted)

    @property
    def failed_call(self) -> Failure | None:
        """How our last update or delete failed; or an earlier one, if GKE refused the last."""
        ended = self.stored and self.stored.phase.awaited and not self.lease.phase.awaited
        if self.pool is None or not ended or self.returning:
            return None
        return self.pool.failed_delete if self.deleting else self.pool.failed_update

    @property
    def cordoned(self) -> bool:
        """Whether an operator, or an upgrade, has closed it to new work."""
        return self.lease.orders.drained or any(node.cordoned for node in self.nodes)

    @property
    def is_available(self) -> bool:
        """Whether a job could be given it now. A taint that is yet to be lifted forbids that."""
        is_free = self.ready and self.lease.is_takeable and not self.returning
        return is_free and not any(it.cordoned or it.taints & _KEEPING_OFF for it in self.nodes)

    @property
    def in_use(self) -> bool:
        """Whether nothing but force may delete it."""
        return (self.lease.in_use or self.adopting) and not self.deleting

    def price(self, fleet: FleetSpec) -> float | None:
        """The pool's price in USD an hour, if known."""
        live = self.pool and self.pool.live
        if not live or not live.shape:
            return None
        return price_per_hour(live.shape, live.capacity, self.lease.facts.zone, fleet.prices)


class ReservationChips(NamedTuple):
    """A reservation's chips, as Compute shows them."""

    size: int
    others: int
    room: int
    """What others' use leaves for the fleet."""


@dataclass(frozen=True)
class Budget:
    """The fleet's share of one reservation, in chips."""

    chips: int
    used: int
    """The chips of every pool of ours that exists or may, including failed and deleting ones."""
    others: int | None = None
    """Other people's use, where the budget comes from Compute."""
    problem: str | None = None
    family: str | None = None
    price: float = 0.0
    """One chip's price in USD an hour. A reservation bills whether or not it is used."""
    account: ReservationChips | None = None
    """Compute's figures, for reports. A budget that the config states does not follow them."""

    @property
    def paid(self) -> int:
        """The chips that the fleet pays for, used or not."""
        return min(self.chips, self.account.room) if self.account else self.chips

    @property
    def free(self) -> int:
        return self.chips - self.used


@dataclass(frozen=True, kw_only=True)
class SetView:
    name: str
    pools: Sequence[PoolView]
    """The set's slices, each a whole GKE pool or one VM of a shared pool."""
    shared: Sequence[PoolView] = ()
    """The set's shared pools."""
    backoffs: Mapping[str, Backoff]
    """The back-offs in force, by entry."""


@dataclass(frozen=True, kw_only=True)
class DeclaredSet(SetView):
    spec: PoolSet
    """The set's spec, with the bounds that its schedule gives it now."""
    changed: Sequence[PoolView]
    """The pools that are not at rest since the last plan."""
    offers: Sequence[Offer]
    asks: Sequence[AskLease]
    """The live asks that still want something."""
    unusable: Mapping[str, Reason]
    """By entry, why it takes no creates: a freeze, a withdrawn version, or its reservation."""
    rolling_from: int
    """How many pools it had when its roll began, if it is rolling."""

    @property
    def size(self) -> int:
        """How many pools count towards the maximum. A hung one would block the fall-back."""
        return len(self.pools) - sum(view.hung for view in self.changed)

    def drain_at(self, view: PoolView) -> float:
        """When an outdated pool stops waiting for its pods and TTL. Never, while it is leased."""
        since, after = view.lease.phase.outdated_since, self.spec.drain_after
        is_timed = view.outdated and not (view.lease.use.hold or view.lease.is_unreadable)
        return since + after if since and after and is_timed else math.inf

    @property
    def blocked(self) -> frozenset[str]:
        """The entries that take no new pools for now."""
        keys = frozenset(offer.key for offer in self.offers)
        if is_invalid(self.backoffs.values()):
            return keys
        return keys & {*self.backoffs, *self.unusable}


@dataclass(frozen=True, kw_only=True)
class RemovedSet(SetView):
    """A set that has pools, and is no longer declared."""

    last: PoolSet | None
    """The set's last spec, if the record has it."""
    skipped: bool = False
    """Whether rounds skip it, since the record does not know it and may be from a backup."""

    @property
    def is_abandoned(self) -> bool:
        return self.last is not None and self.last.deletion_policy == "abandon"


@dataclass(frozen=True, kw_only=True)
class FleetView:
    snapshot: Snapshot
    record: Record
    declared: Mapping[str, DeclaredSet]
    """The declared sets in the order in which they are served: by priority, then by name."""
    removed: Mapping[str, RemovedSet]
    orphans: Sequence[PoolLease] = ()
    """Leases that have no pool of ours."""
    missing: Mapping[str, PoolLease] = field(default_factory=dict)
    """The orphans that are kept, since the pool is in use and its nodes are still there."""
    outage: Outage | None = None
    recovering: Recovering | None
    quotas: Quotas
    budgets: Mapping[str, Budget]
    """By `Offer.budget`."""
    notes: Notes
    """The stored notes, plus the failures that this snapshot shows."""

    @property
    def now(self) -> float:
        return self.snapshot.now

    @property
    def spec(self) -> FleetSpec:
        return self.record.spec

    @property
    def in_outage(self) -> bool:
        """Whether there is an outage, by the notes. Unlike `outage`, this works in a grant pass."""
        return self.notes.calm_since is None

    def frozen(self, set_name: str, write: Write) -> Frozen | None:
        """The freeze that forbids this kind of write to the set, if any."""
        writer = self.snapshot.writer
        freeze = against(writer.frozen(self.now), set_name, write) if writer.freezes else None
        return Frozen(freeze) if freeze else None

    def backoffs(self, set_name: str) -> Mapping[str, Backoff]:
        set_view = self.declared.get(set_name) or self.removed.get(set_name)
        return set_view.backoffs if set_view else {}

    def pools(self) -> Iterator[PoolView]:
        for set_view in (*self.declared.values(), *self.removed.values()):
            yield from set_view.pools

    def shared(self) -> Iterator[PoolView]:
        for set_view in (*self.declared.values(), *self.removed.values()):
            yield from set_view.shared
