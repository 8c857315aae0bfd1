"""Schedules, the way back to preferred capacity, and waiting for it."""

import asyncio
from asyncio import sleep
from datetime import datetime

import pytest

from tests.simulation.referee import capacity_of
from tests.support.specs import demand, fixed
from tests.support.stage import staged, until
from tests.support.world import World
from tpu_pools import Demand, NodePoolCreationError, SpecError, Window
from tpu_sandbox import Timings

FALLING_BACK = {"capacity": [{"reservation": "res"}, "on-demand"], "returnToPreferred": True}
RESERVATIONS = {"reservations": {"res": {"name": "res"}}}
PARIS = {"timezone": "Europe/Paris"}


def kinds(stage):
    running = (pool for pool in stage.world.ours().values() if pool["status"] == "RUNNING")
    return sorted(map(capacity_of, running))


@pytest.mark.parametrize(
    ("window", "moment", "is_open"),
    [
        ({"days": "mon-fri", "start": "08:00", "end": "20:00"}, "2026-12-25T19:59Z", True),
        ({"days": "mon-fri", "start": "08:00", "end": "20:00"}, "2026-12-25T20:00Z", False),
        ({"days": "Friday", "start": "22:00", "end": "6:00"}, "2026-12-26T05:59Z", True),
        ({"days": "Friday", "start": "22:00", "end": "6:00"}, "2026-12-25T05:59Z", False),
        ({"days": "sat-mon"}, "2026-12-28T23:59Z", True),
        ({"start": "08:00", "end": "20:00", **PARIS}, "2026-03-28T06:30Z", False),
        ({"start": "08:00", "end": "20:00", **PARIS}, "2026-03-29T06:30Z", True),
        ({"start": "02:30", "end": "04:00", **PARIS}, "2026-03-29T01:45Z", True),
        ({"start": "22:00", "end": "06:00", **PARIS}, "2026-10-25T04:30Z", True),
        ({"start": "01:00", "end": "02:30", **PARIS}, "2026-10-25T01:15Z", False),
    ],
)
def test_a_window_across_midnight_and_changes_of_the_clocks(window, moment, is_open):
    policy = Demand(max=4, schedule=[Window(min=2, **window)])
    assert policy.at(datetime.fromisoformat(moment).timestamp()).bounds == (2 * is_open, 4)


def test_the_first_open_window_wins():
    assert Demand(max=4, schedule=[{"min": 1}, {"min": 3, "max": 9}]).at(0).bounds == (1, 4)


def test_mistakes_are_reported_together():
    def paths(window, teams):
        sets = {
            "a": demand(0, 1) | {"scaling": {"policy": "fixed", "size": 1, "schedule": [window]}}
        }
        with pytest.raises(SpecError) as caught:
            World(sets, teams=teams)
        return {problem.path for problem in caught.value.problems}

    window = {"days": "mon-fry", "from": 480, "timezone": "Paris", "size": 1}
    assert paths(window, {"b": {"max": {"v9": 1}}}) == {
        *(f"sets.a.scaling.schedule[0].{key}" for key in ("days", "from", "timezone")),
        "teams.b.max.v9",
    }
    teams = {
        "a": {"namespaces": ["lab"], "guaranteed": {"v5p": 9}, "max": {"v5p": 8}},
        "b": {"namespaces": "lab"},
    }
    assert paths({"min": 1}, teams) == {
        "sets.a.scaling.schedule[0].min",
        "teams.a.guaranteed.v5p",
        "teams.b.namespaces",
    }


@staged
async def test_a_set_grows_as_its_window_opens_and_shrinks_after_it(stage):
    window = {"from": "08:10", "to": "08:20", "size": 3}  # The stage's clock starts at 08:00.
    await stage.up(
        {"a": fixed(1) | {"scaling": {"policy": "fixed", "size": 1, "schedule": window}}}
    )
    stage.autoscale()
    await sleep(599 - asyncio.get_running_loop().time())
    assert len(stage.pools()) == 1
    await sleep(2.5)
    assert len(stage.pools()) == 3
    await sleep(620)
    assert len(stage.pools()) == 1


