"""Clients that run in their own process, so that they share no time or memory with the emulator.

Each prints its figures as one line of JSON.
"""

import asyncio
import json
import statistics
import sys
import time
from contextlib import AsyncExitStack

from tests.support.specs import FLEET
from tpu_pools import AsyncFleetClient
from tpu_pools.client.autoscale import Autoscaler
from tpu_pools.errors import LeaseTimeout
from tpu_pools.planner.pipeline import plan
from tpu_pools.report.reasons import words

SET = "set-0"
_LOOKS = 3
_HOLD = 0.1


async def rounds(client: AsyncFleetClient) -> dict[str, float]:
    """Let rounds take note of every pod, and then time the two halves of one."""
    await client.reconcile()
    snapshots, plans = [], []
    for _ in range(_LOOKS):
        began = time.perf_counter()
        snapshot = await client.provisioner.snapshot()
        taken = time.perf_counter()
        planned = plan(snapshot, words)
        plans.append(time.perf_counter() - taken)
        snapshots.append(taken - began)
        held = sum(pool.view.lease.is_held for pool in planned.pools())
        del snapshot, planned
    return {
        "snapshot": statistics.median(snapshots),
        "plan": statistics.median(plans),
        "held": held,
    }


async def acquire(client: AsyncFleetClient, times: int) -> dict[str, float]:
    """The first call, which connects, is among those timed."""
    waits = []
    for index in range(times):
        began = time.perf_counter()
        async with client.acquire(SET, holder=f"job-{index}"):
            waits.append(time.perf_counter() - began)
    p95 = statistics.quantiles(waits, n=20, method="inclusive")[-1]
    return {"p50": statistics.median(waits), "p95": p95, "first": waits[0]}


async def compete(client: AsyncFleetClient, holders: int) -> dict[str, float]:
    """Every holder has its own connections, and all ask at once."""
    in_use: list[str] = []
    figures = {"holders": holders, "unserved": 0, "clashes": 0}

    async def job(own: AsyncFleetClient, holder: str) -> None:
        try:
            async with own.acquire(SET, holder=holder, timeout="2m") as lease:
                (pool,) = lease.pools
                figures["clashes"] += pool in in_use
                in_use.append(pool)
                await asyncio.sleep(_HOLD)
                in_use.remove(pool)
        except LeaseTimeout:
            figures["unserved"] += 1

    async with AsyncExitStack() as stack:
        clients = [
            await stack.enter_async_context(AsyncFleetClient(FLEET, cluster=client.cluster))
            for _ in range(holders)
        ]
        began = time.perf_counter()
        await asyncio.gather(*(job(own, f"rival-{i}") for i, own in enumerate(clients)))
        return {**figures, "seconds": time.perf_counter() - began}


async def autoscale(client: AsyncFleetClient) -> None:
    """Prints a line after each round, until it is ended."""
    await Autoscaler(client.provisioner, on_round=lambda _: print("round", flush=True)).run()


async def main(name: str, cluster: str, *arguments: str) -> None:
    async with AsyncFleetClient(FLEET, cluster=json.loads(cluster)) as client:
        print(json.dumps(await globals()[name](client, *map(int, arguments))))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
