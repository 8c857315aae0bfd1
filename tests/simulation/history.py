"""One seeded history: a storm, then a calm in which the fleet must converge and be destroyed.

The storm is 45 s of faults, in which a create takes 6 s. The seed draws:

- Operators: resizes, spec changes, rolls, adoption, abandon, force and destroy, on up to two sets.
- Scripts and jobs: pins, requests, drains, freezes, pods, and holders that resize and re-attach.
  Some have only the job role, and one forges its answer. With the autoscalers, up to four processes
  write and try to grant.
- Sharing, in 30% of seeds: teams, preemption, schedules, `maxSurge`, `returnToPreferred` and
  `waitForCapacity`; after the calm, 25 s in which six jobs compete under faults.
- The cloud: stockouts, failed and hung operations, preemptions, a busy cluster, others' use of the
  reservation, and pools and Leases deleted by hand.
- Wrong state: short, empty or stale lists of pools; the namespace rolled back or emptied; every
  node unready at once; nodes that come back without their fence; refused node patches.
- The network: throttling, lost replies, late requests and Kubernetes outages; watches that lag,
  break and expire.
- Each process: a crash, or a stall of up to 30 s, before any request or after any reply.

`referee` says what is checked. If an outage outlasts the storm, the operator replaces the pools
that lost their hosts.
"""

import asyncio
import logging
import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tests.simulation.actors import TOKEN, Actors
from tests.simulation.referee import EPOCH, capacity_of, hosts_of, is_shared, set_of, state_of
from tests.simulation.scenario import ADOPTABLE, AUTOSCALED, ROOM_FOR_ALL, Weather
from tests.simulation.virtual_time import VirtualLoop, now
from tests.simulation.world import World
from tests.support import specs
from tpu_pools import AsyncFleetClient, LeaseTimeout, NodePoolError
from tpu_pools.client.autoscale import Autoscaler
from tpu_pools.client.freezing import thaw
from tpu_pools.provisioner import lifecycle
from tpu_pools.provisioner.converge import Run

STORM = 45
"""Seconds of virtual time: about seven times what a create takes."""
SCRAMBLE = 25


def run_history(seed, prepare=None, shares=None, pools=None):
    """Returns the world, with its `violations` and its `trace`. A seed always runs the same way."""
    random.seed(seed)  # For the product's jitter.
    logging.disable()
    loop = VirtualLoop()
    try:
        return loop.run_until_complete(_history(seed, prepare, shares, pools))
    finally:
        abandon(loop)
        logging.disable(logging.NOTSET)


async def _history(seed, prepare, shares, pools):
    dice = random.Random(seed)
    world = World(seed)
    if shares is not None:
        world.sharing.is_on = shares
    # A history with a sabotage keeps to the pools that it was written for.
    shares_pools = prepare is None and random.Random(f"pools {seed}").random() < 0.35
    asyncio.get_running_loop().set_exception_handler(world.callback_failed)
    actors = Actors(world, dice, shares_pools if pools is None else pools)
    actors.set_weather(Weather.drawn(dice))
    world.reserve(actors.reservation, dice.choice([0, 8]))
    for name in (specs.name("a", dice.choice([4, 5])), *ADOPTABLE.values()):
        world.gke.add_pool(specs.foreign_pool(name))
    world.gke.add_pool(
        specs.foreign_pool("theirs", labels={"tpu-pools/fleet": "x", "tpu-pools/set": "a"})
    )
    for name in AUTOSCALED.values() if actors.declarations.shares_pools else ():
        world.gke.add_pool(specs.autoscaled_pool(name, 2))
    if prepare:
        prepare(actors)
    try:
        async with asyncio.timeout(3000):
            await _storm(actors)
            if not world.violations:
                await _calm(actors)
    except Exception as error:
        world.violated(f"the history ended with {error!r}")
        world.error = world.error or error
    return world


