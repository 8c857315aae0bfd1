"""How long a request's slices are held, and what mends a lost one."""

import asyncio
import json
import random
from asyncio import sleep
from contextlib import suppress

import pytest

from tests.simulation.scenario import Weather
from tests.support.kueue import ON, Job, pod_spec
from tests.support.scenes import HAND_OVER, running
from tests.support.specs import demand, fixed, name, names
from tests.support.stage import staged, until
from tpu_pools import SpecError
from tpu_pools.client.autoscale import Autoscaler
from tpu_pools.kube.formats import digest

SETS = {"a": demand(0, 4)}
A0, A1, A2 = (name("a", index) for index in range(3))


def asks(stage):
    return [name for name in stage.kube.objects["leases"] if name.startswith("relayed-")]


@staged
async def test_a_request_that_is_deleted_under_a_running_job_costs_it_nothing(stage):
    await running(stage, SETS, **ON)
    job = await Job(stage, "train", 2).admitted()
    job.delete_request()
    await sleep(1800)
    job.stop_pods()  # It restarts, and slowly.
    await sleep(600)
    assert (job.pools, len(job.open_nodes()), stage.sent("DELETE")) == ([A0, A1], 4, [])


@pytest.mark.parametrize("how", ["Finished", "Evicted", "gone"])
@staged
async def test_its_slices_are_free_as_soon_as_its_workload_has_ended_and_its_pods_left(stage, how):
    await running(stage, {"a": fixed(2)}, **ON)
    job, next_one = await Job(stage, "train", 2).admitted(), Job(stage, "next", 2)
    job.end(how)
    await sleep(600)
    assert (job.pools, next_one.is_provisioned) == ([A0, A1], False)
    job.stop_pods()
    await next_one.admitted(1)
    assert len(asks(stage)) == 1


@staged
async def test_a_request_that_outlives_an_eviction_is_served_anew(stage):
    await running(stage, SETS, **ON)
    job = await Job(stage, "train").admitted()
    job.mark("Evicted")
    job.stop_pods()
    await sleep(HAND_OVER)
    assert (job.is_provisioned, stage.pools()) == (False, set())
    job.mark("Evicted", "False")
    fence = job.fence
    assert ((await job.admitted()).fence, len(job.pods)) == (fence, 2)


@staged
async def test_a_workload_that_returns_before_its_pods_have_left_keeps_its_slices(stage):
    await running(stage, SETS, **ON)
    job = await Job(stage, "train").admitted()
    job.end("Evicted")
    await sleep(5)
    job.mark("Evicted", "False")
    job.ask_again()
    assert ((await job.admitted(1)).pools, stage.sent("POST")) == ([A0], [A0])


@staged
async def test_a_workload_that_returns_with_other_pods_starts_afresh(stage):
    await running(stage, SETS, **ON)
    job = await Job(stage, "train").admitted()
    job.delete_request()
    job._pod_sets = [(6, pod_spec())]
    job.ask_again()
    await sleep(HAND_OVER)
    assert (job.pools, job.is_provisioned) == ([A0], False)
    job.stop_pods()
    assert len((await job.admitted()).pools) == 3


@staged
async def test_a_request_that_is_deleted_while_it_waits_buys_nothing_more(stage):
    await running(stage, SETS, **ON)
    job = Job(stage, "train", 2)
    await sleep(2)
    job.delete_request()
    await sleep(2 * HAND_OVER)
    assert (asks(stage), stage.pools(), stage.holders()) == ([], set(), {})


@staged
async def test_one_with_no_workload_holds_until_it_is_deleted_and_its_pods_have_left(stage):
    await running(stage, SETS, **ON)
    job = await Job(stage, "direct", has_workload=False).admitted()
    job.stop_pods()
    await sleep(3600)
    job.start_pods()
    job.delete_request()
    await sleep(600)
    assert (job.pools, len(job.pods)) == ([A0], 2)
    job.stop_pods()
    await sleep(1)
    assert (job.pools, asks(stage)) == ([], [])


@staged
async def test_with_the_key_turned_off_each_hold_ends_when_its_pods_have_left(stage):
    await running(stage, {"a": fixed(1)}, **ON)
    job, waiting = await Job(stage, "train").admitted(), Job(stage, "waiting")
    await sleep(3)
    await stage.up({"a": fixed(1)})
    await sleep(600)
    assert (job.pools, len(asks(stage))) == ([A0], 1)
    job.stop_pods()
    await sleep(1)
    assert (stage.holders(), asks(stage), waiting.is_provisioned) == ({}, [], False)


