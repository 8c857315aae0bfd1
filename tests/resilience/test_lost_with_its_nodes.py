"""A pool that loses its Lease and all its nodes, and so both copies of its hold.

Only the ask then says who had the pool, and a job can write any ask. So the holder is told that it
has lost the pool: keeping it for whoever claims it would let a job take it out of the line's reach.
"""

from asyncio import sleep

import pytest

from tests.simulation.referee import EPOCH
from tests.simulation.virtual_time import now
from tests.support.scenes import running
from tests.support.shared_pools import sharing
from tests.support.specs import fixed
from tests.support.stage import staged
from tpu_pools.model.stored.answer import Answer, HeldSlice
from tpu_pools.model.stored.ask_lease import AskLease

LEASE_DURATION = 60
SPOT = fixed(1, capacity="spot", replaceUnreadyAfter="1h")
either_layout = pytest.mark.parametrize("pool_set", [SPOT, sharing(SPOT)], ids=["own", "shared"])


def lose_lease(stage, pool):
    stage.world.unlease(pool)


def lose_nodes(stage, pool):
    stage.gke.preempt(pool)
    stage.world.sync()


def bring_nodes_back(stage, pool):
    stage.gke.restore(pool)
    stage.world.sync()


@either_layout
@pytest.mark.parametrize("losses", [(lose_lease, lose_nodes), (lose_nodes, lose_lease)])
@staged
async def test_the_holder_is_told_before_the_next_job_gets_the_pool(stage, pool_set, losses):
    scene = await running(stage, {"a": pool_set})
    lease = await scene.hold("first")
    [pool] = lease.slices
    second = await scene.ask("second")

    for lose in losses:
        lose(stage, pool)
    await sleep(5)
    assert lease.lost
    assert list(lease.trouble) == [pool]

    bring_nodes_back(stage, pool)
    await sleep(LEASE_DURATION - 10)
    assert not second.done()
    assert not stage.sent("DELETE")
    assert (await scene.won(second)).slices == [pool]


@either_layout
@staged
async def test_the_lease_lasts_if_a_grant_pass_runs_between_the_two_losses(stage, pool_set):
    scene = await running(stage, {"a": pool_set})
    lease = await scene.hold("job")
    [pool] = lease.slices

    lose_lease(stage, pool)
    await sleep(1)
    lose_nodes(stage, pool)
    await sleep(3 * LEASE_DURATION)
    assert not lease.lost
    assert stage.holders() == {pool: "job"}

    bring_nodes_back(stage, pool)
    await sleep(5)
    assert stage.fences(pool) == {"job"}
    assert not lease.trouble


@either_layout
@staged
async def test_a_forged_claim_to_such_a_pool_keeps_nobody_waiting(stage, pool_set):
    scene = await running(stage, {"a": pool_set})
    lease = await scene.hold("job")
    [pool] = lease.slices
    await lease.release()

    lose_lease(stage, pool)
    lose_nodes(stage, pool)
    at = EPOCH + now()
    served = Answer(serial=at, served=True, groups=((HeldSlice(hosts=1), (pool,)),))
    claim = AskLease(
        set="a",
        holder="job",
        owner="operator",
        waiter=True,
        serial=at,
        min=1,
        max=1,
        renewed=at,
        duration=3600,
        answer=served,
    )
    await (await stage.process("job").provisioner.cloud.store()).save(claim)
    waiter = await scene.ask("waiter")
    bring_nodes_back(stage, pool)

    assert (await scene.won(waiter, within=2 * LEASE_DURATION)).slices == [pool]
