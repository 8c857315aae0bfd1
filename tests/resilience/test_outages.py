"""Unready pools: the repair guard, the pace of replacements, and GKE's own repairs."""

from asyncio import sleep
from dataclasses import replace

import pytest

from tests.support.specs import ZONE, demand, fixed, name, names
from tests.support.stage import staged
from tpu_pools import LeaseTimeout
from tpu_pools.client.monitor import Monitor

POOL = name("a", 0)
RESERVED = {"reservations": {"res": {"name": "res", "zone": ZONE}}}
QUICK = {"replaceUnreadyAfter": "2m", "autoRepair": False}


@staged
async def test_no_pool_is_given_back_in_an_outage_or_as_it_ends(stage):
    await stage.up({"a": fixed(20, **QUICK)})
    stage.autoscale(on_round=(monitor := Monitor()).on_round)
    stage.gke.set_stock(0)
    stage.world.set_unready(pools := sorted(stage.pools()))
    await sleep(600)
    assert "outage: 20 of 20 running pools" in await stage.warnings()
    assert b"tpu_pools_outage 1.0" in monitor.respond("/metrics")[2]

    stage.world.set_unready(pools[2:], False)
    await sleep(100)
    stage.world.set_unready(pools[:2], False)
    await sleep(600)
    assert (stage.sent("DELETE"), await stage.warnings()) == ([], "")


@pytest.mark.parametrize(
    ("pools", "unready", "outage"), [(4, 2, False), (4, 3, True), (15, 3, False), (14, 3, True)]
)
@staged
async def test_an_outage_is_over_a_fifth_and_more_than_two(stage, pools, unready, outage):
    await stage.up({"a": fixed(pools)})
    stage.world.set_unready(names("a", *range(unready)))
    assert (await stage.client().status()).outage == outage


@staged
async def test_preempted_spot_pools_are_no_outage_and_fall_back_together(stage):
    await stage.up({"a": fixed(4, capacity=["spot", "on-demand"])})
    stage.autoscale()
    for pool in stage.pools():
        stage.gke.preempt(pool)
    await sleep(590)
    assert stage.sent("DELETE") == []
    await sleep(80)
    assert [pool["config"].get("spot") for pool in stage.world.ours().values()] == [None] * 4


@staged
async def test_unready_pools_go_one_at_a_time_and_back_on_their_reservation(stage):
    stage.world.reserve(32, 0)
    capacity = [{"reservation": "res"}, "on-demand"]
    await stage.up({"a": fixed(4, capacity=capacity, maxUnavailable=0, **QUICK)}, **RESERVED)
    stage.gke.clear_log()
    stage.autoscale()
    stage.world.set_unready(names("a", 0, 1))
    await sleep(300)
    first, second, third, fourth = stage.gke.writes()
    assert [it.method for it in (first, second, third, fourth)] == ["DELETE", "POST"] * 2
    assert third.time - second.time >= stage.gke.timings.create
    affinities = [pool["config"]["reservationAffinity"] for pool in stage.world.ours().values()]
    assert [each.get("values") for each in affinities] == [["res"]] * 4


@staged
async def test_the_second_unready_pool_stays_while_the_first_cannot_be_replaced(stage):
    await stage.up({"a": fixed(4, **QUICK)})
    stage.autoscale()
    stage.gke.set_stock(0)
    stage.world.set_unready(names("a", 0, 1))
    await sleep(3600)
    assert set(stage.sent("DELETE")) == {POOL}


@staged
async def test_a_pool_under_gkes_repair_is_left_to_gke(stage):
    stage.world.reserve(8, 0)
    stage.gke.timings = replace(stage.gke.timings, repair=1200)
    capacity = [{"reservation": "res"}, "on-demand"]
    await stage.up({"a": fixed(1, capacity=capacity, replaceUnreadyAfter="11m")}, **RESERVED)
    stage.autoscale()
    stage.world.set_unready([POOL])
    await sleep(1500)
    [pool] = (await stage.client().status()).sets["a"].pools
    assert "repair" in pool.reason
    await sleep(600)
    assert stage.sent() == [POOL]
    assert (await stage.client().status()).sets["a"].ready == 1


@staged
async def test_a_pool_that_is_not_spot_gets_90_minutes(stage):
    await stage.up({"a": fixed(1, capacity=["on-demand", "spot"], autoRepair=False)})
    stage.autoscale()
    stage.world.set_unready([POOL])
    await sleep(89 * 60)
    assert stage.sent("DELETE") == []
    await sleep(120)
    assert stage.sent("DELETE") == [POOL]


@staged
async def test_a_waiter_does_not_wait_for_an_unready_pool_while_the_set_can_grow(stage):
    await stage.up({"a": demand(1, 2, autoRepair=False)})
    stage.autoscale()
    stage.world.set_unready([POOL])
    lease = await stage.client().acquire("a", holder="job", timeout=120)
    assert lease.pools == [name("a", 1)]


@pytest.mark.parametrize(
    ("trouble", "told"),
    [("hide_chips", "1 of 2 hosts Ready"), ("start_maintenance", "maintenance")],
)
def test_a_host_without_chips_or_under_maintenance_closes_its_pool(fleet, trouble, told):
    fleet.up({"a": fixed(2)})
    lease = fleet.client().acquire("a", holder="job")
    for pool in fleet.pools():
        getattr(fleet.sandbox.gke, trouble)(pool, hosts=1)
    assert told in lease.wait_for_trouble(60)[POOL]
    with pytest.raises(LeaseTimeout):
        fleet.client().acquire("a", holder="other", timeout=0)


@staged
async def test_a_pool_in_error_whose_hosts_have_all_arrived_is_kept_and_used(stage):
    await stage.up({"a": fixed(1)})
    stage.gke.break_pool(POOL)
    await stage.up()
    assert (await stage.client().acquire("a", holder="job", timeout=0)).pools == [POOL]
    assert stage.sent("DELETE") == []


@staged
async def test_a_change_in_readiness_is_no_drift(stage):
    await stage.up({"a": fixed(2)})
    stage.world.set_unready([POOL])
    assert (await stage.preview()).in_sync
    await stage.up()
    stage.world.set_unready([POOL], False)
    assert (await stage.preview()).in_sync
