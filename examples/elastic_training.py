"""A controller that keeps one training job on as many slices as it can get.

    python elastic_training.py --fleet prod --cluster acme-ml/us-east5/training --set sweeps \\
        --job run-42 --min 2 --max 8 -- ./train.sh

The command finds its pools in TPU_POOLS. It should save a checkpoint on SIGTERM and resume from
it, since it is restarted whenever its slices change. Needs `tpu-pools autoscale`.
"""

import argparse
import json
import os
import subprocess
import sys
import time

import yaml

from tpu_pools import Elastic, FleetClient, Lease, LeaseTimeout, Request, Resize

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fleet", required=True)
parser.add_argument("--cluster", required=True, type=yaml.safe_load)
parser.add_argument("--set", required=True)
parser.add_argument("--job", required=True)
parser.add_argument("--min", required=True, type=int)
parser.add_argument("--max", required=True, type=int)
parser.add_argument("--interval", default="5m", help="the least time between two resizes")
parser.add_argument("command", nargs="+")
args = parser.parse_args()


def train(lease: Lease, request: Request) -> int | None:
    """Return the command's exit status, or None once it has been stopped for a restart."""
    env = os.environ | {
        "TPU_POOLS": ",".join(lease.pools),
        "TPU_POOLS_NODE_AFFINITY": json.dumps(lease.node_affinity),
        "TPU_POOLS_TOLERATIONS": json.dumps(lease.tolerations),
    }
    with subprocess.Popen(args.command, env=env) as trainer:
        try:
            while trainer.poll() is None:
                if trouble := lease.wait_for_trouble(timeout=1):
                    print(f"restarting: {trouble}", flush=True)
                    return None
                if isinstance(decision := request.decide(running=len(lease.slices)), Resize):
                    print(f"restarting on {decision.slices} slices", flush=True)
                    return None
            return None if trainer.returncode and lease.trouble else trainer.returncode
        finally:
            trainer.terminate()


scaling = Elastic(min=args.min, max=args.max, interval=args.interval)
status = None
with (
    FleetClient(args.fleet, cluster=args.cluster) as fleet,
    fleet.request(args.set, holder=args.job, scaling=scaling) as request,
):
    while status is None:
        if not isinstance(decision := request.decide(running=0), Resize):
            time.sleep(1)
            continue
        try:
            with fleet.acquire(
                args.set, holder=args.job, slices=decision.slices, timeout="30s"
            ) as lease:
                status = train(lease, request)
        except LeaseTimeout as error:  # A grant holds nothing, so another job can be quicker.
            print(error, flush=True)
sys.exit(status)
