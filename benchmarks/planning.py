"""How long one plan takes for a large, crowded fleet, with no I/O and no earlier plan."""

import gc
import random
import statistics
import time
from dataclasses import replace

from benchmarks.meter import Runs
from benchmarks.sizes import Sizes
from tests.support import specs
from tests.support.world import NOW, TPU, World, held, request
from tpu_pools.model.pods import Pod, Requirement
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.planner.pipeline import plan
from tpu_pools.report.reasons import words
from tpu_sandbox import Sandbox

_SHAPES = {"v6e-8": 0.1, "v6e-16": 0.2, "v6e-32": 0.3, "v6e-64": 0.4}
_TEAMS = ("red", "green", "blue", "default")


def planning(box: Sandbox, sizes: Sizes) -> Runs:
    counts = {"slices": sizes.fleet, "pods": 10 * sizes.fleet, "asks": 5 * sizes.fleet // 2}
    snapshot, times = _crowded(*counts.values()), []
    for _ in range(5):
        gc.collect()
        began = time.process_time()
        plan(replace(snapshot), words)  # A copy has none of the cached properties.
        times.append(time.process_time() - began)
    yield "preempting", counts | {"seconds": statistics.median(times)}


def _crowded(slice_count: int, pod_count: int, ask_count: int) -> Snapshot:
    """Four shapes on a full reservation, with teams and preemption. A twentieth of it is idle."""
    dice = random.Random(0)
    sizes = {f"s{i}": round(slice_count * share) for i, share in enumerate(_SHAPES.values())}
    chips = sum(size * int(shape[4:]) for size, shape in zip(sizes.values(), _SHAPES, strict=True))
    keys = {"capacity": {"reservation": "r"}, "preemption": {}}
    sets = {
        name: specs.demand(0, sizes[name], accelerator=shape, **keys)
        for name, shape in zip(sizes, _SHAPES, strict=True)
    }
    quota = {"guaranteed": {"v6e": chips // 4}, "max": {"v6e": chips // 2}}
    teams = {team: quota | {"namespaces": [team]} for team in _TEAMS[:-1]}
    world = World(sets, reservations={"r": {"name": "r", "chips": chips}}, teams=teams)
    blank, pods, pools, leases, nodes = world.snapshot, [], {}, {}, []

    def terms() -> dict[str, object]:
        since = NOW - dice.uniform(0, 36_000)
        return {"team": dice.choice(_TEAMS), "priority": dice.randrange(3), "since": since}

    for name, size in sizes.items():
        for index in range(size):
            is_idle, world.snapshot = dice.random() < 0.05, blank
            world.pool(name, index, **({} if is_idle else held(f"{name}-{index}", **terms())))
            pools |= world.snapshot.pools
            leases |= world.snapshot.leases
            nodes += world.snapshot.nodes
            busy = () if is_idle else world.snapshot.nodes
            pods += (Pod(f"default/{node.name}", node.name, chips=4) for node in busy)
    pods = pods[: round(pod_count * 0.9)]
    for number in range(pod_count - len(pods)):
        job = number // 4
        selector = ((Requirement("tpu-pools/set", "In", ("s1",)),),)
        pod = Pod(f"{_TEAMS[job % 4]}/{number}", None, NOW - job, chips=4, group=f"job-{job}")
        pods.append(replace(pod, terms=selector, tolerations=(TPU,)))
    asks = [
        request(f"job-{it}", size, size, dice.choice([*sizes]), waiter=True, **terms())
        for it, size in enumerate(dice.choices((1, 1, 2, 4), k=ask_count))
    ]
    return replace(blank, pools=pools, leases=leases, nodes=nodes, pods=pods, asks=asks)
