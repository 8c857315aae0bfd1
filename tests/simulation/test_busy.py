"""A few busy histories. `python -m tests.simulation --busy` runs many."""

from collections import Counter

import pytest

from tests.simulation import unfairness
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


@pytest.mark.parametrize(
    ("breakage", "first_seed", "signs"),
    [
        (unfairness.no_order, 3, ("out of order", "passed", "no victim")),
        (unfairness.passing_the_head, 3, ("passed",)),
        (unfairness.endless_patience, 2, ("kept waiting",)),
        (unfairness.buying_parts, 2, ("bought in vain",)),
        (unfairness.preempting_equals, 1, ("unlawful victim", "in turn")),
        (unfairness.no_dip, 1, ("dip",)),
    ],
)
def test_without_a_rule_of_the_line_the_judge_finds_the_fault(
    breakage, first_seed, signs, monkeypatch
):
    breakage(monkeypatch)
    found = (it for seed in range(first_seed, 30) for it in run_busy(seed).violations)
    assert any(violation.startswith(signs) for violation in found)
