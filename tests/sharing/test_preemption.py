"""Notices, deadlines and victims, on virtual time."""

import asyncio
from asyncio import sleep

import pytest

from tests.simulation.referee import EPOCH
from tests.simulation.virtual_time import now
from tests.support.specs import demand, fixed, names
from tests.support.stage import staged
from tpu_pools import Elastic, Fixed, LeaseTimeout, Noop, Resize

TERMS = {"preemption": {"grace": "5m"}}
RESERVED = {"capacity": {"reservation": "res"}}


async def full(stage, sets, **keys):
    await stage.up(sets, **keys)
    stage.autoscale()
    return stage.client()


def waiting(stage, holder="urgent", set_name="a", **terms):
    ask = stage.client().acquire(set_name, holder=holder, **{"priority": 100} | terms)
    return asyncio.ensure_future(ask)


async def elastic_job(stage):
    client = await full(stage, {"a": fixed(4, **TERMS)})
    request = await client.request("a", holder="low", scaling=Elastic(1, 4, "1h"))
    lease = await client.acquire("a", holder="low", slices=4)
    assert await request.decide(running=4) == Noop()
    return request, lease


@staged
async def test_an_elastic_job_is_told_to_shrink_and_the_urgent_one_runs(stage):
    request, lease = await elastic_job(stage)
    urgent = waiting(stage, slices=2)
    await sleep(3)
    assert await request.decide(running=4) == Resize(2)
    assert lease.reclaimed
    assert ["reclaimed for urgent" in why for why in lease.trouble.values()] == [True, True]
    assert "reclaiming" in [reason.kind for reason in await stage.client().why("urgent")]

    await lease.resize(2)
    won = await asyncio.wait_for(urgent, 5)
    await sleep(600)
    assert (set(won.pools), set(lease.pools)) == (names("a", 2, 3), names("a", 0, 1))
    assert (lease.trouble, lease.reclaimed, stage.sent("DELETE")) == ({}, False, [])


@staged
async def test_a_job_that_ignores_its_notice_loses_just_those_pools_at_the_deadline(stage):
    _, lease = await elastic_job(stage)
    for pool in lease.pools:
        stage.run_pod(pool, pool)
    asked, urgent = now(), waiting(stage, slices=2)
    await sleep(3)
    assert 300 <= lease.deadline - EPOCH - asked < 305
    await sleep(lease.deadline - EPOCH - now() - 0.1)
    assert (len(lease.pools), len(stage.kube.objects["pods"]), urgent.done()) == (4, 4, False)

    won = await asyncio.wait_for(urgent, 10)
    assert set(stage.kube.objects["pods"]) == set(lease.pools) == names("a", 0, 1)
    assert (lease.lost, lease.reclaimed, stage.sent("DELETE")) == (True, True, [])
    events = [it for it in await stage.client().history("low") if it.kind == "preempted"]
    assert {(it.pool, it.reason) for it in events} == {(pool, "for urgent") for pool in won.pools}


@staged
async def test_the_notice_is_withdrawn_when_the_waiter_leaves(stage):
    _, lease = await elastic_job(stage)
    with pytest.raises(LeaseTimeout, match="will be reclaimed for it"):
        await waiting(stage, slices=2, timeout=60)
    await sleep(600)
    assert (len(lease.pools), lease.trouble, lease.deadline) == (4, {}, None)


@staged
async def test_a_disruption_budget_is_reported_and_not_overridden(stage):
    client = await full(stage, {"a": fixed(1, **TERMS)})
    lease = await client.acquire("a", holder="low")
    stage.run_pod("guarded", lease.pools[0])
    stage.world.protected.add("guarded")
    urgent = waiting(stage)
    await sleep(400)
    assert "disruption budget" in await stage.warnings()
    assert (list(stage.kube.objects["pods"]), urgent.done()) == (["guarded"], False)
    stage.world.protected.clear()
    await asyncio.wait_for(urgent, 300)


@pytest.mark.parametrize(
    ("declared", "terms"),
    [
        pytest.param(demand(0, 4, **TERMS), {"slices": 2}, id="growth can serve it"),
        pytest.param(fixed(2, **TERMS), {"slices": 2}, id="it would still not fit"),
        pytest.param(fixed(2, **TERMS), {"priority": 0}, id="an equal"),
        pytest.param(fixed(2, preemption={"minRuntime": "1h"}), {}, id="too young"),
        pytest.param(fixed(2), {}, id="no preemption"),
    ],
)
@staged
async def test_nothing_is_taken(stage, declared, terms):
    client = await full(stage, {"a": declared})
    low = await client.acquire("a", holder="low")
    await client.acquire("a", holder="high", priority=1000)
    waiting(stage, **terms)
    assert await low.wait_for_trouble(900) == {}


