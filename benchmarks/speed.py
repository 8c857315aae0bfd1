"""The timed benchmarks. Each gets an empty cloud, and yields its runs by name as they end."""

import math
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from google.oauth2.credentials import Credentials

from benchmarks import pods
from benchmarks.meter import BenchmarkError, Figures, Start, expect_running, measure
from benchmarks.probes import SET
from benchmarks.sizes import Sizes
from benchmarks.tools import DEFAULT_PARALLELISM, Ours, Terraform, fixed_sets
from tests.support import specs
from tests.support.fleet import LEASES
from tests.support.waiting import eventually
from tpu_pools import Fixed, FleetClient
from tpu_sandbox import Sandbox, Timings

Runs = Iterator[tuple[str, Figures]]

_MANY_SETS = 16
_POOLS_PER_SET = 10
_WARM_POOLS = 10
_INSTANT = Timings(create=0, delete=0)


def batch(box: Sandbox, sizes: Sizes) -> Runs:
    ours = Ours(box).declare(fixed_sets(sizes.batch))
    yield "up", _create(box, sizes, sizes.batch, ours.up)
    yield "destroy", _delete(box, sizes, ours.destroy)
    for name, sets, preview in (("up as 16 sets", _MANY_SETS, False), ("up with preview", 1, True)):
        box.reset()
        ours = Ours(box).declare(fixed_sets(sizes.batch, sets))
        yield name, _create(box, sizes, sizes.batch, partial(ours.up, preview=preview))
    for name, preview in (("up", False), ("up with preview", True)):
        trivial = _trivial(box, f"trivial-{int(preview)}")
        yield f"{name} of a trivial program", _idle(box, partial(trivial.up, preview=preview))


def slow_batch(box: Sandbox, sizes: Sizes) -> Runs:
    """Creates take as long as on GKE, so that the pauses between polls have grown."""
    box.gke.timings = timings = replace(sizes.timings, create=sizes.slow_create)
    ours = Ours(box).declare(fixed_sets(sizes.batch))
    yield "up", _create(box, replace(sizes, timings=timings), sizes.batch, ours.up)


def batch_terraform(box: Sandbox, sizes: Sizes) -> Runs:
    for name, parallelism in (("best", sizes.batch), ("default", DEFAULT_PARALLELISM)):
        box.reset()
        peer = Terraform(box, sizes.batch, parallelism)
        yield f"apply, {name}", _create(box, sizes, sizes.batch, peer.up)
        yield f"destroy, {name}", _delete(box, sizes, peer.destroy)


def waves(box: Sandbox, sizes: Sizes) -> Runs:
    box.gke.operation_cap = sizes.at_once
    ours = Ours(box).declare(fixed_sets(sizes.waves), operations=sizes.at_once)
    yield "up", _create(box, sizes, sizes.waves, ours.up)
    yield "no-op up", _idle(box, ours.up)
    trivial = _trivial(box, "trivial")
    measure(box, trivial.up)
    yield "no-op up of a trivial program", _idle(box, trivial.up)


def waves_terraform(box: Sandbox, sizes: Sizes) -> Runs:
    """At its default, the apply alone would take over 17 minutes, so only the no-op is run so."""
    box.gke.operation_cap = sizes.at_once
    peer = Terraform(box, sizes.waves, sizes.at_once)
    yield "apply, best", _create(box, sizes, sizes.waves, peer.up)
    yield "no-op apply, best", _idle(box, peer.up)
    peer.parallelism = DEFAULT_PARALLELISM
    yield "no-op apply, default", _idle(box, peer.up)


