"""A priority queue over one shared set.

    python priority_queue.py jobs.yaml --fleet prod --cluster acme-ml/us-east5/training --set sweeps

The queue is in the cluster, so it is shared with every other script that leases from the set.
Waiting jobs are demand: with `tpu-pools autoscale` running, a `demand` set grows to meet it.
"""

import argparse
import asyncio
import os
import sys
from pathlib import Path

import yaml

from tpu_pools import AsyncFleetClient, LeaseError

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("jobs", type=Path)
parser.add_argument("--fleet", required=True)
parser.add_argument("--cluster", required=True, type=yaml.safe_load)
parser.add_argument("--set", required=True)
args = parser.parse_args()


async def run(fleet: AsyncFleetClient, job: dict) -> int:
    name = job["name"]
    try:
        async with fleet.acquire(
            args.set, holder=name, slices=job["slices"], priority=job["priority"], timeout="6h"
        ) as lease:
            print(f"{name} starts", flush=True)
            env = os.environ | {"TPU_POOLS": ",".join(lease.pools)}
            process = await asyncio.create_subprocess_exec(*job["command"], env=env)
            return await process.wait()
    except LeaseError as error:
        print(f"{name}: {error}", file=sys.stderr)
        return 1


async def main(jobs: list[dict]) -> bool:
    async with AsyncFleetClient(args.fleet, cluster=args.cluster) as fleet:
        return any(await asyncio.gather(*(run(fleet, job) for job in jobs)))


sys.exit(asyncio.run(main(yaml.safe_load(args.jobs.read_text()))))
