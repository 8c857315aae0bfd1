"""One seeded history: a storm, then calm, in which the fleet must converge and be destroyed."""

import asyncio
import logging
import random
from contextlib import suppress

from tests.simulation.actors import TOKEN, Actors
from tests.simulation.scenario import Weather
from tests.simulation.virtual_time import VirtualLoop, now
from tests.simulation.world import World
from tests.support import specs
from tpu_pools import NodePoolError
from tpu_pools.provisioner import lifecycle

STORM = 45
"""Seconds of virtual time: about seven times what a create takes."""


def run_history(seed, prepare=lambda actors: None):
    """Returns the world, with its `violations` and its `trace`. A seed always runs the same way."""
    random.seed(seed)  # For the product's jitter.
    logging.disable()
    loop = VirtualLoop()
    try:
        return loop.run_until_complete(_history(seed, prepare))
    finally:
        _abandon(loop)
        logging.disable(logging.NOTSET)


async def _history(seed, prepare):
    dice = random.Random(seed)
    world = World(seed)
    actors = Actors(world, Weather.drawn(dice), dice)
    world.add_foreign(specs.foreign_pool(specs.name("a", 4 if dice.random() < 0.5 else 5)))
    world.add_foreign(
        specs.foreign_pool("theirs", labels={"tpu-pools/fleet": "x", "tpu-pools/set": "a"})
    )
    prepare(actors)
    try:
        async with asyncio.timeout(3000):
            await _storm(actors)
            if not world.violations:
                await _calm(actors)
    except Exception as error:
        world.violated(f"the history ended with {error!r}")
        world.error = error
    return world


async def _storm(actors):
    world = actors.world
    world.gke.throttle(actors.weather.throttled)
    world.gke.lose_replies(actors.weather.lost)
    cast = [
        actors.operator,
        actors.script,
        actors.holder,
        actors.holder,
        actors.scheduler,
        actors.cloud,
    ]
    cast += [actors.autoscaler] * actors.autoscalers
    playing = asyncio.gather(*(actor() for actor in cast))
    await asyncio.wait([playing], timeout=STORM)
    world.log("the storm ends")
    actors.wind_down()
    actors.weather.calm()
    world.gke.throttle(0)
    world.gke.lose_replies(0)
    await playing
    world.gke.set_stock(None)
    # Long enough for a dead holder's lease, its TTL, and a dead waiter's request to run out.
    await asyncio.sleep(200)


async def _calm(actors):
    world = actors.world
    actors.declarations.make_room()
    spec = actors.declarations.spec()

    async def settle(command, settled):
        """Run a command until it has its way: a TTL may only start when a round first looks."""
        for _ in range(6):
            with suppress(NodePoolError):
                result = await command(actors.pulumi_run(actors.process("pulumi"), spec, 300))
                if not (problem := settled(result)):
                    return
                world.log(f"not yet: {problem}")
            await asyncio.sleep(10)
        world.violated(f"the fleet did not settle by {now():.0f} s")

    if actors.dice.random() < 0.6:
        await settle(
            lambda run: lifecycle.up(run, spec, TOKEN), lambda up: _unsettled(world, spec, up[0])
        )
    await settle(lambda run: lifecycle.destroy(run, TOKEN), lambda _: None)

    await asyncio.sleep(60)
    stored = {*world.kube.objects["leases"], *world.kube.objects["configmaps"]}
    if left := sorted(
        {*world.ours(), *(name for name in stored if name.startswith(("pool-", "record")))}
    ):
        world.violated(f"destroy left {left}")
    if any(world.gke.pools().get(name) != body for name, body in world.foreign.items()):
        world.violated("a foreign pool has changed")


def _unsettled(world, spec, plan):
    """What GKE and Kubernetes show that a converged fleet would not."""
    world.sync()
    pools, hosts = world.ours(), world.gke.hosts()
    for name, pool in pools.items():
        declared = spec.sets.get(pool["config"]["labels"]["tpu-pools/set"])
        whole = hosts[name] == 2 or pool["config"].get("flexStart")
        if declared is None or pool["status"] != "RUNNING" or not whole:
            return f"{name} is {pool['status']} with {hosts[name]} hosts"
        found = pool["config"]["diskSizeGb"], pool["config"]["labels"].get("team")
        if found != (declared.disk_size_gb, declared.labels.get("team")):
            return f"{name} is outdated"
        if any(
            len(world.kube.objects["nodes"][node]["spec"]["taints"]) > 1
            for node in world.nodes_of(name)
        ):
            return f"{name} is tainted"
    for name, declared in spec.sets.items():
        count = sum(pool["config"]["labels"]["tpu-pools/set"] == name for pool in pools.values())
        low, high = declared.scaling.bounds
        if not low <= count <= high or count != plan.sets[name].target.pools:
            return f"set {name} has {count} pools"
    leases = {
        name.removeprefix("pool-")
        for name in world.kube.objects["leases"]
        if name.startswith("pool-")
    }
    return None if leases == pools.keys() else f"the leases are {sorted(leases)}"


def _abandon(loop):
    """Cancel the tasks of crashed processes, again and again, since their clean-ups hang too."""
    loop.set_exception_handler(lambda *_: None)
    while tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.sleep(0))
    loop.close()
