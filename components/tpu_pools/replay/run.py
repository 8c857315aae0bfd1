"""One replay: jobs queue and lease as real ones do, and a round runs whenever it could matter."""

import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tpu_pools.errors import SpecError
from tpu_pools.leasing import transitions
from tpu_pools.leasing.availability import Availability
from tpu_pools.model.quotas import Quotas
from tpu_pools.model.stored.entry import RELEASED
from tpu_pools.model.stored.request import SliceRequest
from tpu_pools.planner.pipeline import plan
from tpu_pools.replay.cloud import ModelCloud, Timings
from tpu_pools.replay.job import Job, fitted
from tpu_pools.replay.outcome import Outcome, Tally
from tpu_pools.report.reasons import words
from tpu_pools.spec.fleet import FleetSpec

_FOR_EVER = 1e11
"""Nothing dies here, so no lease or request needs renewing."""
_HEAD_START = 86_400.0
"""For the sets' minimums, which are there when the first job comes."""
_LONGEST_STANDSTILL = 8 * 86_400.0
"""Every window of a schedule opens within this."""


@dataclass
class _Live:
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
    """`on_progress` hears how many jobs have finished."""
    return _Replay(fleet, fitted(jobs, fleet), timings).run(on_progress)


class _Replay:
    def __init__(self, fleet: FleetSpec, jobs: Sequence[Job], timings: Timings) -> None:
        self._fleet, self._cloud = fleet, ModelCloud(fleet, timings)
        self._to_come = deque(enumerate(jobs))
        self._live: dict[str, _Live] = {}
        self._waiting: dict[str, SliceRequest] = {}
        self._ends: dict[str, float] = {}
        self._held = Counter[str]()
        self._tally = Tally(fleet, jobs[0].submit)
        self._now = self._wake = jobs[0].submit - _HEAD_START - timings.create
        self._last_event, self._awaits_room = jobs[0].submit, False

    def run(self, on_progress: Callable[[int], None]) -> Outcome:
        while self._to_come or self._live:
            self._advance()
            started = self._cloud.finish_operations(self._now)
            changed = self._finish_jobs() | self._submit_jobs()
            self._serve()
            # A gang may take new pools, and leave over one that was being kept for it.
            idle = started and not all(self._cloud.leases[it].holder for it in self._cloud.nodes)
            if changed or idle or self._awaits_room or self._now >= self._wake:
                self._round()
            on_progress(len(self._tally.waits))
        return self._tally.outcome(self._cloud.creates)

    def _advance(self) -> None:
        arrival = self._to_come[0][1].submit if self._to_come else math.inf
        then = min(arrival, self._wake, *self._ends.values(), *self._cloud.operations.values())
        if not (self._to_come or self._ends) and then > self._last_event + _LONGEST_STANDSTILL:
            stuck = self._live[next(iter(self._waiting))].job
            fix = "raise a budget or a maximum, so that all its slices fit in one zone"
            raise SpecError.at(stuck.place, f"would wait for ever; {fix}")
        self._tally.advance(then, self._cloud.running, self._held)
        self._now = then

    def _submit_jobs(self) -> bool:
        before = len(self._to_come)
        while self._to_come and self._to_come[0][1].submit <= self._now:
            number, job = self._to_come.popleft()
            self._live[holder := f"job-{number:06}"] = _Live(job, job.duration, self._now)
            self._queue(holder)
        return len(self._to_come) < before

    def _queue(self, holder: str) -> None:
        job = self._live[holder].job
        self._live[holder].queued = self._last_event = self._now
        self._waiting[holder] = SliceRequest(
            set=job.set,
            holder=holder,
            waiter=True,
            min=job.slices,
            max=job.slices,
            priority=job.priority,
            team=job.team,
            since=job.submit,
            renewed=self._now,
            duration=_FOR_EVER,
        )

    def _serve(self) -> None:
        for name in {it.set: None for it in self._waiting.values()}:
            for holder, share in self._availability(name).shares.items():
                if len(share) == (live := self._live[holder]).job.slices:
                    ask, now = self._waiting[holder], self._now
                    granted = (transitions.grant(it, ask, now, taints=True) for it in share)
                    self._cloud.leases |= {lease.pool: lease for lease in granted}
                    live.pools = [lease.pool for lease in share]
                    live.waited += self._now - live.queued
                    self._ends[holder] = self._now + live.left
                    self._held[name] += len(share)
                    del self._waiting[holder]

    def _availability(self, name: str) -> Availability:
        cloud, requests = self._cloud, list(self._waiting.values())
        quotas = Quotas(cloud.record, list(cloud.leases.values()), requests, self._now)
        return Availability(
            now=self._now,
            spec=self._fleet.sets[name],
            # No job here adds to what it holds, so only the idle pools matter to the queue.
            leases={p: it for p, it in cloud.leases.items() if it.set == name and not it.holder},
            requests=[request for request in quotas.line.admitted if request.set == name],
            nodes=cloud.nodes,
        )

    def _finish_jobs(self) -> bool:
        done = [holder for holder, end in self._ends.items() if end <= self._now]
        for holder in done:
            self._release(holder)
            self._tally.waits.append(self._live.pop(holder).waited)
        return bool(done)

    def _release(self, holder: str) -> None:
        live, leases = self._live[holder], self._cloud.leases
        ttl = transitions.Ttl.of(self._fleet.sets[live.job.set])
        for pool in live.pools:
            if leases[pool].holder == holder:
                leases[pool] = transitions.end(leases[pool], RELEASED, self._now, self._now, ttl)
        self._held[live.job.set] -= len(live.pools)
        live.left, self._last_event = self._ends.pop(holder) - self._now, self._now

    def _round(self) -> None:
        cloud, now = self._cloud, self._now
        this = plan(cloud.snapshot(now, list(self._waiting.values())), words)
        cloud.apply(this)
        ended = (pool.view.lease.holder for pool in this.pools() if pool.verdict.evicts)
        victims = sorted(set(filter(None, ended)))
        for holder in victims:  # Each goes on from where it was, when its turn comes again.
            self._release(holder)
            self._queue(holder)
        self._tally.preemptions += len(victims)
        self._serve()
        limits = self._fleet.limits
        # The first two set deadlines that only the next plan shows.
        noticed = any(step.lease and step.lease.phase.notice for step in this.steps)
        settling = any(step.start_settling for step in this.steps)
        soon = limits.poll if noticed else limits.settle if settling else math.inf
        self._wake = min(this.wake_at or math.inf, now + soon)
        self._awaits_room = bool(this.held_back) or any(
            each.deferred or each.obstacles or (each.spec and each.spec.return_to_preferred)
            for each in this.sets.values()
        )
