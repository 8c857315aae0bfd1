"""The autoscaler's health checks and Prometheus metrics."""

import threading
import time
from collections import Counter as Tally
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tpu_pools.client.autoscale import RESYNC
from tpu_pools.model.reasons import Unready
from tpu_pools.model.steps import Verb
from tpu_pools.model.stored.backoff import Cause
from tpu_pools.provisioner.rounds import Round
from tpu_pools.report.status import FleetStatus, SetStatus, status_of

_UNHEALTHY_AFTER = 5 * RESYNC
_WAIT_BUCKETS = (1, 5, 15, 60, 180, 300, 600, 1200, 1800, 3600, 7200)
_SET_GAUGES: dict[str, tuple[str, Callable[[SetStatus], float]]] = {
    "target_pools": ("The set's target.", lambda it: it.target),
    "min_pools": ("The set's minimum.", lambda it: it.min),
    "ready_pools": ("Pools whose hosts are all ready.", lambda it: it.ready),
    "chips": ("Chips in running pools.", lambda it: it.chips),
    "idle_chips": ("Chips in running pools that nobody holds.", lambda it: it.idle_chips),
    "requests": ("Live requests, including waiting acquires.", lambda it: len(it.requests)),
    "pending_pods": ("Pods that wait for the set.", lambda it: sum(job.pods for job in it.pending)),
}


class Monitor(Collector):
    """Health and metrics, updated after each round. A set's series are removed with the set."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._last_round, self._has_succeeded = clock(), False
        self._status: FleetStatus | None = None
        self._labelled = set[str]()
        self._waiting: dict[tuple[str, str], float] = {}
        """When each wait began, by set and job."""
        self._registry = registry = CollectorRegistry()
        registry.register(self)

        def counter(name: str, labels: str, about: str) -> Counter:
            return Counter(f"tpu_pools_{name}", about, labels.split(), registry=registry)

        self._rounds = counter("rounds", "result", "Rounds, by result: complete, partial or error.")
        self._calls = counter("calls", "set verb", "Calls that GKE accepted.")
        self._failures = counter("failures", "set cause", "Pools that failed or were refused.")
        self._chip_seconds = counter(
            "chip_seconds", "set use", "Chip-seconds of running pools, used or idle."
        )
        self._waits = Histogram(
            "tpu_pools_wait_seconds",
            "Waits of acquires and pods that have ended, in whatever way. A job's pods count once.",
            ["set"],
            buckets=_WAIT_BUCKETS,
            registry=registry,
        )

    @property
    def healthy(self) -> bool:
        return self._clock() - self._last_round < _UNHEALTHY_AFTER

    def on_error(self, error: Exception) -> None:
        self._rounds.labels("error").inc()

    def on_round(self, this: Round) -> None:
        if not this.results.all_failed:
            self._last_round, self._has_succeeded = self._clock(), True
        self._rounds.labels("complete" if this.complete else "partial").inc()
        self._count_steps(this)
        self._update_status(this)

    def _count_steps(self, this: Round) -> None:
        failed = {p.name: p.view.failure for p in this.plan.pools() if p.view.newly_failed}
        preempted = {pool.name for pool in this.plan.pools() if pool.view.newly_preempted}
        for step in this.results.done:
            if step.call:
                self._calls.labels(step.set, type(step.call).__name__.lower()).inc()
            if step.lease and (failure := failed.get(step.pool)):
                self._failures.labels(step.set, failure.cause).inc()
            if step.lease and step.pool in preempted:
                self._failures.labels(step.set, Cause.SPOT_PREEMPTED).inc()
            if step.verb is Verb.RETURN and isinstance(step.reason, Unready):
                self._failures.labels(step.set, Cause.UNREADY).inc()
        for step, failure in this.results.refused:
            self._failures.labels(step.set, failure.cause).inc()

    def _update_status(self, this: Round) -> None:
        status = status_of(this.snapshot, this.plan) if this.snapshot.record else None
        # A pod that was gated is older than its wait for a set, which began since the last round.
        before, earliest = self._waiting, self._status.time if self._status else 0.0
        waits = _waits(status) if status else ()
        self._waiting = {key: before.get(key, max(since, earliest)) for key, since in waits}
        for key in before.keys() - self._waiting.keys():
            self._waits.labels(key[0]).observe(this.plan.now - before[key])
        if (last := self._status) and 0 < (span := this.plan.now - last.time) < _UNHEALTHY_AFTER:
            for name, it in last.sets.items():
                self._chip_seconds.labels(name, "used").inc(span * (it.chips - it.idle_chips))
                self._chip_seconds.labels(name, "idle").inc(span * it.idle_chips)
        sets = status.sets.keys() if status else set()
        for name in sets:  # `increase` does not see a counter's first value.
            self._failures.labels(name, Cause.SPOT_PREEMPTED)
        for name in self._labelled - sets:
            for metric in (self._calls, self._failures, self._chip_seconds, self._waits):
                metric.remove_by_labels({"set": name})
        self._status, self._labelled = status, {*sets, *this.plan.sets}

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = self._status
        sets, now = (status.sets, status.time) if status else ({}, 0.0)
        for metric, (about, read) in _SET_GAUGES.items():
            yield _gauge(metric, "set", about, {(name,): read(it) for name, it in sets.items()})
        pools = [(name, pool) for name, it in sets.items() for pool in it.pools]
        states = Tally((name, pool.phase, pool.lease) for name, pool in pools)
        yield _gauge("pools", "set phase lease", "Pools, by state.", states)
        chips = Tally[tuple[str, str, str]]()
        for name, pool in pools:
            if pool.billed:
                chips[name, pool.capacity or "", "idle" if pool.idle else "used"] += pool.chips
        about = "Chips in running pools, by kind of capacity, used or idle."
        yield _gauge("capacity_chips", "set capacity use", about, chips)
        oldest = {(name,): 0.0 for name in sets}
        for (name, _), since in self._waiting.items():
            oldest[name,] = max(oldest.get((name,), 0.0), now - since)
        about = "The longest present wait of an acquire or a pod."
        yield _gauge("oldest_wait_seconds", "set", about, oldest)
        yield from _fleet_gauges(status)

    def respond(self, path: str) -> tuple[int, str, bytes]:
        """The status, content type and body for a GET."""
        if path == "/metrics":
            return 200, CONTENT_TYPE_LATEST, generate_latest(self._registry)
        if path not in ("/healthz", "/readyz"):
            return 404, "text/plain", b"try /healthz, /readyz or /metrics\n"
        if self.healthy and (self._has_succeeded or path == "/healthz"):
            return 200, "text/plain", b"ok\n"
        return 503, "text/plain", b"no round has succeeded lately; see the log\n"


@contextmanager
def serving(monitor: Monitor, host: str, port: int) -> Iterator[int]:
    """Serve `/healthz`, `/readyz` and `/metrics` from a thread. Yields the port."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            status, kind, body = monitor.respond(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Probes and scrapes would drown the decisions in the log."""

    with ThreadingHTTPServer((host, port), Handler) as server:
        threading.Thread(
            target=server.serve_forever, args=(0.1,), name="monitor", daemon=True
        ).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def _waits(status: FleetStatus) -> Iterator[tuple[tuple[str, str], float]]:
    """Each job that asks for a lease or has pending pods, with its set, and since when."""
    for name, set_status in status.sets.items():
        ages = [(f"pods {it.name}", it.age) for it in set_status.pending]
        ages += ((it.holder, it.age) for it in set_status.requests if it.waiting)
        yield from (((name, job), status.time - age) for job, age in ages)


