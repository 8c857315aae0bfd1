"""Pools as the allocator's slices. This is the one place that says a slice is a pool."""

from collections.abc import Iterator, Sequence

from tpu_pools.leasing.transitions import holders_pods
from tpu_pools.model.stored.backoff import delete_entry, taint_entry
from tpu_pools.model.stored.freeze import Write
from tpu_pools.model.stored.pool_lease import Cooling
from tpu_pools.model.supply import Bucket, Occupant, Slice, When
from tpu_pools.model.views import DeclaredSet, FleetView, PoolView, RemovedSet
from tpu_pools.planner.disruption.failed import fault
from tpu_pools.planner.disruption.reclaimed import stuck_at
from tpu_pools.planner.disruption.surge import Pair
from tpu_pools.planner.pending.fit import variant_of
from tpu_pools.spec.names import is_relayed
from tpu_pools.spec.sharing import Preemption

_DIP = 3
"""How long demand must stay low before a pool is returned, in multiples of `limits.settle`."""


def of_declared(
    fleet: FleetView, set_view: DeclaredSet, pairs: Sequence[Pair], most: int, *, may_preempt: bool
) -> Iterator[Slice]:
    """A declared set's slices. A job-bound set owns only the indices below `most`."""
    terms, is_frozen = set_view.spec.preemption, fleet.frozen(set_view.name, Write.DELETES)
    may_preempt = may_preempt and not (is_frozen or fleet.in_outage)
    extras, superseded = {it.extra for it in pairs}, {it.old for it in pairs if it.new.ready}
    places = {offer.key: place for place, offer in enumerate(set_view.offers)}

    def of(view: PoolView) -> Slice | None:
        use, is_sound, deletable = (
            view.lease.use,
            fault(set_view, view) is None,
            _deletable(set_view, view),
        )
        if not (is_sound or is_frozen or _stays(view, deletable)):
            return None
        beyond = set_view.spec.job is not None and not (
            view.index is not None and view.index < most
        )
        usable = When.SOON if beyond or view in superseded or not is_sound else When.NOW
        is_extra = beyond or view in extras or view.hung
        occupant = _occupant(fleet, set_view, view, may_preempt=may_preempt)
        last_needed = fleet.now if use.kept_for else max(use.ended, use.kept_until)
        return Slice(
            view.name,
            _bucket(view, max(usable, _usable(fleet, view)), deletable, is_extra=is_extra),
            occupant,
            ready=view.ready if occupant else view.is_available,
            ready_at=view.lease.facts.ready_at,
            index=view.index,
            keep_rank=_keep_rank(view, places.get(view.lease.facts.entry, len(places))),
            is_sound=is_sound,
            is_cooling=use.cooling is not None,
            needed_until=0.0 if view.returning else last_needed + _DIP * fleet.spec.limits.settle,
        )

    # The view of a pool at rest lasts from plan to plan. So does its slice, if nothing else counts.
    is_timed = terms and (terms.min_runtime or not may_preempt)
    is_disturbed = is_frozen or fleet.in_outage or pairs or set_view.backoffs
    is_cached = not (is_timed or is_disturbed or set_view.spec.job)
    for view in set_view.pools:
        if is_cached and not view.slices:
            view.slices.extend(filter(None, [of(view)]))
        yield from view.slices if is_cached else filter(None, [of(view)])


def of_removed(fleet: FleetView, set_view: RemovedSet) -> Iterator[Slice]:
    """A removed set's slices that stay for now. They take up room, and serve nobody."""
    stays = set_view.skipped or set_view.is_abandoned or fleet.frozen(set_view.name, Write.DELETES)
    for view in set_view.pools:
        deletable = When.NEVER if stays else _deletable(set_view, view)
        if _stays(view, deletable):
            bucket, occupant = _bucket(view, When.NEVER, deletable), _occupant(fleet, None, view)
            yield Slice(view.name, bucket, occupant, is_cooling=True)


def _stays(view: PoolView, deletable: When) -> bool:
    """Whether a pool that is of no more use goes on taking up room for now."""
    return bool(deletable) or view.in_use or view.lease.use.cooling == Cooling.RELEASED