@staged
async def test_a_pool_that_only_pods_hold_is_never_taken(stage):
    await full(stage, {"a": fixed(1, **TERMS)})
    stage.run_pod("theirs", *stage.pools())
    with pytest.raises(LeaseTimeout):
        await waiting(stage, timeout=900)
    assert list(stage.kube.objects["pods"]) == ["theirs"]


@staged
async def test_a_stockout_does_not_put_the_deadline_off(stage):
    client = await full(stage, {"a": demand(1, 2, **TERMS)})
    await client.acquire("a", holder="low")
    stage.gke.set_stock(0)
    await asyncio.wait_for(waiting(stage), 330)


@staged
async def test_the_lowest_and_youngest_goes_and_whoever_is_not_needed_is_spared(stage):
    client = await full(stage, {"a": fixed(5, **TERMS)})
    jobs = {"old": (0, 1), "young": (0, 1), "gang": (1, 3)}
    leases = {}
    for holder, (priority, slices) in jobs.items():
        leases[holder] = await client.acquire("a", holder=holder, priority=priority, slices=slices)
        await sleep(10)
    for slices, expected in ((1, ["young"]), (2, ["old", "young"]), (3, ["gang"])):
        urgent = waiting(stage, slices=slices)
        await sleep(5)
        assert [holder for holder, lease in leases.items() if lease.reclaimed] == expected
        urgent.cancel()
        await sleep(5)


@staged
async def test_a_victim_that_asks_again_takes_nothing_back(stage):
    client = await full(stage, {"a": fixed(1, **TERMS)})
    request = await client.request("a", holder="low", scaling=Fixed(1))
    low = await client.acquire("a", holder="low")
    urgent = waiting(stage)
    await sleep(3)
    assert await request.decide(running=1) == Resize(0)
    await low.release()
    waiting(stage, "low", priority=0)
    assert await (await urgent).wait_for_trouble(1800) == {}


@pytest.mark.parametrize("terms", [TERMS, {}])
@staged
async def test_a_set_takes_back_what_a_lower_one_owes_it(stage, terms):
    stage.world.reserve(64, 0)
    sets = {
        "a": demand(0, 1, accelerator="v6e-16", priority=1, **RESERVED),
        "b": demand(0, 3, **RESERVED, **terms),
    }
    client = await full(stage, sets, reservations={"res": {"name": "res", "chips": 24}})
    lows = [await client.acquire("b", holder=f"low{i}", priority=-i) for i in range(3)]
    urgent = waiting(stage)
    await sleep(290)
    assert [low.reclaimed for low in lows] == [False, bool(terms), bool(terms)]
    await sleep(60)
    assert [low.lost for low in lows] == [False, bool(terms), bool(terms)]
    assert urgent.done() == bool(terms)


@staged
async def test_a_freeze_stops_preemption(stage):
    _, lease = await elastic_job(stage)
    await stage.client().freeze(reason="an incident")
    waiting(stage)
    assert await lease.wait_for_trouble(900) == {}


@staged
async def test_the_jobs_of_a_removed_team_keep_their_priority(stage):
    client = await full(stage, {"a": fixed(1, **TERMS)}, teams={"lab": {}})
    lease = await client.acquire("a", holder="job", team="lab", priority=100)
    await stage.up({"a": fixed(1, **TERMS)})
    waiting(stage, priority=0)
    assert await lease.wait_for_trouble(60) == {}


@staged
async def test_two_waiters_shrink_no_job_below_its_minimum(stage):
    client, leases = await full(stage, {"a": fixed(6, **TERMS)}), []
    for holder, least, most in (("older", 1, 2), ("younger", 3, 4)):
        await client.request("a", holder=holder, scaling=Elastic(least, most))
        leases.append(await client.acquire("a", holder=holder, slices=most))
        await sleep(5)
    for holder in ("one", "two"):
        waiting(stage, holder)
    await sleep(10)
    assert [len(lease.trouble) for lease in leases] == [1, 1]


@staged
async def test_a_gang_goes_whole_though_part_of_it_is_of_no_use(stage):
    client = await full(stage, {"a": fixed(2, **TERMS)})
    gang = await client.acquire("a", holder="gang", slices=2)
    await client.drain(gang.pools[0])
    waiting(stage)
    await sleep(60)
    assert ["reclaimed for urgent" in why for why in gang.trouble.values()] == [True, True]


@staged
async def test_nothing_is_taken_in_a_zone_that_the_waiter_cannot_use(stage):
    stage.world.reserve(8, 0)
    elsewhere = {"type": "spot", "zone": "us-east5-a", "max": 1}
    sets = {
        "a": demand(0, 2, priority=1, capacity=[elsewhere, {"reservation": "res"}]),
        "b": demand(0, 1, **RESERVED, **TERMS),
    }
    client = await full(stage, sets, reservations={"res": {"name": "res", "chips": 8}})
    low, high = await client.acquire("b", holder="low"), await client.acquire("a", holder="high")
    with pytest.raises(LeaseTimeout):
        await high.resize(2, timeout=400)
    assert not low.lost
