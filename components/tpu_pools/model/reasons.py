"""Why something is done, or is not done yet.

A reason is a `kind` and its numbers, which JSON output shows under these names. `report.reasons`
puts it into words, and code never reads those back. Where a field is text, it is GKE's message or
was stored by an earlier round.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, is_dataclass
from typing import Any, ClassVar, dataclass_transform

from tpu_pools.model.stored.backoff import Backoff
from tpu_pools.model.stored.freeze import Freeze
from tpu_pools.model.stored.refusal import Refusal
from tpu_pools.spec.scaling import Load


@dataclass_transform(frozen_default=True)
class Reason:
    """The base of all reasons, each a frozen dataclass. One with no `kind` only groups others."""

    kind: ClassVar[str]

    # What a reason to delete a pool implies.
    follows_demand: ClassVar[bool] = False
    """The next job may still take the pool."""
    honours_new: ClassVar[bool] = False
    """The delete waits for a new pool's TTL."""
    is_optional: ClassVar[bool] = False
    """The delete is put off during an outage."""
    can_wait: ClassVar[bool] = False
    """The job that has the pool need not restart for it."""
    is_replaced: ClassVar[bool] = False
    """The set creates another pool in its place."""
    may_serve: ClassVar[bool] = True
    """The pool counts towards the size that a command waits for."""
    still_counts: ClassVar[bool] = True
    """While the pool stays, it counts towards its set's target."""

    # What a reason for a pool to stay implies.
    is_turn: ClassVar[bool] = False
    """The pool waits for others of a roll."""
    is_pause: ClassVar[bool] = False
    """All deletes are paused."""
    is_brief: ClassVar[bool] = False
    """The wait is short, so a command waits it out."""

    is_warning: ClassVar[bool] = False
    """Plans list it among their warnings."""
    needs_gke: ClassVar[bool] = False
    """Only a round can find it, and notes it for grant passes. Its fields must be plain JSON."""

    @property
    def is_urgent(self) -> bool:
        """Whether the delete cuts short the TTL after a release."""
        return False

    def __init_subclass__(cls, kind: str = "") -> None:
        cls.kind = kind
        dataclass(frozen=True)(cls)

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind} | self.details

    @property
    def details(self) -> dict[str, Any]:
        return {name: _plain(value) for name, value in vars(self).items()}


def _plain(value: Any) -> Any:
    if isinstance(value, Reason):
        return value.to_json()
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value


def noted(stored: Mapping[str, Any]) -> Reason | None:
    """Read back a reason that `needs_gke`."""
    for subclass in Reason.__subclasses__():
        if subclass.needs_gke and subclass.kind == stored.get("kind"):
            with suppress(TypeError):
                return subclass(**{key: it for key, it in stored.items() if key != "kind"})
    return None


Wording = Callable[[Reason], str]
"""A function that words a reason. Leases keep some reasons as text, for jobs and `kubectl`."""


# The rest is a catalogue of small classes, set close so that it can be scanned.
# fmt: off

# Why a set has its target.

class Scaled(Reason, kind="scaled"):
    policy: str
    min: int
    max: int
    load: Load | None
    """None unless the policy follows demand."""
    loose_chips: int
    """The chips that ungrouped pending pods ask for."""
    slice_chips: int
    floor: int | None
    ceiling: int | None

class Undeclared(Reason, kind="undeclared"):
    """The set has been removed."""

class PolicyMissing(Reason, kind="policy-missing"):
    policy: str

class PolicyRaised(Reason, kind="policy-raised"):
    policy: str
    error: str

class Targeted(Reason, kind="targeted"):
    """A pool is created to reach the set's target."""
    pools: int
    basis: Reason

class MovingToPreferred(Reason, kind="returning-to-preferred"):
    """A pool is created beyond the target, to take the place of `pool`."""
    pool: str

class Repeated(Reason, kind="repeated"):
    """A create is sent again, since the last try went unanswered."""


# Why a pool is to be deleted.

class Unneeded(Reason):
    """The set is larger than it should be."""

