"""A scheduler for jobs that share one set, by team and priority.

    python priority_queue.py jobs.yaml --fleet prod --cluster acme-ml/us-east5/training --set sweeps

The queue is in the cluster, so it is shared with every other script that leases from the set.
Waiting jobs are demand: with `tpu-pools autoscale` running, a `demand` set grows to meet it. If the
set has `preemption`, a job that is given notice gets SIGTERM to save its work, and queues again.
"""

import argparse
import asyncio
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import yaml

from tpu_pools import AsyncFleetClient, AsyncLease, TpuPoolsError

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("jobs", type=Path)
parser.add_argument("--fleet", required=True)
parser.add_argument("--cluster", required=True, type=yaml.safe_load)
parser.add_argument("--set", required=True)
args = parser.parse_args()


async def attempt(lease: AsyncLease, command: list[str]) -> int | None:
    """The command's exit status, or None if it was stopped to give its slices back."""
    env = os.environ | {
        "TPU_POOLS": ",".join(lease.pools),
        "TPU_POOLS_NODE_AFFINITY": json.dumps(lease.node_affinity),
        "TPU_POOLS_TOLERATIONS": json.dumps(lease.tolerations),
    }
    process = await asyncio.create_subprocess_exec(*command, env=env)
    ending = asyncio.ensure_future(process.wait())
    while not (lease.reclaimed or lease.lost):
        if (await asyncio.wait([ending], timeout=1))[0]:
            return ending.result()
    with suppress(ProcessLookupError):
        process.terminate()
    await ending
    return None


async def run(fleet: AsyncFleetClient, job: dict) -> int:
    name, terms = (
        job["name"],
        {key: job[key] for key in ("slices", "priority", "team") if key in job},
    )
    try:
        while True:
            async with fleet.acquire(args.set, holder=name, timeout="6h", **terms) as lease:
                print(f"{name} starts", flush=True)
                if (status := await attempt(lease, job["command"])) is not None:
                    return status
                print(f"{name} queues again: {lease.trouble}", flush=True)
    except TpuPoolsError as error:
        print(f"{name}: {error}", file=sys.stderr)
        return 1


async def main(jobs: list[dict]) -> bool:
    async with AsyncFleetClient(args.fleet, cluster=args.cluster) as fleet:
        return any(await asyncio.gather(*(run(fleet, job) for job in jobs)))


sys.exit(asyncio.run(main(yaml.safe_load(args.jobs.read_text()))))
