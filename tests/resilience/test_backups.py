"""A namespace that is emptied, or put back from a backup."""

from asyncio import create_task, sleep

import pytest

from tests.simulation.virtual_time import now
from tests.support.specs import demand, fixed, name, names
from tests.support.stage import staged, until
from tpu_pools import FleetError, LeaseTimeout

POOL = name("a", 0)
SETS = {
    "a": fixed(1),
    "kept": fixed(1, deletionPolicy="prevent"),
    "left": fixed(1, deletionPolicy="abandon"),
}


async def roll_back_to_one_set(stage):
    await stage.up({"a": SETS["a"]})
    backup = stage.world.backup()
    await stage.up(SETS)
    stage.world.restore(backup)
    stage.gke.clear_log()


@staged
async def test_sets_that_the_backup_lacks_stay_are_reported_and_are_taken_back(stage):
    await roll_back_to_one_set(stage)
    stage.autoscale()
    await sleep(3600)
    assert "set kept is left alone: the fleet's record does not know it" in await stage.warnings()
    await stage.up()
    assert (stage.gke.writes(), await stage.warnings()) == ([], "")
    await sleep(61)
    assert (await stage.client().acquire("kept", holder="job", timeout=0)).pools


@staged
async def test_a_destroy_after_the_backup_still_honours_prevent(stage):
    await roll_back_to_one_set(stage)
    with pytest.raises(FleetError, match="prevent for kept"):
        await stage.destroy()
    assert stage.gke.writes() == []


@staged
async def test_an_up_whose_config_lacks_them_too_shows_and_deletes_them(stage):
    await roll_back_to_one_set(stage)
    assert name("left", 0) in "".join((await stage.preview({"a": SETS["a"]})).lines)
    await stage.up({"a": SETS["a"]})
    assert stage.pools() == {POOL}


@pytest.mark.parametrize("rounds", [False, True])
@staged
async def test_jobs_carry_on_when_every_lease_is_deleted(stage, rounds):
    await stage.up({"a": demand(0, 3)})
    await stage.client().create_pools_to("a", 2, ttl=30)
    leases = [await stage.client().acquire("a", holder=holder, priority=7) for holder in "xy"]
    if rounds:
        stage.autoscale()
    stage.world.restore({"leases": {}})
    assert await leases[0].wait_for_trouble(600) == leases[1].trouble == {}
    assert stage.pools() == names("a", 0, 1)
    found = await stage.client().leases()
    assert sorted((it.holder, it.priority, round(it.age)) for it in found) == [
        ("x", 7, 600),
        ("y", 7, 600),
    ]


@staged
async def test_a_holder_keeps_a_pool_that_the_backup_shows_as_an_earlier_holders(stage):
    await stage.up({"a": fixed(1)})
    async with stage.client().acquire("a", holder="earlier"):
        backup = stage.world.backup()
    lease = await stage.client().acquire("a", holder="later")
    stage.world.restore(backup)
    with pytest.raises(LeaseTimeout):
        await stage.client().acquire("a", holder="earlier", timeout=120)
    assert (lease.pools, lease.trouble) == ([POOL], {})


@staged
async def test_a_forced_delete_in_a_backup_does_not_hit_the_next_pool_of_that_name(stage):
    await stage.up({"a": fixed(1)})
    operator = stage.process("script")
    operator.may_force([POOL])
    await type(stage.client()).over(operator.provisioner).replace(POOL, force=True, wait=False)
    backup = stage.world.backup()
    await stage.up()
    stage.run_pod("train", POOL)
    stage.world.restore(backup)
    stage.gke.clear_log()
    stage.autoscale()
    await sleep(600)
    assert stage.gke.writes() == []


@pytest.mark.parametrize("force", [(), ["a"]])
@pytest.mark.parametrize("rounds", [False, True])
@staged
async def test_an_order_in_a_backup_does_not_hit_a_pool_that_has_gone_back_to_work(
    stage, force, rounds
):
    await stage.up({"a": fixed(1)})
    stage.gke.fail_next_deletes(1)
    shrinking = create_task(stage.up({"a": fixed(0)}, force))
    await until(lambda: stage.sent("DELETE"))
    shrinking.cancel()
    await sleep(60)
    backup = {"leases": stage.world.backup()["leases"]}
    assert stage.stored(f"pool-{POOL}")["state"] == "deleting"
    stage.world.restore({"leases": {}})
    await stage.up({"a": fixed(1)})
    await sleep(120)
    await stage.up()
    lease = await stage.client().acquire("a", holder="job")

    stage.world.restore(backup)
    stage.gke.clear_log()
    if rounds:
        stage.autoscale()
    assert await lease.wait_for_trouble(600) == {}
    assert stage.gke.writes() == []