def _fleet_gauges(status: FleetStatus | None) -> Iterator[GaugeMetricFamily]:
    about = "1 during an outage: so many pools are unready together that none is replaced."
    yield _gauge("outage", "", about, {(): status.outage if status else 0})
    yield _gauge("freezes", "", "Freezes in force.", {(): len(status.freezes) if status else 0})
    about = "The cost of idle pools and unused reserved chips, in USD an hour."
    cost = status.idle_price_per_hour if status else 0
    yield _gauge("idle_dollars_per_hour", "", about, {(): cost})
    teams = {
        (team.team, team.generation, kind): getattr(team, kind)
        for team in (status.teams if status else ())
        for kind in ("used", "borrowed", "guaranteed", "max")
    }
    about = "A team's chips: used, borrowed, guaranteed and max."
    yield _gauge("team_chips", "team generation kind", about, teams)
    reserved = {
        (key, kind): getattr(reservation, kind)
        for key, reservation in (status.reservations.items() if status else ())
        for kind in ("size", "budget", "used", "unused", "others")
    }
    about = "A reservation's chips: size, the fleet's budget and used, unused, and others' use."
    yield _gauge("reservation_chips", "reservation kind", about, reserved)


def _gauge(
    name: str, labels: str, about: str, values: Mapping[Any, float | None]
) -> GaugeMetricFamily:
    """A gauge from its values, each under a tuple of label values. None makes no series."""
    gauge = GaugeMetricFamily(f"tpu_pools_{name}", about, labels=labels.split())
    for key, value in values.items():
        if value is not None:
            gauge.add_metric(key, value)
    return gauge
