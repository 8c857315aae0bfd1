"""Run many histories, or replay one: `python -m tests.simulation --help`."""

import argparse
import os
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.simulation.seeds import start_worker, summary, world_of


def replay(seed, all_busy):
    world = world_of(seed, all_busy)
    print(*world.trace, sep="\n")
    if world.error:
        traceback.print_exception(world.error)
    return bool(world.violations)


def soak(seeds, workers, all_busy):
    started, failed, total = time.monotonic(), 0, Counter()
    with ProcessPoolExecutor(workers, initializer=start_worker) as pool:
        run = partial(summary, all_busy=all_busy)
        for seed, violations, tally in pool.map(run, seeds, chunksize=1 if all_busy else 10):
            total += tally
            if violations:
                failed += 1
                flags = f"--seed {seed}{' --busy' * all_busy}"
                print(f"seed {seed}: {violations[0]}; replay it with {flags}", flush=True)
            if (done := seed + 1 - seeds[0]) % 1000 == 0:
                print(f"{done:,} histories in {time.monotonic() - started:.0f} s", flush=True)
    counts = ", ".join(f"{count:,} {what}" for what, count in sorted(total.items()))
    print(
        f"{len(seeds):,} histories in {time.monotonic() - started:.0f} s, {failed} failed: {counts}"
    )
    return bool(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Simulate a fleet under faults, on virtual time.")
    parser.add_argument("--histories", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--seed", type=int, help="replay this one history, and print its trace")
    parser.add_argument(
        "--busy", action="store_true", help="make every history a busy one, and not one in 20"
    )
    options = parser.parse_args()
    if options.seed is not None:
        sys.exit(replay(options.seed, options.busy))
    seeds = range(options.first, options.first + options.histories)
    sys.exit(soak(seeds, options.workers, options.busy))
