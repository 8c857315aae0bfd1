"""Chip-hours are counted once, and what nothing saw is not guessed."""

import random
from asyncio import FIRST_COMPLETED, create_task, sleep, wait
from collections import Counter
from datetime import datetime

import pytest

from tests.simulation.referee import EPOCH, hosts_of
from tests.simulation.virtual_time import now
from tests.support.specs import ZONE, demand, fixed, name
from tests.support.stage import staged, until
from tpu_pools import SpecError, TpuPoolsError
from tpu_pools.client.autoscale import Autoscaler

POOL, HOUR, PRICE = name("a", 0), 3600, 2.7
RESERVED = {"reservations": {"res": {"name": "res", "zone": ZONE, "chips": 32}}}


def is_live(spec):
    renewed = datetime.fromisoformat(spec["renewTime"]).timestamp()
    return EPOCH + now() < renewed + spec["leaseDurationSeconds"]


async def hours(stage, by="team", **days):
    rows = await stage.client().usage(by=by, **{"since": "2026-01-01"} | days)
    figures = ("used_chip_hours", "idle_chip_hours", "unknown_chip_hours", "cost")
    return {
        row.key: tuple(round(getattr(row, it)) for it in figures) for row in rows if row.cost > 0.5
    }


@staged
async def test_leases_pods_idle_pools_and_unused_reserved_chips(stage):
    stage.world.reserve(32, 0)
    await stage.up({"a": fixed(2, capacity={"reservation": "res"})}, **RESERVED)
    stage.autoscale()
    stage.run_pod("train", POOL, "research")
    async with stage.client().acquire("a", holder="job"):
        await sleep(HOUR)
    await sleep(HOUR)
    stage.kube.drop("pods", "train")
    await sleep(HOUR)
    assert await hours(stage) == {
        "(idle)": (0, 72, 0, round(72 * PRICE + 0.2)),
        "research": (16, 0, 0, round(16 * PRICE)),
        "default": (8, 0, 0, round(8 * PRICE)),
    }
    assert {key: it[:2] for key, it in (await hours(stage, "set")).items()} == {
        "a": (24, 24),
        "(unused reservations)": (0, 48),
    }
    assert await hours(stage, "capacity") == {"reservation/res": (24, 72, 0, round(96 * PRICE))}


@staged
async def test_with_no_autoscaler_leases_are_known_and_the_rest_is_not(stage):
    await stage.up({"a": fixed(1)})
    await sleep(HOUR)
    async with stage.client().acquire("a", holder="job"):
        await sleep(2 * HOUR)
    await sleep(HOUR)
    expected = {"default": (16, 0, 0, 43), "(unknown)": (0, 0, 16, 43)}
    assert await hours(stage) == expected
    await stage.destroy()
    assert await hours(stage) == expected


@staged
async def test_days_are_kept_for_13_months_in_a_bounded_ring(stage):
    await stage.up({"a": fixed(1, leaseOnly=True)})
    for _ in range(16):
        await sleep(31 * 24 * HOUR)
        await (await stage.client().acquire("a", holder="job")).release()
        await stage.client().reconcile()
    assert await hours(stage, since="2027-04-01", until="2027-04-30") == {
        "(idle)": (0, 5760, 0, 15552)
    }
    assert await hours(stage, since="2027-01-01", until="2027-01-31") == {}
    assert sum(key.startswith("usage-") for key in stage.kube.objects["configmaps"]) == 14


@pytest.mark.parametrize(
    "bad", [{"since": "May"}, {"since": "2027-02-01", "until": "2027-01-01"}, {"by": "pool"}]
)
@staged
async def test_bad_arguments_are_refused(stage, bad):
    with pytest.raises(SpecError, match=next(iter(bad))):
        await stage.client().usage(**bad)


@staged
async def test_shrinking_a_reserved_set_saves_nothing(stage):
    stage.world.reserve(32, 0)
    await stage.up({"a": fixed(3, capacity={"reservation": "res"})}, **RESERVED)
    seen = await stage.preview({"a": fixed(1, capacity={"reservation": "res"})}, **RESERVED)
    assert (seen.review.change.chips_change, seen.review.change.cost_change) == (-16, 0)
    await stage.client().acquire("a", holder="job")
    status = await stage.client().status()
    assert (status.price_per_hour, status.idle_price_per_hour) == (86.4, 64.8)


