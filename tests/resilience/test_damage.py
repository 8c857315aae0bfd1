"""One damaged, hostile or oversized object harms only what depends on it."""

import json
from asyncio import create_task, sleep

import pytest

from tests.simulation.referee import EPOCH
from tests.simulation.virtual_time import now
from tests.support.specs import demand, fixed, name, names
from tests.support.stage import staged
from tests.support.world import NOW
from tpu_pools import FleetError, LeaseTimeout, SpecError
from tpu_pools.client.monitor import Monitor
from tpu_pools.kube import formats
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.backoff import Backoff, Notes

POOL = name("a", 0)
REQUEST = {"format": 1, "set": "a", "min": 1, "max": 1, "owner": "operator", "serial": 1}


def nested(depth):
    return json.dumps(REQUEST)[:-1] + ', "x": ' + "[" * depth + "]" * depth + "}"


def put_request(stage, renewed=0, called=None):
    """Returns its name."""
    terms = {"owner": "operator", "serial": 1, "renewed": EPOCH + now() + renewed, "duration": 9000}
    body = formats.encode(AskLease(set="a", holder="h", min=1, max=1, **terms))
    body["metadata"]["name"] = called or body["metadata"]["name"]
    return stage.kube.put("asks", body)["metadata"]["name"]


@pytest.mark.parametrize(
    "document",
    [
        nested(2000),
        nested(500),
        REQUEST | {"max": 10**30},
        REQUEST | {"set": "no label"},
        REQUEST | {"team": "another"},
        "",
    ],
    ids=[
        "too deep to read",
        "too deep to write",
        "huge",
        "bad set",
        "a team that was not vetted",
        "empty",
    ],
)
@staged
async def test_a_bad_request_is_ignored_and_reported(stage, document):
    await stage.up({"a": demand(1, 3)})
    stage.overwrite(called := put_request(stage), document)
    assert f"/{called} is damaged" in (said := await stage.warnings())
    assert len(said) < 400
    await stage.client().reconcile()
    await (await stage.client().acquire("a", holder="job", timeout=0)).release()
    await stage.destroy()
    assert stage.sent("POST") == [POOL]


@staged
async def test_an_ask_under_another_name_or_renewed_in_the_future_is_no_demand(stage):
    await stage.up({"a": demand(0, 1)})
    put_request(stage, called="misnamed")
    put_request(stage, renewed=10**6)
    await stage.client().reconcile()
    assert (stage.pools(), list(stage.kube.objects["asks"])) == (set(), ["misnamed"])
    assert "/misnamed is damaged" in await stage.warnings()


@staged
async def test_a_lease_that_names_another_pool_does_not_speak_for_it(stage):
    await stage.up({"a": fixed(2)})
    other = f"pool-{name('a', 1)}"
    stage.overwrite(other, stage.stored(f"pool-{POOL}") | {"state": "deleting"})
    await stage.up()
    assert f"{other} is damaged" in await stage.warnings()
    assert (await stage.client().acquire("a", holder="job", timeout=0)).pools == [POOL]


@pytest.mark.parametrize("document", ["{", {"format": 1, "sets": 5, "failures": 5}])
@pytest.mark.parametrize("kind", ["pins", "notes"])
@staged
async def test_damaged_pins_or_notes_stop_neither_jobs_nor_rounds(stage, kind, document):
    await stage.up({"a": demand(0, 3)})
    client = stage.client()
    await client.create_pools_to("a", 2)
    stage.overwrite(kind, document)
    assert f"/{kind} is damaged" in await stage.warnings()
    await (await client.acquire("a", holder="job", timeout=0)).release()
    await client.reconcile()
    assert stage.pools() == names("a", 0, 1)
    await client.unpin("a")
    await client.reconcile()
    assert (stage.pools(), await stage.warnings()) == (set(), "")


@pytest.mark.parametrize("part", ["removed", "size"])
@staged
async def test_jobs_use_what_is_sound_in_a_damaged_record_and_up_mends_it(stage, part):
    await stage.up({"a": fixed(1), "b": fixed(1)})
    record = stage.stored("record")
    if part == "removed":
        record["removed"] = None
    else:
        record["spec"]["sets"]["b"]["scaling"]["size"] = -1
    stage.overwrite("record", record)

    assert (await stage.client().acquire("a", holder="job", timeout=0)).pools == [POOL]
    with pytest.raises(FleetError, match=rf"record is damaged \(.*{part}.*`pulumi up` writes it"):
        await stage.client().reconcile()
    assert not (await stage.preview()).in_sync
    await stage.up()
    assert (await stage.client().status()).sets["b"].running == 1
    assert stage.sent("DELETE") == []


@pytest.mark.parametrize(("count", "kept"), [(2000, 2000), (20_000, 2000)])
def test_notes_stay_within_a_config_map(count, kept):
    pools = [f"{'s' * 27}-9f86d0-{index}" for index in range(count)]
    failures = [Backoff("a", f"delete/{p}", "undeletable", "x" * 450, (p,), 1, NOW) for p in pools]
    notes = Notes(failures=tuple(failures)).bounded()
    assert len(notes.failures) >= kept
    assert len(formats.encode(notes)["data"]["state.json"]) < 2**20


@staged
async def test_a_record_that_is_too_large_is_refused_in_the_preview(stage):
    labels = {f"{number:k>63}": "v" * 63 for number in range(40)}
    with pytest.raises(SpecError, match="record would have 1,0"):
        await stage.preview({f"s{n}": fixed(0, resourceLabels=labels) for n in range(200)})


@staged
async def test_a_huge_ttl_annotation_gets_a_short_warning(stage):
    await stage.up({"a": fixed(1)})
    stage.run_pod("train", POOL)
    stage.kube.objects["pods"]["train"]["metadata"]["annotations"] = {
        "tpu-pools/ttl-after-finished": "1s" * 100_000
    }
    assert 100 < len(await stage.warnings()) < 300


@staged
async def test_refused_node_patches_starve_no_other_set_and_are_named(stage):
    await stage.up({"a": demand(0, 40), "b": demand(0, 1)})
    client = stage.client()
    await client.create_pools_to("a", 40)
    await client.unpin("a")
    stage.world.patches_refused_until = now() + 100
    stage.autoscale()
    with pytest.raises(LeaseTimeout, match=r"b-\w+-0 cannot be fenced: .* a webhook denied"):
        await client.acquire("b", holder="job", timeout=15)
    waiting = create_task(client.acquire("b", holder="job").__aenter__())
    assert all(
        "a webhook denied" in pool.reason for pool in (await client.status()).sets["a"].pools
    )
    await sleep(300)
    assert stage.pools() == set(waiting.result().pools) == names("b", 0)


@staged
async def test_an_autoscaler_whose_every_write_fails_is_unhealthy(stage, monkeypatch):
    await stage.up({"a": demand(0, 1)})
    put_request(stage)
    handle = stage.kube.handle

    def reads_only(method, *rest):
        return handle(method, *rest) if method == "GET" else (500, {"message": "etcd is full"})

    monkeypatch.setattr(stage.kube, "handle", reads_only)
    stage.autoscale(on_round=(monitor := Monitor(clock=now)).on_round)
    await sleep(310)
    assert monitor.respond("/healthz")[0] == 503
    monkeypatch.undo()
    await sleep(60)
    assert monitor.respond("/healthz")[0] == 200
