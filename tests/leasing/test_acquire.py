"""Waiting for slices: all or none, in order, and cancelled with a reason."""

import asyncio
from contextlib import suppress

import pytest

from tests.support.acting import (
    DEADLINE,
    declare,
    holders,
    queue_up,
    rewrite,
    waiters,
)
from tests.support.fleet import LEASES
from tests.support.specs import FLEET, ZONE, demand, elastic, fixed, name, names
from tests.support.virtual import virtual
from tests.support.waiting import eventually, in_background, sleep
from tpu_pools import AsyncFleetClient
from tpu_pools.errors import FleetError, LeaseCancelled, LeaseTimeout, SpecError, Unavailable


@virtual
def test_a_gang_that_does_not_fit_holds_nothing_and_leaves_nothing(fleet):
    fleet.up({"a": fixed(3)})
    client = fleet.client()
    client.acquire("a", holder="first")
    with pytest.raises(LeaseTimeout, match=r"3 slices of set a.*1 held, 2 free"):
        client.acquire("a", holder="gang", slices=3, timeout=0.3)
    assert (holders(fleet), waiters(fleet)) == ({name("a", 0): "first"}, {})


def test_a_gang_that_loses_one_swap_gives_back_the_rest(fleet, tap):
    fleet.up({"a": fixed(2)})
    path = f"{LEASES}/pool-{name('a', 1)}"
    tap.once_before(
        lambda call: call.pool == name("a", 1),
        lambda: rewrite(fleet.sandbox, path, orders={"drained": True}),
    )
    with pytest.raises(LeaseTimeout, match="drained"):
        fleet.client().acquire("a", holder="gang", slices=2, timeout=0)
    assert (holders(fleet), fleet.fences()) == ({}, {(None, None)})


@pytest.mark.parametrize("timeout", [0, 60])
@virtual
def test_two_acquires_at_once_by_one_holder_share_one_lease(fleet, tap, timeout):
    fleet.up({"a": fixed(2)})
    twin, won = fleet.client(), []
    tap.once_before(lambda call: call.asker, lambda: won.append(twin.acquire("a", holder="job")))
    with suppress(LeaseTimeout):
        won.append(fleet.client().acquire("a", holder="job", timeout=timeout))
    assert holders(fleet) == {name("a", 0): "job"}
    assert [lease.pools for lease in won] == [[name("a", 0)]] * 2


@virtual
def test_a_scheduler_and_its_successor_that_both_wait_get_one_gang(fleet):
    fleet.up({"a": fixed(2)})
    running = fleet.client().acquire("a", holder="running", slices=2)
    old = queue_up(fleet, fleet.client(), "a", "job")
    before = waiters(fleet)["job"]["since"]
    fleet.sandbox.kube.clear_log()
    new = in_background(fleet.client().acquire, "a", holder="job", timeout=DEADLINE)
    eventually(lambda: any(method == "PUT" for method, _ in fleet.sandbox.kube.writes()))
    assert waiters(fleet)["job"]["since"] == before, "it keeps its place in line"
    running.release()
    assert old.result(30).pools == new.result(30).pools == list(holders(fleet))


@pytest.mark.parametrize("write", ["ask", "grant", "fence", "answer"])
@pytest.mark.parametrize("arrives", ["at once", "late"])
@virtual
def test_a_write_whose_reply_is_lost_still_ends_with_exactly_the_gang(fleet, tap, write, arrives):
    matches = {
        "ask": lambda call: call.asker,
        "grant": lambda call: call.holder,
        "fence": lambda call: call.method == "PATCH",
        "answer": lambda call: call.asker and b"groups" in call.body,
    }[write]
    late = []

    async def lose_a_reply(call, forward):
        if not matches(call):
            return await forward()
        if late:
            tap.intercept = None
            await late.pop()()
            return await forward()
        if arrives == "late":
            late.append(forward)
        else:
            tap.intercept = None
            await forward()
        raise Unavailable("the connection broke")

    fleet.up({"a": fixed(3)})
    tap.intercept = lose_a_reply
    lease = fleet.client().acquire("a", holder="gang", slices=2)
    assert (len(lease.pools), holders(fleet)) == (2, dict.fromkeys(lease.pools, "gang"))
    assert [fleet.fences(pool) for pool in lease.pools] == [{("gang", "gang")}] * 2