async def _storm(actors):
    world = actors.world
    cast = [
        actors.operator,
        actors.script,
        actors.holder,
        actors.holder,
        actors.cloud,
    ]
    cast += [actors.forger] * actors.forgers
    cast += [actors.autoscaler] * actors.autoscalers + [actors.scheduler] * actors.schedulers
    playing = asyncio.gather(*(actor() for actor in cast))
    await asyncio.wait([playing], timeout=STORM)
    world.log("the storm ends")
    actors.wind_down()
    actors.set_weather(Weather())
    await playing
    world.gke.set_stock(None)
    world.gke.cancel_failures()
    world.gke.finish_creates()
    # Long enough for a dead holder's lease, its TTL, and a dead waiter's request to run out.
    await asyncio.sleep(200)


async def _calm(actors):
    world, dice, declarations = actors.world, actors.dice, actors.declarations
    world.reserve(ROOM_FOR_ALL, 0)
    declarations.make_room()
    world.referee.thawing()
    stored = world.kube.objects["configmaps"]
    if "record" in stored or "writer" in world.kube.objects["leases"]:
        await thaw(Run(actors.process("script").provisioner, declarations.spec().limits, 300), None)
    if dice.random() < 0.6 or world.sharing.is_on or "record" not in stored:
        _clear_the_way(world, declarations.spec())
        await _up(actors)
        if dice.random() < 0.3 and not world.violations:
            await _ask_for_too_much(actors)
        if world.sharing.is_on and not world.violations:
            await _contend(actors)
            await _scramble(actors)
        if dice.random() < 0.3 and not world.violations:
            await _roll(actors)
    await _settle(actors, lambda run: lifecycle.destroy(run, TOKEN), lambda _: None)

    await asyncio.sleep(60)
    stored = {*world.kube.objects["leases"], *world.kube.objects["configmaps"]}
    left = {*world.our_node_pools(), *(it for it in stored if it.startswith(("pool-", "record")))}
    for name in world.node_pools.keys() & AUTOSCALED.values():
        if world.node_pools[name]["autoscaling"] != specs.AUTOSCALING:
            left.add(f"{name} without its autoscaling")
    # The documented limit: with neither a Lease nor the fleet's labels, a pool is somebody else's.
    nodes = set(world.kube.objects["nodes"])
    nodes = nodes.difference(*map(world.nodes_of, world.referee.untraceable))
    left |= {f"taints on {node}" for node in nodes if world.marks_on(node) or world.fence_on(node)}
    if left:
        world.violated(f"destroy left {sorted(left)}")


def _clear_the_way(world, spec):
    """A set with a job needs its own names back, which abandoned pools may have."""
    ours = world.our_node_pools()
    for name in (name for name, declared in spec.sets.items() if declared.job):
        for pool in specs.names(name, 0, 1, 2, 3) & (world.node_pools.keys() - ours.keys()):
            world.gke.remove_pool(pool)


async def _up(actors):
    spec = actors.declarations.spec()

    async def up(run):
        plan, *_ = await lifecycle.up(run, spec, TOKEN)
        if plan.outage:
            await _replace_lost_pools(actors)
        return plan

    await _settle(actors, up, partial(_unsettled, actors.world, spec))


async def _replace_lost_pools(actors):
    """The repair guard leaves it to the operator to end an outage whose hosts never come back."""
    world = actors.world
    lost = [
        name
        for name, pool in world.ours().items()
        if pool["status"] == "RUNNING" and capacity_of(pool) != "spot" and not _whole(world, name)
    ]
    if len(lost) > 2:
        client = AsyncFleetClient.over(actors.process("script").provisioner)
        for name in lost:
            await client.replace(name)


def _whole(world, name):
    pool = world.pools[name]
    return world.hosts[name] == hosts_of(pool) or capacity_of(pool) == "flex-start"


