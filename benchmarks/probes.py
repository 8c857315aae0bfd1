"""Clients that run in their own process, so that they share no time or memory with the emulator.

Each prints its figures as one line of JSON. What only one of them needs is imported there, so that
it is no part of the others' memory.
"""

import asyncio
import json
import signal
import statistics
import sys
import time
from contextlib import AsyncExitStack
from typing import Any

from benchmarks.traffic import Traffic
from tests.support.specs import FLEET
from tpu_pools import AsyncFleetClient, Elastic
from tpu_pools.client.autoscale import Autoscaler
from tpu_pools.client.monitor import Monitor
from tpu_pools.errors import LeaseTimeout
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.planner.pipeline import plan
from tpu_pools.report.reasons import words

SET, WIDE_SET = "set-0", "wide"
SHORT_TRACE = [(0, 30, 2), (4, 10, 1), (28, 25, 1), (32, 20, 2), (36, 15, 2), (105, 12, 3)]
"""Each job's submission, duration and slices. Some reuse a pool, some queue, some start cold."""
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


async def compete(client: AsyncFleetClient, holders: int, shared: int) -> dict[str, float]:
    """All ask at once. Unless the client is `shared`, every holder has its own connections."""
    in_use: list[str] = []
    traffic = Traffic()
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
            client
            if shared
            else await stack.enter_async_context(AsyncFleetClient(FLEET, cluster=client.cluster))
            for _ in range(holders)
        ]
        began = time.perf_counter()
        await asyncio.gather(*(job(own, f"rival-{i}") for i, own in enumerate(clients)))
        return {
            **figures,
            "seconds": time.perf_counter() - began,
            "each": traffic.requests / holders,
        }


async def hand_over(client: AsyncFleetClient, waiters: int, autoscaler: int) -> dict[str, float]:
    """What one release costs the autoscaler with that process ID. The waiters need no renewal."""
    import psutil

    async def answers() -> dict[str, float]:
        return {it.holder: it.answered_at for it in (await store.leases()).requests}

    async def until_quiet() -> float:
        """The autoscaler's CPU time, once it has used next to none for two seconds."""
        last = -1.0
        while (used := sum(psutil.Process(autoscaler).cpu_times()[:2])) > last + 0.02:
            last = used
            await asyncio.sleep(2)
        return used

    pools = len((await client.status()).sets[SET].pools)
    held = [await client.acquire(SET, holder=f"running-{index}") for index in range(pools)]
    store = await client.provisioner.cloud.store()
    terms: dict[str, Any] = {
        "owner": await store.caller.user(),
        "duration": 3600,
        "min": 1,
        "max": 1,
    }
    terms |= {"serial": store.clock.now(), "renewed": store.clock.now(), "waiter": True}
    asks = (AskLease(set=SET, holder=f"waiter-{index}", **terms) for index in range(waiters))
    await asyncio.gather(*map(store.save, asks))
    await until_quiet()
    before, began = await answers(), await until_quiet()
    assert all(before.values())
    await held[0].release()
    cpu, after = await until_quiet() - began, await answers()
    assert any(it.holder.startswith("waiter-") for it in await client.leases())
    return {
        "waiters": waiters,
        "hand_over": cpu,
        "answers": sum(at != before[holder] for holder, at in after.items()),
    }


async def autoscale(client: AsyncFleetClient) -> None:
    """Prints a line after each round, until it is ended."""
    autoscaler = Autoscaler(client.provisioner, on_round=lambda _: print("round", flush=True))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, autoscaler.stop)
    await autoscaler.run()


async def acquire_wide(client: AsyncFleetClient) -> dict[str, float]:
    waits: list[float] = []
    await client.release(WIDE_SET, holder="nobody")  # It connects.
    while len(waits) < 15 and sum(waits) < 60:
        await asyncio.sleep(0.3)
        began = time.perf_counter()
        async with client.acquire(WIDE_SET, holder="job", duration="10m"):
            waits.append(time.perf_counter() - began)
    return {"p50": statistics.median(waits)}


