"""Pods in history, usage, the metrics and replays. A slice has two hosts of 4 chips."""

import csv
import gzip
import json
import random
from asyncio import create_task, sleep
from base64 import b64decode, b64encode
from collections import Counter
from contextlib import redirect_stdout
from io import StringIO
from itertools import combinations

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.simulation.referee import EPOCH
from tests.simulation.virtual_time import now
from tests.support.kueue import ON, Job
from tests.support.specs import ZONE, demand, fixed, name
from tests.support.stage import staged, until
from tests.support.statuses import screen
from tpu_pools.accounting.catch_up import CatchUp
from tpu_pools.accounting.observation import Observation
from tpu_pools.cli.usage import _write_csv
from tpu_pools.client.monitor import Monitor
from tpu_pools.errors import Unavailable
from tpu_pools.gke.api import Gke
from tpu_pools.model.stored.ledger import Ledger
from tpu_pools.replay.cloud import Timings
from tpu_pools.replay.jobs_file import read_jobs
from tpu_pools.replay.run import replay
from tpu_pools.report.history import as_data
from tpu_pools.report.usage import KEYS

POOL, HOUR = name("a", 0), 3600


def place(stage, pod, pool, host, namespace, chips=4, job=None):
    """Made just now, unless it is pending already."""
    stage.world.sync()
    made = stage.kube.objects["pods"].get(pod) or stage.submit(pod, chips, namespace)
    owners = [{"kind": "Job", "name": job}] if job else []
    placed = {"type": "PodScheduled", "lastTransitionTime": stage.world.timestamp()}
    changes = {
        "metadata": made["metadata"] | {"ownerReferences": owners},
        "spec": made["spec"] | {"nodeName": stage.world.nodes_of(pool)[host]},
        "status": {"phase": "Running", "conditions": [placed]},
    }
    stage.kube.put("pods", made | changes)


async def used(stage):
    rows = await stage.client().usage()
    return {it.key: round(it.used_chip_hours + it.idle_chip_hours) for it in rows if it.cost > 0.5}


async def replayed(stage, tmp_path, hours):
    """The chip-hours of a replay of the last hours."""
    client, end = stage.client(), EPOCH + now()
    read = await client.history(since=hours * HOUR), await client.history(since=None)
    (path := tmp_path / "h.json").write_text(json.dumps(as_data(*read, end - hours * HOUR, end)))
    return replay(stage.spec, read_jobs(path), Timings(6, 3)).used_chip_hours


def samples(monitor):
    families = text_string_to_metric_families(monitor.respond("/metrics")[2].decode())
    found = (it for family in families for it in family.samples)
    return {(it.name.removeprefix("tpu_pools_"), *it.labels.values()): it.value for it in found}


@staged
async def test_a_slice_is_charged_by_the_chips_that_pods_ask_for(stage):
    await stage.up({"a": fixed(1)})
    stage.autoscale()
    place(stage, "exporter", POOL, 0, "a-monitoring", chips=0)
    await sleep(HOUR)
    assert await used(stage) == {"(idle)": 8}
    place(stage, "train", POOL, 0, "research")
    await sleep(HOUR)
    place(stage, "serve", POOL, 1, "serving")
    await sleep(HOUR)
    stage.kube.drop("pods", "train")
    await sleep(HOUR)
    assert await used(stage) == {"(idle)": 8, "research": 12, "serving": 12}


@staged
async def test_a_jobs_pods_start_and_finish_together_and_a_lease_stands_for_its_own(stage):
    await stage.up({"a": fixed(1)})
    stage.autoscale()
    stage.submit("train-0", namespace="research")
    await sleep(100)
    for host in (0, 1):
        place(stage, f"train-{host}", POOL, host, "research", job="train")
    for host in (0, 1):
        await sleep(500)
        stage.kube.drop("pods", f"train-{host}")
    async with stage.client().acquire("a", holder="job"):
        place(stage, "late", POOL, 0, "research")
        await sleep(200)
    await sleep(300)
    stage.kube.drop("pods", "late")
    await sleep(10)
    events = [it for it in await stage.client().history(POOL) if it.holder]
    assert [(it.kind, it.holder, round(it.time - events[0].time, -1)) for it in events] == [
        ("started", "research/train", 0),
        ("finished", "research/train", 1000),
        ("leased", "job", 1000),
        ("released", "job", 1200),
        ("started", "research/late", 1200),
        ("finished", "research/late", 1500),
    ]
    assert (events[0].waited, events[0].team, events[0].chips) == (100, "research", 8)
    assert (events[2].waited < 5, events[4].waited) == (True, None)