@virtual
def test_a_gang_lies_in_one_zone_and_only_on_ready_pools(fleet):
    capacity = [{"type": "spot", "zone": ZONE, "max": 1}, {"type": "spot", "zone": "us-east5-a"}]
    fleet.up({"a": fixed(4, capacity=capacity)})
    pools = fleet.sandbox.gke.pools()
    degraded, *whole = sorted(p for p in pools if pools[p]["locations"] != [ZONE])
    fleet.sandbox.gke.preempt(degraded, hosts=1)
    client = fleet.client()
    with pytest.raises(LeaseTimeout, match="one zone"):
        client.acquire("a", holder="gang", slices=3, timeout=0)
    assert client.acquire("a", holder="gang", slices=2, timeout=0).pools == whole


def test_gangs_that_cannot_run_together_all_get_their_turn(fleet):
    fleet.up({"a": fixed(4)})
    in_use = set()

    async def job(holder, slices):
        async with (
            AsyncFleetClient(FLEET, cluster=fleet.sandbox.cluster) as client,
            client.acquire("a", holder=holder, slices=slices, timeout=DEADLINE) as lease,
        ):
            assert len(lease.pools) == slices
            assert in_use.isdisjoint(lease.pools)
            in_use.update(lease.pools)
            await asyncio.sleep(0.05)
            in_use.difference_update(lease.pools)

    async def jobs():
        await asyncio.gather(*(job(f"gang-{i}", n) for i, n in enumerate([3, 3, 2, 4, 1, 3])))

    asyncio.run(jobs())
    assert (holders(fleet), waiters(fleet)) == ({}, {})


@virtual
def test_small_jobs_cannot_starve_a_gang_but_a_higher_priority_goes_first(fleet):
    fleet.up({"a": fixed(2)})
    client = fleet.client()
    running = client.acquire("a", holder="running")
    gang = queue_up(fleet, client, "a", "gang", slices=2)
    with pytest.raises(LeaseTimeout):
        client.acquire("a", holder="small", timeout=0)
    client.acquire("a", holder="urgent", priority=1, timeout=0).release()
    small = queue_up(fleet, client, "a", "small")

    running.release()
    with gang.result(DEADLINE):
        assert not small.done()
    assert len(small.result(DEADLINE).pools) == 1


@virtual
def test_two_holders_that_grow_at_once_are_not_handed_each_others_pools(fleet):
    fleet.up({"a": fixed(3)})
    client = fleet.client()
    first, second = client.acquire("a", holder="first"), client.acquire("a", holder="second")
    growing = [in_background(lease.resize, 2, timeout=DEADLINE) for lease in (first, second)]
    eventually(lambda: any(each.done() for each in growing))
    winner, loser = (first, second) if growing[0].done() else (second, first)
    assert (len(winner.pools), len(loser.pools)) == (2, 1)
    winner.release()
    for each in growing:
        each.result(DEADLINE)
    assert holders(fleet) == dict.fromkeys(loser.pools, loser.holder)
    assert len(loser.pools) == 2


@virtual
def test_a_waiter_is_demand_and_gets_the_pool_made_for_it(fleet):
    fleet.up({"a": demand(0, 4)})
    waiter = queue_up(fleet, fleet.client(), "a", "job", slices=2)
    assert fleet.sandbox.gke.writes() == []
    fleet.round()
    assert set(waiter.result(DEADLINE).pools) == fleet.pools() == names("a", 0, 1)


@pytest.mark.parametrize("change", ["ceiling", "size", "removal"])
@virtual
def test_an_assigned_waiter_is_cancelled_before_the_delete_is_sent(fleet, change):
    gke, client = fleet.sandbox.gke, fleet.client()
    gke.pause()
    fleet.up({"a": elastic(0, 1)}, wait=False)
    waiter = queue_up(fleet, client, "a", "job")
    (pool,) = client.status().sets["a"].pools
    assert (pool.lease, pool.holder) == ("assigned", "job")

    if change == "ceiling":
        client.delete_pools_above("a", 0, wait=False)
    else:
        fleet.up({"a": fixed(0)} if change == "size" else {}, wait=False)
    with pytest.raises(LeaseCancelled, match="removed" if change == "removal" else pool.name):
        waiter.result(30)
    assert fleet.sent("DELETE") == []
    gke.resume()
    client.reconcile()
    assert (fleet.pools(), waiters(fleet)) == (set(), {})