@pytest.mark.parametrize("loss", ["preempted", "unready", "forced", "drained"])
@staged
async def test_a_lost_slice_is_replaced_under_the_same_id_even_without_its_request(stage, loss):
    scene = await running(stage, {"a": demand(0, 4, capacity="spot")}, **ON)
    job = await Job(stage, "train", 2).admitted()
    job.delete_request()
    if loss == "preempted":
        stage.gke.preempt(A0)
    elif loss == "unready":
        stage.world.fail_host(A0)
    elif loss == "forced":
        stage.world.referee.evicted(A0)
        process = stage.process("script")
        process.may_force([A0])
        await stage.client(process).replace(A0, force=True, wait=False)
    else:
        await scene.client.drain(A0)
    stage.world.sync()
    await sleep(2)
    job.stop_pods()
    assert set(job.open_nodes()) == set(stage.world.nodes_of(A1))
    await until(lambda: len(job.open_nodes()) == 4)
    assert not any(map(stage.world.has_unready_nodes, job.pools))
    assert len(job.pools) == 2


@staged
async def test_a_lost_slice_is_replaced_ahead_of_a_gang_that_waits_for_the_jobs_others(stage):
    await running(stage, {"a": demand(0, 2, capacity="spot")}, **ON)
    job = await Job(stage, "train", 2).admitted()
    urgent = Job(stage, "urgent", 2, priority=100)
    stage.gke.preempt(A0)
    stage.world.sync()
    job.stop_pods()
    await sleep(5)
    await until(lambda: len(job.open_nodes()) == 4)
    assert not urgent.is_provisioned


@pytest.mark.parametrize("other", [{"b": demand(0, 2)}, {}])
@staged
async def test_a_job_that_its_set_can_no_longer_make_whole_moves_or_fails(stage, other):
    await running(stage, {"a": demand(0, 2, capacity="spot")}, **ON)
    job = await Job(stage, "train", 2).admitted()
    await stage.up({"a": demand(0, 1, capacity="spot")} | other, **ON)
    stage.gke.preempt(A0)
    stage.world.sync()
    await sleep(300)
    assert A1 in job.pools
    job.stop_pods()
    await sleep(300)
    assert set(job.pools) == (names("b", 0, 1) if other else set())
    assert bool(job.condition("Failed")) != bool(other)


@staged
async def test_a_workload_that_was_given_other_quota_while_nobody_looked_frees_its_slices(stage):
    await stage.up(SETS, **ON)
    autoscaler = stage.autoscale()
    (job := Job(stage, "train")).mark("QuotaReserved")
    await job.admitted()
    autoscaler.stop()
    await sleep(60)
    job.end("Evicted")
    job.stop_pods()
    job.mark("QuotaReserved")
    stage.autoscale()
    await sleep(2 * HAND_OVER)
    assert (stage.pools(), asks(stage)) == (set(), [])


@staged
async def test_a_strangers_pod_keeps_only_its_own_slice_of_a_finished_job(stage):
    await running(stage, SETS, **ON)
    job = await Job(stage, "train", 2).admitted()
    job.stop_pods()
    stage.run_pod("tolerates-all", A1)
    job.end()
    await sleep(2 * HAND_OVER)
    assert (stage.holders(), stage.pools()) == ({}, {A1})


@staged
async def test_a_slice_that_is_short_of_a_host_is_kept_while_the_jobs_pods_run_on_it(stage):
    await running(stage, SETS, **ON)
    job = await Job(stage, "train").admitted()
    stage.world.fail_host(A0)
    await sleep(300)
    assert (job.pools, stage.pools(), job.is_provisioned) == ([A0], {A0}, True)
    stage.world.set_unready([A0], False)
    await sleep(3)
    assert len(job.open_nodes()) == 2


@staged
async def test_a_pod_that_is_stuck_on_a_dead_node_does_not_hold_the_other_slices(stage):
    await running(stage, SETS, **ON)
    job = await Job(stage, "train", 2).admitted()
    stage.world.set_unready([A0])
    stuck = stage.kube.objects["pods"][f"train.{stage.world.nodes_of(A0)[0]}"]
    job.end()
    job.stop_pods()
    going = stuck["metadata"] | {"deletionTimestamp": stage.world.timestamp()}
    stage.kube.put("pods", stuck | {"metadata": going})
    await sleep(HAND_OVER)
    assert (stage.holders(), stage.pools()) == ({}, {A0})