@staged
async def test_a_pool_that_lacks_its_lease_can_be_forced(stage):
    await stage.up({"a": fixed(1)})
    stage.world.restore({"leases": {}})
    await stage.client().reconcile(wait=False)
    operator = stage.process("script")
    operator.may_force([POOL])
    await stage.client(operator).replace(POOL, force=True)
    assert stage.sent("DELETE") == [POOL]


@staged
async def test_a_holder_with_no_node_to_know_its_pool_by_is_told_and_can_acquire_again(stage):
    await stage.up({"a": fixed(1, capacity="flex-start")})
    lease = await stage.client().acquire("a", holder="job")
    stage.world.restore({"leases": {}})
    stage.autoscale()
    assert (await lease.wait_for_trouble(60)).keys() == {POOL}
    assert (await stage.client().acquire("a", holder="job", timeout=300)).pools == [POOL]


@staged
async def test_a_holder_does_not_undo_an_operators_release(stage):
    await stage.up({"a": fixed(1)})
    lease = await stage.client().acquire("a", holder="job")
    await stage.client().release("a", holder="job")
    await sleep(120)
    assert (lease.lost, await stage.client().leases()) == (True, [])


@staged
async def test_a_holder_keeps_a_pool_whose_lease_names_another_incarnation(stage):
    await stage.up({"a": fixed(1)})
    lease = await stage.client().acquire("a", holder="job")
    await lease.detach()
    stage.overwrite(f"pool-{POOL}", stage.stored(f"pool-{POOL}") | {"incarnation": "earlier"})
    await stage.client().reconcile(wait=False)
    with pytest.raises(LeaseTimeout):
        await stage.client().acquire("a", holder="other", timeout=0)
    assert stage.stored(f"pool-{POOL}")["state"] == "held"


@staged
async def test_a_copy_of_a_lease_that_was_written_only_once_is_known_for_a_copy(stage):
    await stage.up({"a": fixed(1)})
    first = await stage.client().acquire("a", holder="first")
    stage.world.restore({"leases": {}})
    await sleep(1)
    backup = stage.world.backup()
    await first.release()
    await stage.client().acquire("a", holder="second")
    await sleep(5)
    stage.world.restore(backup)
    with pytest.raises(LeaseTimeout):
        await stage.client().acquire("a", holder="first", timeout=0)


@pytest.mark.parametrize("emptied", ["leases", "asks", "leases asks"])
@staged
async def test_a_fence_keeps_the_pool_of_a_holder_that_is_away_for_as_long_as_its_lease(
    stage, emptied
):
    await stage.up({"a": demand(0, 1, ttlAfterFinished=0)})
    stage.autoscale()
    client = stage.client(process := stage.process("job"))
    lease = await client.acquire("a", holder="job", duration="1h")
    process.stalled_until = now() + 3000
    stage.world.restore({kind: {} for kind in emptied.split()})
    with pytest.raises(LeaseTimeout):
        await stage.client().acquire("a", holder="next", timeout=3100)
    assert (lease.pools, lease.unconfirmed, stage.holders()) == ([POOL], False, {POOL: "job"})


@staged
async def test_while_the_fleet_recovers_nothing_is_deleted_or_newly_granted(stage):
    await stage.up({"a": fixed(1), "b": demand(0, 1, ttlAfterFinished=0)})
    client = stage.client()
    await client.create_pools_to("b", 1)
    await client.unpin("b")
    stage.world.restore(stage.world.backup())
    stage.autoscale()
    with pytest.raises(LeaseTimeout, match="restored or lost"):
        await client.acquire("a", holder="job", timeout=55)
    assert (stage.sent("DELETE"), "newly granted until" in await stage.warnings()) == ([], True)
    assert (await client.acquire("a", holder="job", timeout=10)).pools == [POOL]
    await sleep(20)
    assert (stage.pools(), await stage.warnings()) == ({POOL}, "")
