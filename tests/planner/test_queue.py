"""Who gets which of a set's pools in a grant pass."""

import pytest

from tests.support.specs import ZONE, demand, elastic
from tests.support.world import NOW, World, held, request
from tpu_pools.model.stored.answer import Answer

ZONES = {"x": "us-east5-a", "y": ZONE}


def world_of(zones, *requests, **how):
    """A pool in each of these zones. `how` has the state of some, by `p` and the index."""
    capacity = [{"type": "on-demand", "zone": zone} for zone in ZONES.values()]
    world = World({"a": elastic(0, max(len(zones), how.pop("most", 0)), capacity=capacity)})
    for index, zone in enumerate(zones):
        world.pool("a", index, entry=list(ZONES).index(zone), **how.get(f"p{index}", {}))
    return world.requests(*requests)


def waiter(holder, slices, **fields):
    return request(holder, slices, slices, waiter=True, **fields)


def index(pool):
    return int(pool.rpartition("-")[2])


@pytest.mark.parametrize(
    ("waiters", "zones", "holders"),
    [
        pytest.param(
            [waiter("new", 1, since=2), waiter("old", 1, since=1)], "x", {0: "old"}, id="age"
        ),
        pytest.param(
            [waiter("old", 1), waiter("high", 1, since=9, priority=1)],
            "x",
            {0: "high"},
            id="priority",
        ),
        pytest.param([waiter("gang", 2)], "xyy", {1: "gang", 2: "gang"}, id="one zone"),
        pytest.param(
            [waiter("hopeless", 9), waiter("small", 1, since=1)],
            "x",
            {0: "small"},
            id="a gang above the maximum holds nobody up",
        ),
    ],
)
def test_waiters_are_served_in_line(waiters, zones, holders):
    answered = [it.answered(Answer(serial=1), NOW) for it in waiters]
    leases = world_of(zones, *answered).grants().leases
    assert {index(lease.pool): lease.holder for lease in leases} == holders


def test_a_small_gang_cannot_starve_a_large_one():
    grants = world_of("xx", waiter("big", 3), waiter("small", 1, since=1), most=3).grants()
    fenced = {index(pool): fence.holder for pool, (_, fence) in grants.fences.items()}
    assert (grants.leases, fenced) == ([], {0: "big", 1: "big"})


def test_a_gang_grows_in_the_zone_that_it_has():
    leases = world_of("xxyy", waiter("job", 2), p3=held("job")).grants().leases
    assert {index(lease.pool) for lease in leases if lease.holder} == {2, 3}


@pytest.mark.parametrize(
    ("requests", "zones", "how", "granted"),
    [
        ([request("a", 2, 8)], "x", {}, {"a": 0}),
        ([request("a", 2, 8)], "xxx", {}, {"a": 3}),
        ([request("a", 1, 2)], "xxx", {}, {"a": 2}),
        ([request("a", 1, 8)], "xxx", {"p1": held("other"), "p2": held("other")}, {"a": 1}),
        ([request("a", 1, 8)], "xxx", {"p1": held("a"), "p2": held("a")}, {"a": 3}),
        ([request("a", 1, 8)], "xx", {"p1": {"draining": "surplus"}}, {"a": 1}),
        ([request("a", 1, 8)], "xyy", {"p0": held("a")}, {"a": 1}),
        ([request("a", 1, 8, priority=5), request("b", 2, 8)], "xxxxx", {}, {"a": 3, "b": 2}),
    ],
)
def test_requests_share_the_ready_slices_that_are_free_or_their_own(requests, zones, how, granted):
    assert world_of(zones, *requests, **how).granted() == granted


def test_a_request_without_a_lease_is_credited_the_slices_that_it_runs_on():
    world = world_of("xx", request("a", 1, 8, running=2)).running_pod("a", 0).running_pod("a", 1)
    assert world.granted() == {"a": 2}


def test_a_request_lives_for_180_seconds_unless_it_is_cancelled():
    assert [request("a", 1, 1).wants(NOW + age) for age in (179.9, 180)] == [True, False]
    assert not request("a", 1, 1, cancelled="removed").wants(NOW)


def test_one_try_at_what_a_request_was_granted_keeps_that_requests_rank():
    """Its least is within its team's guarantee. With its extra it would borrow, behind a gang."""
    sets = {
        "a": demand(0, 2, capacity=[{"reservation": "r"}, {"type": "spot", "max": 1}]),
        "b": demand(0, 1, capacity={"reservation": "r"}),
    }
    keys = {
        "reservations": {"r": {"name": "r", "chips": 8}},
        "teams": {"blue": {"guaranteed": {"v6e": 8}}},
    }
    standing, older = request("job", 1, 2, team="blue", since=2), waiter("older", 1, set_name="b")
    world = World(sets, **keys).pool("a", 0).pool("a", 1, entry=1).requests(standing, older)
    assert world.granted()["job"] == 2
    world.requests(standing, older, waiter("job", 2, team="blue", once=True, since=3))
    assert [lease.holder for lease in world.grants().leases] == ["job", "job"]


def test_a_plan_wakes_when_an_ask_that_only_uses_up_its_teams_cap_stands_aside():
    sets = {"a": demand(0, 2, capacity={"reservation": "r"}), "b": demand(0, 1)}
    keys = {
        "reservations": {"r": {"name": "r", "chips": 8}},
        "teams": {"green": {"max": {"v6e": 8}}},
        "limits": {"patience": 6000},
    }
    long = {"duration": 10**5}
    world = World(sets, **keys).pool("a", 0, **held(**long))
    world.requests(
        waiter("first", 1, priority=1, since=9000, **long),
        waiter("second", 1, team="green", since=5000, **long),
        waiter("capped", 1, set_name="b", team="green", since=8000, **long),
    )
    assert world.plan().wake_at == 5000 + 6000
