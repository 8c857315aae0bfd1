"""One busy history: one to three days with more jobs than chips, and no faults but stockouts.

The seed draws several shapes on one reservation, teams, gangs, two zones, elastic jobs and a few
very long holds, but no pods, pins or schedules. `fairness` checks each rule of the line.
"""

import asyncio
import itertools
import logging
import random
from contextlib import ExitStack, suppress
from unittest.mock import patch

from tests.simulation.fairness import Judge
from tests.simulation.history import abandon
from tests.simulation.process import CLUSTER, Process
from tests.simulation.referee import EPOCH, capacity_of, holder_of, set_of, state_of
from tests.simulation.scenario import Weather
from tests.simulation.standing import Ask, Fleet
from tests.simulation.virtual_time import VirtualLoop, now
from tests.simulation.world import World
from tests.support import specs
from tpu_pools import AsyncFleetClient, Elastic, LeaseTimeout, Resize
from tpu_pools.client.autoscale import Autoscaler
from tpu_pools.model.plan import Options
from tpu_pools.provisioner import lifecycle
from tpu_pools.provisioner.converge import Run
from tpu_pools.spec.fleet import FleetSpec

HOUR, DAY = 3600, 86_400
_RESERVED = {"reservation": "res", "zone": specs.ZONE}
_SPOT = {"type": "spot", "zone": specs.ZONE}
_ABROAD = {"type": "on-demand", "zone": "us-east5-a"}
_SHAPES = {"small": 4, "medium": 8, "twin": 8, "large": 16}
_LIMITS = {"poll": 3, "settle": 5, "retryAfter": 120}
_JOBS = 20
"""About how many would come if none had to wait. The CPU time of a history follows this."""
_LOOK_EVERY = 100
"""How often an elastic job calls `decide`."""


async def _never_grant(granter):
    await granter._satisfied.wait()
    granter._task = None


_SLOW_PULSE = {
    "client.ask_handle._LONGEST_PAUSE": DAY,
    "client.lease.LIFETIME": DAY,
    "client.fallback_granter.FallbackGranter._run": _never_grant,
    "client.autoscale.RESYNC": DAY / 4,
    "client.heartbeat.INTERVAL": DAY / 4,
    "client.heartbeat.Heartbeat.is_live": lambda *_: True,
    "provisioner.grant_controller._LONGEST_PAUSE": DAY / 4,
    "kube.api._WATCH_SECONDS": (DAY, 2 * DAY),
}
"""Renewals, heartbeats and polls, which guard against deaths and broken connections.

There are none here, and these would be nearly all of the work. No decision may rest on them: a
round that fails to wake for a deadline is hours late, and the judge sees that.
"""


def run_busy(seed, prepare=None):
    """Returns the world, with its `violations`, `trace` and `tally`. `prepare` gets the `Scene`."""
    random.seed(seed)  # For the product's jitter.
    logging.disable()
    loop = VirtualLoop()
    with ExitStack() as stack:
        for name, value in _SLOW_PULSE.items():
            stack.enter_context(patch(f"tpu_pools.{name}", value))
        stack.callback(logging.disable, logging.NOTSET)
        stack.callback(abandon, loop)
        return loop.run_until_complete(_history(seed, prepare))


async def _history(seed, prepare):
    scene = Scene(seed)
    if prepare:
        prepare(scene)
    try:
        await scene.play()
    except Exception as error:
        scene.world.violated(f"the history ended with {error!r}")
        scene.world.error = error
    return scene.world