async def _ask_for_too_much(actors):
    """Two jobs each want a whole set. Whoever is not served must be told something of use."""
    world, client = actors.world, AsyncFleetClient.over(actors.process("holder").provisioner)

    async def ask(name, holder, slices):
        with suppress(LeaseTimeout):
            return await client.acquire(name, holder=holder, slices=slices, timeout=5, ttl=0)

    for name, declared in actors.declarations.spec().sets.items():
        if most := declared.scaling.bounds[1]:
            asks = {
                holder: asyncio.create_task(ask(name, holder, most)) for holder in ("one", "two")
            }
            await asyncio.sleep(3)
            told = {}
            for holder in (holder for holder in asks if not asks[holder].done()):
                world.tally["explained"] += 1
                told[holder] = {reason.kind for reason in await client.why(holder)} - {"standing"}
            leases = dict(zip(asks, await asyncio.gather(*asks.values()), strict=True))
            for holder, kinds in told.items():
                if not (kinds if leases[holder] else kinds - {"pools-free"}):
                    world.violated(f"{holder} waits for set {name}, and is told only {kinds}")
            for lease in filter(None, leases.values()):
                await lease.release()


async def _contend(actors):
    """An urgent job that growth can serve, and one that nothing can, must cost nobody a pool."""
    world, spec = actors.world, actors.declarations.spec()
    client = AsyncFleetClient.over(actors.process("holder").provisioner)
    status = await client.status()
    for name, declared in spec.sets.items():
        most, zones = declared.scaling.bounds[1], {offer.zone for offer in spec.offers(name)}
        drained = any(pool.drained for pool in status.sets[name].pools)
        if not declared.preemption or most < 2 or len(zones) > 1 or drained:
            continue
        await client.unpin(name)
        autoscaler = Autoscaler(actors.process("autoscaler").provisioner)
        running, ask = asyncio.create_task(autoscaler.run()), partial(client.acquire, name, ttl=0)
        world.tally["contests"] += 1
        world.umpire.forbids = "growth can serve the waiter"
        async with (
            ask(holder="low", timeout=200),
            ask(holder="high", slices=most - 1, priority=9, timeout=200),
        ):
            # The successor of a pool that is held is one more to be had.
            world.umpire.forbids = not declared.return_to_preferred and "the waiter would not fit"
            with suppress(LeaseTimeout):
                await (await ask(holder="middle", slices=2, priority=5, timeout=8)).release()
        world.umpire.forbids = None
        autoscaler.stop()
        await running
        await _up(actors)
        return


async def _scramble(actors):
    """Teams compete for a whole fleet. The network misbehaves again, and processes crash."""
    client = AsyncFleetClient.over(actors.process("script").provisioner)
    sets = actors.declarations.spec().sets
    actors.wanted = [name for name, declared in sets.items() if declared.scaling.bounds[1]]
    if not actors.wanted:
        return
    for name in actors.wanted:
        await client.unpin(name)
        await client.create_pools_to(name, sets[name].scaling.bounds[1], wait=False, ttl=SCRAMBLE)
    actors.acting = actors.jobs_have_pods = actors.is_scrambling = True
    actors.set_weather(Weather.drawn(actors.dice))
    cast = [actors.autoscaler, actors.scheduler, *[actors.holder] * 6]
    playing = asyncio.gather(*(actor() for actor in cast))
    await asyncio.sleep(SCRAMBLE)
    actors.wind_down()
    actors.set_weather(Weather())
    await playing
    await asyncio.sleep(200)
    await _up(actors)


