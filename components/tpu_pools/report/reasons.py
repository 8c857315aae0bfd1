"""The message for each reason.

Most are templates over the reason's fields, as for `str.format`. A field that is itself a reason
is worded in turn, and `_FORMATS` adds format specs. A message that branches is a function.
"""

import string
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

from tpu_pools.model import reasons as r
from tpu_pools.model.reasons import Reason
from tpu_pools.model.stored.backoff import Cause
from tpu_pools.spec.durations import format_duration
from tpu_pools.spec.names import PLACEMENT_POLICY_LABEL, TOPOLOGY_LABEL
from tpu_pools.spec.values import clipped, counted


def words(reason: Reason) -> str:
    """The reason as a phrase for people. No code should parse it."""
    text = _WORDS[type(reason)]
    return _Formatter().vformat(text, (), vars(reason)) if isinstance(text, str) else text(reason)


class _Formatter(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec.startswith("#"):  # "{max:#slice}" gives "1 slice" or "2 slices".
            return counted(value, format_spec[1:])
        if format_spec in _FORMATS:
            return _FORMATS[format_spec](value)
        return words(value) if isinstance(value, Reason) else format(value, format_spec)


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


_FORMATS: Mapping[str, Callable[[Any], str]] = {
    "time": _time,
    "duration": format_duration,
    "list": lambda names: clipped(", ".join(names), 200),
}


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


def _short_of_hosts(it: r.ShortOfHosts) -> str:
    lasting = "" if it.over is None else f" for over {format_duration(it.over)}"
    why = ", under GKE's maintenance" if it.maintenance else ""
    lead = f"{Cause.SPOT_PREEMPTED}: " if it.preempted and it.over is None else ""
    return f"{lead}{it.ready} of {it.hosts} hosts Ready{lasting}{why}"


def _frozen(it: r.Frozen) -> str:
    freeze = it.freeze
    what = f"set {freeze.set}" if freeze.set else "the fleet"
    only = f" for {freeze.only}" if freeze.only else ""
    until = "" if freeze.until is None else f" until {_time(freeze.until)}"
    return f"{what} is frozen{only}{until}, by {freeze.by}: {freeze.reason}"


def _refused(it: r.PodsRefused) -> str:
    more = f" (and {it.pods - 1:,} like it)" if it.pods > 1 else ""
    return (
        f"pod {it.pod}{more} stayed Unschedulable beside an idle pool of set {it.refusal.set}, so "
        f"none is bought for it until {_time(it.until)}. The scheduler: {it.refusal.message}"
    )


def _pool_counts(it: r.PoolCounts) -> str:
    states = ", ".join(f"{count} {state}" for state, count in it.pools)
    total = counted(sum(count for _, count in it.pools))
    return f"the set has {total} ({states})" if states else f"the set has {total}"


def _hold_ended(it: r.HoldEnded) -> str:
    if it.claimant:
        return f"it was reclaimed for {it.claimant}"
    if it.deleting:
        return f"the pool is being deleted: {it.deleting}"
    return f"it is now held by {it.holder}" if it.holder else "the lease expired or was released"


def _delete_failed(it: r.DeleteFailed) -> str:
    verb = "refused" if it.backoff.cause == Cause.UNDELETABLE else "could not finish"
    return f"GKE {verb} the delete: {it.backoff.message}"


def _unselected(it: r.Unselected) -> str:
    text = f"it selects on {it.key}, which is {it.value or 'not set'} there"
    fix = "; name that as the set's workloadPolicy" if it.key == PLACEMENT_POLICY_LABEL else ""
    return f"{text}, and not {clipped(' or '.join(it.wanted), 200)}{fix}" if it.wanted else text


_WORDS: Mapping[type[Reason], str | Callable[[Any], str]] = {
    # Why a set has its target.
    r.Scaled: _scaled,
    r.Undeclared: "the set is removed",
    r.PolicyMissing: "its scaling policy {policy!r} is not installed here",
    r.PolicyRaised: "its scaling policy {policy!r} raised {error}",
    r.Targeted: "the target is {pools} ({basis})",
    r.MovingToPreferred: "it takes the place of {pool}",
    r.Repeated: "the last try went unanswered",
    # Why a pool is to be deleted.
    r.Surplus: "the target is {target} ({basis})",
    r.DemandDropped: "the target is {target} ({basis})",
    r.Unfit: "the jobs that wait cannot run on it",
    r.MakesWay: "a waiting job cannot run on it, and needs its room",
    r.CreateLapsed: "{limit}",
    r.Failed: "{message}",
    r.ReplaceOrdered: lambda it: (
        "an operator " + ("forced its replacement" if it.forced else "asked for it to be replaced")
    ),
    r.Deleting: lambda it: it.why or "it is being deleted",
    r.CreateUnanswered: "its create went unanswered",
    r.Unready: "unready: {short}",
    r.OverBudget: "its chips are over the budget of {reservation}, or owed to another set",
    r.Reclaimed: "reclaimed for {claimant}, due at {deadline:time}",
    r.Superseded: "{by} takes its place",
    r.Outdated: lambda it: "; ".join(map(words, it.changes)),
    r.Removed: lambda it: "the fleet is being destroyed" if it.closing else "its set is removed",
    r.Abandoned: "its deletionPolicy is abandon",
    r.Emptied: "it has no slice left",
    r.Evicting: "{reason}; forced, evicting {user}",
    # What is wrong with a pool.
    r.NeverJoined: "VM {vm} runs, and has not joined the cluster; check the nodes' service account "
    "and the firewall",
    r.SettingChanged: lambda it: it.difference or "its settings have changed",
    r.CapacityChanged: lambda it: f"capacity {it.old or 'or zone'} → {it.new}",
    r.ShortOfHosts: _short_of_hosts,
    r.NoNodes: "{pool} has had no nodes for over {max_wait:duration} (maxWait)",
    r.ShortLived: "two pools in a row were preempted within {within:duration} of starting",
    r.Draining: "{why}",
    r.Drained: "an operator drained it",
    r.DeletedByHand: "it is being deleted outside tpu-pools",
    r.ForeignPod: "pod {pod} is on it, and is not the holder's",
    # Why a holder no longer has a pool.
    r.PoolGone: "the pool is gone",
    r.HoldEnded: _hold_ended,
    # Who or what keeps a pool. Each completes "held by".
    r.Leased: "{holder}",
    r.PodRunning: "pod {pod}",
    r.FoundWithoutLease: "a holder unknown (it was found without a lease)",
    r.UnreadableLease: "a lease that this release cannot read ({state})",
    r.CoolingDown: lambda it: "the TTL of a new pool" if it.new else "its last job's TTL",
    # Why a pool's delete waits.
    r.Frozen: _frozen,
    r.Outage: "outage: {unready} of {running} running pools are unready together, so none is "
    "replaced",
    r.Recovering: "the fleet's objects were restored or lost, so nothing is deleted or newly "
    "granted until {until:time}",
    r.TaintRefused: "its nodes' taints cannot be changed: {backoff.message}",
    r.RollingOff: "maxUnavailable is 0",
    r.NoReplacement: "waits until a replacement can be created",
    r.NoRoomForSuccessor: "waits for room for the pool that is to take its place",
    r.Dip: "demand has only just fallen, and its job may be restarting",
    r.MaxUnavailable: "waits its turn",
    r.DeleteFailed: _delete_failed,
    r.UpdateFailed: "{backoff.message}",
    r.EvictionRefused: "{pool} is wanted back, but {backoff.message}",
    r.PodLanded: "held by pod {pod}, which landed after the last check",
    # Why a set, a pod or a waiter does not get its pools yet.
    r.BackingOff: "{backoff.cause} on {backoff.entry}: {backoff.message}",
    r.SetFull: "the set is at its maximum of {max:#pool}, counting retained ones",
    r.EntryFull: "{entry} is at its maximum of {max:#pool}, counting retained ones",
    r.EntryLimited: "{entry} is limited to {max:#pool}",
    r.BudgetFull: "{reservation} has a budget of {chips} chips, and the fleet uses {used}",
    r.ReservationUnusable: "{problem}",
    r.VersionWithdrawn: "set {set} can make no pool: {problem}",
    r.NameTaken: "{pool} exists without the fleet's labels",
    r.AwaitingDeletes: "{creates} more wait for deletes to make room",
    r.RateLimited: "waiting for limits.writesPerMinute, {writes_per_minute}, to allow it",
    r.OperationsFull: "waiting for limits.operations, {operations}, to allow it",
    r.CallsFull: "waiting, since one round changes at most {slices:,} slices",
    r.AwaitingPool: "waiting for its pool, {pool}",
    r.HasSlices: "it is shared by {slices:#slice}; ask about one of them",
    r.Unread: "{pool} is left alone for now: {error}",
    r.NoSetFits: "it asks for {chips:#chip}, and fits no set",
    r.OtherChips: "it asks for {asked} chips, and a host has {host}",
    r.Unselected: _unselected,
    r.TaintNotTolerated: "it does not tolerate the taint {key}",
    r.AimedAtPools: "it can only run on {pools:list}",
    r.AimedAtLease: lambda it: (
        f"it can only run on the slices of holder {it.holder}, which has "
        + ("no free host that fits it" if it.is_held else "none")
    ),
    r.Fenced: "{pool} is leased, and it does not tolerate {key}={value}",
    r.PodsRefused: _refused,
    r.ZoneSplit: "it needs {slices} slices in one zone, and the best zone has {best}",
    r.Pinned: lambda it: (
        f"the set is pinned at {it.ceiling} or fewer"
        + (f" by {', '.join(it.owners)}" if it.owners else "")
    ),
    r.NoAutoscaler: "no autoscaler is alive, and a set grows only while something runs rounds",
    r.NotAnswered: "no round has seen the ask yet",
    r.FenceRefused: "the nodes of {pool} cannot be fenced: {message}",
    r.BehindInLine: lambda it: (
        f"it is number {it.place} in line, behind {', '.join(it.ahead)}"
        + (" and others" if it.place - 1 > len(it.ahead) else "")
    ),
    r.OverCap: "team {team} would pass its max of {max} {generation} chips",
    r.Reclaiming: "{pools:#pool} will be reclaimed for it by {deadline:time}",
    r.TooLarge: "it needs {slices:#slice}, and the set's maximum is {max}",
    r.Borrowing: "team {team} is guaranteed {guaranteed} {generation} chips, so it borrows, and "
    "jobs within their guarantees go first",
    r.NoVictims: "preemption cannot serve it: too few jobs rank behind it and are past minRuntime",
    r.BoughtWhole: "nothing is bought for it until all {slices} slices can be had",
    r.OutOfPatience: "it does not fit beside jobs that it has waited on for {patience:duration} "
    "(limits.patience), so others may pass it until those end",
    r.PoolsClosed: "{pools:#idle pool} cannot be had: {why}",
    r.PoolsFree: "enough pools are free for it",
    r.PoolCounts: _pool_counts,
    r.Unreachable: "{message}",
    r.Unscheduled: lambda it: (
        f"a ready pool seems to fit it. The scheduler: {it.scheduler or 'no word yet'}"
    ),
    # Why a ProvisioningRequest is not served.
    r.NeverFits: lambda it: " ".join(
        ["It fits no set.", *(f"{name}: {words(why)}." for name, why in it.sets)]
    ),
    r.NotForRequests: "it is {what}, and such pools serve no request",
    r.FenceNotTolerated: "its pods could not run on its own slices; give them, or their "
    "ResourceFlavor, a toleration of {key} with the operator Exists",
    r.ShapeUnclear: lambda it: (
        f"its pods fit {' and '.join(it.shapes)}; select one with {TOPOLOGY_LABEL}"
    ),
    r.MixedShapes: "no one set fits all its pods; submit each shape as a job of its own",
    r.BadRequest: "{problem}",
    r.NoTemplate: "there is no PodTemplate {name}",
    r.WorkloadEnded: "its Workload has finished, been evicted or gone",
    r.KueueSays: lambda it: f"Kueue, of Workload {it.workload}: {it.message or 'no word yet'}",
    r.RequestSays: "its ProvisioningRequest says: {message}",
    r.RequestFailed: "its ProvisioningRequest has failed: {message}",
    # What else `why` says.
    r.Gated: "it has a scheduling gate, so it is no demand yet",
    r.NoTpus: "it is no TPU workload: it asks for no TPUs and selects no slice, or is a daemon",
    r.PodEnded: "it has finished, or is being deleted",
    r.Placed: lambda it: f"it is on {it.pool or 'a node outside the fleet'}",
    r.Holding: "it holds {pools:list}",
    r.Granted: "it could have {slices} of the {max:#slice} asked for",
    r.Idle: "it is idle, and stays since {basis}",
    # What a batch still waits for.
    r.NotAccepted: "not yet accepted by GKE",
    r.BeingCreated: "still being created",
    r.BeingUpdated: "still being updated",
    r.BeingDeleted: "still being deleted",
    r.AwaitingRenewal: "held for one lease duration, in case it has a living holder",
    r.HoldingUpRoll: "not Ready yet, and outdated pools wait for it",
    # Why a wait is ended.
    r.SetGone: "set {set} was removed from the fleet",
    r.WaitEnded: "{by} ended the wait",
    r.PromiseWithdrawn: "pool {pool}, which was being created for it, is wanted back: {reason}",
    # Warnings.
    r.SetSkipped: "set {set} is left alone: {reason}",
    r.UnknownSet: "the fleet's record does not know it; `pulumi up` takes its pools back, or "
    "deletes them if the config lacks it too",
    r.PoolMissing: "GKE has no pool {pool}, but its nodes are there and it is held by {user}; its "
    "lease and its name are kept until they go",
    r.TeamOverCap: "team {team} has {used} {generation} chips, and its max is {max}",
    r.StandsAside: "{owner} cannot be served: {why}",
    r.VictimStuck: "{pool} is reclaimed, but pod {pod} has not gone, so another victim is sought",
    r.HeldWithoutChips: lambda it: (
        f"pod {it.pod} asks for no chips, and alone holds {it.pool}"
        + (f", at ${it.price_per_hour:,.2f} an hour" if it.price_per_hour else "")
        + "; delete it, and narrow its tolerations"
    ),
    r.Damaged: "{message}",
    r.ReservationShort: lambda it: (
        f"the new pools need {it.needed} chips of {it.reservation}, and "
        f"{it.problem or f'Compute has {it.free} free'}, whatever its `chips` says"
    ),
    r.BadTtl: "pod {pod} has the TTL annotation {ttl!r}, which is not a duration such as '10m'; "
    "the TTL of set {set} applies",
    r.TaintsDeferred: "{pool} gets its new taints once it is free: a NoExecute taint would evict "
    "{user}",
}