@staged
async def test_a_set_returns_to_its_reservation_whole_and_disturbs_no_job(stage):
    stage.world.reserve(24, 24)
    await stage.up({"a": fixed(3, **FALLING_BACK)}, **RESERVATIONS)
    assert kinds(stage) == ["on-demand"] * 3
    lease = await stage.client().acquire("a", holder="job")
    stage.autoscale()
    stage.world.reserve(24, 0)
    for _ in range(300):
        await sleep(1)
        assert 3 <= len(kinds(stage)) <= len(stage.pools()) <= 4
    assert (kinds(stage), lease.lost) == (["on-demand"] + ["reservation"] * 3, False)
    await lease.release()
    await sleep(60)
    assert kinds(stage) == ["reservation"] * 3


@staged
async def test_failed_moves_back_off_and_an_up_leaves_none_half_done(stage):
    stage.gke.set_stock(0, capacity="spot")
    await stage.up({"a": fixed(2, capacity=["spot", "on-demand"], returnToPreferred=True)})
    autoscaler = stage.autoscale()
    before = len(stage.sent("POST"))
    await sleep(3600)
    assert 2 < len(stage.sent("POST")) - before < 8
    autoscaler.stop()
    stage.gke.set_stock(None, capacity="spot")
    await sleep(3600)
    await stage.up()
    assert (kinds(stage), len(stage.pools())) == (["spot"] * 2, 2)


@pytest.mark.parametrize("capacity", ["on-demand", {"reservation": "res"}])
@staged
async def test_up_waits_for_capacity_until_its_timeout(stage, capacity):
    def stock(chips):
        stage.gke.set_stock(None if chips else 0, capacity="on-demand")
        stage.world.reserve(16, 16 - chips)

    stock(0)
    with pytest.raises(NodePoolCreationError, match="time ran out"):
        await stage.up({"a": fixed(2, capacity=capacity)}, waitForCapacity=True, **RESERVATIONS)
    asyncio.get_running_loop().call_later(300, stock, 16)
    await stage.up()
    assert len(kinds(stage)) == 2


@staged
async def test_create_pools_to_waits_too(stage):
    await stage.up({"a": demand(0, 2)}, waitForCapacity=True)
    stage.gke.set_stock(0)
    asyncio.get_running_loop().call_later(300, stage.gke.set_stock, None)
    assert await stage.client().create_pools_to("a", 2) == 2


@staged
async def test_a_successor_that_is_on_its_way_spares_a_holder_its_notice(stage):
    stage.gke.set_stock(0, capacity="spot")
    keys = {"capacity": ["spot", "on-demand"], "returnToPreferred": True}
    await stage.up({"a": fixed(1, preemption={"minRuntime": 0}, **keys)})
    low = await stage.client().acquire("a", holder="low")
    stage.gke.set_stock(None, capacity="spot")
    stage.gke.timings = Timings(create=60, delete=3)
    stage.autoscale()
    await until(lambda: len(stage.pools()) == 2)
    high = asyncio.create_task(stage.client().acquire("a", holder="high", priority=9).__aenter__())
    await sleep(30)
    assert not low.reclaimed
    assert ((await high).pools != low.pools, low.lost) == (True, False)


@staged
async def test_so_does_a_move_that_takes_up_the_room_for_a_new_pool(stage):
    stage.gke.set_stock(0, capacity="spot")
    keys = {"capacity": ["spot", "on-demand"], "returnToPreferred": True}
    await stage.up({"a": demand(2, 3, preemption={"minRuntime": 0}, **keys)})
    low = await stage.client().acquire("a", holder="low")
    stage.gke.set_stock(None, capacity="spot")
    stage.gke.timings = Timings(create=60, delete=3)
    stage.autoscale()
    await until(lambda: len(stage.pools()) == 3)
    high = stage.client().acquire("a", holder="high", slices=2, priority=9)
    waiting = asyncio.create_task(high.__aenter__())
    await sleep(30)
    assert not low.reclaimed
    assert (len((await waiting).pools), low.lost) == (2, False)
