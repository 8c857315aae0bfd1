"""Clients that run in their own process, so that they share no time or memory with the emulator.

The arguments are a probe's name, the cluster as JSON, and the probe's own. It prints its figures
as one line of JSON.
"""

import asyncio
import json
import signal
import statistics
import sys
import time
from collections.abc import AsyncIterator
from typing import Any
from unittest import mock

import httpx2
import psutil

from tests.support.specs import FLEET
from tpu_pools import AsyncFleetClient
from tpu_pools.client.autoscale import Autoscaler
from tpu_pools.client.monitor import Monitor
from tpu_pools.provisioner.rounds import Round

SET = "set-0"
_WARM_UP = 3.0


async def acquire(client: AsyncFleetClient, times: int) -> dict[str, float]:
    """Time `acquire`, including the first call, which connects."""
    waits = []
    for index in range(times):
        began = time.perf_counter()
        async with client.acquire(SET, holder=f"job-{index}"):
            waits.append(time.perf_counter() - began)
    p95 = statistics.quantiles(waits, n=20, method="inclusive")[-1]
    return {"p50": statistics.median(waits), "p95": p95}


async def autoscale(client: AsyncFleetClient) -> None:
    """Run an autoscaler until SIGTERM, and print a line after each round."""
    autoscaler = Autoscaler(client.provisioner, on_round=lambda _: print("round", flush=True))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, autoscaler.stop)
    await autoscaler.run()


async def idle(client: AsyncFleetClient, window: int) -> dict[str, float]:
    """An idle autoscaler's CPU seconds and decoded megabytes a minute, and its resident memory."""
    settled, monitor = asyncio.Event(), Monitor()
    received, chunks = 0, httpx2.Response.aiter_bytes

    async def counted_chunks(response: httpx2.Response, *size: Any) -> AsyncIterator[bytes]:
        nonlocal received
        async for chunk in chunks(response, *size):
            received += len(chunk)
            yield chunk

    def on_round(this: Round) -> None:
        monitor.on_round(this)
        if not this.plan.has_work:
            settled.set()

    with mock.patch.object(httpx2.Response, "aiter_bytes", counted_chunks):
        scaling = asyncio.create_task(Autoscaler(client.provisioner, on_round).run())
        scaling.add_done_callback(lambda _: settled.set())
        await settled.wait()
        await asyncio.sleep(_WARM_UP)
        received, cpu = 0, time.process_time()
        await asyncio.sleep(window)
        assert scaling.cancel(), f"the autoscaler has stopped: {scaling.exception()!r}"
    return {
        "cpu": (time.process_time() - cpu) * 60 / window,
        "traffic": received / 1e6 * 60 / window,
        "megabytes": psutil.Process().memory_info().rss / 1e6,
    }


async def main(name: str, cluster: str, *arguments: str) -> None:
    async with AsyncFleetClient(FLEET, cluster=json.loads(cluster)) as client:
        print(json.dumps(await globals()[name](client, *map(int, arguments))))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
