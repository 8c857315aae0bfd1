"""A running fleet: how fast a job gets a slice, and what an idle autoscaler costs."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from benchmarks import pods
from benchmarks.meter import Runs, measure
from benchmarks.sizes import Sizes
from benchmarks.tools import Ours, fixed_sets
from tpu_sandbox import Sandbox, Timings

_WARM_POOLS = 10
_UNLIMITED = 10_000
_HEARTBEAT = 300
# These bring a node to about 10 KB, as on GKE.
_IMAGES = [
    {"names": [f"images.example/acme-ml/layer-{i}@sha256:{'0123456789abcdef' * 4}"], "sizeBytes": 1}
    for i in range(58)
]


def acquire(box: Sandbox, sizes: Sizes) -> Runs:
    ours = _running_fleet(box, _WARM_POOLS)
    box.gke.timings = sizes.timings
    with ours.autoscaling():
        yield "idle slice", ours.probed("acquire", sizes.acquires)


def idle(box: Sandbox, sizes: Sizes) -> Runs:
    ours = _running_fleet(box, sizes.fleet // 2)
    for node in box.kube.nodes():
        _patch_status(box, node, images=_IMAGES)
    pods.fill(box, 10 * sizes.fleet)
    with _heartbeats(box):
        figures = ours.probed("idle", sizes.window)
    yield "autoscaler", figures | {"nodes": sizes.fleet, "pods": 10 * sizes.fleet}


def _running_fleet(box: Sandbox, pools: int) -> Ours:
    """A set of two-host pools, created with GKE's delays and limits lifted."""
    box.gke.operation_cap = box.gke.writes_per_minute = _UNLIMITED
    box.gke.timings = Timings(create=0, delete=0)
    ours = Ours(box).declare(fixed_sets(pools), operations=_UNLIMITED, writesPerMinute=_UNLIMITED)
    measure(box, ours.up, leaves=pools)
    return ours


def _patch_status(box: Sandbox, node: dict[str, Any], **status: object) -> None:
    box.kube.patch(f"/api/v1/nodes/{node['metadata']['name']}/status", {"status": status})


@contextmanager
def _heartbeats(box: Sandbox) -> Iterator[None]:
    """Have each node report every five minutes, as a kubelet does."""
    nodes, stop = box.kube.nodes(), threading.Event()

    def beat() -> None:
        began = time.monotonic()
        for count, node in enumerate(itertools.cycle(nodes)):
            if stop.wait(began + count * _HEARTBEAT / len(nodes) - time.monotonic()):
                return
            now = {"lastHeartbeatTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")}
            _patch_status(box, node, conditions=[it | now for it in node["status"]["conditions"]])

    thread = threading.Thread(target=beat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