@staged
async def test_through_crashes_it_is_within_a_percent_of_the_referees_count(stage):
    dice, world, truth = random.Random(0), stage.world, Counter()

    async def forever(role, work):
        while True:
            process = stage.process(role)
            doing = create_task(work(process))
            await wait([doing, create_task(process.crashed.wait())], return_when=FIRST_COMPLETED)
            assert not doing.done() or isinstance(doing.exception(), TpuPoolsError | None)

    async def scale(process):
        await Autoscaler(process.provisioner).run()

    async def lease(process):
        await sleep(dice.uniform(0, 600))
        async with stage.client(process).acquire(
            "a", holder=process.name, slices=dice.choice([1, 2])
        ):
            await sleep(dice.uniform(1, 1200))

    async def pod(process):
        await sleep(dice.uniform(0, 600))
        stage.run_pod("train", name("b", 0), "research")
        await sleep(dice.uniform(1, 1200))
        stage.kube.drop("pods", "train")

    def count():
        for pool, body in world.ours().items():
            if body["status"] == "RUNNING":
                holder = world.kube.objects["leases"][f"pool-{pool}"]["spec"].get("holderIdentity")
                asks = (it["spec"] for it in world.kube.objects["asks"].values())
                held = any(it["holderIdentity"] == holder and is_live(it) for it in asks)
                busy = world.pods_on(world.nodes_of(pool))
                truth["default" if held else "research" if busy else "(idle)"] += (
                    4 * hosts_of(body) / HOUR
                )

    await stage.up({"a": demand(1, 4, ttlAfterFinished=120), "b": fixed(1)}, limits={"poll": 3})
    stage.weather.crash, stage.weather.late, stage.weather.lag = 0.005, 0.2, 1
    cast = [("autoscaler", scale)] * 2 + [("holder", lease)] * 2 + [("pod", pod)]
    playing = [create_task(forever(*each)) for each in cast]
    while now() < 2 * HOUR:
        await sleep(1)
        count()
    assert not any(each.done() for each in playing)
    stage.weather.crash = 0
    rows = await stage.client().usage(since="2026-01-01")
    counted = {row.key: row.used_chip_hours + row.idle_chip_hours for row in rows}
    assert world.tally["crashes"] > 10
    assert {key: counted[key] for key in truth} == pytest.approx(truth, rel=0.01)


@staged
async def test_a_pool_that_no_round_has_seen_is_counted_while_it_is_leased(stage):
    await stage.up({"a": fixed(1, accelerator="v6e-16")}, wait=False)
    await sleep(10)
    async with stage.client().acquire("a", holder="job"):
        await sleep(2 * HOUR)
    for _ in range(2):
        used = {row.key: row.used_chip_hours for row in await stage.client().usage()}
        assert used["default"] == pytest.approx(32, abs=0.02)
        await stage.client().reconcile()


@staged
async def test_an_autoscaler_that_was_stopped_in_its_turn_leaves_the_ledger_as_it_is(stage):
    await stage.up({"a": demand(1, 2)})
    stage.autoscale(stopped := stage.process("autoscaler"))
    await sleep(5)
    send = stopped.send

    async def stopping(method, path, *rest):
        if method == "PUT" and path.endswith("/ledger") and stage.stored("pins"):
            stopped.send, stopped.stalled_until = send, now() + 600
        return await send(method, path, *rest)

    await stage.client().delete_pools_above("a", 2, wait=False)
    stopped.send = stopping
    stage.run_pod("train", name("a", 0), "research")
    await until(lambda: stopped.stalled_until)
    stage.autoscale()
    async with stage.client().acquire("a", holder="job"):
        began = now()
        await sleep(1200)
        used = 8 * (now() - began) / HOUR
    rows = {row.key: row.used_chip_hours for row in await stage.client().usage()}
    assert rows["default"] == pytest.approx(used, abs=0.02)
    kinds = [event.kind for event in await stage.client().history(name("a", 1))]
    assert kinds == ["created", "ready", "leased", "released"]