class Surplus(Unneeded, kind="surplus"):
    """The pool is beyond the set's target, and is not kept for the next job."""
    target: int
    basis: Reason
    may_serve = False

class DemandDropped(Unneeded, kind="demand-dropped"):
    """Surplus for now. Demand could rise again."""
    target: int
    basis: Reason
    follows_demand = honours_new = True

class Unfit(Unneeded, kind="unfit"):
    """The pool is idle, and the jobs that wait cannot use it."""
    follows_demand, may_serve = True, False

class MakesWay(Unneeded, kind="makes-way"):
    """A job that cannot use the pool needs its room under the set's maximum."""
    may_serve = False

    @property
    def is_urgent(self) -> bool:
        return True

class CreateLapsed(Unneeded, kind="create-lapsed"):
    """An unanswered create is not repeated, since a limit has been lowered past it."""
    limit: Reason

class Unusable(Reason):
    """The pool will never serve the set again, so it counts towards no target."""
    is_replaced, may_serve, still_counts = True, False, False

class Failed(Unusable, kind="failed"):
    message: str

class ReplaceOrdered(Unusable, kind="condemned"):
    """An operator asked for the pool to be replaced."""
    forced: bool = False

class Deleting(Unusable, kind="deleting"):
    why: str | None
    """The reason in the pool's Lease. None if somebody else is deleting it."""

class CreateUnanswered(Unusable, kind="create-unanswered"):
    """The pool's create went unanswered, and cannot be repeated as it was."""

class Unready(Reason, kind="unready"):
    """The pool has been short of hosts for `replaceUnreadyAfter`."""
    short: Reason
    is_optional = is_replaced = True

class OverBudget(Reason, kind="over-budget"):
    reservation: str

    @property
    def is_urgent(self) -> bool:
        return True

class Reclaimed(Reason, kind="reclaimed"):
    claimant: str
    deadline: float

class Superseded(Reason, kind="superseded"):
    """The pool's successor is ready."""
    by: str
    is_optional = can_wait = True

class Outdated(Reason, kind="outdated"):
    changes: tuple[Reason, ...]
    is_optional = can_wait = is_replaced = True

class Removed(Reason, kind="removed"):
    closing: bool
    """Whether the whole fleet is being destroyed."""
    owed: bool
    """Whether another set waits for its chips."""

    @property
    def is_urgent(self) -> bool:
        return self.closing or self.owed

class Abandoned(Reason, kind="abandoned"):
    """The set was removed, and its `deletionPolicy` leaves its pools running."""

class Emptied(Reason, kind="emptied"):
    """A shared pool has no slice left."""

class Evicting(Reason, kind="evicting"):
    """A pool in use is deleted by force."""
    reason: Reason
    user: Reason


# What is wrong with a pool.

class SettingChanged(Reason, kind="setting-changed"):
    difference: str | None
    """The difference that `spec.drift` found. None if the pool has not been seen yet."""

class CapacityChanged(Reason, kind="capacity-changed"):
    old: str
    new: str

class ShortOfHosts(Reason, kind="short-of-hosts"):
    ready: int
    hosts: int
    over: float | None = None
    """The seconds for which this has lasted, at least."""
    maintenance: bool = False
    preempted: bool = False

class NoNodes(Reason, kind="no-nodes"):
    """Work has waited for the pool's nodes for its entry's `maxWait`."""
    pool: str
    max_wait: float

class NeverJoined(Reason, kind="never-joined"):
    vm: str

class ShortLived(Reason, kind="short-lived"):
    """Spot pools keep being preempted."""
    within: float

class Draining(Reason, kind="draining"):
    why: str

class Drained(Reason, kind="drained"):
    """An operator has closed the pool to new work."""

class DeletedByHand(Reason, kind="deleted-by-hand"):
    """The pool is being deleted outside tpu-pools."""

class ForeignPod(Reason, kind="stranger"):
    """Somebody else's pod landed on a leased pool just before its fence went up."""
    pod: str


# Why a holder no longer has a pool.

class PoolGone(Reason, kind="pool-gone"):
    """The pool no longer exists."""

