"""Puts the stages' results together as a plan, with the bookkeeping that follows from them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tpu_pools.leasing.transitions import annotated_ttl
from tpu_pools.model import reasons
from tpu_pools.model.asks import Assignment, Kind
from tpu_pools.model.plan import (
    Bookkeeping,
    Disposition,
    InPlace,
    Plan,
    PoolPlan,
    SetPlan,
    Target,
    Verdict,
)
from tpu_pools.model.reasons import Reason
from tpu_pools.model.steps import Create, Step
from tpu_pools.model.stored.backoff import Cause, Notes, is_invalid
from tpu_pools.model.stored.pool_lease import PODS
from tpu_pools.model.views import DeclaredSet, FleetView, PoolView, SetView
from tpu_pools.planner.admit import Admission
from tpu_pools.planner.allocate import Allocation
from tpu_pools.planner.closing import ClosedSlices
from tpu_pools.planner.deadlines import wake_at
from tpu_pools.planner.disruption.reclaimed import stuck
from tpu_pools.planner.disruption.rolls import rolling_from
from tpu_pools.planner.grow import Growth
from tpu_pools.planner.readiness import no_nodes
from tpu_pools.planner.steps import settles_at
from tpu_pools.planner.updates import in_place
from tpu_pools.spec.pool_set import PoolSet

_KEPT = Verdict()
_SCARCITY = (Cause.STOCKOUT, Cause.QUOTA, Cause.RESERVATION)


def set_plans(
    fleet: FleetView,
    allocation: Allocation,
    verdicts: Mapping[str, Verdict],
    growth: Mapping[str, Growth],
    at_rest: Mapping[str, PoolPlan],
) -> dict[str, SetPlan]:
    def pool(view: PoolView) -> PoolPlan:
        verdict, kept_for = verdicts.get(view.name, _KEPT), None
        waiter, outcome = None, allocation.outcome_by_pool.get(view.name)
        if view.name in at_rest and verdict is _KEPT and not outcome:
            return at_rest[view.name]
        if outcome and outcome.ask.kind is Kind.PODS:
            kept_for = PODS
        elif outcome:
            waiter = waiters.get(outcome.ask.key[1:])
            # A pool that is about to be granted needs no write first.
            is_due = waiter and outcome.is_ready
            kept_for = view.lease.use.kept_for if is_due else outcome.ask.owner
        update = in_place(fleet, view, verdict.disposition)
        return PoolPlan(
            view, verdict, update, waiter, kept_for, olds.get(view), closing.is_closed(view)
        )

    def with_pools(set_view: SetView) -> SetPlan:
        slices, shared = [*map(pool, set_view.pools)], []
        for view in set_view.shared:
            verdict = verdicts.get(view.name, _KEPT)
            own = [it for it in slices if it.view.lease.parent == view.name]
            shared.append(PoolPlan(view, verdict, in_place(fleet, view, verdict.disposition, own)))
        backoffs = list(set_view.backoffs.values())
        return SetPlan(name=set_view.name, pools=slices, shared=shared, backoffs=backoffs)

    closing = ClosedSlices(fleet, allocation, verdicts)
    olds = {new: old.name for pairs in allocation.pairs.values() for old, new in pairs}
    requests = (it for set_view in fleet.declared.values() for it in set_view.asks)
    waiters = {(it.set, it.holder): it for it in requests if it.waiter}
    plans = {
        name: _skipped(fleet.declared[name], fleet.declared[name].spec, why)
        for name, why in allocation.skipped.items()
    }
    for name, gone in fleet.removed.items():
        if gone.skipped:
            plans[name] = _skipped(gone, None, reasons.UnknownSet())
        else:
            plans[name] = with_pools(gone)
    for name, target in allocation.targets.items():
        set_view = fleet.declared[name]
        plans[name] = replace(
            with_pools(set_view),
            spec=set_view.spec,
            target=target,
            pods=allocation.pods_by_set.get(name, ()),
            asks=set_view.asks,
            creates=growth[name].creates,
            deferred=growth[name].deferred,
            new_shared=growth[name].new_shared,
            obstacles=growth[name].obstacles,
            awaits_capacity=_awaited_capacity(fleet, set_view, growth[name]),
        )
    return plans


def _awaited_capacity(fleet: FleetView, set_view: DeclaredSet, growth: Growth) -> Reason | None:
    if not fleet.spec.wait_for_capacity or is_invalid(set_view.backoffs.values()):
        return None
    scarce = (it for it in set_view.backoffs.values() if it.cause in _SCARCITY)
    full = (it for it in growth.obstacles if isinstance(it, reasons.BudgetFull))
    return next(map(reasons.BackingOff, scarce), None) or next(full, None)


def assemble(
    fleet: FleetView,
    allocation: Allocation,
    sets: Mapping[str, SetPlan],
    admitted: Admission,
    at_rest: Mapping[str, PoolPlan],
) -> Plan:
    now, limits = fleet.now, fleet.spec.limits
    going = (pool.view for each in sets.values() for pool in each.having(Disposition.DELETE))
    settling = any((settles_at(view, limits) or now) > now for view in going)
    missing = {name: reasons.PoolMissing(name, it.user) for name, it in fleet.missing.items()}
    assignment, unplaced = allocation.assignment, allocation.unplaced
    refused = dict.fromkeys(why for why in allocation.pods.unplaced.values() if why.is_warning)
    notes = _notes(fleet, allocation, sets, admitted.steps)
    return Plan(
        now=now,
        fleet=fleet,
        assignment=assignment,
        at_rest=at_rest,
        sets=sets,
        budgets=fleet.budgets,
        unplaced=unplaced,
        pod_outcomes=allocation.pod_outcomes,
        missing=missing,
        outage=fleet.outage,
        warnings=[
            *_warnings(fleet, sets.values()),
            *missing.values(),
            *refused,
            *_standing_aside(assignment),
        ],
        steps=admitted.steps,
        held_back=admitted.held_back,
        bookkeeping=_bookkeeping(fleet, notes),
        wake_at=wake_at(fleet, allocation, admitted.steps),
        settling=settling or any(step.start_settling for step in admitted.steps),
    )


def _standing_aside(assignment: Assignment) -> Iterable[Reason]:
    """Warnings for asks that stand aside. Pods with the same reason get one, for the oldest."""
    found: dict[object, Reason] = {}
    for outcome in assignment.outcomes.values():
        if (why := outcome.why) and why.is_warning:
            ask = outcome.ask
            key = why if ask.kind is Kind.PODS else ask.key
            found.setdefault(key, reasons.StandsAside(ask.owner, why))
    return found.values()


def _skipped(set_view: SetView, spec: PoolSet | None, why: Reason) -> SetPlan:
    pools, shared = (
        [PoolPlan(it, _KEPT, InPlace()) for it in own] for own in (set_view.pools, set_view.shared)
    )
    unknown = Target(len(pools), spec.scaling.bounds[0] if spec else 0, len(pools), why)
    return SetPlan(
        name=set_view.name, spec=spec, target=unknown, pools=pools, shared=shared, skipped=why
    )


def _notes(
    fleet: FleetView, allocation: Allocation, sets: Mapping[str, SetPlan], steps: Sequence[Step]
) -> Notes:
    drawn = {
        step.lease.applied.budget for step in steps if isinstance(step.call, Create) and step.lease
    }
    others = {key: chips for key, chips in fleet.notes.others.items() if key in fleet.budgets}
    others |= {key: it.others for key in drawn if key and (it := fleet.budgets[key].account)}
    rolling = {
        name: rolling_from(each, sets[name].target.pools, sets[name].pools)
        for name, each in fleet.declared.items()
        if not sets[name].skipped
    }
    obstacles = {
        name: found
        for name, each in sets.items()
        if (found := [it.to_json() for it in each.obstacles if it.needs_gke])
    }
    budgets = {
        k: (it.chips, it.others, it.problem)
        for k, it in fleet.budgets.items()
        if it.others is not None
    }
    pending = {name: share.load.pending for name, share in allocation.assignment.shares.items()}
    return replace(
        fleet.notes,
        others=_nonzero(others),
        rolling=_nonzero(rolling),
        obstacles=obstacles,
        budgets=budgets,
        refusals=allocation.refusals.to_store(),
        pending=_nonzero(pending),
    )


def _nonzero(counts: Mapping[str, int]) -> dict[str, int]:
    return {key: count for key, count in counts.items() if count}


def _bookkeeping(fleet: FleetView, notes: Notes) -> Bookkeeping:
    snapshot, record = fleet.snapshot, fleet.record
    pins = {name: pin for name, pin in snapshot.pins.sets.items() if name in fleet.declared}
    remaining = {*fleet.removed, *(lease.set for lease in fleet.orphans)}
    removed = {name: spec for name, spec in record.removed.items() if name in remaining}
    return Bookkeeping(
        record=replace(record, removed=removed) if removed != record.removed else None,
        notes=notes.bounded() if notes != snapshot.notes else None,
        pins=replace(snapshot.pins, sets=pins) if pins != snapshot.pins.sets else None,
    )


def _warnings(fleet: FleetView, sets: Iterable[SetPlan]) -> Iterator[Reason]:
    yield from map(reasons.Frozen, fleet.snapshot.writer.frozen(fleet.now))
    yield from filter(None, [fleet.outage, fleet.recovering])
    yield from fleet.snapshot.damaged
    yield from fleet.quotas.exceeded()
    unusable = dict.fromkeys(why for it in fleet.declared.values() for why in it.unusable.values())
    yield from (why for why in unusable if isinstance(why, reasons.VersionWithdrawn))
    for view in (it for it in fleet.pools() if it.pods or it.lease.facts.waiting_since):
        late = no_nodes(view, fleet.now), stuck(view, fleet.spec.limits, fleet.now)
        yield from filter(None, late)
        yield from _held_without_chips(fleet, view)
        bad = (pod for pod in view.pods if pod.ttl is not None and annotated_ttl(pod) is None)
        if pod := next(bad, None):
            yield reasons.BadTtl(pod.name, pod.ttl or "", view.lease.set)
    for set_plan in sets:
        if set_plan.skipped:
            yield reasons.SetSkipped(set_plan.name, set_plan.skipped)
        yield from (pool.update.warning for pool in set_plan.everything if pool.update.warning)
        listed = (it.view.pool for it in set_plan.shared if it.view.pool)
        yield from (reasons.Unread(it.name, it.unread) for it in listed if it.unread)
        yield from filter(None, (it.verdict.obstacle for it in set_plan.pools if it.verdict.evicts))


def _held_without_chips(fleet: FleetView, view: PoolView) -> Iterator[Reason]:
    """Warn of a pool held only by pods without chips, unless one may be a JobSet's head."""
    running = [pod for pod in view.pods if pod.is_running]
    is_used = view.lease.use.hold or any(pod.takes_a_host or pod.job_set for pod in running)
    if running and not is_used:
        yield reasons.HeldWithoutChips(view.name, running[0].name, view.price(fleet.spec))