@staged
async def test_pods_that_wait_through_a_stockout_move_the_metrics(stage):
    await stage.up({"a": demand(0, 2, capacity="spot")})
    stage.gke.set_stock(0)
    stage.autoscale(on_round=(monitor := Monitor()).on_round)
    stage.submit("train")
    await sleep(1900)
    found = samples(monitor)
    assert (found["oldest_wait_seconds", "a"] > 1800, found["pending_pods", "a"]) == (True, 1)
    assert found["failures_total", "spot-preempted", "a"] == 0
    assert "default/train" in screen(await stage.client().status())

    stage.gke.set_stock(None)
    while stage.world.ours().get(POOL, {}).get("status") != "RUNNING":  # noqa: ASYNC110
        await sleep(10)
    place(stage, "train", POOL, 0, "default")
    await sleep(10)
    found = samples(monitor)
    assert (found["wait_seconds_count", "a"], found["oldest_wait_seconds", "a"]) == (1, 0)
    assert found["capacity_chips", "spot", "a", "used"] == 8

    stage.kube.drop("pods", "train")
    await stage.up({"b": fixed(0)})
    await sleep(100)
    assert [key for key in samples(monitor) if "a" in key] == []


@staged
async def test_a_reservation_that_others_have_filled_is_full_whatever_its_budget_says(stage):
    stage.world.reserve(32, 16)
    reserved = {"res": {"name": "res", "zone": ZONE, "chips": 32}}
    await stage.up({"a": demand(2, 4, capacity={"reservation": "res"})}, reservations=reserved)
    stage.autoscale(on_round=(monitor := Monitor()).on_round)
    await stage.client().create_pools_to("a", 4, wait=False)
    for _ in range(20):
        await sleep(1)
        status = await stage.client().status()
        assert "full: 16 of 32 chips; others use 16" in screen(status)
        assert status.price_per_hour == 43.2
    found = {key[1]: it for key, it in samples(monitor).items() if key[0] == "reservation_chips"}
    assert (found["size"], found["others"], found["unused"]) == (32, 16, 0)
    await sleep(HOUR)
    assert await used(stage) == {"(idle)": 16}


@staged
async def test_a_ledger_of_format_1_keeps_its_pods_team_and_its_sums(stage):
    await stage.up({"a": fixed(1)})
    stage.autoscale()
    place(stage, "train", POOL, 0, "research")
    await sleep(HOUR)
    await stage.client().drain(POOL)
    stage.kube.drop("pods", "train")
    place(stage, "next", POOL, 0, "research")
    await sleep(5)
    stored = stage.kube.objects["configmaps"]["ledger"]
    ledger = json.loads(gzip.decompress(b64decode(stored["binaryData"]["state.json.gz"])))
    pool = ledger["pools"][POOL]
    pool[4], pool[7] = pool[4][:4], "research"
    ledger["days"] = {day: [it[:5] for it in rows] for day, rows in ledger["days"].items()}
    ledger |= {"format": 1, "events": [it[:8] for it in ledger["events"]]}
    packed = b64encode(gzip.compress(json.dumps(ledger).encode())).decode()
    stage.kube.put("configmaps", stored | {"binaryData": {"state.json.gz": packed}})
    await sleep(HOUR)
    [row] = await stage.client().usage(by="generation")
    assert (row.key, round(row.used_chip_hours)) == ("v6e", 16)
    assert "drained" in [it.kind for it in await stage.client().history()]


