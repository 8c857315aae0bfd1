"""The autoscaler's health checks and Prometheus metrics."""

import threading
import time
from collections import Counter as Tally
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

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
    "target_pools": ("The set's target.", lambda each: each.target),
    "min_pools": ("The set's minimum.", lambda each: each.min),
    "ready_pools": ("Pools whose hosts are all ready.", lambda each: each.ready),
    "chips": ("Chips in running pools.", lambda each: each.chips),
    "idle_chips": ("Chips in running pools that nobody holds.", lambda each: each.idle_chips),
    "requests": ("Live requests, including waiting acquires.", lambda each: len(each.requests)),
    "pending_pods": (
        "Pods that wait for the set.",
        lambda each: sum(it.pods for it in each.pending),
    ),
}


class Monitor(Collector):
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._last_round, self._has_succeeded = clock(), False
        self._status: FleetStatus | None = None
        self._labelled = set[str]()
        self._waiting: dict[tuple[str, str], float] = {}
        """Since when, by set and job."""
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self._rounds = Counter(
            "tpu_pools_rounds",
            "Rounds, by result: complete, partial or error.",
            ["result"],
            registry=registry,
        )
        self._calls = Counter(
            "tpu_pools_calls", "Calls that GKE accepted.", ["set", "verb"], registry=registry
        )
        self._failures = Counter(
            "tpu_pools_failures",
            "Pools that failed or were refused.",
            ["set", "cause"],
            registry=registry,
        )
        self._chip_seconds = Counter(
            "tpu_pools_chip_seconds",
            "Chip-seconds of running pools, used or idle.",
            ["set", "use"],
            registry=registry,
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

        status = status_of(this.snapshot, this.plan) if this.snapshot.record else None
        # A pod that was gated is older than its wait for a set, which began since the last round.
        before, earliest = self._waiting, self._status.time if self._status else 0.0
        waits = _waits(status) if status else ()
        self._waiting = {key: before.get(key, max(since, earliest)) for key, since in waits}
        for key in before.keys() - self._waiting.keys():
            self._waits.labels(key[0]).observe(this.plan.now - before[key])
        if (last := self._status) and 0 < (span := this.plan.now - last.time) < _UNHEALTHY_AFTER:
            for name, each in last.sets.items():
                self._chip_seconds.labels(name, "used").inc(span * (each.chips - each.idle_chips))
                self._chip_seconds.labels(name, "idle").inc(span * each.idle_chips)
        sets = status.sets.keys() if status else set()
        for name in sets:  # `increase` does not see a counter's first value.
            self._failures.labels(name, Cause.SPOT_PREEMPTED)
        for name in self._labelled - sets:
            for metric in (self._calls, self._failures, self._chip_seconds, self._waits):
                metric.remove_by_labels({"set": name})
        self._status, self._labelled = status, {*sets, *this.plan.sets}

    def collect(self) -> Iterator[GaugeMetricFamily]:
        sets = self._status.sets if self._status else {}
        pools = GaugeMetricFamily(
            "tpu_pools_pools", "Pools, by state.", labels=["set", "phase", "lease"]
        )
        for name, each in sets.items():
            for state, count in Tally((pool.phase, pool.lease) for pool in each.pools).items():
                pools.add_metric([name, *state], count)
        yield pools
        outage, freezes = (self._status.outage, self._status.freezes) if self._status else (0, ())
        guard = "1 during an outage: so many pools are unready together that none is replaced."
        yield GaugeMetricFamily("tpu_pools_outage", guard, value=outage)
        yield GaugeMetricFamily("tpu_pools_freezes", "Freezes in force.", len(freezes))
        idle = self._status.idle_price_per_hour if self._status else 0
        cost = "The cost of idle pools and unused reserved chips, in USD an hour."
        yield GaugeMetricFamily("tpu_pools_idle_dollars_per_hour", cost, idle)
        teams = GaugeMetricFamily(
            "tpu_pools_team_chips",
            "A team's chips: used, borrowed, guaranteed and max.",
            labels=["team", "generation", "kind"],
        )
        for team in self._status.teams if self._status else ():
            for kind in ("used", "borrowed", "guaranteed", "max"):
                if (chips := getattr(team, kind)) is not None:
                    teams.add_metric([team.team, team.generation, kind], chips)
        yield teams
        about = "The longest present wait of an acquire or a pod."
        oldest = GaugeMetricFamily("tpu_pools_oldest_wait_seconds", about, labels=["set"])
        now = self._status.time if self._status else 0.0
        ages = {
            name: now - at for (name, _), at in sorted(self._waiting.items(), key=lambda it: -it[1])
        }
        for name in sets:
            oldest.add_metric([name], max(0.0, ages.get(name, 0.0)))
        yield oldest
        yield from _of_capacity(self._status)
        for metric, (description, read) in _SET_GAUGES.items():
            gauge = GaugeMetricFamily(f"tpu_pools_{metric}", description, labels=["set"])
            for name, each in sets.items():
                gauge.add_metric([name], read(each))
            yield gauge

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
    for name, each in status.sets.items():
        yield from (((name, f"pods {it.name}"), status.time - it.age) for it in each.pending)
        yield from (((name, it.holder), status.time - it.age) for it in each.requests if it.waiting)


def _of_capacity(status: FleetStatus | None) -> Iterator[GaugeMetricFamily]:
    reserved = GaugeMetricFamily(
        "tpu_pools_reservation_chips",
        "A reservation's chips: its size, the fleet's budget, used by the fleet, unused, and used"
        " by others.",
        labels=["reservation", "kind"],
    )
    for key, it in status.reservations.items() if status else ():
        for kind in ("size", "budget", "used", "unused", "others"):
            if (chips := getattr(it, kind)) is not None:
                reserved.add_metric([key, kind], chips)
    yield reserved
    billed = Tally[tuple[str, str, str]]()
    for name, each in status.sets.items() if status else ():
        for pool in (it for it in each.pools if it.billed):
            billed[name, pool.capacity or "", "idle" if pool.idle else "used"] += pool.chips
    running = GaugeMetricFamily(
        "tpu_pools_capacity_chips",
        "Chips in running pools, by kind of capacity, used or idle.",
        labels=["set", "capacity", "use"],
    )
    for labels, chips in billed.items():
        running.add_metric(labels, chips)
    yield running
