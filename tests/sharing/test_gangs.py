"""A gang is bought whole and in one zone, and no two gangs wait for each other."""

from asyncio import sleep
from unittest import mock

import pytest

from tests.simulation import process
from tests.simulation.virtual_time import now
from tests.support.scenes import CHIPS, HAND_OVER, RESERVED, running, scheduled
from tests.support.specs import ZONE, demand
from tests.support.stage import Stage, staged, until

NEAR = "us-east5-a"
TWO_ZONES = [{"type": "on-demand", "zone": NEAR}, "on-demand"]
COOLING = demand(0, 4, ttlAfterFinished=30, **RESERVED)


class NoReferee:
    def __getattr__(self, name):
        return lambda *_: None


class Neighbour(Stage):
    """Another fleet on a stage's GKE. The referee knows only the first, so it has none."""

    FLEET = "other"

    def __init__(self, stage):
        super().__init__()
        self.gke = self.world.gke = stage.gke
        self.world.referee = NoReferee()

    def process(self, role):
        with mock.patch.object(process, "FLEET", self.FLEET):
            return super().process(role)

    def parse(self, sets, **keys):
        return super().parse(sets, fleet=self.FLEET, **keys)


def zones(stage):
    """Of the running pools."""
    pools = stage.world.ours().values()
    return sorted(pool["locations"][0] for pool in pools if pool["status"] == "RUNNING")


async def race_of_gangs(*places, within):
    """Each scene's set gets 2 idle pools, and then a gang of 3 for 20 s. Returns their starts."""
    for lease in [await scene.hold("warm", set_name, slices=2) for scene, set_name in places]:
        await lease.release()
    gangs = [
        (scene, scene.run(f"gang{index}", set_name, slices=3, lasts=20))
        for index, (scene, set_name) in enumerate(places)
    ]
    deadline = now() + within
    return sorted([await scene.won(gang, deadline - now()) for scene, gang in gangs])


@staged
async def test_the_gangs_of_two_sets_that_each_have_half_a_reservation_take_turns(stage):
    scene = await running(stage, {"a": COOLING, "b": COOLING}, reserved=4)
    first, second = await race_of_gangs((scene, "a"), (scene, "b"), within=240)
    assert second >= first + 20
    assert {write.status for write in stage.gke.writes()} == {200}


@pytest.mark.parametrize("budget", [{}, {"chips": 4 * CHIPS}], ids=["from Compute", "stated"])
@staged
async def test_so_do_the_gangs_of_two_fleets(stage, budget):
    keys = {"reservations": {"res": {"name": "res"} | budget}, "limits": {"retryAfter": 20}}
    ours = await running(stage, {"a": COOLING}, reserved=4, **keys)
    theirs = await running(Neighbour(stage), {"a": COOLING}, **keys)
    first, second = await race_of_gangs((ours, "a"), (theirs, "a"), within=900)
    assert second >= first + 20


@staged
async def test_a_gang_skips_a_zone_that_cannot_hold_all_of_it(stage):
    capacity = [{"type": "spot", "zone": NEAR, "max": 2}, "on-demand"]
    scene = await running(stage, {"a": demand(0, 4, capacity=capacity)})
    await scene.hold("gang", slices=4)
    assert (zones(stage), len(stage.sent())) == ([ZONE] * 4, 4)


@staged
async def test_a_gang_spans_the_entries_of_one_zone(stage):
    capacity = [{"type": "spot", "max": 2}, {"type": "spot", "zone": NEAR, "max": 2}, "on-demand"]
    scene = await running(stage, {"a": demand(0, 4, capacity=capacity)})
    await scene.hold("gang", slices=4)
    assert (zones(stage), len(stage.sent())) == ([ZONE] * 4, 4)


@staged
async def test_a_gang_that_no_zone_can_hold_buys_nothing_and_blocks_nobody(stage):
    capacity = [{"type": "spot", "zone": zone, "max": 2} for zone in (NEAR, ZONE)]
    scene = await running(stage, {"a": demand(0, 4, capacity=capacity)})
    await scene.ask("gang", slices=3)
    await sleep(HAND_OVER)
    assert stage.sent() == []
    assert "zone-split" in await scene.why("gang")
    await scene.hold("small")


@staged
async def test_nothing_is_bought_for_a_gang_while_a_window_rules_it_out(stage):
    scene = await running(stage, {"a": scheduled(demand(0, 6), to="08:03", max=4)})
    gang = await scene.ask("gang", slices=6)
    await sleep(HAND_OVER)
    assert stage.sent() == []
    assert "too-large" in await scene.why("gang")
    await (await scene.hold("small")).release()
    await scene.won(gang, within=180 - now() + HAND_OVER)


@staged
async def test_a_window_that_opens_on_a_waiting_gang_leaves_no_pool_idle_for_it(stage):
    scene = await running(stage, {"a": scheduled(demand(0, 6), max=4, **{"from": "08:01"})})
    held = await scene.hold("held")
    await scene.ask("gang", slices=6)
    await sleep(60 - now() + HAND_OVER)
    assert stage.pools() == set(held.pools)


async def half_a_gang(stage, capacity, back_off=60):
    """GKE has just refused two of its four slices."""
    stage.gke.set_stock(2, zone=NEAR)
    sets = {"a": demand(0, 4, capacity=capacity)}
    scene = await running(stage, sets, limits={"retryAfter": back_off})
    gang = await scene.ask("gang", slices=4)
    await until(lambda: zones(stage) == [NEAR] * 2)
    part = {name for name, pool in stage.world.ours().items() if pool["status"] == "RUNNING"}
    return scene, gang, part


@pytest.mark.parametrize("capacity", [TWO_ZONES, TWO_ZONES[:1]], ids=["two zones", "one"])
@staged
async def test_a_gang_keeps_its_part_through_one_back_off(stage, capacity):
    scene, gang, part = await half_a_gang(stage, capacity)
    await sleep(50)
    assert zones(stage) == [NEAR] * 2
    stage.gke.set_stock(None)
    await scene.won(gang)
    assert (zones(stage), part & set(stage.sent("DELETE"))) == ([NEAR] * 4, set())


@staged
async def test_a_gang_moves_to_the_next_zone_when_gke_goes_on_refusing(stage):
    scene, gang, _ = await half_a_gang(stage, TWO_ZONES)
    await scene.won(gang, within=60 + 2 * HAND_OVER)
    await sleep(HAND_OVER)
    assert (zones(stage), len(stage.pools())) == ([ZONE] * 4, 4)


@staged
async def test_a_gang_with_no_other_zone_lets_its_part_go_and_tries_again(stage):
    scene, gang, _ = await half_a_gang(stage, TWO_ZONES[:1], back_off=20)
    await until(lambda: not zones(stage))
    stage.gke.set_stock(None)
    await scene.won(gang, within=900)
    assert zones(stage) == [NEAR] * 4
