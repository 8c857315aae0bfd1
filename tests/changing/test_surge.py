"""Rolls that create first, and the one budget of rolls, repairs and moves. On virtual time."""

import asyncio
import re
from asyncio import sleep

import pytest

from tests.simulation.referee import capacity_of
from tests.support.scenes import CHIPS, RESERVED, running
from tests.support.specs import fixed, name
from tests.support.stage import staged, until
from tpu_pools import NodePoolCreationError, SpecError
from tpu_sandbox import Timings

OLD, NEW = "hyperdisk-balanced", "pd-balanced"
CREATE_FIRST = {"maxSurge": 1, "maxUnavailable": 0}
RESERVATIONS = {"reservations": {"res": {"name": "res"}}}


class Census:
    """The fewest pools that have been open to work, and the most that have existed, from now on."""

    def __init__(self, stage):
        self.fewest = self.most = len(stage.pools())
        self._counting = asyncio.create_task(self._count(stage.world))

    async def _count(self, world):
        while True:
            pools = world.ours()
            ready = (pool for pool, body in pools.items() if body["status"] == "RUNNING")
            marks = (world.marks_on(world.nodes_of(pool)[0]) for pool in ready)
            open_ = sum(all(it["key"] != "tpu-pools/returning" for it in each) for each in marks)
            self.fewest, self.most = min(self.fewest, open_), max(self.most, len(pools))
            await sleep(0.5)

    @property
    def range(self):
        return self.fewest, self.most


def sets(size, disk, **keys):
    return {"a": fixed(size, diskType=disk, **keys)}


def disks(stage):
    """Of the running pools. Any other shows as its status."""
    pools = stage.world.ours().values()
    return sorted(
        it["config"]["diskType"] if it["status"] == "RUNNING" else it["status"] for it in pools
    )


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        pytest.param({}, (3, 4), id="by default it deletes first"),
        pytest.param(CREATE_FIRST, (4, 5), id="a surge of one"),
        pytest.param({"maxSurge": 2, "maxUnavailable": 0}, (4, 6), id="a surge of two"),
        pytest.param({"maxSurge": 9, "maxUnavailable": 0}, (4, 8), id="a surge above the size"),
        pytest.param({"maxSurge": 1, "maxUnavailable": 1}, (3, 5), id="both"),
    ],
)
@staged
async def test_up_waits_for_a_whole_roll_that_uses_its_bounds_and_keeps_to_them(
    stage, keys, expected
):
    await stage.up(sets(4, OLD, **keys))
    assert len(stage.sent()) == 4
    census = Census(stage)
    await stage.up(sets(4, NEW, **keys))
    assert (disks(stage), census.range) == ([NEW] * 4, expected)
    assert (len(stage.sent("POST")), len(stage.sent("DELETE"))) == (8, 4)
    assert (await stage.preview()).in_sync


@staged
async def test_a_surge_with_no_room_waits_and_says_why(stage):
    keys = CREATE_FIRST | RESERVED
    scene = await running(stage, sets(2, OLD, **keys), reserved=2)
    census = Census(stage)
    warnings = await stage.up(sets(2, NEW, **keys), **RESERVATIONS)
    await sleep(60)
    assert (disks(stage), len(stage.gke.writes())) == ([OLD] * 2, 2)
    no_room = re.compile("room|budget")
    assert no_room.search("\n".join(warnings))
    assert no_room.search("\n".join(it.message for it in await scene.client.why(name("a", 0))))

    stage.world.reserve(3 * CHIPS, 0)
    await until(lambda: disks(stage) == [NEW] * 2)
    assert census.range == (2, 3)


@staged
async def test_with_no_room_for_the_surge_a_roll_still_uses_max_unavailable(stage):
    stage.world.reserve(3 * CHIPS, 0)
    await stage.up(sets(3, OLD, maxSurge=1, **RESERVED), **RESERVATIONS)
    census = Census(stage)
    await stage.up(sets(3, NEW, maxSurge=1, **RESERVED), **RESERVATIONS)
    assert (disks(stage), census.range) == ([NEW] * 3, (2, 3))
    assert {write.status for write in stage.gke.writes()} == {200}


