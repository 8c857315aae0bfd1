"""A few busy histories. `python -m tests.simulation --busy` runs many."""

from collections import Counter

from tests.simulation.busy import run_busy

SEEDS = (3, 17, 73)


def test_the_line_is_fair_through_days_of_contention():
    worlds = {seed: run_busy(seed) for seed in SEEDS}
    assert {seed: world.violations for seed, world in worlds.items() if world.violations} == {}
    tally = sum((world.tally for world in worlds.values()), Counter())
    for event in (
        "long waits",
        "grants beside a waiter",
        "gangs",
        "restarts",
        "returns for lack of demand",
    ):
        assert tally[event] > 10, event
    for rarer in (
        "victims",
        "preemptions",
        "resizes",
        "back-offs",
        "out of patience",
        "waits at a cap",
    ):
        assert tally[rarer], rarer
