"""Why something is done, or is not done yet.

A reason is a `kind` and its numbers. `report.reasons` puts it into words, and code never reads
those back. Where a field is text, it is GKE's message or was stored by an earlier round.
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
    """Each subclass is a frozen dataclass. One without a `kind` only groups others."""

    kind: ClassVar[str]

    # What follows if it is the reason to want a pool back.
    follows_demand: ClassVar[bool] = False
    """The next job may still take the pool."""
    honours_new: ClassVar[bool] = False
    """It waits for a new pool's TTL."""
    is_optional: ClassVar[bool] = False
    """It is not acted on in an outage."""
    can_wait: ClassVar[bool] = False
    """It is no reason to restart the job that has the pool."""
    is_replaced: ClassVar[bool] = False
    may_serve: ClassVar[bool] = True
    still_counts: ClassVar[bool] = True
    """While the pool stays, it counts towards its set's target."""

    # What follows if it is the reason why a pool stays.
    is_turn: ClassVar[bool] = False
    """It waits for other pools of a roll."""
    is_pause: ClassVar[bool] = False
    is_brief: ClassVar[bool] = False
    """A run waits it out."""

    is_warning: ClassVar[bool] = False
    needs_gke: ClassVar[bool] = False
    """A grant pass cannot find it out, so rounds note it. Its fields are plain numbers and text."""

    @property
    def is_urgent(self) -> bool:
        """Whether it cuts short the TTL after a release."""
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


Wording = Callable[[Reason], str]
"""Leases keep some reasons as text, for jobs and `kubectl`. The planner is handed the words."""


# Why a set has its target.


class Scaled(Reason, kind="scaled"):
    policy: str
    min: int
    max: int
    load: Load | None
    """None unless the policy follows demand."""
    loose_chips: int
    """What pending pods without a slice of their own ask for."""
    slice_chips: int
    floor: int | None
    ceiling: int | None


class Undeclared(Reason, kind="undeclared"):
    pass


class PolicyMissing(Reason, kind="policy-missing"):
    policy: str


class PolicyRaised(Reason, kind="policy-raised"):
    policy: str
    error: str


class Targeted(Reason, kind="targeted"):
    """Why a pool is created."""

    pools: int
    basis: Reason


class MovingToPreferred(Reason, kind="returning-to-preferred"):
    """Why a pool is created beyond the target."""

    pool: str


class Repeated(Reason, kind="repeated"):
    """A create is sent again, since the last try went unanswered."""


# Why a pool is wanted back.


class Unneeded(Reason):
    """The set is larger than it should be."""


class Surplus(Unneeded, kind="surplus"):
    target: int
    basis: Reason

    may_serve = False


class DemandDropped(Unneeded, kind="demand-dropped"):
    """Surplus for now. Demand could rise again."""

    target: int
    basis: Reason

    follows_demand = honours_new = True


class Unfit(Unneeded, kind="unfit"):
    """It is idle, and the jobs that wait cannot use it."""

    follows_demand, may_serve = True, False


class MakesWay(Unneeded, kind="makes-way"):
    """A job that cannot use it needs its room under the set's maximum."""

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
    """An operator asked for it to be replaced."""

    forced: bool = False


class Deleting(Unusable, kind="deleting"):
    why: str | None
    """As its Lease has it. None if somebody else is deleting it."""


class CreateUnanswered(Unusable, kind="create-unanswered"):
    pass


class Unready(Reason, kind="unready"):
    """It has been short of hosts for `replaceUnreadyAfter`."""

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
    """Its successor is ready."""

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
    pass


class Emptied(Reason, kind="emptied"):
    """A shared pool has no slice left."""


class Evicting(Reason, kind="evicting"):
    """A pool in use is deleted by force."""

    reason: Reason
    user: Reason


# What is wrong with a pool.


class SettingChanged(Reason, kind="setting-changed"):
    difference: str | None
    """As `spec.drift` finds it. None if the pool has not been seen yet."""


class CapacityChanged(Reason, kind="capacity-changed"):
    old: str
    new: str


class ShortOfHosts(Reason, kind="short-of-hosts"):
    ready: int
    hosts: int
    over: float | None = None
    """The time that it has been so for, at least."""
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
    pass


class DeletedByHand(Reason, kind="deleted-by-hand"):
    pass


