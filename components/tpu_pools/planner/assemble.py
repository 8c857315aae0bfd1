"""Putting the stages' results together as a plan, with the bookkeeping that follows from them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from tpu_pools.model.reasons import Reason, Wording
from tpu_pools.model.steps import Create, Step
from tpu_pools.model.stored.backoff import Notes
from tpu_pools.model.stored.request import SliceRequest
from tpu_pools.model.views import DeclaredSet, FleetView, SetView
from tpu_pools.planner.admit import Admission
from tpu_pools.planner.demand import FleetDemand
from tpu_pools.planner.disruption.outdated import rolling_from
from tpu_pools.planner.grow import Growth
from tpu_pools.planner.steps import settles_at
from tpu_pools.planner.updates import in_place

_KEPT = Verdict()


def set_plans(
    fleet: FleetView,
    wanted: FleetDemand,
    verdicts: Mapping[str, Verdict],
    growth: Mapping[str, Growth],
) -> dict[str, SetPlan]:
    def pools(each: SetView, waiters: Mapping[str, SliceRequest]) -> list[PoolPlan]:
        judged = ((view, verdicts.get(view.name, _KEPT)) for view in each.pools)
        return [
            PoolPlan(view, verdict, in_place(fleet, view, verdict.fate), waiters.get(view.name))
            for view, verdict in judged
        ]

    plans = {
        name: _left_alone(fleet.declared[name], why) for name, why in wanted.left_alone.items()
    }
    for name, gone in fleet.removed.items():
        plans[name] = SetPlan(name=name, pools=pools(gone, {}), backoffs=[*gone.backoffs.values()])
    for name, each in wanted.sets.items():
        plans[name] = SetPlan(
            name=name,
            spec=each.set.spec,
            target=each.target,
            pools=pools(each.set, each.promises.waiters),
            requests=each.set.requests,
            stalled=each.promises.stalled,
            creates=growth[name].creates,
            deferred=growth[name].deferred,
            backoffs=[*each.set.backoffs.values()],
            obstacles=growth[name].obstacles,
        )
    return plans


def assemble(
    fleet: FleetView,
    wanted: FleetDemand,
    sets: Mapping[str, SetPlan],
    admitted: Admission,
    words: Wording,
) -> Plan:
    now, limits = fleet.now, fleet.spec.limits
    going = (pool.view for each in sets.values() for pool in each.having(Fate.DELETE))
    settling = any((settles_at(view, limits) or now) > now for view in going)
    return Plan(
        now=now,
        sets=sets,
        budgets=fleet.budgets,
        unplaced=wanted.unplaced,
        warnings=list(_warnings(fleet, sets.values())),
        steps=admitted.steps,
        held_back=admitted.held_back,
        bookkeeping=_bookkeeping(fleet, _notes(fleet, sets, admitted.steps), words),
        wake_at=min((at for at in _deadlines(fleet) if at and at > now), default=None),
        settling=settling or any(step.start_settling for step in admitted.steps),
    )


def _left_alone(each: DeclaredSet, why: Reason) -> SetPlan:
    pools = [PoolPlan(view, _KEPT, InPlace()) for view in each.pools]
    unknown = Target(len(pools), each.spec.scaling.bounds[0], len(pools), why)
    return SetPlan(name=each.name, spec=each.spec, target=unknown, pools=pools, left_alone=why)


def _notes(fleet: FleetView, sets: Mapping[str, SetPlan], steps: Sequence[Step]) -> Notes:
    drawn = {step.lease.budget for step in steps if isinstance(step.call, Create) and step.lease}
    others = {key: chips for key, chips in fleet.notes.others.items() if key in fleet.budgets}
    others |= {key: fleet.budgets[key].others or 0 for key in drawn if key}
    rolling = {
        name: rolling_from(each, sets[name].target.pools, sets[name].pools)
        for name, each in fleet.declared.items()
        if not sets[name].left_alone
    }
    return replace(fleet.notes, others=_nonzero(others), rolling=_nonzero(rolling))


def _nonzero(counts: Mapping[str, int]) -> dict[str, int]:
    return {key: count for key, count in counts.items() if count}


def _bookkeeping(fleet: FleetView, notes: Notes, words: Wording) -> Bookkeeping:
    snapshot, record = fleet.snapshot, fleet.record
    pins = {name: pin for name, pin in snapshot.pins.sets.items() if name in fleet.declared}
    remaining = {*fleet.removed, *(lease.set for lease in fleet.orphans)}
    removed = {name: spec for name, spec in record.removed.items() if name in remaining}
    return Bookkeeping(
        record=replace(record, removed=removed) if removed != record.removed else None,
        notes=notes if notes != snapshot.notes else None,
        pins=replace(snapshot.pins, sets=pins) if pins != snapshot.pins.sets else None,
        cancelled=[
            replace(request, cancelled=words(reasons.SetGone(request.set)))
            for request in snapshot.requests
            if request.is_live(fleet.now) and request.set not in fleet.declared
        ],
        expired=[request for request in snapshot.requests if fleet.now >= request.expires],
    )


def _warnings(fleet: FleetView, sets: Iterable[SetPlan]) -> Iterator[Reason]:
    for view in fleet.pools():
        bad = (pod for pod in view.pods if pod.ttl is not None and annotated_ttl(pod) is None)
        if pod := next(bad, None):
            yield reasons.BadTtl(pod.name, pod.ttl or "", view.lease.set)
    for each in sets:
        if each.left_alone:
            yield reasons.LeftAlone(each.name, each.left_alone)
        yield from (pool.update.warning for pool in each.pools if pool.update.warning)


def _deadlines(fleet: FleetView) -> Iterator[float | None]:
    snapshot = fleet.snapshot
    for view in fleet.pools():
        lease, spec = view.lease, fleet.spec.sets.get(view.lease.set)
        yield from (lease.cooling_until, lease.grace_until, settles_at(view, fleet.spec.limits))
        if lease.holder:
            yield lease.expires
        if spec and lease.unready_since is not None:
            yield lease.unready_since + spec.replace_unready_after
    yield from (request.expires for request in snapshot.requests)
    yield from (backoff.retry_at for backoff in fleet.notes.failures)
    yield from (until for pin in snapshot.pins.sets.values() for _, until in pin.floors)
    yield from (call.until for call in snapshot.writer.unanswered)