@staged
async def test_no_hold_expires_while_no_autoscaler_runs(stage):
    await stage.up(SETS, **ON)
    autoscaler = stage.autoscale()
    job = await Job(stage, "train").admitted()
    job.stop_pods()
    autoscaler.stop()
    await sleep(86_400)
    stage.autoscale()
    await sleep(600)
    assert (job.pools, stage.sent("DELETE")) == ([A0], [])


@pytest.mark.parametrize("has_request", [True, False])
@pytest.mark.parametrize("backup", ["empty", "old"])
@staged
async def test_after_the_fleets_leases_are_lost_it_has_the_same_slices(stage, backup, has_request):
    await running(stage, {"a": demand(0, 2, capacity="spot"), "b": demand(0, 2)}, **ON)
    stage.gke.set_stock(0, capacity="spot")
    job = Job(stage, "train", 2)
    await sleep(2)
    old = stage.world.backup(["leases"])
    await job.admitted(120)
    job.stop_pods()
    if not has_request:
        job.delete_request()
    stage.world.restore(old if backup == "old" else {"leases": {}})
    created = stage.sent("POST")
    await sleep(600)
    assert (set(job.pools), len(job.open_nodes())) == (names("b", 0, 1), 4)
    assert (stage.pools(), stage.sent("POST")) == (names("b", 0, 1), created)
    job.end()
    await sleep(1)
    assert stage.holders() == {}


@staged
async def test_no_job_can_take_a_requests_name_or_its_immunity(stage):
    scene = await running(stage, {"a": fixed(2)}, **ON)
    job = await Job(stage, "train").admitted()
    for call in (scene.jobs.acquire, scene.client.release):
        with pytest.raises(SpecError, match="stands for a ProvisioningRequest"):
            await call("a", holder=job.holder)

    real = stage.kube.objects["leases"][f"relayed-{digest(job.holder)}"]
    state = json.loads(real["metadata"]["annotations"]["tpu-pools/state"])
    state |= {"owner": "mallory", "answer": None}
    for holder, edit in {job.holder: {"done": True, "has": [], "serial": 9e9}, "mine": {}}.items():
        notes = {"tpu-pools/state": json.dumps(state | edit), "tpu-pools/owner": "mallory"}
        called = real["metadata"]["name"] if edit else f"waiter-{digest('a/mine')}"
        metadata = {"name": called, "annotations": real["metadata"]["annotations"] | notes}
        spec = real["spec"] | {"holderIdentity": holder}
        stage.kube.put("asks", {"metadata": real["metadata"] | metadata, "spec": spec})
    await sleep(60)
    assert stage.holders() == {A0: job.holder}


@staged
async def test_destroy_leaves_no_ask(stage):
    await running(stage, SETS, **ON)
    await Job(stage, "train").admitted()
    await stage.destroy(force=["a"])
    await sleep(60)
    assert (stage.pools(), asks(stage)) == (set(), [])


@pytest.mark.parametrize("seed", range(6))
@staged
async def test_two_replicas_that_crash_and_stall_serve_every_job_and_take_nothing_away(stage, seed):
    dice = random.Random(seed)
    await stage.up({"a": demand(0, 2, capacity="spot"), "b": demand(0, 2)}, **ON)
    calm, stage.weather = stage.weather, Weather.drawn(dice)

    async def replica():
        while True:
            process = stage.process("autoscaler")
            scaling = asyncio.create_task(Autoscaler(process.provisioner).run())
            await process.crashed.wait()
            assert not scaling.done()

    async def job(called):
        await sleep(dice.uniform(0, 200))
        each = Job(stage, called, slices := dice.choice([1, 2]), priority=dice.choice([0, 1]))
        for ending in dice.choice([["Finished"], ["gone"], ["Evicted", "Finished"]]):
            pools = (await each.admitted(3600)).pools
            assert (len(pools), len(each.pods)) == (slices, 2 * slices)
            if dice.random() < 0.3:
                each.delete_request()
            for step in (each.stop_pods, each.start_pods, lambda: None):
                await sleep(dice.uniform(0, 20))
                assert (each.pools, len(each.open_nodes())) == (pools, 2 * slices)
                step()
            each.end(ending)
            await sleep(dice.uniform(0, 5))
            each.stop_pods()
            if ending == "Evicted":
                await sleep(dice.choice([0, 1, 30]))
                each.mark("Evicted", "False")
                each.ask_again()

    replicas = [asyncio.create_task(replica()) for _ in range(2)]
    await asyncio.gather(*(job(f"job{index}") for index in range(6)))
    vars(stage.weather).update(vars(calm))
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*replicas), 600)
    assert (stage.pools(), asks(stage)) == (set(), [])
