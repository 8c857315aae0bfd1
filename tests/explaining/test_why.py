"""Each way in which a pod or a waiter can stall has its kind."""

from asyncio import create_task, sleep

import pytest

from tests.support.specs import ZONE, demand, fixed, name
from tests.support.stage import staged
from tpu_pools import Elastic, LeaseTimeout, SpecError

POOL = name("a", 0)
RESERVED = {"capacity": {"reservation": "res"}}


async def kinds(stage, subject):
    return [reason.kind for reason in await stage.client().why(subject)]


async def stockout(stage):
    await stage.up({"a": demand(0, 2)})
    stage.gke.set_stock(0)


async def frozen(stage):
    await stage.up({"a": demand(0, 2)})
    await stage.client().freeze(reason="audit")


async def pinned(stage):
    await stage.up({"a": demand(0, 2)})
    await stage.client().delete_pools_above("a", 0, owner="night")


async def full(stage):
    await stage.up({"a": demand(1, 1)})
    await stage.client().acquire("a", holder="other")


async def budget(stage):
    stage.world.reserve(8, 0)
    sets = {"a": demand(0, 2, **RESERVED), "b": fixed(1, accelerator="v6e-4", **RESERVED)}
    await stage.up(sets, reservations={"res": {"name": "res", "zone": ZONE}})


async def entry(stage):
    await stage.up({"a": demand(0, 2, capacity=[{"type": "spot", "max": 1}, "on-demand"])})
    stage.gke.set_stock(0, capacity="on-demand")
    stage.autoscale()
    await stage.client().acquire("a", holder="other")


async def drained(stage):
    await stage.up({"a": fixed(1)})
    await stage.client().drain(POOL)


async def unready(stage):
    await stage.up({"a": fixed(1, autoRepair=False)})
    stage.world.set_unready([POOL])


async def slow(stage):
    await stage.up({"a": demand(0, 2)})
    stage.gke.timings = type(stage.gke.timings)(create=900)


async def nobody(stage):
    await stage.up({"a": demand(0, 2)})


STALLS = [
    (stockout, "backing-off"),
    (frozen, "frozen"),
    (pinned, "pinned"),
    (full, "set-full"),
    (budget, "budget-full"),
    (entry, "entry-limited"),
    (drained, "pools-closed"),
    (unready, "pools-closed"),
    (slow, "being-created"),
    (nobody, "no-autoscaler"),
]


@pytest.mark.parametrize(("stall", "kind"), STALLS)
@staged
async def test_a_waiter_is_told_the_same_by_why_and_by_its_timeout(stage, stall, kind):
    async def wait():
        await stage.client().acquire("a", holder="job", timeout=150)

    await stall(stage)
    if stall is not nobody:
        stage.autoscale()
    waiting = create_task(wait())
    await sleep(140)
    said = await kinds(stage, "job")
    with pytest.raises(LeaseTimeout) as timeout:
        await waiting
    assert kind in said[:2]
    assert [reason.kind for reason in timeout.value.reasons] == said
    assert ("autoscaler" in str(timeout.value)) == (stall is nobody)


@pytest.mark.parametrize(("stall", "kind"), STALLS)
@staged
async def test_a_pod_is_told_what_its_set_waits_for(stage, stall, kind):
    await stall(stage)
    stage.submit("train", nodeSelector={"tpu-pools/set": "a"})
    if stall is not nobody:
        stage.autoscale()
    await sleep(140)
    assert kind in (await kinds(stage, "default/train"))[:2]


@pytest.mark.parametrize(
    ("pod", "expected"),
    [
        ({"chips": 8}, ["no-set-fits", "other-chips"]),
        ({"nodeSelector": {"team": "web"}}, ["no-set-fits", "unselected"]),
        ({"tolerations": []}, ["no-set-fits", "taint-not-tolerated"]),
        (
            {"nodeSelector": {"cloud.google.com/gke-nodepool": "x"}},
            ["aimed-at-pools", "unselected"],
        ),
        ({"schedulingGates": [{"name": "kueue"}]}, ["gated"]),
        ({"chips": 0}, ["no-tpus"]),
        ({}, ["unscheduled"]),
    ],
)
@staged
async def test_a_pod_is_told_why_each_set_does_not_fit(stage, pod, expected):
    await stage.up({"a": fixed(1)})
    stage.submit("train", **pod)
    assert await kinds(stage, "default/train") == expected


@staged
async def test_a_pod_that_fits_no_set_is_in_the_status_and_gets_one_event(stage):
    await stage.up({"a": fixed(1)})
    pod = stage.submit("train", chips=8)
    stage.autoscale()
    await sleep(600)
    [unplaced] = (await stage.client().status()).unplaced
    assert (unplaced.pods, unplaced.kind) == (["default/train"], "no-set-fits")
    [event] = [it for it in stage.kube.notices if it["involvedObject"]["kind"] == "Pod"]
    assert event["involvedObject"]["uid"] == pod["metadata"]["uid"]
    assert "set a: it asks for 8 chips, and a host has 4" in event["message"]


@staged
async def test_a_waiter_is_told_its_place_and_who_is_ahead(stage):
    async def wait(holder, **terms):
        await stage.client().acquire("a", holder=holder, timeout=None, **terms)

    await full(stage)
    waits = [create_task(wait("late")), create_task(wait("urgent", priority=9))]
    await sleep(2)
    first = (await stage.client().why("late")).to_json()["reasons"][0]
    assert (first["kind"], first["place"], first["ahead"]) == ("behind-in-line", 2, ["urgent"])
    assert not any(each.done() for each in waits)


@staged
async def test_a_gang_over_two_zones_is_told_so(stage):
    zones = [{"type": "spot", "zone": "us-east5-a", "max": 1}, "spot"]
    await stage.up({"a": fixed(2, capacity=zones)})
    with pytest.raises(LeaseTimeout) as timeout:
        await stage.client().acquire("a", holder="job", slices=2, timeout=0)
    assert timeout.value.reasons[0].kind == "zone-split"


@staged
async def test_pools_sets_and_holders_are_explained(stage):
    await stage.up({"a": fixed(2)})
    await stage.client().acquire("a", holder="job")
    await stage.client().request("a", holder="sweep", scaling=Elastic(1, 2))
    assert await kinds(stage, name("a", 1)) == ["idle"]
    assert await kinds(stage, "sweep") == ["granted", "set-full"]
    await stage.up({"a": fixed(0)})
    assert await kinds(stage, POOL) == ["surplus", "leased"]
    assert await kinds(stage, "job") == ["holding", "draining"]
    assert await kinds(stage, "a") == ["targeted", "standing", "leased"]
    with pytest.raises(SpecError, match="no pod, job, holder, pool or set"):
        await stage.client().why("default/none")


@staged
async def test_status_says_whether_an_autoscaler_is_alive(stage):
    async def lacks():
        return (await stage.client().status()).lacks_autoscaler

    await nobody(stage)
    assert await lacks()
    autoscaler = stage.autoscale()
    await sleep(1000)
    assert not await lacks()
    autoscaler.stop()
    await sleep(2)
    assert await lacks()
    stage.autoscale(process := stage.process("autoscaler"))
    await sleep(5)
    process.crashed.set()
    await sleep(151)
    assert await lacks()