@virtual
def test_a_shrink_takes_an_assigned_pool_last(fleet):
    client = fleet.client()
    fleet.sandbox.gke.pause()
    fleet.up({"a": fixed(3)}, wait=False)
    waiter = queue_up(fleet, client, "a", "job")
    fleet.up({"a": fixed(1)}, wait=False)
    fleet.sandbox.gke.resume()
    client.reconcile()
    assert set(waiter.result(DEADLINE).pools) == fleet.pools()


@virtual
def test_retrying_a_failed_create_cancels_nobody(fleet):
    fleet.sandbox.gke.fail_next_creates(1, "stockout")
    declare(fleet, {"a": fixed(1, capacity=["spot", "on-demand"])})
    waiter = queue_up(fleet, fleet.client(), "a", "job")
    fleet.up()
    assert len(fleet.sent("DELETE")) == 1
    assert set(waiter.result(DEADLINE).pools) == fleet.pools("RUNNING")


@virtual
def test_a_queued_waiter_outlasts_a_shrink(fleet):
    fleet.up({"a": fixed(2)})
    client = fleet.client()
    first, second = client.acquire("a", holder="first"), client.acquire("a", holder="second")
    waiter = queue_up(fleet, client, "a", "job")
    fleet.up({"a": fixed(1)})
    second.release()
    fleet.up()
    first.release()
    assert waiter.result(DEADLINE).pools == [name("a", 0)]


@virtual
def test_a_dead_waiter_blocks_nobody_once_its_request_expires(fleet, tap):
    fleet.up({"a": fixed(2)})
    client, dying = fleet.client(), fleet.client()
    client.acquire("a", holder="running", duration="1h")
    queue_up(fleet, dying, "a", "dead", slices=2)
    tap.refuse(lambda call: call.asker == "dead", 403)
    dying.close()
    tap.intercept = None
    assert waiters(fleet).keys() == {"dead"}

    sleep(182)
    assert client.acquire("a", holder="next", timeout=0).pools == [name("a", 1)]
    assert waiters(fleet) == {}


@virtual
def test_bad_arguments_are_named_before_anything_is_written(fleet):
    client = fleet.client()
    with pytest.raises(FleetError, match="no fleet test"):
        client.acquire("train", holder="job")
    fleet.up({"train": fixed(2)})
    fleet.sandbox.kube.clear_log()
    for bad, message in [
        ({"set": "trian"}, "trian.*train"),
        ({"holder": ""}, "holder: ''"),
        ({"holder": "a\nb"}, "holder: "),
        ({"slices": 0}, "slices: 0"),
        ({"slices": 3}, "slices: 3.*1 to 2"),
        ({"slices": 1.5}, "slices: 1.5"),
        ({"priority": "high"}, "priority: 'high'"),
        ({"timeout": "soon"}, "timeout: .*soon"),
        ({"ttl": "1d"}, "ttl: .*1d"),
        ({"duration": 0}, "duration: 0"),
        ({"duration": "169h"}, "duration: '169h' .* 2s to 168h"),
    ]:
        with pytest.raises(SpecError, match=message):
            client.acquire(**{"set": "train", "holder": "job"} | bad)
    assert fleet.sandbox.kube.writes() == []


def test_a_holders_name_is_only_text(fleet):
    holder = "ünï/code, x!=y (a b) " + "z" * 200
    fleet.up({"a": fixed(1)})
    with fleet.client().acquire("a", holder=holder) as lease:
        raw = fleet.sandbox.kube.get(f"{LEASES}/pool-{name('a', 0)}")
        assert raw["spec"]["holderIdentity"] == holder
        [(label, taint)] = fleet.fences()
        assert lease.node_selector["tpu-pools/holder"] == label == taint != holder
    assert holders(fleet) == {}
