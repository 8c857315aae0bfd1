"""Broken and outdated slices are closed to new pods, and `drainAfter` empties outdated ones."""

from asyncio import sleep

import pytest

from tests.support.scenes import HAND_OVER, running
from tests.support.specs import demand, fixed, name, names
from tests.support.stage import staged, until
from tests.support.workloads import of_job_set, pod, shape

A0, A1, A2 = (name("a", index) for index in range(3))
NEW = {"diskSizeGb": 200}


def closed(stage):
    """The pools that the fleet's taints keep new pods off."""
    world = stage.world
    return {
        pool
        for pool in stage.pools()
        for node in world.nodes_of(pool)
        if any(it["effect"] == "NoSchedule" for it in world.marks_on(node))
    }


def put(stage, manifest, pool=None, host=0, **metadata):
    metadata |= {"namespace": "default", "creationTimestamp": stage.world.timestamp()}
    metadata |= {key: it for key, it in manifest["metadata"].items() if it}
    container = {"resources": {"limits": {"google.com/tpu": "4"}}}
    spec = manifest["spec"] | {"containers": [container], "tolerations": [{"operator": "Exists"}]}
    placed = {"nodeName": stage.world.nodes_of(pool)[host]} if pool else {}
    status = {"phase": "Running" if pool else "Pending"}
    stage.kube.put("pods", {"metadata": metadata, "spec": spec | placed, "status": status})


def serving(stage):
    return sorted(stage.kube.objects["pods"])


async def outdated(stage, before, busy=(A0,), **keys):
    """With a pod on each of those pools, and a change that outdates them all."""
    scene = await running(stage, {"a": before})
    for pool in busy:
        stage.run_pod(f"on-{pool}", pool)
    await sleep(2)
    await stage.up({"a": before | NEW | keys}, wait=False)
    await sleep(3)
    return scene


@staged
async def test_a_slice_that_is_short_of_a_host_is_closed_until_it_is_whole(stage):
    await running(stage, {"a": fixed(2)})
    await sleep(2)
    stage.world.fail_host(A0)
    await sleep(1.5)
    assert closed(stage) == {A0}
    stage.world.set_unready([A0], False)
    await sleep(1.5)
    assert closed(stage) == set()


@staged
async def test_neither_a_leased_slice_nor_those_of_an_outage_are_closed(stage):
    scene = await running(stage, {"a": fixed(4)})
    await scene.hold("job")
    stage.world.fail_host(A0)
    await sleep(5)
    stage.world.set_unready(names("a", 1, 2, 3))
    await sleep(5)
    marks = (it["key"] for node in stage.kube.objects["nodes"] for it in stage.world.marks_on(node))
    assert "tpu-pools/closed" not in marks


@pytest.mark.parametrize(
    ("before", "keys", "is_closed"),
    [
        pytest.param(demand(1, 2), {}, True, id="one can be made"),
        pytest.param(fixed(2), {}, True, id="one is on its way"),
        pytest.param(fixed(1), {"maxSurge": 1}, True, id="a surge makes one"),
        pytest.param(demand(1, 1), {}, False, id="at the maximum"),
        pytest.param(fixed(1), {}, False, id="fixed"),
        pytest.param(demand(1, 2), {"maxUnavailable": 0}, False, id="rolls are off"),
    ],
)
@staged
async def test_an_outdated_slice_is_closed_while_a_good_one_can_be_had(
    stage, before, keys, is_closed
):
    await outdated(stage, before, **keys)
    await sleep(HAND_OVER)
    assert (A0 in closed(stage), serving(stage)) == (is_closed, [f"on-{A0}"])


@staged
async def test_it_is_opened_when_no_good_one_can_be_had_after_all(stage):
    await outdated(stage, demand(1, 2))
    stage.gke.set_stock(0)
    stage.submit("next"), stage.submit("other")
    await until(lambda: "stockout" in str(stage.kube.objects["configmaps"].get("notes")))
    await sleep(2)
    assert A0 not in closed(stage)


@pytest.mark.parametrize("kind", ["JobSet", "Job"])
@staged
async def test_it_is_opened_for_a_pod_whose_group_has_live_pods_on_it(stage, kind):
    def worker(host):
        plain = pod(f"train-{host}", shape("2x4"), owner=("Job", "train"))
        return of_job_set("train", "slice", 0, host, shape("2x4")) if kind == "JobSet" else plain

    await running(stage, {"a": demand(1, 2)})
    put(stage, worker(0), A0)
    await stage.up({"a": demand(1, 2, **NEW)}, wait=False)
    await sleep(3)
    assert closed(stage) == {A0}
    put(stage, worker(1))
    await sleep(3)
    assert (closed(stage), stage.pools()) == (set(), {A0})
    put(stage, worker(0), A0, deletionTimestamp=stage.world.timestamp())
    await sleep(3)
    assert closed(stage) == {A0}