async def a_day(stage, hours=24):
    """Leases that resize, pods of two teams and Kueue's jobs. Returns the referee's chip-hours."""
    dice, world, truth = random.Random(0), stage.world, Counter()

    async def lease(number):
        await sleep(dice.uniform(0, 2 * HOUR))
        async with stage.client().acquire("a", holder=f"job-{number}", duration="1h") as held:
            for slices in (2, 1):
                await sleep(dice.uniform(600, HOUR))
                await held.resize(slices)
            await sleep(dice.uniform(600, HOUR))

    async def pods(number, host, team):
        await sleep(dice.uniform(0, 3 * HOUR))
        place(stage, f"{team}-{number}", name("b", 0), host, team)
        await sleep(dice.uniform(600, 3 * HOUR))
        stage.kube.drop("pods", f"{team}-{number}")

    async def kueue(number):
        await sleep(dice.uniform(0, 3 * HOUR))
        job = await Job(stage, f"train-{number}", 2).admitted(HOUR)
        await sleep(dice.uniform(600, 2 * HOUR))
        job.end()
        job.stop_pods()

    async def again(play, *words):
        for number in range(10**6):
            await play(number, *words)

    world.reserve(24, 0)
    spot = demand(0, 4, capacity=[{"reservation": "res"}, "spot"], ttlAfterFinished="10m")
    sets = {"a": spot, "b": fixed(1, leaseOnly=False, accelerator="v6e-16")}
    await stage.up(sets, reservations={"res": {"name": "res", "chips": 24}}, **ON)
    stage.autoscale()
    cast = [(lease,), (pods, 0, "speech"), (pods, 1, "vision"), (kueue,)]
    playing = [create_task(again(*each)) for each in cast]
    while now() < hours * HOUR:
        await sleep(30)
        held = stage.holders()
        for pool, body in world.ours().items():
            if body["status"] == "RUNNING":
                nodes = world.nodes_of(pool)
                truth["used" if pool in held or world.pods_on(nodes) else "idle"] += len(nodes) / 30
                truth["reserved"] += (
                    len(nodes) / 30 * (not body["config"].get("spot") and pool[0] == "a")
                )
    assert not any(it.done() for it in playing), [it.exception() for it in playing if it.done()]
    return truth["used"], truth["idle"] + 24 * hours - truth["reserved"]


@staged
async def test_a_day_adds_up_by_any_keys_and_in_its_replay(stage, tmp_path):
    in_use, idle = await a_day(stage)
    client, totals = stage.client(), set()
    for by in (it for count in (1, 2, 5) for it in combinations(KEYS, count)):
        rows = await client.usage(since="2026-01-01", by=by)
        figures = ("used_chip_hours", "idle_chip_hours", "cost")
        totals.add(tuple(round(sum(getattr(row, it) for row in rows), 1) for it in figures))
    [total] = totals
    assert total[:2] == pytest.approx((in_use, idle), rel=0.01)

    holders = {it.holder.partition("-")[0] for it in await client.history() if it.holder}
    assert holders == {"job", "speech/speech", "vision/vision", "workload default/jobset"}
    assert await replayed(stage, tmp_path, 25) == pytest.approx(total[0], rel=0.001)


@staged
async def test_a_row_names_its_fleet_its_period_and_its_currency(stage):
    await stage.up({"a": fixed(1, leaseOnly=True)})
    await sleep(24 * HOUR)
    rows = await stage.client().usage(since="30d", by=["day", "generation"])
    with redirect_stdout(out := StringIO()):
        _write_csv(rows, ["day", "generation"])
    header, first, _ = csv.reader(out.getvalue().splitlines())
    assert header[:5] == ["key", "used_chip_hours", "idle_chip_hours", "unknown_chip_hours", "cost"]
    assert dict(zip(header[5:], first[5:], strict=True)) == {
        "fleet": "test",
        "currency": "USD",
        "generation": "v6e",
    } | dict.fromkeys(("since", "until", "day"), "2027-01-15")


@staged
async def test_a_window_that_ends_at_a_minute_to_midnight_keeps_its_pools(stage):
    window = {"from": "00:00", "to": "23:59", "size": 1}
    await stage.up(
        {"a": fixed(0) | {"scaling": {"policy": "fixed", "size": 0, "schedule": [window]}}}
    )
    await sleep(15.9 * HOUR)
    stage.autoscale()
    await until(lambda: now() > 16.1 * HOUR)
    assert stage.sent() == [POOL]