class BusyWorld(World):
    """It ends at the first violation, and tells when the fleet has been written to."""

    def __init__(self, seed):
        super().__init__(seed)
        self.sharing.is_on = False
        self.stirred, self.broken = asyncio.Event(), asyncio.Event()

    def violated(self, text):
        super().violated(text)
        self.broken.set()

    def sync(self):
        before = self.pools
        super().sync()
        if before != self.pools:
            self.stirred.set()

    def call_kubernetes(self, sender, method, path, params, body):
        if method == "GET":
            return super().call_kubernetes(sender, method, path, params, body)
        name = path.rpartition("/")[2]
        before = self.kube.objects["leases"].get(name)
        status, reply = super().call_kubernetes(sender, method, path, params, body)
        if name.startswith("pool-") or name == "notes":
            self.stirred.set()
        if before and method == "PUT" and status == 200 and name.startswith("pool-"):
            self._note_preemption(name.removeprefix("pool-"), before, reply)
        return status, reply

    def _note_preemption(self, pool, before, after):
        holder = holder_of(before)
        if holder not in (None, holder_of(after)):
            end = state_of(after).get("former", {}).get("end") or [None] * 3
            notice = state_of(before).get("notice")
            if end[2] == "preempted" and notice and notice["deadline"] <= EPOCH + now():
                self.tally["preemptions"] += 1
                self.referee.evicted(pool)