@staged
async def test_it_is_opened_for_a_pod_that_no_new_slice_would_fit(stage):
    await outdated(stage, demand(1, 2), accelerator="v6e-16")
    assert closed(stage) == {A0}
    stage.submit("old", nodeSelector=shape("2x4"))
    await sleep(3)
    assert closed(stage) == set()


@staged
async def test_a_lease_on_a_closed_slice_can_use_it_at_once(stage):
    scene = await running(stage, {"a": fixed(4)})
    await stage.up({"a": fixed(4, **NEW)}, wait=False)
    await until(lambda: len(closed(stage)) == 3 and stage.sent("POST")[4:])
    lease = await scene.jobs.acquire("a", holder="job", slices=3)
    marks = (
        it["key"]
        for p in lease.pools
        for n in stage.world.nodes_of(p)
        for it in stage.world.marks_on(n)
    )
    assert "tpu-pools/closed" not in marks


@staged
async def test_without_drain_after_no_pod_is_ever_evicted(stage):
    await outdated(stage, demand(1, 2))
    await sleep(7200)
    assert (serving(stage), stage.sent("DELETE")) == ([f"on-{A0}"], [])


@pytest.mark.parametrize("budget", [1, 2])
@staged
async def test_drain_after_empties_slices_in_turn_and_waits_for_no_ttl(stage, budget):
    before = fixed(3, ttlAfterFinished="1h", maxUnavailable=budget)
    await outdated(stage, before, busy=(A0, A1, A2), drainAfter="10m")
    stage.world.referee.rolling["a"] = 3, budget
    await sleep(590)
    assert len(serving(stage)) == 3
    await until(lambda: len(serving(stage)) < 3)
    await sleep(10)
    assert len(serving(stage)) == 3 - budget
    await sleep(3 * HAND_OVER)
    assert [it["config"]["diskSizeGb"] for it in stage.world.ours().values()] == [200] * 3


@staged
async def test_a_disruption_budget_that_refuses_is_named_and_holds_up_the_next_slice(stage):
    stage.world.protected.add(f"on-{A0}")
    await outdated(stage, fixed(2), busy=(A0, A1), drainAfter="1m")
    await sleep(900)
    assert (len(serving(stage)), stage.sent("DELETE")) == (2, [])
    assert "disruption budget" in await stage.warnings()
    stage.world.protected.clear()
    await until(lambda: not serving(stage))


@staged
async def test_with_a_surge_it_evicts_only_once_the_successor_is_ready(stage):
    stage.gke.set_stock(1)
    await outdated(stage, fixed(1), drainAfter="1m", maxSurge=1, maxUnavailable=0)
    await sleep(600)
    assert serving(stage) == [f"on-{A0}"]
    stage.gke.set_stock(None)
    await until(lambda: not serving(stage))
    assert stage.world.ours()[A1]["status"] == "RUNNING"
    await until(lambda: stage.pools() == {A1})


@pytest.mark.parametrize("guard", ["lease", "freeze", "undone"])
@staged
async def test_drain_after_evicts_nothing_that_is_leased_frozen_or_up_to_date_again(stage, guard):
    scene = await running(stage, {"a": fixed(1)})
    if guard == "lease":
        await scene.hold("job")
    stage.run_pod("serve", A0)
    await stage.up({"a": fixed(1, drainAfter="5m", **NEW)}, wait=False)
    await sleep(60)
    if guard == "freeze":
        await scene.client.freeze(reason="a launch")
    elif guard == "undone":
        await stage.up({"a": fixed(1, drainAfter="5m")})
    await sleep(900)
    assert (serving(stage), stage.sent("DELETE")) == (["serve"], [])


@staged
async def test_status_names_a_pod_without_chips_that_alone_holds_a_slice_with_the_cost(stage):
    await running(stage, {"a": fixed(1)})
    stage.run_pod("agent", A0, chips=0)
    said = f"pod default/agent asks for no chips, and alone holds {A0}, at $21.60 an hour"
    assert said in await stage.warnings()
    stage.run_pod("train", A0)
    assert await stage.warnings() == ""
