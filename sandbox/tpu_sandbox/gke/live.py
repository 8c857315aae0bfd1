"""The model in real time: safe to use from any thread, and tied to the cluster's Nodes."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from tpu_sandbox.gke.model import GkeModel
from tpu_sandbox.gke.nodes import nodes_of
from tpu_sandbox.gke.pool import Pool
from tpu_sandbox.gke.replies import Request
from tpu_sandbox.gke.settings import ClusterSettings, Timings
from tpu_sandbox.types import Json

P = ParamSpec("P")
R = TypeVar("R")


class NodeSink(Protocol):
    def submit(self, pool: str, nodes: list[Json], then: Callable[[], None]) -> None:
        """Make these the pool's nodes, in the background, and then call `then`."""

    def flush(self) -> None:
        """Wait for everything submitted so far."""


def _locked(
    method: Callable[Concatenate["Gke", P], R], *, flush: bool = False
) -> Callable[Concatenate["Gke", P], R]:
    """Run a method of the model under the lock; with `flush`, return once Nodes have followed."""

    @functools.wraps(method)
    def wrapper(self: "Gke", /, *args: P.args, **kwargs: P.kwargs) -> R:
        with self._changed:
            result = method(self, *args, **kwargs)
            self._changed.notify()
        if flush and self._sink:
            self._sink.flush()
        return result

    return wrapper


class Gke(GkeModel):
    """`box.gke`. An operation is reported done only when its Nodes have come, changed or gone."""

    def __init__(
        self,
        timings: Timings | None = None,
        cluster: ClusterSettings | None = None,
        sink: NodeSink | None = None,
    ) -> None:
        self._changed = threading.Condition()
        self._sink = sink
        self._closed = False
        with self._changed:
            epoch = time.time() - time.monotonic()
            super().__init__(time.monotonic, timings, cluster=cluster, epoch=epoch)
        self._ticker = threading.Thread(target=self._tick, name="sandbox-clock", daemon=True)
        self._ticker.start()

    def _reset(self) -> None:
        self.registers_nodes = True
        super()._reset()
        self.before_request: Callable[[Request], object] | None = None

    def _start_over(self) -> None:
        self.registers_nodes = True
        for pool in list(self._pools.values()):
            self._remove(pool)
        self._reset()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._ticker.join()

    def _tick(self) -> None:
        """Nodes must come and go on time even when nobody is asking GKE."""
        with self._changed:
            while not self._closed:
                due = GkeModel.advance(self)
                self._changed.wait(None if due is None else due - time.monotonic())

    def _sync_nodes(self, pool: Pool, then: Callable[[], None] = lambda: None) -> None:
        if not self.registers_nodes:
            then()
            return
        if self._sink is None:
            then()
        else:
            self._sink.submit(pool.id, nodes_of(pool), functools.partial(self._report, then))

    @_locked
    def _report(self, then: Callable[[], None]) -> None:
        self._timeline.advance()
        then()

    handle = _locked(GkeModel.handle)
    advance = _locked(GkeModel.advance)
    pools = _locked(GkeModel.pools)
    hosts = _locked(GkeModel.hosts)
    nodes = _locked(GkeModel.nodes)
    clear_log = _locked(GkeModel.clear_log)
    break_pool = _locked(GkeModel.break_pool)
    set_stock = _locked(GkeModel.set_stock)
    fail_next_creates = _locked(GkeModel.fail_next_creates)
    fail_next_updates = _locked(GkeModel.fail_next_updates)
    fail_next_deletes = _locked(GkeModel.fail_next_deletes)
    busy = _locked(GkeModel.busy)
    idle = _locked(GkeModel.idle)
    add_reservation = _locked(GkeModel.add_reservation)
    add_workload_policy = _locked(GkeModel.add_workload_policy)

    reset = _locked(_start_over, flush=True)
    add_pool = _locked(GkeModel.add_pool, flush=True)
    remove_pool = _locked(GkeModel.remove_pool, flush=True)
    remove_cluster = _locked(GkeModel.remove_cluster, flush=True)
    pause = _locked(GkeModel.pause, flush=True)
    resume = _locked(GkeModel.resume, flush=True)
    preempt = _locked(GkeModel.preempt, flush=True)
    restore = _locked(GkeModel.restore, flush=True)