def scale(box: Sandbox, sizes: Sizes) -> Runs:
    """A tenth of the fleet and then all of it, built with GKE's delays and limits lifted."""
    box.gke.operation_cap = box.gke.writes_per_minute = unlimited = 10_000
    ours, filled = Ours(box), set[str]()
    for name, pools in (("tenth", sizes.fleet // 10), ("whole", sizes.fleet)):
        box.gke.timings = _INSTANT
        sets = fixed_sets(pools, pools // _POOLS_PER_SET)
        ours.declare(sets, operations=unlimited, writesPerMinute=unlimited)
        yield f"{name}: up, with no delays", measure(box, ours.up)[0] | {"pools": pools}
        nodes = {node["metadata"]["name"] for node in box.kube.nodes()}
        pods.fill(box, sorted(nodes - filled))
        filled = nodes
        box.gke.timings = sizes.timings
        figures = ours.probed("rounds")
        if figures.pop("held") != pools:
            raise BenchmarkError("the plan did not find a pod on every pool")
        load = {"pods": pods.PER_NODE * len(nodes), "pod_bytes": pods.mean_bytes(box)}
        yield f"{name}: rounds", figures | load | {"pools": pools}
        yield f"{name}: no-op up", _idle(box, ours.up)
    yield "history and usage", ours.probed("look_back", 50 * sizes.fleet)
    page = ours.project.directory / "report.html"
    figures = measure(box, lambda: ours.command("report", f"--out={page}"))[0]
    yield "report", figures | {"page": page.stat().st_size / 1e6}


def acquire(box: Sandbox, sizes: Sizes) -> Runs:
    box.gke.timings = _INSTANT
    ours = Ours(box).declare(fixed_sets(_WARM_POOLS))
    measure(box, ours.up)
    box.gke.timings = sizes.timings
    with ours.autoscaling() as autoscaler:
        yield "one at a time", ours.probed("acquire", sizes.acquires) | {"pools": _WARM_POOLS}
        for name, holders, shared in (
            ("competing", sizes.holders, 0),
            ("competing on one client", sizes.holders, 1),
            ("six times as many", 6 * sizes.holders, 1),
        ):
            yield name, ours.probed("compete", holders, shared) | {"pools": _WARM_POOLS}
        with ours.autoscaling() as other:
            yield "a granter is killed", _fail_over(box, (autoscaler, other))
    box.reset()
    box.gke.timings = _INSTANT
    measure(box, (ours := Ours(box).declare(fixed_sets(_WARM_POOLS))).up)
    with ours.autoscaling() as autoscaler:
        yield "one hand-over", ours.probed("hand_over", 100 * sizes.holders, autoscaler.pid)


def _fail_over(box: Sandbox, replicas: Sequence["subprocess.Popen[str]"]) -> Figures:
    """The replica that has just granted is killed while it holds the granter's Lease."""
    with (
        FleetClient(specs.FLEET, cluster=box.cluster, credentials=_token(box)) as client,
        client.acquire(SET, holder="before"),
    ):
        granter = box.kube.get(f"{LEASES}/granter")["spec"]["holderIdentity"]
        [victim] = [each for each in replicas if f"/{each.pid}/" in granter]
        victim.kill()
        began = time.monotonic()
        with client.acquire(SET, holder="after"):
            return {"slowest": time.monotonic() - began}


def autoscale(box: Sandbox, sizes: Sizes) -> Runs:
    ours = Ours(box).declare({SET: specs.demand(0, sizes.requests)})
    measure(box, ours.up)
    delays = []
    with (
        ours.autoscaling(),
        FleetClient(specs.FLEET, cluster=box.cluster, credentials=_token(box)) as client,
    ):
        client.status()
        for index in range(sizes.requests):
            # Spread over the autoscaler's pause, so that no request is lucky by design.
            time.sleep(2 + index / sizes.requests)
            box.gke.clear_log()
            asked = time.monotonic()
            client.request(SET, holder=f"job-{index}", scaling=Fixed(size=1))
            delays.append(eventually(box.gke.writes)[0].time - asked)
    yield "request to create", {"slowest": max(delays), "fastest": min(delays)}


def _trivial(box: Sandbox, stack: str) -> Ours:
    trivial = Ours(box, stack)
    shutil.copy(Path(__file__).with_name("trivial.py"), trivial.project.directory / "__main__.py")
    return trivial


def _token(box: Sandbox) -> Credentials:
    return Credentials(box.env["GOOGLE_OAUTH_ACCESS_TOKEN"])


def _create(box: Sandbox, sizes: Sizes, pools: int, start: Start) -> Figures:
    figures, _ = measure(box, start)
    expect_running(box, pools)
    floor = math.ceil(pools / box.gke.operation_cap) * sizes.timings.create
    return figures | {"pools": pools, "floor": floor}


def _delete(box: Sandbox, sizes: Sizes, start: Start) -> Figures:
    figures, _ = measure(box, start)
    expect_running(box, 0)
    return figures | {"pools": sizes.batch, "floor": sizes.timings.delete}


def _idle(box: Sandbox, start: Start) -> Figures:
    figures, output = measure(box, start)
    if box.gke.writes():
        raise BenchmarkError(f"there should have been nothing to do:\n{output}")
    return figures