async def idle(client: AsyncFleetClient, window: int) -> dict[str, float]:
    traffic, first = Traffic(), asyncio.Event()
    monitor = Monitor()

    def on_round(this: Any) -> None:
        monitor.on_round(this)
        if not this.plan.has_work:
            first.set()

    scaling = asyncio.create_task(Autoscaler(client.provisioner, on_round).run())
    await first.wait()
    figures = await traffic.a_minute(window)
    scaling.cancel()
    return figures


async def hold(client: AsyncFleetClient, window: int) -> dict[str, float]:
    traffic = Traffic()
    async with client.acquire(SET, holder="job"):
        return await traffic.a_minute(window)


async def wait(client: AsyncFleetClient, window: int, waiters: int, pools: int) -> dict[str, float]:
    """Each wants the whole set, of which one pool is held."""

    async def waiter(holder: str) -> None:
        await client.acquire(SET, holder=holder, slices=pools)

    traffic = Traffic()
    await (await client.acquire(SET, holder="blocker", duration="1h")).detach()
    waits = [asyncio.create_task(waiter(f"waiter-{index}")) for index in range(waiters)]
    await asyncio.sleep(10)
    figures = await traffic.a_minute(window)
    assert not any(each.done() for each in waits), [each for each in waits if each.done()]
    for each in waits:
        each.cancel()
    await asyncio.gather(*waits, return_exceptions=True)
    await client.release(SET, holder="blocker")
    return figures


async def decide(client: AsyncFleetClient, window: int, pools: int) -> dict[str, float]:
    async def loop() -> None:
        while True:
            await request.decide(running=0)
            await asyncio.sleep(1)

    traffic = Traffic()
    async with client.request(SET, holder="job", scaling=Elastic(1, pools)) as request:
        await request.decide(running=0)
        looping = asyncio.create_task(loop())
        figures = await traffic.a_minute(window)
        assert looping.cancel()
        return figures


async def look_back(client: AsyncFleetClient, events: int) -> dict[str, float]:
    """Fill the history and 13 months of sums, and then read all of each."""
    from benchmarks.past import fill

    await fill(client, events)
    began = time.perf_counter()
    found = await client.history(since=None)
    read = time.perf_counter()
    assert len(found) >= events
    assert await client.usage(since="2000-01-01")
    figures = {"history": read - began, "usage": time.perf_counter() - read}
    store = await client.provisioner.cloud.store()
    stored = (it.get("binaryData", {}) for it in await store.api.items(store.config_maps_path))
    return figures | {
        "stored": sum(len(text) for it in stored for text in it.values()) * 0.75 / 1e6
    }


async def run_jobs(client: AsyncFleetClient) -> dict[str, float]:
    """The hours are the fleet's own account of its usage."""

    async def wait_of(submit: float, duration: float, slices: int) -> float:
        await asyncio.sleep(submit)
        asked = time.perf_counter()
        async with client.acquire(SET, holder=f"job-{submit}", slices=slices):
            waited = time.perf_counter() - asked
            await asyncio.sleep(duration)
        return waited

    waits = await asyncio.gather(*(wait_of(*job) for job in SHORT_TRACE))
    [used] = await client.usage(since="2000-01-01", by="set")
    return {
        "used_chip_hours": used.used_chip_hours,
        "idle_chip_hours": used.idle_chip_hours,
        "mean_wait": statistics.fmean(waits),
        "p95_wait": max(waits),
    }


async def largest(client: AsyncFleetClient, pools: int) -> dict[str, float]:
    from benchmarks.stand_in import request_to_create

    return await request_to_create(pools)


async def main(name: str, cluster: str, *arguments: str) -> None:
    async with AsyncFleetClient(FLEET, cluster=json.loads(cluster)) as client:
        print(json.dumps(await globals()[name](client, *map(int, arguments))))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