class ForeignPod(Reason, kind="stranger"):
    """A pod that does not tolerate the fence was bound just as that went up."""

    pod: str


# Why a holder no longer has a pool.


class PoolGone(Reason, kind="pool-gone"):
    pass


class HoldEnded(Reason, kind="hold-ended"):
    claimant: str | None = None
    deleting: str | None = None
    holder: str | None = None


# Who or what keeps a pool.


class Leased(Reason, kind="leased"):
    holder: str


class PodRunning(Reason, kind="pod-running"):
    pod: str


class FoundWithoutLease(Reason, kind="found-without-lease"):
    pass


class UnreadableLease(Reason, kind="unreadable-lease"):
    state: str


class CoolingDown(Reason, kind="cooling"):
    new: bool
    """Whether it is the TTL of a pool that has had no job yet."""


# Why a pool that is wanted back does not go yet.


class Frozen(Reason, kind="frozen"):
    freeze: Freeze

    is_pause = True


class Outage(Reason, kind="outage"):
    """So many pools are unready together that the fault is not theirs."""

    unready: int
    running: int


class Recovering(Reason, kind="recovering"):
    """The fleet's objects were restored or lost, and holders get time to show themselves."""

    until: float

    is_pause = is_brief = True


class TaintRefused(Reason, kind="taint-refused"):
    backoff: Backoff


class RollingOff(Reason, kind="rolling-off"):
    """`maxUnavailable` is 0."""


class NoReplacement(Reason, kind="no-replacement"):
    is_turn = True


class NoRoomForSuccessor(Reason, kind="no-room-on-new-capacity"):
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


# Why a set, a pod or a waiter does not get its pools yet.


class BackingOff(Reason, kind="backing-off"):
    backoff: Backoff


def noted(stored: Mapping[str, Any]) -> Reason | None:
    """Read back a reason that `needs_gke`."""
    for each in Reason.__subclasses__():
        if each.needs_gke and each.kind == stored.get("kind"):
            with suppress(TypeError):
                return each(**{key: it for key, it in stored.items() if key != "kind"})
    return None


class SetFull(Reason, kind="set-full"):
    max: int


class EntryFull(Reason, kind="entry-full"):
    entry: str
    max: int


class EntryLimited(Reason, kind="entry-limited"):
    entry: str
    max: int


class BudgetFull(Reason, kind="budget-full"):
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
    creates: int


class RateLimited(Reason, kind="rate-limited"):
    writes_per_minute: int


class OperationsFull(Reason, kind="operations-full"):
    operations: int


class CallsFull(Reason, kind="calls-full"):
    """As many slices of shared pools are being created or deleted as may be at once."""

    slices: int


class AwaitingPool(Reason, kind="awaiting-pool"):
    """The shared pool that a slice is to be in is being created or updated."""

    is_brief = True

    pool: str


class HasSlices(Reason, kind="sharing"):
    slices: int


class Unread(Reason, kind="unread"):
    """A shared pool's VMs cannot be listed."""

    pool: str
    error: str


class NoSetFits(Reason, kind="no-set-fits"):
    chips: int


class OtherChips(Reason, kind="other-chips"):
    asked: int
    host: int


class Unselected(Reason, kind="unselected"):
    """The set's nodes do not meet what a pod asks of this label."""

    key: str
    value: str | None
    wanted: tuple[str, ...] = ()


class TaintNotTolerated(Reason, kind="taint-not-tolerated"):
    key: str


class AimedAtPools(Reason, kind="aimed-at-pools"):
    """No new pool would have one of these names."""

    pools: tuple[str, ...]


class AimedAtLease(Reason, kind="aimed-at-lease"):
    """It selects a fence, which no new pool would have."""

    holder: str
    is_held: bool


class Fenced(Reason, kind="fenced"):
    """It is aimed at a leased pool, and does not tolerate the fence."""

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


class NeverFits(Reason, kind="never-fits"):
    """Of a ProvisioningRequest, as are those that follow."""

    sets: tuple[tuple[str, Reason], ...]


class NotForRequests(Reason, kind="not-for-requests"):
    what: str


class FenceNotTolerated(Reason, kind="fence-not-tolerated"):
    key: str


class ShapeUnclear(Reason, kind="shape-unclear"):
    shapes: tuple[str, ...]


class MixedShapes(Reason, kind="mixed-shapes"):
    pass


