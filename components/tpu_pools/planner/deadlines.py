"""Every time at which a plan would change with nothing else changing."""

from collections.abc import Iterator, Sequence

from tpu_pools.model.steps import Step
from tpu_pools.model.views import FleetView
from tpu_pools.planner.allocate import Allocation
from tpu_pools.planner.disruption.reclaimed import stuck_at
from tpu_pools.planner.readiness import down_at, late_at, overdue_at
from tpu_pools.planner.steps import settles_at


def wake_at(fleet: FleetView, allocation: Allocation, steps: Sequence[Step]) -> float | None:
    times = (*_of_pools(fleet), *_of_steps(fleet, steps), *_others(fleet, allocation))
    return min((at for at in times if at and fleet.now < at < float("inf")), default=None)


def _of_pools(fleet: FleetView) -> Iterator[float | None]:
    limits, now = fleet.spec.limits, fleet.now
    gone = (view for set_view in fleet.removed.values() for view in set_view.pools)
    changed = (view for set_view in fleet.declared.values() for view in set_view.changed)
    for view in (*changed, *gone, *fleet.shared()):
        use, phase = view.lease.use, view.lease.phase
        yield use.hold.reprieve if use.hold else use.cooling_until
        if not view.ready or view.lease.facts.dormant:
            yield late_at(view)
            yield down_at(fleet.spec, view)
            yield overdue_at(fleet.spec, view, fleet.notes.calm_since)
        if view.returning:
            yield settles_at(view, limits)
        if phase.notice:
            yield from (phase.notice.deadline, stuck_at(view, limits))
    for set_view in fleet.declared.values():
        if after := set_view.spec.drain_after:
            outdated = (view.lease.phase for view in set_view.changed if view.outdated)
            yield from ((phase.outdated_since or now) + after for phase in outdated)
        if (terms := set_view.spec.preemption) and terms.min_runtime:
            for view in set_view.pools:
                hold, pods = view.lease.use.hold, (it.started for it in view.pods if it.is_running)
                # One that is about to be granted starts to age now.
                yield (hold.since if hold else min(pods, default=now)) + terms.min_runtime


def _of_steps(fleet: FleetView, steps: Sequence[Step]) -> Iterator[float | None]:
    """The deadlines that this round's own writes set."""
    limits, now = fleet.spec.limits, fleet.now
    for step in steps:
        if step.start_settling:
            yield now + (limits.settle or limits.poll)
        if step.lease and step.lease.phase.notice:
            yield step.lease.phase.notice.deadline


def _others(fleet: FleetView, allocation: Allocation) -> Iterator[float | None]:
    snapshot = fleet.snapshot
    yield from allocation.deadlines
    yield from (each.spec.scaling.next_change(fleet.now) for each in fleet.declared.values())
    yield fleet.recovering.until if fleet.recovering else None
    yield from (request.expires for request in snapshot.asks if request.is_open)
    yield from (backoff.retry_at for backoff in fleet.notes.failures)
    yield from (bound.until for pin in snapshot.pins.sets.values() for bound in pin.bounds)
    yield from (freeze.until for freeze in snapshot.writer.freezes)
    yield from (call.until for call in snapshot.writer.unanswered)
