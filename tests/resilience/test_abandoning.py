"""Nobody would ever lift a taint that the fleet left on a pool that it no longer owns."""

from asyncio import create_task, sleep
from dataclasses import replace

import pytest

from tests.sandbox.cloud import POOLS
from tests.simulation.virtual_time import now
from tests.support.specs import fixed, name
from tests.support.stage import staged, until
from tpu_pools import LeaseCancelled, PermissionDenied

POOL = name("a", 0)


def marks(world):
    return [taint["key"] for node in world.nodes_of(POOL) for taint in world.marks_on(node)]


async def drain_and_refuse_patches(stage):
    await stage.up({"a": fixed(1, deletionPolicy="abandon")}, timeout=60)
    await stage.client().drain(POOL)
    stage.world.patches_refused_until = now() + 10**6


@pytest.mark.parametrize("command", ["up", "destroy"])
@staged
async def test_a_pool_is_not_abandoned_until_its_taints_can_be_lifted(stage, command):
    await drain_and_refuse_patches(stage)
    stage.spec = stage.parse({}, timeout=60)
    with pytest.raises(PermissionDenied, match="a webhook denied the request"):
        await getattr(stage, command)()
    assert stage.pools() == {POOL}

    stage.world.patches_refused_until = 0
    await getattr(stage, command)()
    assert (stage.pools(), marks(stage.world)) == (set(), [])
    assert POOL in stage.world.pools


@pytest.mark.parametrize("command", ["up", "destroy"])
@staged
async def test_a_pool_that_lost_its_lease_on_its_way_out_is_abandoned_after_its_grace(
    stage, command
):
    """Its taint has to stay until then, since a delete may be on its way."""
    await stage.up({"a": fixed(1, deletionPolicy="abandon")})
    shrinking = create_task(stage.up({"a": fixed(0, deletionPolicy="abandon")}))
    await until(lambda: marks(stage.world))
    shrinking.cancel()
    stage.world.unlease(POOL)
    stage.spec = stage.parse({})

    leaving = create_task(getattr(stage, command)())
    await until(lambda: not stage.pools())
    assert marks(stage.world) == []
    await leaving
    assert POOL in stage.world.pools


@staged
async def test_a_destroy_is_not_over_while_an_abandoned_pool_has_its_taints(stage):
    """The update can land just after another round has tainted the pool."""
    await drain_and_refuse_patches(stage)
    stage.gke.handle("PUT", f"{POOLS}/{POOL}", {"labels": {"labels": {}}})
    await sleep(5)
    with pytest.raises(PermissionDenied, match="a webhook denied the request"):
        await stage.destroy()

    stage.world.patches_refused_until = 0
    await stage.destroy()
    assert marks(stage.world) == []


@staged
async def test_a_tainted_pool_with_neither_a_lease_nor_our_labels_is_left_alone(stage):
    """The taint does not say whose it is: another fleet may be adopting the pool."""
    await stage.up({"a": fixed(1, deletionPolicy="abandon")})
    await stage.client().drain(POOL)
    await stage.up({"a": fixed(1, deletionPolicy="abandon")})
    stage.gke.handle("PUT", f"{POOLS}/{POOL}", {"labels": {"labels": {}}})
    stage.world.unlease(POOL)
    await sleep(5)
    await stage.destroy()
    assert set(marks(stage.world)) == {"tpu-pools/drained"}


@staged
async def test_no_job_re_attaches_to_a_pool_that_is_losing_its_fence(stage):
    await stage.up({"a": fixed(1, deletionPolicy="abandon")})
    await stage.client().acquire("a", holder="job")
    stage.gke.timings = replace(stage.gke.timings, update=600)
    leaving = create_task(stage.up({}))
    await until(lambda: stage.fences(POOL) == {None})
    with pytest.raises(LeaseCancelled, match="set a was removed"):
        await stage.client().acquire("a", holder="job", timeout=60)
    await leaving
    assert (stage.pools(), marks(stage.world)) == (set(), [])
