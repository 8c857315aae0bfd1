"""A scheduler that gives each job a set of its own, for as long as the job runs.

    python set_per_job.py jobs.yaml --cluster acme-ml/us-east5/training --zone us-east5-b

Any number of copies can run at once. With the provisioner's role, none needs an autoscaler.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

from tpu_pools import Fixed, PoolSet, TpuPoolsError
from tpu_pools.automation import FleetStack

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("jobs", type=Path)
parser.add_argument("--cluster", required=True, type=yaml.safe_load)
parser.add_argument("--zone", required=True)
parser.add_argument("--accelerator", default="v6e-16")
parser.add_argument("--policy-config", type=Path)
args = parser.parse_args()

stack = FleetStack.inline("jobs", cluster=args.cluster, policy_config=args.policy_config)


def run(job: dict) -> int:
    name, slices = job["name"], job["slices"]
    spec = PoolSet(
        accelerator=args.accelerator,
        zone=args.zone,
        capacity=["spot", "on-demand"],
        scaling=Fixed(slices),
        ttl_after_finished=0,
    )
    try:
        # The stack is locked only while the set is declared. Waiting needs no lock.
        stack.put_set(name, spec, wait=False)
        fleet.create_pools_to(name, slices)
        with fleet.acquire(name, holder=name, slices=slices) as lease:
            env = os.environ | {
                "TPU_POOLS": ",".join(lease.pools),
                "TPU_POOLS_NODE_AFFINITY": json.dumps(lease.node_affinity),
                "TPU_POOLS_TOLERATIONS": json.dumps(lease.tolerations),
            }
            return subprocess.run(job["command"], env=env).returncode
    except TpuPoolsError as error:
        print(f"{name}: {error}", file=sys.stderr)
        return 1
    finally:
        stack.remove_set(name, wait=False)


with stack.client() as fleet, ThreadPoolExecutor() as threads:
    statuses = list(threads.map(run, yaml.safe_load(args.jobs.read_text())))
    fleet.reconcile()
sys.exit(any(statuses))
