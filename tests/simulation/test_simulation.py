"""A quick batch of histories, and proof that they can fail. `make soak` runs 10,000."""

import os
import subprocess
import sys

import pytest

from tests.simulation import sabotage
from tests.simulation.busy import run_busy
from tests.simulation.history import run_history
from tests.support.project import ROOT
from tpu_pools.planner.pipeline import plan
from tpu_pools.provisioner import rounds

FIRST_SEEDS = {
    sabotage.preempting_before_growing: 0,
    sabotage.no_caps: 11,
    sabotage.no_recovering_period: 31,
    sabotage.no_notice: 8,
    sabotage.no_unknown_sets: 46,
    sabotage.one_fence_for_all: 21,
    sabotage.no_hold_from_a_fence: 8,
    sabotage.trusting_old_orders: 49,
    sabotage.no_second_look: 10,
    sabotage.no_maximum: 4,
    sabotage.no_deleting_state: 46,
    sabotage.no_compare_and_swap: 1,
    sabotage.trusting_caches: 9,
    sabotage.no_budget: 20,
    sabotage.no_max_unavailable: 17,
    sabotage.no_putting_back: 27,
    sabotage.no_swap_of_the_ask: 65,
    sabotage.hasty_resize: 2,
    sabotage.no_guarantees: 18,
    sabotage.no_granter: 34,
    sabotage.no_failed_pools: 11,
    sabotage.trusting_lists: 1,
    sabotage.no_reprieve: 9,
}
"""Where the search for a rare fault starts. A seed that no longer shows it only costs time."""


def test_the_promises_hold_through_a_storm():
    worlds = {seed: run_history(seed) for seed in range(24)}
    assert {seed: world.violations for seed, world in worlds.items() if world.violations} == {}
    for event in (
        "creates",
        "deletes",
        "leases",
        "pods",
        "crashes",
        "stalls",
        "bad lists",
        "dropped watches",
        "forgeries",
        "holders' pods",
    ):
        assert sum(world.tally[event] for world in worlds.values()) > 10
    for rarer in (
        "updates",
        "adopted",
        "abandoned",
        "forced",
        "rolled",
        "rollbacks",
        "freezes",
        "expired watches",
        "explained",
        "contests",
        "remade nodes",
        "expiries",
        "shared pools",
        "shared slices",
    ):
        assert any(world.tally[rarer] for world in worlds.values()), rarer


@pytest.mark.parametrize(
    ("breakage", "signs"),
    [
        (
            sabotage.no_compare_and_swap,
            ("at once", "under its holder", "is being deleted", "held by", "early"),
        ),
        (sabotage.no_second_look, ("under pod",)),
        (sabotage.trusting_caches, ("under pod",)),
        (sabotage.no_deleting_state, ("under its holder", "is being deleted", "under pod")),
        (sabotage.ownership_by_name, ("foreign pool",)),
        (sabotage.no_maximum, ("its maximum is", "pools on")),
        (sabotage.no_budget, ("a budget of",)),
        (sabotage.no_max_unavailable, ("a roll has",)),
        (sabotage.no_failed_pools, ("destroy left", "during the destroy")),
        (sabotage.always_forcing, ("unasked",)),
        (sabotage.always_abandoning, ("was leaked",)),
        (sabotage.trusting_lists, ("for nothing", "at once", "under its holder", "its maximum")),
        (sabotage.trusting_old_orders, ("under ", "unasked", "for nothing", "is being deleted")),
        (sabotage.no_hold_from_a_fence, ("for nothing", "at once", "early")),
        (sabotage.no_recovering_period, ("early", "for nothing")),
        (sabotage.no_putting_back, ("early", "for nothing", "at once")),
        (sabotage.trusting_answers, ("early",)),
        (sabotage.no_swap_of_the_ask, ("early",)),
        (sabotage.no_fence, ("was fenced",)),
        (sabotage.no_new_fence, ("without its fence",)),
        (sabotage.one_fence_for_all, ("landed on",)),
        (sabotage.no_unknown_sets, ("knows no set",)),
        (sabotage.no_repair_guard, ("in an outage",)),
        (sabotage.no_reprieve, ("s early",)),
        (sabotage.no_freeze, ("under a freeze",)),
        (sabotage.hasty_resize, ("resized to",)),
    ],
)
def test_without_a_safeguard_the_simulation_finds_the_fault(breakage, signs, monkeypatch):
    prepare = breakage(monkeypatch)
    seeds = range(FIRST_SEEDS.get(breakage, 0), 400)
    found = next(filter(None, (run_history(it, prepare, False).violations for it in seeds)), None)
    assert found, f"{len(seeds)} histories passed without the safeguard"
    assert any(sign in found[0] for sign in signs), found


@pytest.mark.parametrize(
    ("breakage", "signs"),
    [
        (sabotage.no_notice, ("no notice", "before its deadline")),
        (sabotage.no_guarantees, ("within its guarantee",)),
        (sabotage.no_caps, ("a cap of",)),
        (sabotage.no_granter, ("a cap of",)),
        (sabotage.preempting_before_growing, ("was given notice",)),
    ],
)
def test_without_a_rule_of_sharing_the_simulation_finds_the_fault(breakage, signs, monkeypatch):
    prepare = breakage(monkeypatch)
    seeds = range(FIRST_SEEDS.get(breakage, 0), 200)
    found = (run_history(seed, prepare, True).violations for seed in seeds)
    first = next(filter(None, found), [""])[0]
    assert any(sign in first for sign in signs), first


def test_the_last_plan_changes_no_decision(monkeypatch):
    reused = []

    def both_ways(snapshot, words, options, last):
        quick, fresh = plan(snapshot, words, options, last), plan(snapshot, words, options)
        reused.extend(quick.at_rest)
        for part in ("steps", "bookkeeping", "wake_at", "warnings"):
            assert getattr(quick, part) == getattr(fresh, part)
        return quick

    monkeypatch.setattr(rounds, "plan", both_ways)
    assert run_history(1, shares=True).violations == run_busy(1).violations == []
    assert len(reused) > 100


def test_a_seed_replays_in_another_process():
    def trace(hash_seed):
        command = [sys.executable, "-m", "tests.simulation", "--seed", "7"]
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, check=True).stdout

    first = trace("1")
    assert b"GKE POST" in first
    assert trace("2") == first