@staged
async def test_pods_that_are_deleted_before_the_rest_of_their_job_keep_their_share(stage):
    await stage.up({"a": fixed(1, accelerator="v6e-16")})
    stage.autoscale()
    for host in range(3):
        place(stage, f"train-{host}", POOL, host, "research", job="train")
    place(stage, "serve", POOL, 3, "serving")
    await sleep(2 * HOUR)
    for host in range(2):
        stage.kube.drop("pods", f"train-{host}")
    await sleep(5)
    assert await used(stage) == {"research": 24, "serving": 8}


@staged
async def test_a_replay_has_the_jobs_that_began_before_its_history(stage, tmp_path):
    await stage.up({"a": fixed(2)})
    stage.autoscale()
    place(stage, "serve", POOL, 0, "serving")
    place(stage, "train", name("a", 1), 0, "research")
    await sleep(2 * HOUR)
    stage.kube.drop("pods", "train")
    await sleep(HOUR)
    assert await replayed(stage, tmp_path, 2) == pytest.approx(16 + 8, abs=0.05)


@pytest.mark.parametrize(("capacity", "hours"), [("spot", 8), ("flex-start", 0)])
@staged
async def test_a_lease_on_a_slice_without_hosts_uses_nothing(stage, tmp_path, capacity, hours):
    await stage.up({"a": fixed(1, capacity=capacity), "b": fixed(1)})
    stage.autoscale()
    for each in "ab":
        await stage.client().acquire(each, holder="job", duration="1h")
    await sleep(HOUR)
    if capacity == "spot":
        stage.gke.set_stock(0)
        stage.gke.preempt(POOL)
        stage.world.sync()
    await sleep(HOUR)
    assert (await used(stage))["default"] == round(await replayed(stage, tmp_path, 3)) == 16 + hours


@staged
async def test_a_job_starts_once_though_its_nodes_outlast_their_pool(stage, monkeypatch):
    await stage.up({"a": fixed(1)})
    stage.autoscale()
    place(stage, "train", POOL, 0, "research")
    await sleep(60)
    with monkeypatch.context() as lagging:
        lagging.setattr(stage.world, "_sync_nodes", lambda _: None)
        stage.gke.set_stock(0)
        stage.gke.remove_pool(POOL)
        stage.world.sync()
        await sleep(90)
    stage.world._sync_nodes(POOL)
    await sleep(90)
    assert [it.kind for it in await stage.client().history() if it.holder] == [
        "started",
        "finished",
    ]


@staged
async def test_the_time_for_which_a_pod_was_gated_is_no_wait_for_its_set(stage):
    await stage.up({"a": demand(0, 1)})
    stage.autoscale(on_round=(monitor := Monitor()).on_round)
    pod = stage.submit("train", schedulingGates=[{"name": "kueue"}])
    await sleep(HOUR)
    stage.kube.put("pods", pod | {"spec": pod["spec"] | {"schedulingGates": []}})
    await sleep(3)
    found = samples(monitor)
    assert (found["pending_pods", "a"], found["oldest_wait_seconds", "a"] < 120) == (1, True)


@staged
async def test_while_compute_fails_its_last_word_on_a_reservation_stands(stage, monkeypatch):
    async def failing(*_):
        raise Unavailable("503")

    stage.world.reserve(256, 248)
    reserved = {"res": {"name": "res", "zone": ZONE, "chips": 256}}
    await stage.up({"a": fixed(1, capacity={"reservation": "res"})}, reservations=reserved)
    stage.autoscale()
    await sleep(600)
    monkeypatch.setattr(Gke, "reservation", failing)
    await sleep(3000)
    assert await used(stage) == {"(idle)": 8}


@staged
async def test_a_pod_starts_at_once_though_the_ledger_is_ahead_of_the_clock(stage):
    await stage.up({"a": fixed(1)})
    place(stage, "train", POOL, 0, "research")
    seen = await stage.process("autoscaler").provisioner.snapshot()
    news = CatchUp.of(Ledger(at=seen.now + 0.5), Observation.of(seen))
    assert [it.holder for it in news.events if it.kind == "started"] == ["research/train"]
