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
    """`sandbox.gke`: the GKE and Compute emulator, with switches to set it up and inject faults.

    An operation is DONE only after its Nodes have come, changed or gone. In a single-host pool each
    VM takes stock, fails and hangs by itself, and a switch that takes a pool takes such a node's
    name instead.

    Attributes that you can set:

        timings            How long things take; see `help(Timings)`.
        quirks             Ways to break tpu-pools' assumptions about GKE; see `help(Quirks)`.
        cluster            What GKE says of the cluster; see `help(sandbox.gke.cluster)`.
        operation_cap      The most operations at once (100). Further writes get 429.
        writes_per_minute  The rate limit (600), which counts refused writes too. Likewise 429.
        registers_nodes    If False, pools get no Nodes, so operations take exactly their time.
        before_request     Called with each `Request` before it is served; may block.

    The emulator was written from Google's API schemas, documentation and published errors, and has
    never been compared with a live cluster. It assumes:

    - Operations take a fixed time, however many run. Real ones take minutes.
    - A pool takes its stock, or its share of a reservation, when its create is accepted, and gives
      it back when its delete ends.
    - A stockout has error code 8. The failed pool, like a queued one, turns RUNNING once there is
      room and a create's time has passed.
    - A delete is refused during a create, and accepted after a failed one.
    - Combinations that Google's tools refuse, such as spot with a reservation, are a 400. Where
      Google's wording is not published, the text is the sandbox's own.
    - `cloud.google.com/gke-tpu-auto-restart` may be set as a node label.
    - The DNS endpoint is closed to users, as on a new cluster. Its name is the loopback address,
      which has no publicly trusted certificate, so `controlPlane: dns` cannot connect.
    - All pools upgrade at once, whatever the operation cap. A surge needs room for `maxSurge`
      hosts, in a multi-host slice too. Off a release channel an exclusion has no effect.
    - A preempted pool is not repaired. Re-created nodes have new names.
    - A reserved TPU pool has the resource label `goog-gke-node-pool-protection-tier: standard`.
    - A `tpu7x-standard-1t` has a quarter of a `-4t`'s CPU and memory. A CPU machine type other than
      `standard`, `highmem` or `highcpu` has those of an `e2-medium`.
    - Every 3-D topology that follows the published rule exists, in every zone.

    Not emulated: `setSize`, autoscaling for pods, maintenance windows, draining, quotas, pod
    address ranges, IAM beyond the roles of `issue_token`, and the `fields` and `filter` parameters.
    Updates can change only labels, taints, tags, resource labels, management, autoscaling, version,
    upgrade settings and maintenance policy. Bodies are checked against the installed
    `google-cloud-container`, so a newer field is a 400, except an update's `maintenancePolicy`.
    """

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
        """Remove all pools, reservations and faults, and restore every setting."""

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
        """Advance the timeline, so that Nodes come and go on time even if nobody asks GKE."""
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