class HoldEnded(Reason, kind="hold-ended"):
    """The hold ended by expiry, release, preemption or a forced delete."""
    claimant: str | None = None
    deleting: str | None = None
    holder: str | None = None


# Who or what keeps a pool.

class Leased(Reason, kind="leased"):
    holder: str

class PodRunning(Reason, kind="pod-running"):
    pod: str

class FoundWithoutLease(Reason, kind="found-without-lease"):
    """The pool had no Lease, so anyone may be on it."""

class UnreadableLease(Reason, kind="unreadable-lease"):
    state: str

class CoolingDown(Reason, kind="cooling"):
    new: bool
    """Whether it is the TTL of a pool that has had no job yet."""


# Why a pool that is to be deleted does not go yet.

class Frozen(Reason, kind="frozen"):
    """An operator's freeze forbids the write."""
    freeze: Freeze
    is_pause = True

class Outage(Reason, kind="outage"):
    """So many pools are unready together that the fault is not theirs."""
    unready: int
    running: int

class Recovering(Reason, kind="recovering"):
    """Grants and deletes pause after a restore or a wipe, so that holders have time to renew."""
    until: float
    is_pause = is_brief = True

class TaintRefused(Reason, kind="taint-refused"):
    backoff: Backoff

class RollingOff(Reason, kind="rolling-off"):
    """`maxUnavailable` is 0."""

class NoReplacement(Reason, kind="no-replacement"):
    """The roll waits until a replacement can be created."""
    is_turn = True

class NoRoomForSuccessor(Reason, kind="no-room-on-new-capacity"):
    """The pool waits for room for the pool that is to take its place."""
    is_turn = True

class MaxUnavailable(Reason, kind="max-unavailable"):
    most: int
    is_turn = True

class Dip(Reason, kind="dip"):
    """Demand has only just fallen."""
    is_brief = True

class DeleteFailed(Reason, kind="delete-failed"):
    backoff: Backoff

class UpdateFailed(Reason, kind="update-failed"):
    backoff: Backoff

class EvictionRefused(Reason, kind="eviction-refused"):
    pool: str
    backoff: Backoff

class PodLanded(Reason, kind="pod-landed"):
    pod: str


# Why a set does not get its pools yet.

class BackingOff(Reason, kind="backing-off"):
    """The set waits after a stockout, a quota error or another failure."""
    backoff: Backoff

class SetFull(Reason, kind="set-full"):
    """The set is at its maximum."""
    max: int

class EntryFull(Reason, kind="entry-full"):
    entry: str
    max: int

class EntryLimited(Reason, kind="entry-limited"):
    """A capacity entry's `max` may be keeping the set from growing."""
    entry: str
    max: int

class BudgetFull(Reason, kind="budget-full"):
    """The fleet's budget on a reservation has no room for another slice."""
    reservation: str
    chips: int
    used: int

class ReservationUnusable(Reason, kind="reservation-unusable"):
    problem: str

class VersionWithdrawn(Reason, kind="version-withdrawn"):
    set: str
    problem: str
    needs_gke = True

class NameTaken(Reason, kind="name-taken"):
    pool: str
    needs_gke = True

class AwaitingDeletes(Reason, kind="awaiting-deletes"):
    """Creates wait for deletes to make room."""
    creates: int

class RateLimited(Reason, kind="rate-limited"):
    """A call waits for `limits.writesPerMinute`."""
    writes_per_minute: int

class OperationsFull(Reason, kind="operations-full"):
    """A call waits for `limits.operations`."""
    operations: int

class CallsFull(Reason, kind="calls-full"):
    """As many slices of shared pools are being created or deleted as may be at once."""
    slices: int

class AwaitingPool(Reason, kind="awaiting-pool"):
    """The shared pool that a slice is to be in is being created, updated or recovered."""
    is_brief = True
    pool: str

class HasSlices(Reason, kind="sharing"):
    slices: int

class Unread(Reason, kind="unread"):
    """A shared pool's VMs cannot be listed."""
    pool: str
    error: str


# Why a pending pod counts towards no set.

