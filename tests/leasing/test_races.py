"""A grant against a shrink, in compare-and-swap races on the real API server."""

import asyncio
import random
from collections import defaultdict
from dataclasses import replace
from unittest import mock

from tests.support.fleet import TOKEN
from tests.support.specs import FLEET, fixed, name
from tpu_pools import AsyncFleetClient
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.provisioner import lifecycle

HEATS, LANES = 4, 50
LIMITS = {"writesPerMinute": 10**6, "requestTimeout": 30}


def sets(size):
    """A set for each lane, so that every job goes for a pool of its own.

    The race is for the Lease. Flex-start pools can be leased with no nodes, which saves time.
    """
    return {f"lane{lane}": fixed(size, capacity="flex-start") for lane in range(LANES)}


class StartingGate:
    """Holds each side's first swap of a pool's Lease until the other side's is ready too."""

    def __init__(self, chance):
        self._chance = chance
        self._gates = defaultdict(lambda: asyncio.Barrier(2))
        self._arrived = set()
        self.jobs_ready = asyncio.Event()
        self.statuses = defaultdict(dict)

    async def __call__(self, call, forward):
        side = "job" if call.holder else "round"
        if not call.pool or (call.pool, side) in self._arrived:
            return await forward()
        self._arrived.add((call.pool, side))
        if len(self._arrived) == LANES:
            self.jobs_ready.set()
        await self._gates[call.pool].wait()
        await asyncio.sleep(self._chance.uniform(0, 0.02))
        reply = await forward()
        self.statuses[call.pool][side] = reply.status
        return reply


async def ask(store, set_name):
    terms = {"serial": store.clock.now(), "renewed": store.clock.now(), "duration": 3600}
    terms |= {"owner": "job", "waiter": True, "once": True, "min": 1, "max": 1}
    await store.save_with_namespace(AskLease(set=set_name, holder="job", **terms))


def test_in_200_races_no_holder_loses_its_pool_and_both_sides_win_some(fleet, tap, capsys):
    gke, chance = fleet.sandbox.gke, random.Random(0)
    gke.writes_per_minute = LIMITS["writesPerMinute"]
    full, empty = (fleet.parse(sets(size), limits=LIMITS, timeout="2h") for size in (1, 0))
    everyone = {name(key, 0) for key in full.sets}

    async def heat(run, client):
        await lifecycle.up(run, full, TOKEN)
        gke.clear_log()
        tap.calls.clear()
        store = await client.provisioner.cloud.store()
        await store.record()
        await asyncio.gather(*(ask(store, key) for key in full.sets))
        tap.intercept = gate = StartingGate(chance)
        granting = asyncio.create_task(client.provisioner.granting.reconcile())
        await gate.jobs_ready.wait()
        # On a slow machine the held granter's Lease lapses, and `up` would grant instead of racing.
        with mock.patch.object(run.provisioner.granting, "reconcile", return_value=False):
            await lifecycle.up(run, empty, TOKEN)
        await asyncio.wait_for(granting, 30)
        tap.intercept = None

        await client.provisioner.granting.reconcile()
        asks = (await store.leases()).asks
        held = {pool for it in asks for pool in it.reply.slices}
        assert gate.statuses == {
            pool: {"job": 200, "round": 409} if pool in held else {"job": 409, "round": 200}
            for pool in everyone
        }
        assert fleet.pools() == held
        assert set(fleet.sent("DELETE")) == everyone - held
        await asyncio.gather(
            *(store.save(replace(it, answer=None, done=True, has=())) for it in asks)
        )
        await client.provisioner.granting.reconcile()
        assert not (await store.leases()).asks
        return len(held)

    async def heats(run):
        async with AsyncFleetClient(FLEET, cluster=fleet.sandbox.cluster) as client:
            return [await asyncio.wait_for(heat(run, client), 240) for _ in range(HEATS)]

    fleet.spec = full
    jobs_won = sum(fleet.run(heats))
    with capsys.disabled():
        print(f"\nof {HEATS * LANES} races, a grant won {jobs_won}", end=" ")
        print(f"and delete won {HEATS * LANES - jobs_won}")
    assert 0 < jobs_won < HEATS * LANES
