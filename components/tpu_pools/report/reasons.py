"""Every reason, in words."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

from tpu_pools.model import reasons as r
from tpu_pools.model.reasons import Reason
from tpu_pools.model.stored.backoff import Cause
from tpu_pools.spec.durations import format_duration
from tpu_pools.spec.names import PLACEMENT_POLICY_LABEL, TOPOLOGY_LABEL
from tpu_pools.spec.values import clipped, counted

Kind = TypeVar("Kind", bound=Reason)

_WORDS: dict[type[Reason], Callable[[Any], str]] = {}


def words(reason: Reason) -> str:
    return _WORDS[type(reason)](reason)


def _say(kind: type[Kind], text: str | Callable[[Kind], str]) -> None:
    _WORDS[kind] = (lambda _: text) if isinstance(text, str) else text


def _scaled(it: r.Scaled) -> str:
    text = f"{it.policy} {it.min}" + (f"..{it.max}" if it.max != it.min else "")
    if load := it.load:
        parts = {"requested": load.requested, "held": load.held, "pending": load.pending}
        text += f": {' + '.join(f'{n} {name}' for name, n in parts.items() if n) or 'no demand'}"
        if it.loose_chips % it.slice_chips:
            text += f" ({it.loose_chips} chips, rounded up to slices of {it.slice_chips})"
    if it.floor is None:
        return text if it.ceiling is None else f"{text}, pinned at {it.ceiling} or fewer"
    if it.ceiling is None:
        return f"{text}, pinned at {it.floor} or more"
    return f"{text}, pinned at {it.floor}" + (f" to {it.ceiling}" if it.ceiling != it.floor else "")


def _target(pools: int, basis: Reason) -> str:
    return f"the target is {pools} ({words(basis)})"


def _short_of_hosts(it: r.ShortOfHosts) -> str:
    lasting = "" if it.over is None else f" for over {format_duration(it.over)}"
    why = ", under GKE's maintenance" if it.maintenance else ""
    lead = f"{Cause.SPOT_PREEMPTED}: " if it.preempted and it.over is None else ""
    return f"{lead}{it.ready} of {it.hosts} hosts Ready{lasting}{why}"


def _frozen(it: r.Frozen) -> str:
    freeze = it.freeze
    what = f"set {freeze.set}" if freeze.set else "the fleet"
    only = f" for {freeze.only}" if freeze.only else ""
    until = "" if freeze.until is None else f" until {moment(freeze.until)}"
    return f"{what} is frozen{only}{until}, by {freeze.by}: {freeze.reason}"


def _refused(it: r.PodsRefused) -> str:
    more = f" (and {it.pods - 1:,} like it)" if it.pods > 1 else ""
    return (
        f"pod {it.pod}{more} stayed Unschedulable beside an idle pool of set {it.refusal.set}, so "
        f"none is bought for it until {moment(it.until)}. The scheduler: {it.refusal.message}"
    )


def _standing(it: r.PoolCounts) -> str:
    states = ", ".join(f"{count} {state}" for state, count in it.pools)
    total = counted(sum(count for _, count in it.pools))
    return f"the set has {total} ({states})" if states else f"the set has {total}"


def _hold_ended(it: r.HoldEnded) -> str:
    if it.claimant:
        return f"it was reclaimed for {it.claimant}"
    if it.deleting:
        return f"the pool is being deleted: {it.deleting}"
    return f"it is now held by {it.holder}" if it.holder else "the lease expired or was released"


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def _delete_failed(it: r.DeleteFailed) -> str:
    verb = "refused" if it.backoff.cause == Cause.UNDELETABLE else "could not finish"
    return f"GKE {verb} the delete: {it.backoff.message}"


# Why a set has its target.
_say(r.Scaled, _scaled)
_say(r.Undeclared, "the set is removed")
_say(r.PolicyMissing, lambda it: f"its scaling policy {it.policy!r} is not installed here")
_say(r.PolicyRaised, lambda it: f"its scaling policy {it.policy!r} raised {it.error}")
_say(r.Targeted, lambda it: _target(it.pools, it.basis))
_say(r.MovingToPreferred, lambda it: f"it takes the place of {it.pool}")
_say(r.Repeated, "the last try went unanswered")

# Why a pool is wanted back.
_say(r.Surplus, lambda it: _target(it.target, it.basis))
_say(r.DemandDropped, lambda it: _target(it.target, it.basis))
_say(r.Unfit, "the jobs that wait cannot run on it")
_say(r.MakesWay, "a waiting job cannot run on it, and needs its room")
_say(r.CreateLapsed, lambda it: words(it.limit))
_say(r.Failed, lambda it: it.message)
_say(
    r.ReplaceOrdered,
    lambda it: (
        "an operator forced its replacement"
        if it.forced
        else "an operator asked for it to be replaced"
    ),
)
_say(r.Deleting, lambda it: it.why or "it is being deleted")
_say(r.CreateUnanswered, "its create went unanswered")
_say(r.Unready, lambda it: f"unready: {words(it.short)}")
_say(
    r.OverBudget,
    lambda it: f"its chips are over the budget of {it.reservation}, or owed to another set",
)
_say(r.Reclaimed, lambda it: f"reclaimed for {it.claimant}, due at {moment(it.deadline)}")
_say(r.Superseded, lambda it: f"{it.by} takes its place")
_say(r.Outdated, lambda it: "; ".join(map(words, it.changes)))
_say(r.Removed, lambda it: "the fleet is being destroyed" if it.closing else "its set is removed")
_say(r.Abandoned, "its deletionPolicy is abandon")
_say(r.Emptied, "it has no slice left")
_say(r.Evicting, lambda it: f"{words(it.reason)}; forced, evicting {words(it.user)}")

# What is wrong with a pool.
_say(
    r.NeverJoined,
    lambda it: (
        f"VM {it.vm} runs, and has not joined the cluster; check the nodes' service account and "
        "the firewall"
    ),
)
_say(r.SettingChanged, lambda it: it.difference or "its settings have changed")
_say(r.CapacityChanged, lambda it: f"capacity {it.old or 'or zone'} → {it.new}")
_say(r.ShortOfHosts, _short_of_hosts)
_say(
    r.NoNodes,
    lambda it: f"{it.pool} has had no nodes for over {format_duration(it.max_wait)} (maxWait)",
)
_say(
    r.ShortLived,
    lambda it: f"two pools in a row were preempted within {format_duration(it.within)} of starting",
)
_say(r.Draining, lambda it: it.why)
_say(r.Drained, "an operator drained it")
_say(r.DeletedByHand, "it is being deleted outside tpu-pools")
_say(r.ForeignPod, lambda it: f"pod {it.pod} is on it, and is not the holder's")

# Why a holder no longer has a pool.
_say(r.PoolGone, "the pool is gone")
_say(r.HoldEnded, _hold_ended)

# Who or what keeps a pool. Each completes "held by".
_say(r.Leased, lambda it: it.holder)
_say(r.PodRunning, lambda it: f"pod {it.pod}")
_say(r.FoundWithoutLease, "a holder unknown (it was found without a lease)")
_say(r.UnreadableLease, lambda it: f"a lease that this release cannot read ({it.state})")
_say(r.CoolingDown, lambda it: "the TTL of a new pool" if it.new else "its last job's TTL")

# Why a pool that is wanted back does not go yet.
_say(r.Frozen, _frozen)
_say(
    r.Outage,
    lambda it: (
        f"outage: {it.unready} of {it.running} running pools are unready together, "
        "so none is replaced"
    ),
)
_say(
    r.Recovering,
    lambda it: (
        "the fleet's objects were restored or lost, so nothing is deleted or newly granted until "
        + moment(it.until)
    ),
)
_say(r.TaintRefused, lambda it: f"its nodes' taints cannot be changed: {it.backoff.message}")
_say(r.RollingOff, "maxUnavailable is 0")
_say(r.NoReplacement, "waits until a replacement can be created")
_say(r.NoRoomForSuccessor, "waits for room for the pool that is to take its place")
_say(r.Dip, "demand has only just fallen, and its job may be restarting")
_say(r.MaxUnavailable, "waits its turn")
_say(r.DeleteFailed, _delete_failed)
_say(r.UpdateFailed, lambda it: it.backoff.message)
_say(r.EvictionRefused, lambda it: f"{it.pool} is wanted back, but {it.backoff.message}")
_say(r.PodLanded, lambda it: f"held by pod {it.pod}, which landed after the last check")

# Why a set, a pod or a waiter does not get its pools yet.
_say(r.BackingOff, lambda it: f"{it.backoff.cause} on {it.backoff.entry}: {it.backoff.message}")
_say(
    r.SetFull, lambda it: f"the set is at its maximum of {counted(it.max)}, counting retained ones"
)
_say(
    r.EntryFull,
    lambda it: f"{it.entry} is at its maximum of {counted(it.max)}, counting retained ones",
)
_say(r.EntryLimited, lambda it: f"{it.entry} is limited to {counted(it.max)}")
_say(
    r.BudgetFull,
    lambda it: f"{it.reservation} has a budget of {it.chips} chips, and the fleet uses {it.used}",
)
_say(r.ReservationUnusable, lambda it: it.problem)
_say(r.VersionWithdrawn, lambda it: f"set {it.set} can make no pool: {it.problem}")
_say(r.NameTaken, lambda it: f"{it.pool} exists without the fleet's labels")
_say(r.AwaitingDeletes, lambda it: f"{it.creates} more wait for deletes to make room")
_say(
    r.RateLimited,
    lambda it: f"waiting for limits.writesPerMinute, {it.writes_per_minute}, to allow it",
)
_say(r.OperationsFull, lambda it: f"waiting for limits.operations, {it.operations}, to allow it")
_say(r.CallsFull, lambda it: f"waiting, since one round changes at most {it.slices:,} slices")
_say(r.AwaitingPool, lambda it: f"waiting for its pool, {it.pool}")
_say(
    r.HasSlices, lambda it: f"it is shared by {counted(it.slices, 'slice')}; ask about one of them"
)
_say(
    r.Unread,
    lambda it: f"{it.pool} is left alone for now: {it.error}",
)
_say(r.NoSetFits, lambda it: f"it asks for {counted(it.chips, 'chip')}, and fits no set")
_say(r.OtherChips, lambda it: f"it asks for {it.asked} chips, and a host has {it.host}")


def _unselected(it: r.Unselected) -> str:
    text = f"it selects on {it.key}, which is {it.value or 'not set'} there"
    fix = "; name that as the set's workloadPolicy" if it.key == PLACEMENT_POLICY_LABEL else ""
    return f"{text}, and not {clipped(' or '.join(it.wanted), 200)}{fix}" if it.wanted else text


_say(r.Unselected, _unselected)
_say(r.TaintNotTolerated, lambda it: f"it does not tolerate the taint {it.key}")
_say(r.AimedAtPools, lambda it: f"it can only run on {clipped(', '.join(it.pools), 200)}")
_say(
    r.AimedAtLease,
    lambda it: (
        f"it can only run on the slices of holder {it.holder}, which has "
        + ("no free host that fits it" if it.is_held else "none")
    ),
)
_say(r.Fenced, lambda it: f"{it.pool} is leased, and it does not tolerate {it.key}={it.value}")
_say(r.PodsRefused, _refused)
_say(
    r.ZoneSplit,
    lambda it: f"it needs {it.slices} slices in one zone, and the best zone has {it.best}",
)

_say(
    r.Pinned,
    lambda it: (
        f"the set is pinned at {it.ceiling} or fewer"
        + (f" by {', '.join(it.owners)}" if it.owners else "")
    ),
)
_say(r.NoAutoscaler, "no autoscaler is alive, and a set grows only while something runs rounds")
_say(r.NotAnswered, "no round has seen the ask yet")
_say(r.FenceRefused, lambda it: f"the nodes of {it.pool} cannot be fenced: {it.message}")
_say(
    r.BehindInLine,
    lambda it: (
        f"it is number {it.place} in line, behind {', '.join(it.ahead)}"
        + (" and others" if it.place - 1 > len(it.ahead) else "")
    ),
)
_say(r.OverCap, lambda it: f"team {it.team} would pass its max of {it.max} {it.generation} chips")
_say(
    r.Reclaiming,
    lambda it: f"{counted(it.pools)} will be reclaimed for it by {moment(it.deadline)}",
)
_say(
    r.TooLarge,
    lambda it: f"it needs {counted(it.slices, 'slice')}, and the set's maximum is {it.max}",
)
_say(
    r.Borrowing,
    lambda it: (
        f"team {it.team} is guaranteed {it.guaranteed} {it.generation} chips, so it borrows, and "
        "jobs within their guarantees go first"
    ),
)
_say(r.NoVictims, "preemption cannot serve it: too few jobs rank behind it and are past minRuntime")
_say(r.BoughtWhole, lambda it: f"nothing is bought for it until all {it.slices} slices can be had")
_say(
    r.OutOfPatience,
    lambda it: (
        f"it does not fit beside jobs that it has waited on for {format_duration(it.patience)} "
        "(limits.patience), so others may pass it until those end"
    ),
)
_say(r.PoolsClosed, lambda it: f"{counted(it.pools, 'idle pool')} cannot be had: {words(it.why)}")
_say(r.PoolsFree, "enough pools are free for it")
_say(r.PoolCounts, _standing)
_say(r.Unreachable, lambda it: it.message)
_say(
    r.Unscheduled,
    lambda it: f"a ready pool seems to fit it. The scheduler: {it.scheduler or 'no word yet'}",
)

# Why a ProvisioningRequest is not served.
_say(
    r.NeverFits,
    lambda it: " ".join(["It fits no set.", *(f"{name}: {words(why)}." for name, why in it.sets)]),
)
_say(r.NotForRequests, lambda it: f"it is {it.what}, and such pools serve no request")
_say(
    r.FenceNotTolerated,
    lambda it: (
        f"its pods could not run on its own slices; give them, or their ResourceFlavor, a "
        f"toleration of {it.key} with the operator Exists"
    ),
)
_say(
    r.ShapeUnclear,
    lambda it: f"its pods fit {' and '.join(it.shapes)}; select one with {TOPOLOGY_LABEL}",
)
_say(r.MixedShapes, "no one set fits all its pods; submit each shape as a job of its own")
_say(r.BadRequest, lambda it: it.problem)
_say(r.NoTemplate, lambda it: f"there is no PodTemplate {it.name}")
_say(r.WorkloadEnded, "its Workload has finished, been evicted or gone")
_say(r.KueueSays, lambda it: f"Kueue, of Workload {it.workload}: {it.message or 'no word yet'}")
_say(r.RequestSays, lambda it: f"its ProvisioningRequest says: {it.message}")
_say(r.RequestFailed, lambda it: f"its ProvisioningRequest has failed: {it.message}")

# What else `why` says.
_say(r.Gated, "it has a scheduling gate, so it is no demand yet")
_say(r.NoTpus, "it is no TPU workload: it asks for no TPUs and selects no slice, or is a daemon")
_say(r.PodEnded, "it has finished, or is being deleted")
_say(r.Placed, lambda it: f"it is on {it.pool or 'a node outside the fleet'}")
_say(r.Holding, lambda it: f"it holds {clipped(', '.join(it.pools), 200)}")
_say(r.Granted, lambda it: f"it could have {it.slices} of the {counted(it.max, 'slice')} asked for")
_say(r.Idle, lambda it: f"it is idle, and stays since {words(it.basis)}")

# What a batch still waits for.
_say(r.NotAccepted, "not yet accepted by GKE")
_say(r.BeingCreated, "still being created")
_say(r.BeingUpdated, "still being updated")
_say(r.BeingDeleted, "still being deleted")
_say(r.AwaitingRenewal, "held for one lease duration, in case it has a living holder")
_say(r.HoldingUpRoll, "not Ready yet, and outdated pools wait for it")

# Why a wait is ended.
_say(r.SetGone, lambda it: f"set {it.set} was removed from the fleet")
_say(r.WaitEnded, lambda it: f"{it.by} ended the wait")
_say(
    r.PromiseWithdrawn,
    lambda it: (
        f"pool {it.pool}, which was being created for it, is wanted back: {words(it.reason)}"
    ),
)

# Warnings.
_say(r.LeftAlone, lambda it: f"set {it.set} is left alone: {words(it.reason)}")
_say(
    r.UnknownSet,
    "the fleet's record does not know it; `pulumi up` takes its pools back, or deletes them if the "
    "config lacks it too",
)
_say(
    r.PoolMissing,
    lambda it: (
        f"GKE has no pool {it.pool}, but its nodes are there and it is held by {words(it.user)}; "
        "its lease and its name are kept until they go"
    ),
)
_say(
    r.TeamOverCap,
    lambda it: f"team {it.team} has {it.used} {it.generation} chips, and its max is {it.max}",
)
_say(r.StandsAside, lambda it: f"{it.owner} cannot be served: {words(it.why)}")
_say(
    r.VictimStuck,
    lambda it: (
        f"{it.pool} is reclaimed, but pod {it.pod} has not gone, so another victim is sought"
    ),
)
_say(
    r.HeldWithoutChips,
    lambda it: (
        f"pod {it.pod} asks for no chips, and alone holds {it.pool}"
        + (f", at ${it.price_per_hour:,.2f} an hour" if it.price_per_hour else "")
        + "; delete it, and narrow its tolerations"
    ),
)
_say(r.Damaged, lambda it: it.message)
_say(
    r.ReservationShort,
    lambda it: (
        f"the new pools need {it.needed} chips of {it.reservation}, and "
        f"{it.problem or f'Compute has {it.free} free'}, whatever its `chips` says"
    ),
)
_say(
    r.BadTtl,
    lambda it: (
        f"pod {it.pod} has the TTL annotation {it.ttl!r}, which is not a duration "
        f"such as '10m'; the TTL of set {it.set} applies"
    ),
)
_say(
    r.TaintsDeferred,
    lambda it: (
        f"{it.pool} gets its new taints once it is free: a NoExecute taint would "
        f"evict {words(it.user)}"
    ),
)