class BadRequest(Reason, kind="bad-request"):
    problem: str


class NoTemplate(Reason, kind="no-template"):
    name: str
    is_brief = True


class WorkloadEnded(Reason, kind="workload-ended"):
    pass


class KueueSays(Reason, kind="kueue"):
    workload: str
    message: str


class RequestSays(Reason, kind="request"):
    message: str


class RequestFailed(Reason, kind="request-failed"):
    message: str


class ZoneSplit(Reason, kind="zone-split"):
    """A gang lies in one zone, and the pools that it could have do not."""

    slices: int
    best: int
    """The most that it could have in one zone."""
    elsewhere: int


class Pinned(Reason, kind="pinned"):
    ceiling: int
    owners: tuple[str, ...]


class NoAutoscaler(Reason, kind="no-autoscaler"):
    pass


class NotAnswered(Reason, kind="unseen"):
    """No round has answered the ask."""


class FenceRefused(Reason, kind="fence-refused"):
    pool: str
    message: str


class BehindInLine(Reason, kind="behind-in-line"):
    place: int
    ahead: tuple[str, ...]
    """The first few holders."""


class OverCap(Reason, kind="over-cap"):
    """Serving it would take its team past its `max`."""

    team: str
    generation: str
    max: int


class Borrowing(Reason, kind="borrowing"):
    team: str
    generation: str
    guaranteed: int


class NoVictims(Reason, kind="no-victims"):
    pass


class BoughtWhole(Reason, kind="bought-whole"):
    slices: int


class OutOfPatience(Reason, kind="out-of-patience"):
    """It does not fit beside holds that it has waited on for `limits.patience`."""

    patience: float

    is_warning = True


class Reclaiming(Reason, kind="reclaiming"):
    pools: int
    deadline: float


class TooLarge(Reason, kind="too-large"):
    slices: int
    max: int

    is_warning = True


class PoolsClosed(Reason, kind="pools-closed"):
    """Idle pools that take no work."""

    pools: int
    why: Reason


class PoolsFree(Reason, kind="pools-free"):
    """There are enough for a waiter."""


class PoolCounts(Reason, kind="standing"):
    """A set's pools, counted by what they are to a job."""

    pools: tuple[tuple[str, int], ...]


class Unreachable(Reason, kind="unreachable"):
    message: str


class Unscheduled(Reason, kind="unscheduled"):
    """A pool seems to fit the pod, and is ready."""

    scheduler: str


# What else `why` says.


class Gated(Reason, kind="gated"):
    pass


class NoTpus(Reason, kind="no-tpus"):
    pass


class PodEnded(Reason, kind="pod-ended"):
    pass


class Placed(Reason, kind="placed"):
    pool: str | None
    """None if it is not the fleet's."""


class Holding(Reason, kind="holding"):
    pools: tuple[str, ...]


class Granted(Reason, kind="granted"):
    slices: int
    max: int


class Idle(Reason, kind="idle"):
    basis: Reason


# What a batch still waits for.


class NotAccepted(Reason, kind="not-accepted"):
    pass


class BeingCreated(Reason, kind="being-created"):
    pass


class BeingUpdated(Reason, kind="being-updated"):
    pass


class BeingDeleted(Reason, kind="being-deleted"):
    pass


class AwaitingRenewal(Reason, kind="in-grace"):
    pass


class HoldingUpRoll(Reason, kind="holding-up-roll"):
    pass


# Why a wait is ended.


class SetGone(Reason, kind="set-gone"):
    set: str


class WaitEnded(Reason, kind="wait-ended"):
    by: str


class PromiseWithdrawn(Reason, kind="promise-withdrawn"):
    pool: str
    reason: Reason


# Warnings.


class LeftAlone(Reason, kind="left-alone"):
    set: str
    reason: Reason


class StandsAside(Reason, kind="stands-aside"):
    owner: str
    why: Reason


class VictimStuck(Reason, kind="victim-stuck"):
    pool: str
    pod: str


class UnknownSet(Reason, kind="unknown-set"):
    """The record neither declares it nor lists it as removed."""


class PoolMissing(Reason, kind="pool-missing"):
    """GKE denies a pool that is in use and still has its nodes."""

    pool: str
    user: Reason


class Damaged(Reason, kind="damaged"):
    """A stored object."""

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
