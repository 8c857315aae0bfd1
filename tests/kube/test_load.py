"""What a long-running process costs the cluster, in requests."""

from asyncio import create_task, sleep

import pytest

from tests.simulation.virtual_time import now
from tests.support.autoscaling import Autoscaling
from tests.support.specs import demand, fixed, name, names
from tests.support.stage import staged
from tests.support.waiting import eventually
from tpu_pools import Elastic, Fixed, Noop, Resize
from tpu_pools.kube import source

KINDS = ("leases", "configmaps", "nodes", "pods")
POOL = name("a", 0)


def heartbeat(stage):
    for node in list(stage.kube.objects["nodes"].values()):
        stage.kube.put("nodes", node)


async def spent(stage, process, seconds=600):
    """Its requests, watches aside, while every node reports in each minute."""
    await sleep(5)
    process.requests.clear()
    for _ in range(seconds // 60):
        heartbeat(stage)
        await sleep(60)
    return {key: count for key, count in process.requests.items() if key[0] != "WATCH"}


@staged
async def test_an_idle_autoscaler_lists_nothing_and_no_heartbeat_or_renewal_wakes_it(stage):
    await stage.up({"a": fixed(4)})
    await stage.client().acquire("a", holder="job")
    rounds, process = [], stage.process("autoscaler")
    stage.autoscale(process, on_round=rounds.append)
    assert await spent(stage, process) == {("PUT", "leases"): 10}, "just its heartbeat"
    assert process.requests["WATCH", "pods"] <= 4 * 10, "four a minute"
    assert len(rounds) <= 2 * 600 / 60 + 3, "its own heartbeat, and when the lease would expire"


@staged
async def test_pods_on_other_nodes_wake_no_round(stage):
    await stage.up({"a": fixed(1)})
    rounds = []
    stage.autoscale(on_round=rounds.append)
    await sleep(5)
    rounds.clear()
    for index in range(10):
        metadata = {"name": f"web-{index}", "namespace": "default"}
        metadata["creationTimestamp"] = stage.world.timestamp()
        stage.kube.put("pods", {"metadata": metadata, "spec": {"nodeName": "cpu"}})
        await sleep(2)
    assert rounds == []
    stage.run_pod("train", POOL)
    await sleep(0.1)
    assert stage.stored(f"pool-{POOL}")["pod"] == "default/train"


@staged
async def test_a_holder_sends_only_its_renewals(stage):
    await stage.up({"a": fixed(4)})
    process = stage.process("holder")
    await stage.client(process).acquire("a", holder="job", slices=2)
    sent = await spent(stage, process)
    assert sent.keys() == {("PUT", "asks")}
    assert 29 <= sent["PUT", "asks"] <= 30


@staged
async def test_many_holders_of_one_client_share_their_watches_and_each_hears_its_own(stage):
    await stage.up({"a": fixed(20)})
    process = stage.process("holder")
    client = stage.client(process)
    leases = [await client.acquire("a", holder=f"job-{index}") for index in range(20)]
    await sleep(5)
    assert process.requests["WATCH", "leases"] <= 5
    stage.world.set_unready(leases[-1].pools)
    await sleep(1)
    assert [lease.holder for lease in leases if lease.trouble] == ["job-19"]


@pytest.mark.parametrize("waiters", [1, 30])
@staged
async def test_waiters_read_no_pool_node_or_pod_and_only_renew(stage, waiters):
    await stage.up({"a": fixed(2)})
    await stage.client().acquire("a", holder="first")
    stage.run_pod("train", name("a", 1))
    stage.autoscale()
    client = stage.client(process := stage.process("job"))

    async def wait(index):
        return await client.acquire("a", holder=f"job-{index}", timeout=None, priority=-index)

    waits = [create_task(wait(index)) for index in range(waiters)]
    await sleep(5)
    assert {kind for _, kind in process.requests} <= {"asks", "configmaps", "v1"}
    assert process.requests["WATCH", "asks"] <= 4
    sent = await spent(stage, process)
    assert sent.pop(("LIST", "leases")) <= 30, "whether an autoscaler is still alive"
    assert sent.keys() == {("PUT", "asks")}

    stage.kube.drop("pods", "train")
    await sleep(0.5)
    assert [each.done() for each in waits] == [True] + [False] * (waiters - 1)


@staged
async def test_decide_sends_nothing_until_something_changes(stage):
    await stage.up({"a": fixed(2)})
    stage.run_pod("other", POOL)
    process = stage.process("script")
    request = await stage.client(process).request("a", holder="job", scaling=Fixed(2))
    await request.decide()
    await sleep(1)
    process.requests.clear()
    for _ in range(15):
        heartbeat(stage)
        assert await request.decide() == Noop()
        await sleep(1)
    assert process.requests == {}
    stage.kube.drop("pods", "other")
    await sleep(1)
    assert await request.decide() == Resize(2)


@pytest.mark.parametrize("expired", [False, True])
@staged
async def test_after_a_restart_each_cache_lists_at_most_once_and_not_all_together(stage, expired):
    await stage.up({"a": demand(1, 4)})
    processes, errors, back = [stage.process("autoscaler") for _ in range(8)], [], []
    for process in processes:
        stage.autoscale(process, on_error=errors.append)
    await sleep(30)
    stage.world.kube_down_until = now() + 120
    for kind in KINDS:
        stage.kube.put(kind, next(iter(stage.kube.objects[kind].values()), idle_pod(stage)))
    stage.kube.forgotten = stage.kube.version * expired
    await sleep(120)
    assert "has lost its watch" in str(errors[-1])
    assert all(process.requests["WATCH", "nodes"] < 25 for process in processes)

    for process in processes:
        process.requests.clear()
    for _ in range(60):
        await sleep(1)
        back.append(sum(process.requests["WATCH", "nodes"] > 0 for process in processes))
    assert len(set(back)) > 4
    for process in processes:
        lists = {kind: process.requests["LIST", kind] for kind in KINDS}
        # ConfigMaps have two caches, and are read afresh in a turn.
        assert lists.pop("configmaps") <= 2 * expired + 2
        assert set(lists.values()) == {int(expired)}
    await stage.client().acquire("a", holder="job", slices=3, timeout=30)


def idle_pod(stage):
    metadata = {"name": "web", "namespace": "default", "creationTimestamp": stage.world.timestamp()}
    return {"metadata": metadata, "spec": {"nodeName": "cpu"}}


@staged
async def test_a_throttled_autoscaler_backs_off_decides_nothing_and_recovers(stage):
    await stage.up({"a": demand(0, 4)})
    process = stage.process("autoscaler")
    process.refusals = {(verb, "pods"): 429 for verb in ("LIST", "WATCH")}
    stage.autoscale(process)
    await stage.client().request("a", holder="job", scaling=Elastic(1, 2))
    await sleep(300)
    assert (stage.pools(), process.requests["LIST", "nodes"]) == (set(), 1)
    assert process.requests["LIST", "pods"] < 100
    process.refusals = {}
    await sleep(40)
    assert stage.pools() == names("a", 0, 1)


@staged
async def test_a_record_that_the_cache_has_missed_is_not_acted_against(stage):
    await stage.up({"a": demand(0, 4, ttlAfterFinished=20)})
    await stage.client().create_pools_to("a", 1, ttl=10)
    stage.weather.lag = 200
    stage.autoscale()
    await sleep(1)
    record = stage.stored("record")
    record["spec"]["sets"]["a"]["scaling"]["min"] = 1
    stage.overwrite("record", record)
    await sleep(600)
    assert stage.sent("DELETE") == []


@staged
async def test_nodes_that_arrive_end_the_wait_of_a_slow_batch(stage):
    stage.gke.timings = type(stage.gke.timings)(create=240, delete=3)
    await stage.up({"a": fixed(8)})
    assert now() < 241
    assert len(stage.gke.requests) < 120


def test_the_real_server_is_followed_through_a_cut(fleet, sandbox, tap):
    fleet.up({"a": demand(1, 2)})
    client = fleet.client()
    with Autoscaling(sandbox) as autoscaling, client.acquire("a", holder="job") as lease:
        eventually(lambda: len(tap.watches) >= 6)
        with sandbox.kube.down():
            eventually(lambda: "cannot reach Kubernetes" in str(autoscaling.errors))
            tap.calls.clear()
        sandbox.kube.run_pod("train", POOL, tolerations=lease.tolerations)
        eventually(lambda: fleet.leases()[POOL].get("pod"))
        assert "/api/v1/pods" not in {call.path for call in tap.calls}
        sandbox.gke.preempt(POOL)
        assert POOL in lease.wait_for_trouble(30)


def test_the_servers_cache_answers_a_fresh_read_only_once_it_has_caught_up(
    fleet, sandbox, tap, monkeypatch
):
    monkeypatch.setattr(source, "_SHORT_SCAN", 0)
    fleet.up({"a": fixed(2)})
    sandbox.kube.run_pod("train", POOL)
    fleet.up({"a": fixed(0)})
    assert fleet.pools() == {POOL}
    assert {
        call.params.get("resourceVersionMatch")
        for call in tap.calls
        if "fieldSelector" in call.params
    } == {"NotOlderThan"}