class Scene:
    """What a seed draws. Until `play`, `config` and the numbers can be changed."""

    def __init__(self, seed):
        self.seed, self.world = seed, BusyWorld(seed)
        dice = random.Random(f"busy {seed}")
        self.config = _fleet(dice)
        self.length = dice.triangular(1, 3, 1) * DAY
        self.users = dice.choice([5, 6, 8])
        cycle = self.length * self.users / _JOBS
        self.job_length = cycle * dice.choice([0.35, 0.5, 0.8])
        self.pause = cycle - self.job_length
        self.long_jobs, self.stockouts = dice.choice([1, 2]), dice.choice([1, 2])
        self._network = Weather(latency=0.002), dice
        self._serial = itertools.count()

    async def play(self):
        world, config = self.world, self.config
        world.log(f"the fleet is {config}")
        world.reserve(config["reservations"]["res"]["chips"], 0)
        world.sharing.teams = config["teams"]
        self.fleet, spec = Fleet(config), FleetSpec.parse(config)
        self.judge = Judge(world, self.fleet)
        run = Run(self._process("pulumi").provisioner, spec.limits, 900, Options())
        await lifecycle.up(run, spec, "the-stack")
        autoscaler = Autoscaler(
            self._process("autoscaler").provisioner,
            on_error=lambda error: world.violated(f"a round raised {error!r}"),
        )
        cast = [autoscaler.run(), self.judge.watch(), self._days(), world.broken.wait()]
        done, _ = await asyncio.wait(map(asyncio.create_task, cast), return_when="FIRST_COMPLETED")
        for task in done:
            task.result()

    async def _days(self):
        """When they are over, nobody new comes, and those who wait get their turns."""
        cast = [self._cloud, *[self._user] * self.users, *[self._server] * self.long_jobs]
        playing = asyncio.gather(
            *(it(random.Random(f"busy {self.seed} {place}")) for place, it in enumerate(cast))
        )
        await asyncio.wait([playing], timeout=self.length + 5 * DAY)
        if playing.done():
            playing.result()
        await asyncio.sleep(HOUR)
        self.judge.close()

    async def _cloud(self, dice):
        """Stock outside the reservation runs low for a while, and a gang asks for more."""
        sets, client = self.fleet.sets.values(), self._client()
        places = [(each, it) for each in sets for it in each.entries if not it.is_reserved]
        places += [(each, it) for each, it in places if not each.reserved] * 2
        gangs = []
        for _ in range(self.stockouts if places else 0):
            await asyncio.sleep(dice.uniform(0, 1.5) * self.length / self.stockouts)
            declared, entry = dice.choice(places)
            pools = self.world.ours().values()
            there = [it for it in pools if (capacity_of(it), *it["locations"]) == entry]
            own, left = sum(set_of(it) == declared.name for it in there), dice.choice([0, 1, 1, 2])
            self._set_stock(entry, len(there) + left)
            await asyncio.sleep(dice.uniform(10, 600))
            size = min(own + left + 1, declared.most)
            ask = Ask(f"job{next(self._serial)}", declared.name, "default", 2, size, size)
            gangs.append(asyncio.create_task(self._job(client, dice, ask, HOUR)))
            await asyncio.sleep(dice.uniform(1.5, 3) * HOUR)
            self._set_stock(entry, None)
        await asyncio.gather(*gangs)

    def _set_stock(self, entry, slices):
        self.world.log(f"the stock of {entry.kind} in {entry.zone} is {slices}")
        self.world.gke.set_stock(slices, entry.zone, entry.kind)
        self.judge.stocked(entry, slices)

    async def _user(self, dice):
        client = self._client()
        while True:
            await asyncio.sleep(dice.uniform(0, 2 * self.pause))
            if now() > self.length:
                return
            ask = self._draw(dice)
            await self._job(client, dice, ask, self.job_length * dice.uniform(0.1, 1.9))
            while dice.random() < 0.25 and now() < self.length:
                self.world.tally["restarts"] += 1
                await asyncio.sleep(dice.uniform(1, 8))
                await self._job(client, dice, ask, self.job_length * dice.uniform(0.1, 1))

    async def _server(self, dice):
        """One small job that outlasts the patience of those who wait for it."""
        await asyncio.sleep(dice.uniform(0, self.length / 3))
        ask = self._draw(dice)._replace(least=1, most=1)
        await self._job(self._client(), dice, ask, self.length * dice.uniform(0.4, 0.7))

    def _draw(self, dice):
        """Now and then, one that this fleet can never serve."""
        fleet = self.fleet
        names = [name for name, it in fleet.sets.items() for _ in range(5 if it.reserved else 1)]
        while True:
            name, team = dice.choice(names), dice.choice([*fleet.teams, "default"])
            least, declared = dice.choice([1, 1, 1, 2, 2, 3, 4]), fleet.sets[name]
            most = least + (dice.choice([1, 2]) if dice.random() < 0.2 else 0)
            is_refused = least > declared.most or least * declared.chips > fleet.cap(team)
            is_huge = least * declared.chips > fleet.chips * 0.7
            if not is_refused and not (is_huge and dice.random() < 0.6):
                holder, priority = f"job{next(self._serial)}", dice.choice([0, 0, 1, 2])
                return Ask(holder, name, team, priority, least, most)

    async def _job(self, client, dice, ask, seconds):
        """A victim asks again, for half of its time."""
        self.world.sharing.jobs[ask.holder] = ask.team, ask.priority
        run = self._elastic if ask.most > ask.least else self._gang
        while True:
            gives_up = dice.random() < 0.1 or not self.fleet.could_serve(ask)
            timeout = self.job_length * dice.uniform(0.5, 3) if gives_up else None
            self.judge.asked(ask._replace(since=now()))
            if not await run(client, dice, ask, seconds, timeout):
                return
            seconds /= 2
            await asyncio.sleep(dice.uniform(1, 8))

    async def _gang(self, client, dice, ask, seconds, timeout):
        """Returns whether it was preempted. Half of the jobs heed a notice."""
        if not (lease := await self._acquire(client, ask, ask.least, timeout)):
            self.judge.left(ask.holder)
            return False
        ends, heeds = now() + seconds, dice.random() < 0.5
        while now() < ends and not lease.lost:
            if await lease.wait_for_trouble(ends - now()):
                await asyncio.sleep(dice.uniform(2, 30))
                if heeds and lease.reclaimed:
                    break
                await asyncio.sleep(0 if lease.reclaimed else _LOOK_EVERY)
        is_victim = lease.reclaimed
        await self._release(lease)
        return is_victim

    async def _elastic(self, client, dice, ask, seconds, timeout):
        """Returns whether it was preempted. It runs on as many slices as `decide` says."""
        scaling, lease, is_victim = Elastic(ask.least, ask.most), None, False
        ends = now() + (timeout or 9 * DAY)
        async with client.request(ask.set, scaling=scaling, **_terms(ask)) as request:
            while now() < ends:
                running = len(lease.slices) if lease else 0
                decision = await request.decide(running)
                slices = decision.slices if isinstance(decision, Resize) else running
                if is_victim := bool(lease) and min(slices, running) < ask.least:
                    break
                if slices and not lease:
                    if lease := await self._acquire(client, ask, slices, 0):
                        ends = now() + seconds
                elif slices != running:
                    self.world.tally["resizes"] += 1
                    with suppress(LeaseTimeout):
                        await lease.resize(slices, timeout=0)
                        self.world.referee.handed(lease, now())
                self.judge.decided(ask.holder, slices, len(lease.slices) if lease else 0)
                await self._rest(lease, dice, min(slices, running))
            self.judge.left(ask.holder)
        if lease:
            await self._release(lease)
        return is_victim

    async def _rest(self, lease, dice, kept):
        """A job that has lost a pool looks at once, so its request does not stand in the line.

        It meant to keep `kept` slices, and may have lost one of those while it was deciding.
        """
        if not lease:
            await asyncio.sleep(_LOOK_EVERY * dice.uniform(0.5, 1))
        else:
            had = max(kept, len(lease.slices))
            await lease._handle.until(lambda: len(lease.slices) < had, now() + _LOOK_EVERY)

    async def _acquire(self, client, ask, slices, timeout):
        with suppress(LeaseTimeout):
            lease = await client.acquire(ask.set, slices=slices, timeout=timeout, **_terms(ask))
            self.world.referee.handed(lease, now())
            return lease
        return None

    async def _release(self, lease):
        self.judge.left(lease.holder)
        await lease.release()
        self.world.referee.restarted(lease.holder)

    def _process(self, role):
        name = f"{role}{next(self._serial)}"
        return Process(name, self.world, *self._network, is_job=role == "user")

    def _client(self):
        return AsyncFleetClient.over(self._process("user").provisioner)


