"""A staged fleet with its autoscaler running, and the jobs that compete for it."""

import asyncio
from asyncio import sleep

from tests.simulation.referee import FENCE
from tests.simulation.virtual_time import now

CHIPS = 8
"""Of one slice of `specs.pool_set`."""
RESERVED = {"capacity": {"reservation": "res"}}
GRACE = 30
PREEMPTIBLE = {"preemption": {"grace": GRACE}}
HAND_OVER = 45
"""Long enough for an idle pool to be returned, and for another to be made of its chips."""


def team(guaranteed=0, cap=None):
    """In slices."""
    most = {} if cap is None else {"max": {"v6e": cap * CHIPS}}
    return {"guaranteed": {"v6e": guaranteed * CHIPS}} | most


def scheduled(pool_set, **window):
    """The stage's clock starts at 08:00."""
    return pool_set | {"scaling": pool_set["scaling"] | {"schedule": [window]}}


def aimed_at(holder):
    """What a static pod template says to run behind a holder's fence."""
    tolerations = [{"key": "google.com/tpu", "operator": "Exists"}, {"key": FENCE, "value": holder}]
    return {"nodeSelector": {FENCE: holder}, "tolerations": tolerations}


def noticed(leases):
    return [lease.holder for lease in leases if lease.reclaimed]


def served(asks):
    return [ask.get_name() for ask in asks if ask.done() and ask.result()]


async def running(stage, sets, reserved=None, **keys):
    """`reserved` is the size of the reservation `res`, in slices."""
    if reserved:
        stage.world.reserve(reserved * CHIPS, 0)
        keys = {"reservations": {"res": {"name": "res"}}} | keys
    await stage.up(sets, **keys)
    stage.autoscale()
    return Scene(stage)


class Scene:
    """Its jobs have only the job role. `client` is an operator's."""

    def __init__(self, stage):
        self.stage, self.client = stage, stage.client()
        self.jobs = stage.client(stage.process("job"))

    def start(self, holder, set_name="a", **terms):
        """A task, named after its holder, that waits for a lease."""

        async def acquire():
            return await self.jobs.acquire(set_name, holder=holder, **terms)

        return asyncio.create_task(acquire(), name=holder)

    async def ask(self, holder, set_name="a", **terms):
        """As `start`. Whatever happens after it is younger."""
        ask = self.start(holder, set_name, **terms)
        await sleep(3)
        return ask

    async def hold(self, holder, set_name="a", **terms):
        return await self.won(await self.ask(holder, set_name, **terms))

    async def hold_each(self, count, set_name="a", **terms):
        """Leases of one slice, the oldest first."""
        return [await self.hold(f"{set_name}{i}", set_name, **terms) for i in range(count)]

    def run(self, holder, set_name="a", *, lasts, **terms):
        """A whole job. The task's result is when it started."""

        async def job():
            async with self.jobs.acquire(set_name, holder=holder, **terms):
                started = now()
                await sleep(lasts)
            return started

        return asyncio.create_task(job(), name=holder)

    async def won(self, ask, within=HAND_OVER):
        await asyncio.wait([ask], timeout=within)
        if not ask.done():
            why = [f"{it.kind}: {it.message}" for it in await self.client.why(ask.get_name())]
            pools = sorted(self.stage.pools())
            raise AssertionError(f"{ask.get_name()} still waits, beside {pools}: {why}")
        return ask.result()

    async def release_in_turn(self, leases):
        """So slowly that whoever may take one slice has it before the next is free."""
        for lease in leases:
            await lease.release()
            await sleep(HAND_OVER)

    async def why(self, name):
        return [reason.kind for reason in await self.client.why(name)]
