"""Each change is on record once, with whoever made it."""

from asyncio import create_task, sleep

import pytest

from tests.support.specs import demand, fixed, name
from tests.support.stage import staged
from tpu_pools import FleetError
from tpu_pools.kube import archive
from tpu_pools.model.stored.ledger import HistoryEvent

POOL = name("a", 0)


async def told(stage, subject=None):
    """Each event's kind, and the role of its actor."""
    events = await stage.client().history(subject, since=None)
    return [(it.kind, it.actor and it.actor.split("(")[1].rstrip("0123456789)")) for it in events]


@staged
async def test_hours_of_an_up_two_autoscalers_a_script_and_a_hand(stage):
    await stage.up({"a": demand(1, 4)})
    for _ in range(2):
        stage.autoscale()
    await sleep(3600)
    await stage.client().create_pools_to("a", 2, ttl="1h", owner="ci", reason="a release")
    await sleep(2 * 3600)
    async with stage.client(stage.process("holder")).acquire("a", holder="job"):
        await stage.client().drain(POOL, reason="a bad link")
    await sleep(3600)
    stage.gke.remove_pool(POOL)
    await sleep(3 * 3600)

    assert await told(stage, POOL) == [
        *[("created", "pulumi"), ("ready", None), ("leased", "holder"), ("drained", "script")],
        *[("released", "holder"), ("vanished", None), ("created", "autoscaler"), ("ready", None)],
    ]
    [created, _, deleted] = await stage.client().history(name("a", 1))
    assert (created.kind, deleted.kind, deleted.actor[:20]) == (
        "created",
        "deleted",
        "operator (autoscaler",
    )
    events = {it.kind: it for it in await stage.client().history("a")}
    assert events["pinned"].reason == "at 2 or more for ci: a release"
    assert (events["drained"].reason, events["declared"].reason) == ("a bad link", "added a")
    assert await stage.client().history(since="1h") == []
    assert sum(it["reason"] == "Vanished" for it in stage.kube.notices) == 1


@staged
async def test_leases_between_rounds_are_told_before_and_after_they_are_recorded(stage):
    await stage.up({"a": fixed(1)})
    for holder in ("x", "y"):
        async with stage.client().acquire("a", holder=holder):
            await sleep(10)
    await (await stage.client().acquire("a", holder="z")).detach()
    before = await stage.client().history()
    assert [(it.kind, it.holder) for it in before[3:]] == [
        *[("leased", "x"), ("released", "x"), ("leased", "y"), ("released", "y"), ("leased", "z")]
    ]
    for _ in range(2):
        await sleep(600)
        await stage.client().reconcile()
    *after, expired = await stage.client().history()
    assert (after, expired.kind) == (before, "expired")
    assert expired.time == pytest.approx(before[-1].time + 60, abs=2)


@staged
async def test_failures_freezes_force_and_destroy_are_told_and_outlive_the_fleet(stage):
    stage.gke.fail_next_creates(1, "stockout")
    await stage.up({"a": fixed(1, capacity=["spot", "on-demand"])})
    for act in (lambda it: it.freeze(reason="audit"), lambda it: it.thaw()):
        await sleep(2)
        await act(stage.client())
    await sleep(2)
    [pool] = (await stage.client().acquire("a", holder="job")).pools
    (operator := stage.process("hand")).may_force([pool])
    await stage.client(operator).replace(pool, force=True, wait=False, reason="hung")
    await sleep(2)
    await stage.destroy()
    assert [it for it in await told(stage) if it[0] not in ("created", "ready")] == [
        *[("declared", "pulumi"), ("failed", None), ("deleted", "pulumi"), ("frozen", "script")],
        *[("thawed", "script"), ("leased", "script"), ("evicted", "hand"), ("deleted", "hand")],
        ("declared", "pulumi"),
    ]
    assert await stage.client().usage(since="2027-01-01")


@staged
async def test_a_watch_gives_each_event_once_with_or_without_rounds(stage):
    async def follow():
        async for event in watch:
            heard.append(event)

    await stage.up({"a": demand(1, 2)})
    heard, watch, old = [], await stage.client().watch(), await stage.client().history()
    following = create_task(follow())
    await stage.client().acquire("a", holder="x")
    await sleep(2)
    assert [event.kind for event in heard] == ["leased"]
    stage.autoscale()
    async with stage.client().acquire("a", holder="y"):
        await sleep(5)
    await sleep(60)
    await watch.close()
    await following
    assert sorted(heard) == sorted((await stage.client().history())[len(old) :])


@staged
async def test_the_ring_keeps_the_latest_events_and_no_more(stage, monkeypatch):
    monkeypatch.setattr(archive, "SEGMENT", 10)
    monkeypatch.setattr(archive, "SEGMENTS", 3)
    await stage.up({"a": fixed(0)})
    recorder = await stage.process("script").provisioner.recorder()
    for number in range(20):
        await recorder.add([HistoryEvent(2e9 + 5 * number + i, "pinned") for i in range(5)])
    times = [event.time - 2e9 for event in await stage.client().history()]
    assert times == list(range(59, 100))
    assert sum(key.startswith("history-") for key in stage.kube.objects["configmaps"]) == 3


@pytest.mark.parametrize("trouble", ["damaged", "refused"])
@staged
async def test_a_ledger_that_cannot_be_kept_stops_no_round(stage, trouble, monkeypatch):
    async def refuse(*_):
        raise FleetError("exceeded quota")

    await stage.up({"a": demand(0, 2)})
    if trouble == "damaged":
        ledger = stage.kube.objects["configmaps"]["ledger"]
        stage.kube.put("configmaps", ledger | {"binaryData": {"state.json.gz": "AAAA"}})
    else:
        monkeypatch.setattr(archive.Archive, "save", refuse)
    stage.autoscale(process := stage.process("autoscaler"))
    await stage.client().acquire("a", holder="job", timeout=30)
    process.requests.clear()
    await sleep(600)
    assert process.requests["PUT", "leases"] < 40


@staged
async def test_an_owners_unpin_leaves_the_pins_of_others(stage):
    async def floor():
        return (await client.status()).sets["a"].pin_floor

    await stage.up({"a": demand(0, 4)})
    client = stage.client()
    await client.create_pools_to("a", 1, owner="ci", wait=False)
    await client.create_pools_to("a", 3, owner="sweep", wait=False)
    await client.unpin("a", owner="sweep")
    assert await floor() == 1
    await client.unpin("a")
    assert await floor() is None
