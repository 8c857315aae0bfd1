"""Which kind of history a seed stands for: one in twenty is busy, and the rest are storms."""

import gc

from tests.simulation.busy import run_busy
from tests.simulation.history import run_history


def world_of(seed, all_busy=False):
    return run_busy(seed) if all_busy or seed % 20 == 19 else run_history(seed)


def summary(seed, all_busy=False):
    """What a worker process sends back. One that is not forked has to import this."""
    world = world_of(seed, all_busy)
    result = seed, world.violations, world.tally
    del world
    gc.collect()
    return result


def start_worker():
    """Little of a history is garbage before it ends, so `summary` collects only then."""
    gc.freeze()
    gc.disable()
