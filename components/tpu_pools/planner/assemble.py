"""Putting the stages' results together as a plan, with the bookkeeping that follows from them."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tpu_pools.leasing.transitions import annotated_ttl
from tpu_pools.model import reasons
from tpu_pools.model.plan import (
    Bookkeeping,
    Fate,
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
from tpu_pools.model.stored.request import SliceRequest
from tpu_pools.model.views import DeclaredSet, FleetView, SetView
from tpu_pools.planner.admit import Admission
from tpu_pools.planner.demand import FleetDemand
from tpu_pools.planner.disruption.outdated import rolling_from
from tpu_pools.planner.grow import Growth
from tpu_pools.planner.readiness import down_at, late_at, no_nodes, overdue_at
from tpu_pools.planner.steps import settles_at
from tpu_pools.planner.updates import in_place
from tpu_pools.spec.pool_set import PoolSet

_KEPT = Verdict()
_SCARCITY = (Cause.STOCKOUT, Cause.QUOTA, Cause.RESERVATION)


def set_plans(
    fleet: FleetView,
    wanted: FleetDemand,
    verdicts: Mapping[str, Verdict],
    growth: Mapping[str, Growth],
) -> dict[str, SetPlan]:
    def pools(
        each: SetView, waiters: Mapping[str, SliceRequest], awaited: Container[str] = ()
    ) -> list[PoolPlan]:
        judged = ((view, verdicts.get(view.name, _KEPT)) for view in each.pools)
        return [
            PoolPlan(
                view,
                verdict,
                in_place(fleet, view, verdict.fate),
                waiters.get(view.name),
                view.name in awaited,
            )
            for view, verdict in judged
        ]

    plans = {
        name: _left_alone(fleet.declared[name], fleet.declared[name].spec, why)
        for name, why in wanted.left_alone.items()
    }
    for name, gone in fleet.removed.items():
        if gone.left_alone:
            plans[name] = _left_alone(gone, None, reasons.UnknownSet())
        else:
            backoffs = [*gone.backoffs.values()]
            plans[name] = SetPlan(name=name, pools=pools(gone, {}), backoffs=backoffs)
    for name, each in wanted.sets.items():
        plans[name] = SetPlan(
            name=name,
            spec=each.set.spec,
            target=each.target,
            pools=pools(each.set, each.promises.waiters, each.pending.pools),
            pods=each.pending.pods,
            requests=each.set.requests,
            over_cap=[it for it in fleet.quotas.line.over_cap if it.set == name],
            stalled=each.promises.stalled,
            creates=growth[name].creates,
            deferred=growth[name].deferred,
            backoffs=[*each.set.backoffs.values()],
            obstacles=growth[name].obstacles,
            awaits_capacity=_awaited_capacity(fleet, each.set, growth[name]),
        )
    return plans


def _awaited_capacity(fleet: FleetView, each: DeclaredSet, growth: Growth) -> Reason | None:
    if not fleet.spec.wait_for_capacity or is_invalid(each.backoffs.values()):
        return None
    scarce = (it for it in each.backoffs.values() if it.cause in _SCARCITY)
    full = (it for it in growth.obstacles if isinstance(it, reasons.BudgetFull))
    return next(map(reasons.BackingOff, scarce), None) or next(full, None)


def assemble(
    fleet: FleetView,
    wanted: FleetDemand,
    sets: Mapping[str, SetPlan],
    admitted: Admission,
) -> Plan:
    now, limits = fleet.now, fleet.spec.limits
    going = (pool.view for each in sets.values() for pool in each.having(Fate.DELETE))
    settling = any((settles_at(view, limits) or now) > now for view in going)
    missing = {name: reasons.PoolMissing(name, it.user) for name, it in fleet.missing.items()}
    refused = (why for why in wanted.routes.unplaced.values() if isinstance(why, reasons.Refused))
    notes = replace(_notes(fleet, sets, admitted.steps), refusals=wanted.routes.refusals)
    notes = replace(notes, pending=_nonzero({n: it.slices for n, it in wanted.routes.sets.items()}))
    deadlines = (*_deadlines(fleet), *wanted.routes.deadlines)
    return Plan(
        now=now,
        sets=sets,
        budgets=fleet.budgets,
        unplaced=wanted.routes.unplaced,
        missing=missing,
        outage=fleet.outage,
        quotas=fleet.quotas if fleet.spec.teams else None,
        warnings=[*_warnings(fleet, sets.values()), *missing.values(), *dict.fromkeys(refused)],
        steps=admitted.steps,
        held_back=admitted.held_back,
        bookkeeping=_bookkeeping(fleet, notes),
        wake_at=min((at for at in deadlines if at and at > now), default=None),
        settling=settling or any(step.start_settling for step in admitted.steps),
    )


def _left_alone(each: SetView, spec: PoolSet | None, why: Reason) -> SetPlan:
    pools = [PoolPlan(view, _KEPT, InPlace()) for view in each.pools]
    unknown = Target(len(pools), spec.scaling.bounds[0] if spec else 0, len(pools), why)
    return SetPlan(name=each.name, spec=spec, target=unknown, pools=pools, left_alone=why)


def _notes(fleet: FleetView, sets: Mapping[str, SetPlan], steps: Sequence[Step]) -> Notes:
    drawn = {
        step.lease.applied.budget for step in steps if isinstance(step.call, Create) and step.lease
    }
    others = {key: chips for key, chips in fleet.notes.others.items() if key in fleet.budgets}
    others |= {key: fleet.budgets[key].others or 0 for key in drawn if key}
    rolling = {
        name: rolling_from(each, sets[name].target.pools, sets[name].pools)
        for name, each in fleet.declared.items()
        if not sets[name].left_alone
    }
    obstacles = {
        name: limits
        for name, each in sets.items()
        if any(request.waiter for request in each.requests)
        if (limits := [it.to_json() for it in each.obstacles if isinstance(it, reasons.Limit)])
    }
    return replace(
        fleet.notes, others=_nonzero(others), rolling=_nonzero(rolling), obstacles=obstacles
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
    for view in fleet.pools():
        yield from filter(None, [no_nodes(view, fleet.now)])
        bad = (pod for pod in view.pods if pod.ttl is not None and annotated_ttl(pod) is None)
        if pod := next(bad, None):
            yield reasons.BadTtl(pod.name, pod.ttl or "", view.lease.set)
    for each in sets:
        if each.left_alone:
            yield reasons.LeftAlone(each.name, each.left_alone)
        yield from (pool.update.warning for pool in each.pools if pool.update.warning)
        yield from filter(None, (it.verdict.obstacle for it in each.pools if it.verdict.evicts))


def _deadlines(fleet: FleetView) -> Iterator[float | None]:
    snapshot = fleet.snapshot
    for view in fleet.pools():
        lease = view.lease
        yield from (lease.use.cooling_until, late_at(view))
        yield lease.use.hold.reprieve if lease.use.hold else None
        yield settles_at(view, fleet.spec.limits)
        if lease.phase.notice:
            yield lease.phase.notice.deadline
        if lease.facts.unready_since is not None:
            yield down_at(fleet.spec, view)
            yield overdue_at(fleet.spec, view, fleet.notes.calm_since)
    for each in fleet.declared.values():
        yield each.spec.scaling.next_change(fleet.now)
        if terms := each.spec.preemption:
            holds = (view.lease.use.hold for view in each.pools)
            yield from (hold.since + terms.min_runtime for hold in holds if hold)
    yield fleet.recovering.until if fleet.recovering else None
    yield from (request.expires for request in snapshot.requests if request.is_open)
    yield from (backoff.retry_at for backoff in fleet.notes.failures)
    yield from (bound.until for pin in snapshot.pins.sets.values() for bound in pin.bounds)
    yield from (freeze.until for freeze in snapshot.writer.freezes)
    yield from (call.until for call in snapshot.writer.unanswered)