def _bucket(view: PoolView, usable: When, deletable: When, *, is_extra: bool = False) -> Bucket:
    lease = view.lease
    wanted_back = view.returning or lease.phase.draining is not None
    where = lease.set, lease.facts.entry, variant_of(view), lease.facts.zone, view.budget
    return Bucket(*where, view.chips, usable, deletable, wanted_back, is_extra)


def _usable(fleet: FleetView, view: PoolView) -> When:
    """When the next job could have the pool, apart from its occupant."""
    lease = view.lease
    if view.cordoned or view.adopting or view.deleting or lease.is_unreadable:
        return When.NEVER
    # An outdated pool serves until its turn comes, unless a job or a TTL has had it drained.
    drains = view.outdated and (lease.phase.draining or lease.is_held)
    is_down = view.down and not fleet.in_outage  # A new pool would then be no readier.
    return When.SOON if is_down or drains or lease.has_unknown_holder else When.NOW


def _deletable(set_view: DeclaredSet | RemovedSet, view: PoolView) -> When:
    lease = view.lease
    is_refused = set_view.backoffs and any(
        entry in set_view.backoffs for entry in (delete_entry(view.name), taint_entry(view.name))
    )
    has_pod = view.deleting and not lease.orders.forced and any(it.is_running for it in view.pods)
    is_stuck = (is_refused or has_pod) and not view.stopping
    if view.hung or view.adopting or lease.is_unreadable or is_stuck:
        return When.NEVER
    in_use = lease.use.cooling == Cooling.JOB or lease.has_unknown_holder
    return When.SOON if in_use and not view.deleting else When.NOW


def _occupant(
    fleet: FleetView, set_view: DeclaredSet | None, view: PoolView, *, may_preempt: bool = False
) -> Occupant | None:
    lease, now = view.lease, fleet.now
    hold, notice = lease.use.hold, lease.phase.notice
    if not (lease.holder or lease.use.pod) or view.deleting:
        return None
    team = fleet.spec.team_named(fleet.quotas.team_on(lease) or "")
    terms = set_view.spec.preemption if set_view and may_preempt and not view.adopting else None
    if hold and hold.holder:
        is_aged = _is_aged(terms, hold.since, now)
        is_aged &= not is_relayed(hold.holder)  # Kueue decides which of its jobs yield.
        about = hold.holder, team, hold.priority, hold.since, lease.use.pod is not None
        return Occupant(*about, is_aged, notice is not None)

    pods = [pod for pod in view.pods if pod.is_running]
    since = min((pod.started for pod in pods), default=now)
    if notice and pods and pods == holders_pods(lease, pods):
        in_time = terms is not None and now < stuck_at(view, fleet.spec.limits)
        return Occupant(None, team, 0, since, True, in_time, True, is_leaving=True)
    # Plain pods are never victims. A job-bound set's own JobSet is the job that it is there for.
    job = (
        set_view and set_view.spec.job and f"{set_view.spec.job.namespace}/{set_view.spec.job.name}"
    )
    is_preemptible = bool(job) and _is_aged(terms, since, now)
    is_preemptible = is_preemptible and not hold and all(pod.job_set == job for pod in pods)
    return Occupant(None, team, 0, since, True, is_preemptible, notice is not None)


def _is_aged(terms: Preemption | None, since: float, now: float) -> bool:
    """Whether a job is past `minRuntime`. With none it is, even if `since` is ahead of `now`."""
    return terms is not None and (not terms.min_runtime or now >= since + terms.min_runtime)


def _keep_rank(view: PoolView, place_in_capacity: int) -> tuple[int, ...]:
    """A sort key. At the first line where two pools differ, the false or lower one is kept."""
    lease = view.lease
    return (
        view.adopting,  # It can stand in for a new pool, but displaces none of ours.
        not lease.is_held,
        not lease.in_use,
        view.returning,  # A choice once made stands, so that rounds do not undo each other.
        lease.use.cooling != Cooling.RELEASED,
        view.cordoned,
        lease.phase.draining is not None,
        not view.status,
        view.creating,
        not view.ready,
        bool(view.outdated),
        lease.use.cooling is None,
        place_in_capacity,
        -1 if view.index is None else view.index,
    )