class NoSetFits(Reason, kind="no-set-fits"):
    """The pod fits no set, so it makes none grow."""
    chips: int

class OtherChips(Reason, kind="other-chips"):
    """The pod asks for another number of chips than the set's hosts have."""
    asked: int
    host: int

class Unselected(Reason, kind="unselected"):
    """The set's nodes do not meet what the pod asks of this label."""
    key: str
    value: str | None
    wanted: tuple[str, ...] = ()

class TaintNotTolerated(Reason, kind="taint-not-tolerated"):
    """The pod does not tolerate a taint of the set's nodes."""
    key: str

class AimedAtPools(Reason, kind="aimed-at-pools"):
    """The pod selects pools by name, and no new pool would have one of those names."""
    pools: tuple[str, ...]

class AimedAtLease(Reason, kind="aimed-at-lease"):
    """The pod selects the fence of a holder that has no free host for it."""
    holder: str
    is_held: bool

class Fenced(Reason, kind="fenced"):
    """The pod is aimed at a leased pool, and does not tolerate its fence."""
    pool: str
    key: str
    value: str

class PodsRefused(Reason, kind="refused"):
    """The scheduler would not place the pods on an idle pool, and there is no other to try."""
    pod: str
    pods: int
    refusal: Refusal
    until: float
    is_warning = True


# Why a ProvisioningRequest is not served.

class NeverFits(Reason, kind="never-fits"):
    """The request fits no set. Each set has its own reason."""
    sets: tuple[tuple[str, Reason], ...]

class NotForRequests(Reason, kind="not-for-requests"):
    what: str

class FenceNotTolerated(Reason, kind="fence-not-tolerated"):
    key: str

class ShapeUnclear(Reason, kind="shape-unclear"):
    shapes: tuple[str, ...]

class MixedShapes(Reason, kind="mixed-shapes"):
    """No one set fits all of the request's pods."""

class BadRequest(Reason, kind="bad-request"):
    problem: str

class NoTemplate(Reason, kind="no-template"):
    name: str
    is_brief = True

class WorkloadEnded(Reason, kind="workload-ended"):
    """The request's Workload has finished, been evicted or gone."""

class KueueSays(Reason, kind="kueue"):
    """The job is not in the line, and this is what Kueue says of its Workload."""
    workload: str
    message: str

class RequestSays(Reason, kind="request"):
    """The job is not in the line, and this is what its ProvisioningRequest says."""
    message: str

class RequestFailed(Reason, kind="request-failed"):
    """The job's ProvisioningRequest has failed."""
    message: str


# Why an ask waits.

class ZoneSplit(Reason, kind="zone-split"):
    """The job's slices have to be in one zone, and no one zone has enough."""
    slices: int
    best: int
    """The most that it could have in one zone."""
    elsewhere: int

class Pinned(Reason, kind="pinned"):
    """A pin's ceiling keeps the set from growing."""
    ceiling: int
    owners: tuple[str, ...]

class NoAutoscaler(Reason, kind="no-autoscaler"):
    """No autoscaler is running rounds."""

class NotAnswered(Reason, kind="unseen"):
    """No round has answered the ask."""

class FenceRefused(Reason, kind="fence-refused"):
    """Kubernetes refused to fence a granted pool."""
    pool: str
    message: str

class BehindInLine(Reason, kind="behind-in-line"):
    """Other asks are ahead in line, for the set or its reservation. `ahead` has the first few."""
    place: int
    ahead: tuple[str, ...]

class OverCap(Reason, kind="over-cap"):
    """Serving the job would take its team past its `max`."""
    team: str
    generation: str
    max: int

class Borrowing(Reason, kind="borrowing"):
    """The job is beyond its team's guarantee, so jobs within theirs go first."""
    team: str
    generation: str
    guaranteed: int

class NoVictims(Reason, kind="no-victims"):
    """Preemption cannot serve the job: too few rank behind it and are past `minRuntime`."""

class BoughtWhole(Reason, kind="bought-whole"):
    """Nothing is created for the job until its whole gang can be had."""
    slices: int