@staged
async def test_a_successor_that_fails_costs_no_pool_and_the_next_up_carries_on(stage):
    await stage.up(sets(3, OLD, **CREATE_FIRST))
    before, census = stage.pools(), Census(stage)
    stage.gke.set_stock(3)
    try:
        said = "\n".join(await stage.up(sets(3, NEW, **CREATE_FIRST)))
    except NodePoolCreationError as error:
        said = str(error)
    assert "stockout" in said
    assert (before & set(stage.sent("DELETE")), disks(stage).count(OLD)) == (set(), 3)

    stage.gke.set_stock(None)
    await stage.up()
    assert (disks(stage), census.range) == ([NEW] * 3, (3, 4))


@staged
async def test_a_held_pool_keeps_its_job_and_holds_up_no_other(stage):
    scene = await running(stage, sets(3, OLD, **CREATE_FIRST))
    lease, census = await scene.hold("job"), Census(stage)
    warnings = await stage.up(sets(3, NEW, **CREATE_FIRST))
    assert f"{lease.pools[0]} is retained, held by job" in "\n".join(warnings)
    await sleep(120)
    assert (disks(stage).count(OLD), lease.lost, lease.draining) == (1, False, True)

    await lease.release()
    await until(lambda: disks(stage) == [NEW] * 3)
    assert census.range == (3, 4)


@staged
async def test_a_long_job_does_not_keep_the_surge_from_pools_that_come_free(stage):
    scene = await running(stage, sets(3, OLD, **CREATE_FIRST))
    long, *short = await scene.hold_each(3)
    census = Census(stage)
    await stage.up(sets(3, NEW, **CREATE_FIRST))
    await scene.release_in_turn(short)
    await sleep(30)
    assert (disks(stage).count(OLD), long.lost, census.range) == (1, False, (3, 4))


@staged
async def test_a_change_that_is_taken_back_in_mid_surge_costs_no_old_pool(stage):
    await running(stage, sets(2, OLD, **CREATE_FIRST))
    before, census = stage.pools(), Census(stage)
    stage.gke.timings = Timings(create=60, delete=3)
    await stage.up(sets(2, NEW, **CREATE_FIRST), wait=False)
    await until(lambda: len(stage.pools()) == 3)
    await stage.up(sets(2, OLD, **CREATE_FIRST), wait=False)
    await sleep(120)
    assert (stage.pools(), disks(stage), census.range) == (before, [OLD] * 2, (2, 3))


@pytest.mark.parametrize("first", ["the roll", "the repair"])
@staged
async def test_a_roll_and_a_repair_share_max_unavailable(stage, first):
    await running(stage, sets(4, OLD, replaceUnreadyAfter=10))
    stage.gke.timings = Timings(create=60, delete=3)

    async def roll():
        await stage.up(sets(4, NEW, replaceUnreadyAfter=10), wait=False)

    async def repair():
        stage.world.set_unready([max(stage.pools() - set(stage.sent("DELETE")))])

    one, other = (roll, repair) if first == "the roll" else (repair, roll)
    census = Census(stage)
    await one()
    await until(lambda: stage.sent("DELETE"))
    await other()
    await sleep(55)
    assert len(stage.sent("DELETE")) == 1
    await until(lambda: disks(stage) == [NEW] * 4)
    assert census.range == (3, 4)


@staged
async def test_a_roll_and_a_move_share_the_surge(stage):
    keys = CREATE_FIRST | {"capacity": ["spot", "on-demand"], "returnToPreferred": True}
    stage.gke.set_stock(0, capacity="spot")
    await stage.up(sets(3, OLD, **keys))
    stage.gke.set_stock(None, capacity="spot")
    census = Census(stage)
    await stage.up(sets(3, NEW, **keys))
    assert (disks(stage), census.range) == ([NEW] * 3, (3, 4))
    assert set(map(capacity_of, stage.world.ours().values())) == {"spot"}


@staged
async def test_a_preview_mentions_the_surge_and_ends_at_the_same_size(stage):
    await stage.up(sets(3, OLD))
    plain = await stage.preview(sets(3, NEW))
    surging = await stage.preview(sets(3, NEW, **CREATE_FIRST))
    assert "surge" not in "\n".join(plain.lines).lower()
    assert "surge" in "\n".join(surging.lines).lower()
    assert surging.review.change == plain.review.change


@staged
async def test_a_set_with_a_job_cannot_surge(stage):
    with pytest.raises(SpecError, match=r"sets\.a\.maxSurge: .*with job"):
        stage.parse(sets(2, OLD, job={"name": "train"}, maxSurge=1))