def _terms(ask):
    return {"holder": ask.holder, "team": ask.team, "priority": ask.priority, "duration": DAY}


def _fleet(dice):
    chips = dice.choice([32, 40, 48])
    names = dice.sample(list(_SHAPES), dice.choice([2, 2, 3]))
    preempts = dice.choice([0, 0.6, 0.6, 1])
    sets = {name: _set(dice, _SHAPES[name], chips, dice.random() < preempts) for name in names}
    if dice.random() < 0.7:
        capacity = dice.choice([[_ABROAD], [_ABROAD], [_ABROAD, _SPOT]])
        sets["burst"] = _set(dice, 4, chips, preempts=False) | {"capacity": capacity}
    if (kept := dice.choice([*names, None])) and _SHAPES[kept] < chips / 2:
        sets[kept]["scaling"]["min"] = 1
    red, blue = dice.choice([8, 16, 16, 24]), dice.choice([8, 16])
    teams = {
        "red": {"guaranteed": {"v6e": red}, "max": {"v6e": red + dice.choice([0, 8, 16])}},
        "blue": {"guaranteed": {"v6e": min(blue, chips - red)}},
        "green": {"max": {"v6e": dice.choice([16, 24])}},
    }
    return {
        "fleet": specs.FLEET,
        "cluster": CLUSTER,
        "reservations": {"res": {"name": "res", "chips": chips}},
        "teams": teams,
        "sets": sets,
        "limits": _LIMITS | {"patience": dice.choice([2, 6, 6]) * HOUR},
    }


def _set(dice, size, chips, preempts):
    abroad, spot = _ABROAD | {"max": dice.choice([1, 2, 3])}, _SPOT | {"max": dice.choice([1, 2])}
    capacity = dice.choice(
        [*[[_RESERVED]] * 4, *[[_RESERVED, abroad]] * 2, [abroad, _RESERVED], [_RESERVED, spot]]
    )
    keys = {
        "accelerator": f"v6e-{size}",
        "capacity": capacity,
        "priority": dice.choice([0, 0, 1]),
        "ttlAfterFinished": dice.choice([0, 0, 600]),
    }
    if preempts:
        keys["preemption"] = {"grace": dice.choice([30, 120]), "minRuntime": dice.choice([0, 1800])}
    most = min(chips // size + dice.choice([0, 1]), dice.choice([4, 5, 6]))
    return specs.demand(0, most, spare=dice.choice([0, 0, 1]), **keys)
