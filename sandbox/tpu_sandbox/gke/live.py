"""The model in real time: safe to use from any thread, and tied to the cluster's Nodes."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from tpu_sandbox.gke.model import GkeModel
from tpu_sandbox.gke.nodes import nodes_of
from tpu_sandbox.gke.pool import Pool
from tpu_sandbox.gke.replies import Request
from tpu_sandbox.gke.settings import ClusterSettings, Timings
from tpu_sandbox.types import Json

R = TypeVar("R")


class NodeSink(Protocol):
    def submit(self, pool: str, nodes: list[Json], then: Callable[[], None]) -> None:
        """Make these the pool's nodes, in the background, and then call `then`."""

    def flush(self) -> None:
        """Wait for everything submitted so far."""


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
        self.registers_nodes = True
        self.before_request: Callable[[Request], object] | None = None
        with self._changed:
            epoch = time.time() - time.monotonic()
            super().__init__(time.monotonic, timings, cluster=cluster, epoch=epoch)
        self._ticker = threading.Thread(target=self._tick, name="sandbox-clock", daemon=True)
        self._ticker.start()

    def reset(self) -> None:
        def start_over() -> None:
            self.registers_nodes, self.before_request = True, None
            for pool in list(self._state.pools.values()):
                self._lifecycle.remove(pool)
            self._assemble()

        self._in_turn(start_over, moves_nodes=True)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._ticker.join()

    def _tick(self) -> None:
        """Nodes must come and go on time even when nobody is asking GKE."""
        with self._changed:
            while not self._closed:
                due = self.advance()
                self._changed.wait(None if due is None else due - time.monotonic())

    def _in_turn(self, call: Callable[[], R], *, moves_nodes: bool = False) -> R:
        with self._changed:
            result = super()._in_turn(call)
            self._changed.notify()
        if moves_nodes and self._sink:
            self._sink.flush()
        return result

    def _sync_nodes(self, pool: Pool, then: Callable[[], None] = lambda: None) -> None:
        if self._sink and self.registers_nodes:
            self._sink.submit(pool.id, nodes_of(pool), functools.partial(self._in_turn, then))
        else:
            then()
