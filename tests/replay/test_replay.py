"""Replays, against sums done by hand and against the real provisioner. A slice has 8 chips."""

import asyncio
import json

import pytest

from tests.simulation.virtual_time import now
from tests.support.command import run
from tests.support.project import ROOT
from tests.support.specs import demand, fixed
from tests.support.stage import staged
from tests.support.world import World
from tpu_pools import SpecError
from tpu_pools.replay.cloud import Timings
from tpu_pools.replay.job import Job
from tpu_pools.replay.run import replay

HOUR, START = 3600, 1_800_000_000
SAMPLE = ("simulate", "--cwd", ROOT, "--stack", "local", "--jobs", ROOT / "examples/trace.csv")


def job(submit, duration, slices=1, **terms):
    return Job(place="a row", submit=START + submit, duration=duration, slices=slices, **terms)


def replayed(declared, *jobs, **keys):
    return replay(World({"a": declared}, limits={"settle": 0}, **keys).spec, jobs, Timings())


@pytest.mark.parametrize(
    ("declared", "idle", "wait", "creates"),
    [
        (fixed(2), 32, 0, 2),
        (demand(0, 2), 0, 300, 2),
        (demand(0, 2, ttlAfterFinished="1h"), 8 * 3300 / HOUR, 150, 1),
    ],
)
def test_two_jobs_of_an_hour_with_an_hour_between(declared, idle, wait, creates):
    outcome = replayed(declared, job(2 * HOUR, HOUR), job(0, HOUR))
    assert (outcome.used_chip_hours, outcome.mean_wait, outcome.creates) == (16, wait, creates)
    assert outcome.idle_chip_hours == pytest.approx(idle, abs=0.01)
    assert outcome.cost == pytest.approx(2.7 * (16 + idle), abs=0.01)


def test_a_pool_that_was_kept_for_a_gang_goes_once_the_gang_has_taken_others():
    frees_the_first_names, ends_during_the_wait = job(0, 100, 2), job(1, 799)
    outcome = replayed(demand(0, 4), frees_the_first_names, ends_during_the_wait, job(900, HOUR, 2))
    assert outcome.idle_chip_hours == pytest.approx(8 * 100 / HOUR, abs=0.01)


def test_a_preempted_job_goes_on_from_where_it_was():
    outcome = replayed(fixed(1, preemption={}), job(0, HOUR), job(60, HOUR, priority=1))
    assert (outcome.preemptions, outcome.used_chip_hours) == (1, 16)
    assert outcome.mean_wait == pytest.approx((300 + HOUR) / 2, abs=2)


def test_a_job_that_could_never_run_is_named():
    with pytest.raises(SpecError, match="a row: 3 slices never fit set a"):
        replayed(fixed(2), job(0, 1, 3))
    reserved, budget = demand(0, 2, capacity={"reservation": "r"}), {"r": {"name": "r", "chips": 8}}
    with pytest.raises(SpecError, match="a row: would wait for ever"):
        replayed(reserved, job(0, 1, 2), reservations=budget)


@staged
async def test_it_agrees_with_the_real_provisioner_and_clients(stage):
    jobs = [job(0, 400, 2), job(30, 100), job(170, 200), job(200, 300, 2), job(900, 100, 3)]
    await stage.up({"a": demand(0, 4, ttlAfterFinished="1m")})
    stage.autoscale()

    async def wait_of(each):
        await asyncio.sleep(each.submit - START)
        asked = now()
        async with stage.client().acquire("a", holder=f"at {asked}", slices=each.slices):
            waited = now() - asked
            await asyncio.sleep(each.duration)
        return waited

    waits = await asyncio.gather(*map(wait_of, jobs))
    [real] = await stage.client().usage(by="set")
    model = replay(stage.spec, jobs, Timings(create=6, delete=3))
    assert model.creates == len(stage.sent("POST"))
    assert model.mean_wait == pytest.approx(sum(waits) / len(waits), abs=2)
    assert model.used_chip_hours == pytest.approx(real.used_chip_hours, abs=0.05)
    assert model.idle_chip_hours == pytest.approx(real.idle_chip_hours, abs=0.05)


def test_the_sample_trades_idle_time_for_shorter_waits(tmp_path):
    vary = ("--vary", "sets.sweeps.ttlAfterFinished=0s,30m")
    result = run(*SAMPLE, *vary, "--json", "--plot", tmp_path / "plot.svg")
    short, long = json.loads(result.out)["runs"]
    assert long["settings"] == {"sets.sweeps.ttlAfterFinished": "30m"}
    assert short["idle_chip_hours"] < long["idle_chip_hours"]
    assert short["mean_wait"] > long["mean_wait"]
    waits = long["sets"].values()
    assert long["max_wait"] == max(it["max_wait"] for it in waits) >= long["p95_wait"]
    assert {tuple(it) for it in waits} == {("mean_wait", "p95_wait", "max_wait")}
    assert "Mean wait" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--vary", "sets.sweep.priority=1"), "did you mean sweeps"),
        (("--vary", "sets.sweeps.ttl=1"), "unknown key"),
        (("--vary", "sets.sweeps.priority"), "give each path once"),
        (("--plot", "plot.txt"), "ending in .svg"),
    ],
)
def test_bad_options_are_refused(words, message):
    result = run(*SAMPLE, *words)
    assert (result.status, message in " ".join(result.err.split())) == (2, True)


def test_slices_that_share_pools_replay_as_any_others():
    alone, jobs = demand(0, 4, accelerator="v6e-4"), (job(0, HOUR, 3), job(60, HOUR, 2))
    assert replayed(alone | {"slicesPerPool": 2}, *jobs) == replayed(alone, *jobs)


def test_a_value_that_the_jobs_cannot_fit_gets_a_row_too():
    vary = ("--vary", "sets.sweeps.scaling.max=1,8")
    small, large = json.loads(run(*SAMPLE, *vary, "--json").out)["runs"]
    assert ("never fit set sweeps" in small["error"], large["used_chip_hours"] > 0) == (True, True)
    assert run(*SAMPLE, "--vary", "sets.sweeps.scaling.max=0,1").status == 2