async def _roll(actors):
    """Replace every pool. The network misbehaves again, but nothing else takes a pool down."""
    world, dip = actors.world, 3 * actors.declarations.limits["settle"] + 1
    # A pool whose hold has only just been ended may yet go for lack of demand, which is no roll.
    holds = (state_of(it).get("former", {}) for it in world.kube.objects["leases"].values())
    if any(EPOCH + now() < hold["end"][0] + dip for hold in holds if hold.get("end")):
        await asyncio.sleep(dip)
        await _up(actors)
    sizes = Counter(map(set_of, world.ours().values()))
    sets = actors.declarations.spec().sets
    world.referee.rolling = {name: (sizes[name], sets[name].max_unavailable) for name in sets}
    actors.declarations.outdate()
    actors.set_weather(replace(Weather.drawn(actors.dice), crash=0))
    await _up(actors)
    actors.set_weather(Weather())
    world.referee.rolling = {}


async def _settle(actors, command, unsettled):
    """Run a command until it has its way: a TTL may only start when a round first looks."""
    world, spec = actors.world, actors.declarations.spec()
    for attempt in range(7):
        try:
            problem = unsettled(
                await command(actors.pulumi_run(actors.process("pulumi"), spec, 300))
            )
        except NodePoolError as error:
            problem = repr(error)
        if not problem:
            return
        world.log(f"not yet: {problem}")
        # A pod's TTL is the default one, five minutes, if its set was unknown when it was seen.
        await asyncio.sleep(10 if attempt < 5 else 300)
    world.violated(f"the fleet did not settle: {problem}")


def _unsettled(world, spec, plan):
    """What GKE and Kubernetes show that a converged fleet would not."""
    pools = world.ours()
    leases = {
        name.removeprefix("pool-"): state_of(lease)
        for name, lease in world.kube.objects["leases"].items()
        if name.startswith("pool-")
    }
    if leases.keys() != pools.keys() | world.our_node_pools().keys():
        return f"the leases are {sorted(leases)}"
    for name, pool in world.our_node_pools().items():
        is_made = pool["config"]["labels"].get("tpu-pools/shared") == "made"
        if is_made and all(it.get("nodePool") != name for it in pools.values()):
            return f"{name} is empty"
        if is_shared(pool) and pool.get("autoscaling", {}).get("enabled"):
            return f"{name} is autoscaled"
    for name, pool in pools.items():
        declared = spec.sets.get(set_of(pool))
        whole = _whole(world, name)
        if declared is None or pool["status"] not in ("RUNNING", "ERROR") or not whole:
            return f"{name} is {pool['status']} with {world.hosts[name]} hosts"
        without_a_past = pool.get("nodePool", name) in world.referee.without_a_past
        if outdated := _outdated(pool, declared, without_a_past):
            return f"{name} has an outdated {outdated}"
        if leases[name].get("hold"):
            return f"{name} has a holder that has gone"
        wanted = ["tpu-pools/drained"] if leases[name].get("drained") else []
        if any([t["key"] for t in world.marks_on(node)] != wanted for node in world.nodes_of(name)):
            return f"{name} has the wrong taints"
    for name, declared in spec.sets.items():
        count = sum(set_of(pool) == name for pool in pools.values())
        low, high = declared.scaling.bounds
        if not low <= count <= high or count != plan.sets[name].target.pools:
            return f"set {name} has {count} pools"
    return None


def _outdated(pool, declared, without_a_past):
    """A pool whose Lease is younger than itself keeps whatever its set does not declare."""
    config = pool["config"]
    closed = any(taint["key"] == "tpu-pools/lease-only" for taint in config["taints"])
    settings = {
        "shape": (hosts_of(pool), declared.shape.hosts),
        "disk": (config["diskSizeGb"], None if without_a_past else declared.disk_size_gb),
        "label": (config["labels"].get("team"), declared.labels.get("team")),
        "taint": (closed, declared.lease_only),
    }
    wrong = (
        what
        for what, (found, wanted) in settings.items()
        if found != wanted and (wanted or not without_a_past)
    )
    return next(wrong, None)


def abandon(loop):
    """Cancel the tasks of crashed processes, again and again, since their clean-ups hang too."""
    loop.set_exception_handler(lambda *_: None)
    while tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.sleep(0))
    loop.close()
