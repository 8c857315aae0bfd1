"""A job whose wall clock is wrong. Its arguments: the cluster as JSON, a holder, seconds off.

It runs rounds, tries once to lease a pool of set `a`, prints what it got, and holds on to it.
"""

import datetime
import json
import sys
import time


def skew_clock(seconds):
    real_time = time.time

    class Skewed(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return cls.fromtimestamp(time.time(), tz)

    time.time = lambda: real_time() + seconds
    time.time_ns = lambda: int(time.time() * 1e9)
    datetime.datetime = Skewed


def main(cluster, holder, seconds_off):
    skew_clock(float(seconds_off))
    from tests.support.specs import FLEET
    from tpu_pools import FleetClient
    from tpu_pools.errors import LeaseTimeout

    client = FleetClient(FLEET, cluster=json.loads(cluster))
    client.reconcile()
    try:
        pools = client.acquire("a", holder=holder, duration="5m", timeout=0).pools
    except LeaseTimeout:
        pools = []
    print(json.dumps(pools), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
