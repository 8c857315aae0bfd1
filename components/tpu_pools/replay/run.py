"""One replay: jobs queue and lease as real ones do, and a round runs at each event and deadline."""

import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tpu_pools.errors import SpecError
from tpu_pools.leasing import transitions
from tpu_pools.model.plan import Plan
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.journal import LEASED, PREEMPTED, RELEASED
from tpu_pools.planner.pipeline import plan
from tpu_pools.replay.cloud import ModelCloud, Timings
from tpu_pools.replay.job import Job, fitted
from tpu_pools.replay.outcome import Outcome, Tally
from tpu_pools.report.reasons import words
from tpu_pools.spec.fleet import FleetSpec

_NEVER_EXPIRES = 1e11
"""Nothing dies here, so no lease or request needs renewing."""
_HEAD_START = 86_400.0
"""How early rounds begin, so that the sets' minimums are running when the first job comes."""
_LONGEST_STANDSTILL = 8 * 86_400.0
"""Every window of a schedule opens within this."""


@dataclass
class _Active:
    job: Job
    left: float
    queued: float
    waited: float = 0.0
    pools: Sequence[str] = ()


def replay(
    fleet: FleetSpec,
    jobs: Sequence[Job],
    timings: Timings,
    on_progress: Callable[[int], None] = lambda _: None,
) -> Outcome:
    """Run the jobs on a model of the fleet. `on_progress` gets the number that have finished."""
    return _Replay(fleet, fitted(jobs, fleet), timings).run(on_progress)


class _Replay:
    def __init__(self, fleet: FleetSpec, jobs: Sequence[Job], timings: Timings) -> None:
        self._fleet, self._cloud = fleet, ModelCloud(fleet, timings)
        self._to_come = deque(enumerate(jobs))
        self._active: dict[str, _Active] = {}
        self._waiting: dict[str, AskLease] = {}
        self._ends: dict[str, float] = {}
        self._held = Counter[str]()
        self._tally = Tally(fleet, jobs[0].submit)
        self._now = self._wake = jobs[0].submit - _HEAD_START - timings.create
        self._last_event, self._plan = jobs[0].submit, Plan(now=self._now)

    def run(self, on_progress: Callable[[int], None]) -> Outcome:
        while self._to_come or self._active:
            self._advance()
            self._cloud.finish_operations(self._now)
            self._finish_jobs()
            self._submit_jobs()
            while self._round():
                pass
            on_progress(self._tally.finished)
        return self._tally.outcome(self._cloud.creates, self._cloud.events)

    def _advance(self) -> None:
        arrival = self._to_come[0][1].submit if self._to_come else math.inf
        then = min(arrival, self._wake, *self._ends.values(), *self._cloud.due(self._plan))
        if not (self._to_come or self._ends) and then > self._last_event + _LONGEST_STANDSTILL:
            stuck = self._active[next(iter(self._waiting))].job
            fix = "raise a budget or a maximum, so that all its slices fit in one zone"
            raise SpecError.at(stuck.place, f"would wait for ever; {fix}")
        self._tally.advance(then, self._cloud.running, self._held)
        self._now = then

    def _submit_jobs(self) -> None:
        while self._to_come and self._to_come[0][1].submit <= self._now:
            number, job = self._to_come.popleft()
            self._active[holder := f"job-{number:06}"] = _Active(job, job.duration, self._now)
            self._queue(holder)

    def _queue(self, holder: str) -> None:
        job = self._active[holder].job
        self._active[holder].queued = self._last_event = self._now
        self._waiting[holder] = AskLease(
            set=job.set,
            holder=holder,
            waiter=True,
            min=job.slices,
            max=job.slices,
            priority=job.priority,
            team=job.team,
            since=self._now,
            renewed=self._now,
            duration=_NEVER_EXPIRES,
        )

    def _serve(self, planned: Plan) -> None:
        leases, now = self._cloud.leases, self._now
        for outcome in planned.assignment.outcomes.values():
            if (holder := outcome.ask.owner) in self._waiting and outcome.is_ready:
                active, ask = self._active[holder], self._waiting.pop(holder)
                active.pools = [it.name for it in outcome.slices]
                waited = now - active.queued
                for pool in active.pools:
                    leases[pool] = transitions.grant(leases[pool], ask, now, taints=True)
                    self._cloud.record_event(
                        now, LEASED, pool, holder=holder, team=ask.team, waited=waited
                    )
                active.waited += waited
                self._ends[holder] = now + active.left
                self._held[ask.set] += len(active.pools)

    def _finish_jobs(self) -> None:
        for holder in [holder for holder, end in self._ends.items() if end <= self._now]:
            self._release(holder)
            active = self._active.pop(holder)
            self._tally.waits[active.job.set].append(active.waited)

    def _release(self, holder: str, kind: str = RELEASED) -> None:
        active, leases = self._active[holder], self._cloud.leases
        ttl = transitions.Ttl.of(self._fleet.sets[active.job.set])
        for pool in active.pools:
            self._cloud.record_event(self._now, kind, pool, holder=holder, team=active.job.team)
            if leases[pool].holder == holder:
                leases[pool] = transitions.end(leases[pool], RELEASED, self._now, self._now, ttl)
        self._held[active.job.set] -= len(active.pools)
        active.left, self._last_event = self._ends.pop(holder) - self._now, self._now

    def _round(self) -> bool:
        """Run one round. True if it freed or untainted a pool, so another should follow at once."""
        snapshot = self._cloud.snapshot(self._now, list(self._waiting.values()))
        planned = self._plan = plan(snapshot, words, last=self._plan)
        self._cloud.apply(planned)
        self._serve(planned)
        ended = (pool.view.lease.holder for pool in planned.pools() if pool.verdict.evicts)
        victims = sorted(set(filter(None, ended)))
        for holder in victims:  # Each goes on from where it was, when its turn comes again.
            self._release(holder, PREEMPTED)
            self._queue(holder)
        self._tally.preemptions += len(victims)
        self._wake = planned.wake_at or math.inf
        return bool(victims) or any(step.nodes and not step.taints for step in planned.steps)
