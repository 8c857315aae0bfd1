"""What long-running processes cost a large cluster, most of which is none of their business."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from benchmarks import pods
from benchmarks.meter import measure
from benchmarks.probes import SET, WIDE_SET
from benchmarks.sizes import Sizes
from benchmarks.speed import Runs
from benchmarks.tools import Ours
from tests.support import specs
from tpu_sandbox import Sandbox, Timings

_UNLIMITED = 10_000
_HEARTBEAT = 300
_IMAGES = [
    {"names": [f"images.example/acme-ml/layer-{i}@sha256:{'0123456789abcdef' * 4}"], "sizeBytes": 1}
    for i in range(58)
]
"""They bring a node to about 10 KB, as on GKE."""


def load(box: Sandbox, sizes: Sizes) -> Runs:
    box.gke.operation_cap = box.gke.writes_per_minute = _UNLIMITED
    box.gke.timings = Timings(create=0, delete=0)
    ours, window = Ours(box), sizes.window

    def grow(pools: int) -> None:
        wide = specs.fixed(1, accelerator="v5p-128", zone="us-east5-a")
        sets = {SET: specs.fixed(pools), WIDE_SET: wide}
        measure(box, ours.declare(sets, operations=_UNLIMITED, writesPerMinute=_UNLIMITED).up)
        for node in box.kube.nodes():
            if "images" not in node["status"]:
                box.kube.patch(_status(node["metadata"]["name"]), {"status": {"images": _IMAGES}})

    grow(sizes.waited_for)
    with ours.autoscaling():
        yield "16 hosts, no pods", ours.probed("acquire_wide")
    pods.fill_elsewhere(box, range(sizes.other_pods // 10))
    with _heartbeats(box), ours.autoscaling():
        yield "1 waiter, few nodes", ours.probed("wait", window, 1, sizes.waited_for)
        yield "100 waiters, few nodes", ours.probed("wait", window, 100, sizes.waited_for)
        yield "decide, a tenth of the pods", ours.probed("decide", window, sizes.waited_for)
    pods.fill_elsewhere(box, range(sizes.other_pods // 10, sizes.other_pods))
    with ours.autoscaling():
        yield "16 hosts, all pods", ours.probed("acquire_wide")
    grow(sizes.fleet // 2)
    with _heartbeats(box):
        yield "idle autoscaler", ours.probed("idle", window)
        with ours.autoscaling():
            yield "1 holder", ours.probed("hold", window)
            yield "1 waiter", ours.probed("wait", window, 1, sizes.fleet // 2)


def largest(box: Sandbox, sizes: Sizes) -> Runs:
    """The API server cannot hold this on two cores, so a stand-in feeds the caches."""
    yield "request to create", Ours(box).probed("largest", sizes.fleet)


def _status(node: str) -> str:
    return f"/api/v1/nodes/{node}/status"


@contextmanager
def _heartbeats(box: Sandbox) -> Iterator[None]:
    """Each node reports every five minutes, as a kubelet does."""
    nodes, stop = box.kube.nodes(), threading.Event()

    def beat() -> None:
        began = time.monotonic()
        for count, node in enumerate(itertools.cycle(nodes)):
            if stop.wait(began + count * _HEARTBEAT / len(nodes) - time.monotonic()):
                return
            now = {"lastHeartbeatTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")}
            conditions = [each | now for each in node["status"]["conditions"]]
            box.kube.patch(
                _status(node["metadata"]["name"]), {"status": {"conditions": conditions}}
            )

    thread = threading.Thread(target=beat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
