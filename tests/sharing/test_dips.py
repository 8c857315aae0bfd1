"""A dip is not a drop: a job that restarts finds its pools, and the spares, though the TTL is 0."""

from asyncio import sleep

import pytest

from tests.support.scenes import HAND_OVER, RESERVED, running
from tests.support.specs import demand, elastic, name
from tests.support.stage import staged
from tpu_pools import Fixed

DIP = 12
"""Just under three times `limits.settle`."""

with_and_without_spares = pytest.mark.parametrize("spare", [0, 1])


async def dip_twice_then_drop(stage, spare, start, stop):
    """`start` makes a demand of two slices, and `stop` ends what it returned."""
    job = await start()
    await sleep(30)
    for _ in range(2):
        await stop(job)
        await sleep(DIP)
        nodes = stage.kube.objects["nodes"]
        assert (stage.sent("DELETE"), [*filter(stage.world.marks_on, nodes)]) == ([], [])
        job = await start()
        await sleep(10)
    assert len(stage.sent()) == len(stage.pools()) == 2 + spare
    await stop(job)
    await sleep(30)
    assert len(stage.pools()) == spare


@with_and_without_spares
@staged
async def test_a_lease_that_ends_and_is_taken_again(stage, spare):
    scene = await running(stage, {"a": demand(0, 4, spare)})
    await dip_twice_then_drop(
        stage, spare, lambda: scene.hold("job", slices=2), lambda lease: lease.release()
    )


@with_and_without_spares
@staged
async def test_a_request_that_is_cancelled_and_made_again(stage, spare):
    scene = await running(stage, {"a": demand(0, 4, spare)})
    await dip_twice_then_drop(
        stage,
        spare,
        lambda: scene.jobs.request("a", holder="job", scaling=Fixed(2)),
        lambda request: request.cancel(),
    )


@with_and_without_spares
@staged
async def test_pods_that_restart(stage, spare):
    await running(stage, {"a": demand(0, 4, spare)})
    for index in range(4):
        stage.submit(f"pod{index}")
    await sleep(15)

    async def stop(_):
        for pod in list(stage.kube.objects["pods"]):
            stage.kube.drop("pods", pod)

    async def start():
        await stop(None)
        for pool in sorted(stage.pools())[:2]:
            stage.run_pod(pool, pool)

    await dip_twice_then_drop(stage, spare, start, stop)


@staged
async def test_a_dip_is_timed_from_its_own_start_and_not_from_an_earlier_drop(stage):
    scene = await running(stage, {"a": demand(0, 4)})
    gone, restarting = await scene.hold_each(2)
    await sleep(30)
    await gone.release()
    await sleep(10)
    await restarting.release()
    await sleep(DIP)
    await scene.won(scene.start("again"), within=2)
    await sleep(30)
    assert (len(stage.sent("POST")), len(stage.pools())) == (2, 1)


@pytest.mark.parametrize("priority", [-1, 1])
@staged
async def test_an_elastic_set_does_not_take_the_chips_in_a_dip(stage, priority):
    sets = {"a": demand(0, 2, **RESERVED), "b": elastic(0, 2, priority=priority, **RESERVED)}
    scene = await running(stage, sets, reserved=2)
    lease = await scene.hold("job", slices=2)
    await sleep(20)
    writes = stage.sent()
    await lease.release()
    await sleep(DIP)
    await scene.won(scene.start("job", slices=2), within=2)
    assert stage.sent() == writes


@staged
async def test_a_spare_elsewhere_does_not_let_another_set_take_the_chips_in_a_dip(stage):
    low = demand(0, 3, 1, capacity=[{"reservation": "res"}, "spot"], ttlAfterFinished=600)
    scene = await running(stage, {"a": low}, reserved=2)
    lease = await scene.hold("job", slices=2)
    await sleep(20)
    sets = {"a": low, "b": demand(0, 1, 1, priority=1, **RESERVED)}
    await stage.up(sets, reservations={"res": {"name": "res"}})
    await lease.release()
    await sleep(DIP)
    assert stage.sent("DELETE") == []
    await sleep(HAND_OVER)
    assert name("b", 0) in stage.pools()