class OutOfPatience(Reason, kind="out-of-patience"):
    """The job stands aside for holds that it has waited on for `limits.patience`."""
    patience: float
    is_warning = True

class Reclaiming(Reason, kind="reclaiming"):
    """Pools are being preempted for the job."""
    pools: int
    deadline: float

class TooLarge(Reason, kind="too-large"):
    """The job needs more slices than its set may have."""
    slices: int
    max: int
    is_warning = True

class PoolsClosed(Reason, kind="pools-closed"):
    """Idle pools take no work, since they are drained, unready or being returned."""
    pools: int
    why: Reason

class PoolsFree(Reason, kind="pools-free"):
    """Enough pools are free for the waiter, and the next grant pass gives them to it."""

class PoolCounts(Reason, kind="standing"):
    """A set's pools, counted by what they are to a job."""
    pools: tuple[tuple[str, int], ...]

class Unreachable(Reason, kind="unreachable"):
    message: str

class Unscheduled(Reason, kind="unscheduled"):
    """A ready pool seems to fit the pod, but the scheduler has not placed it there."""
    scheduler: str


# What else `why` says.

class Gated(Reason, kind="gated"):
    """The pod has a scheduling gate, so it is no demand yet."""

class NoTpus(Reason, kind="no-tpus"):
    """The pod is no demand: it asks for no TPUs and selects no slice, or is a daemon's."""

class PodEnded(Reason, kind="pod-ended"):
    """The pod has finished, or is being deleted."""

class Placed(Reason, kind="placed"):
    """The pod is on a node already. `pool` is None if that is not the fleet's."""
    pool: str | None

class Holding(Reason, kind="holding"):
    pools: tuple[str, ...]

class Granted(Reason, kind="granted"):
    slices: int
    max: int

class Idle(Reason, kind="idle"):
    basis: Reason


# What a batch still waits for.

class NotAccepted(Reason, kind="not-accepted"):
    """GKE has not accepted the create yet."""

class BeingCreated(Reason, kind="being-created"):
    """The pool is on its way."""

class BeingUpdated(Reason, kind="being-updated"):
    """The pool's update has not finished."""

class BeingDeleted(Reason, kind="being-deleted"):
    """The pool's delete has not finished."""

class AwaitingRenewal(Reason, kind="in-grace"):
    """The pool is held for one lease duration, in case it has a living holder."""

class HoldingUpRoll(Reason, kind="holding-up-roll"):
    """A replacement is not Ready yet, and outdated pools wait for it."""


# Why a wait is ended.

class SetGone(Reason, kind="set-gone"):
    set: str

class WaitEnded(Reason, kind="wait-ended"):
    by: str

class PromiseWithdrawn(Reason, kind="promise-withdrawn"):
    pool: str
    reason: Reason


# Warnings.

class SetSkipped(Reason, kind="left-alone"):
    set: str
    reason: Reason

class StandsAside(Reason, kind="stands-aside"):
    owner: str
    why: Reason

class VictimStuck(Reason, kind="victim-stuck"):
    """A preemption is held up by a pod that has not gone."""
    pool: str
    pod: str

class UnknownSet(Reason, kind="unknown-set"):
    """The record neither declares the set nor lists it as removed."""

class PoolMissing(Reason, kind="pool-missing"):
    """GKE says that a pool does not exist, though it is in use and still has its nodes."""
    pool: str
    user: Reason

class Damaged(Reason, kind="damaged"):
    """A stored object cannot be read."""
    message: str

class ReservationShort(Reason, kind="reservation-short"):
    reservation: str
    needed: int
    free: int
    problem: str | None

class TeamOverCap(Reason, kind="team-over-cap"):
    team: str
    generation: str
    used: int
    max: int

class HeldWithoutChips(Reason, kind="held-without-chips"):
    pool: str
    pod: str
    price_per_hour: float | None

class BadTtl(Reason, kind="bad-ttl"):
    pod: str
    ttl: str
    set: str

class TaintsDeferred(Reason, kind="taints-deferred"):
    pool: str
    user: Reason
