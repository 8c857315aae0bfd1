"""The fence, against the real scheduler and on virtual time."""

from asyncio import ensure_future, sleep

import pytest

from tests.simulation.virtual_time import now
from tests.support import workloads
from tests.support.acting import DEADLINE
from tests.support.autoscaling import Autoscaling
from tests.support.specs import demand, fixed, name, names
from tests.support.stage import staged, until
from tests.support.virtual import virtual
from tests.support.waiting import eventually, in_background
from tests.support.workloads import PODS, POOL, of_job_set, pools_once_placed, submit

A0, A1 = name("a", 0), name("a", 1)
FENCE = "tpu-pools/holder"


def aimed(lease):
    return {"tolerations": lease.tolerations}


def is_kept_off(kube, pod):
    return "Unschedulable" in str(kube.get(f"{PODS}/{pod}")["status"])


def test_a_stranger_cannot_land_on_a_leased_slice_at_any_priority_and_the_set_grows(fleet, sandbox):
    kube, shape = sandbox.kube, workloads.shape("2x4")
    fleet.up({"a": demand(1, 2)})
    urgent = {"metadata": {"name": "urgent"}, "value": 10**6}
    kube.create("/apis/scheduling.k8s.io/v1/priorityclasses", urgent)
    lease = fleet.client().acquire("a", holder="job")
    kube.run_pod("train", node_selector=lease.node_selector, **aimed(lease))
    eventually(lambda: kube.status("/apis/scheduling.k8s.io/v1/priorityclasses/urgent") == 200)
    submit(
        sandbox,
        workloads.pod("plain", shape),
        workloads.pod("pushy", shape, priorityClassName="urgent"),
    )
    eventually(lambda: is_kept_off(kube, "plain") and is_kept_off(kube, "pushy"))
    # On the new pool's first host, before the second joins, one pod could preempt the other.
    kube.delete_pod("plain")
    fleet.client().reconcile()
    pools_once_placed(sandbox)
    submit(sandbox, workloads.pod("plain", shape))
    assert pools_once_placed(sandbox) == {"train": A0, "plain": A1, "pushy": A1}
    assert lease.trouble == {}


def test_two_job_sets_that_use_only_the_selectors_each_run_on_their_own_lease(fleet, sandbox):
    fleet.up({"a": fixed(5)})
    leases = [fleet.client().acquire("a", holder=holder, slices=2) for holder in "xy"]
    for lease in leases:
        pods = ((index, host) for index in range(2) for host in range(2))
        submit(
            sandbox,
            *(
                of_job_set(lease.holder, "w", *it, lease.node_selector, **aimed(lease))
                for it in pods
            ),
        )
    placed = pools_once_placed(sandbox)
    for lease in leases:
        assert {pool for pod, pool in placed.items() if pod[0] == lease.holder} == set(lease.pools)


def test_a_victims_new_pods_and_a_stranger_stay_off_the_winners_slice(fleet, sandbox):
    kube, client = sandbox.kube, fleet.client()
    fleet.up({"a": fixed(1, preemption={"grace": 0})})
    low = client.acquire("a", holder="low")
    aim = {"node_selector": low.node_selector, **aimed(low)}
    kube.run_pod("train", **aim)
    kube.run_pod("stranger", A0, wait=False)
    with Autoscaling(sandbox):
        urgent = in_background(client.acquire, "a", holder="urgent", priority=1)
        eventually(lambda: kube.status(f"{PODS}/train") == 404)
        kube.run_pod("again", wait=False, **aim)
        kube.run_pod("by-name", A0, wait=False, **aimed(low))
        winner = urgent.result(DEADLINE)
    kube.run_pod("winner", node_selector=winner.node_selector, **aimed(winner))
    eventually(lambda: all(is_kept_off(kube, pod) for pod in ("again", "by-name", "stranger")))
    assert (winner.trouble, fleet.fences()) == ({}, {("urgent", "urgent")})


@staged
async def test_the_fence_passes_straight_from_a_victim_to_the_winner(stage):
    await stage.up({"a": fixed(1, preemption={"grace": 5})})
    stage.autoscale()
    await stage.client().acquire("a", holder="low")
    stage.run_pod("train", A0)
    version = stage.kube.version
    await stage.client().acquire("a", holder="urgent", priority=1)
    nodes = (new for at, _, _, new in stage.kube.events["nodes"] if at > version)
    taints = [
        next((t["value"] for t in it["spec"]["taints"] if t["key"] == FENCE), None) for it in nodes
    ]
    assert list(dict.fromkeys(taints)) == ["low", "urgent"]


@pytest.mark.parametrize("free", [0, 1])
@staged
async def test_a_slice_that_a_stranger_reached_is_trouble_and_is_swapped_if_one_is_free(
    stage, free
):
    await stage.up({"a": fixed(1 + free)})
    stage.autoscale()
    lease = await stage.client().acquire("a", holder="job")
    selector = lease.node_selector
    stage.run_pod("late", A0, tolerations=[])
    await sleep(1)
    trouble = {} if free else {A0: "pod default/late is on it, and is not the holder's"}
    assert (lease.pools, lease.trouble, lease.lost) == ([name("a", free)], trouble, False)
    assert (stage.holders(), lease.node_selector) == ({name("a", free): "job"}, selector)
    assert stage.fences(A0) == {None if free else "job"}


@staged
async def test_a_swapped_slice_stays_its_holders_until_the_holder_has_heard(stage):
    await stage.up({"a": fixed(3)})
    stage.autoscale()
    lease = await stage.client(process := stage.process("job")).acquire("a", holder="job")
    process.stalled_until = now() + 20
    stage.run_pod("late", A0, tolerations=[])
    await sleep(15)
    assert (lease.pools, stage.holders()) == ([A0], {A0: "job", A1: "job"})
    await sleep(10)
    assert (lease.pools, lease.lost, stage.holders()) == ([A1], False, {A1: "job"})


@staged
async def test_a_slice_that_has_its_holders_pod_is_never_swapped(stage):
    await stage.up({"a": fixed(2)})
    stage.autoscale()
    lease = await stage.client().acquire("a", holder="job")
    stage.run_pod("train", A0, **aimed(lease))
    stage.run_pod("late", A0, tolerations=[])
    await sleep(10)
    assert (lease.pools, list(lease.trouble)) == ([A0], [A0])


@pytest.mark.parametrize("autoscaled", [True, False])
@staged
async def test_a_node_that_comes_back_is_fenced_again(stage, autoscaled):
    await stage.up({"a": fixed(1)})
    if autoscaled:
        stage.autoscale()
    lease = await stage.client().acquire("a", holder="job")
    await sleep(5)
    stage.world.remake_node(stage.world.nodes_of(A0)[0])
    await sleep(1)
    assert (stage.fences(A0), lease.hosts_lost) == ({"job"}, True)


@staged
async def test_a_job_hears_of_no_pool_whose_fence_only_a_lagging_cache_shows(stage):
    await stage.up({"a": fixed(1)})
    stage.autoscale(autoscaler := stage.process("autoscaler"))
    await (await stage.client().acquire("a", holder="job")).detach()
    await sleep(1)
    autoscaler.delay_watches("nodes", 5)
    stage.world.remake_node(stage.world.nodes_of(A0)[0])
    lease = await stage.client(stage.process("job")).acquire("a", holder="job")
    assert (lease.pools, stage.fences(A0)) == ([A0], {"job"})


@staged
async def test_a_holder_that_is_cut_off_keeps_its_fence_for_as_long_as_its_pods_run(stage):
    await stage.up({"a": fixed(1)})
    stage.autoscale()
    await (await stage.client().acquire("a", holder="job")).detach()
    stage.run_pod("train", A0)
    await sleep(300)
    assert (stage.holders(), stage.fences(A0)) == ({}, {"job"})
    stage.kube.drop("pods", "train")
    await sleep(1)
    assert stage.fences(A0) == {None}


@virtual
def test_a_set_with_a_job_gets_the_label_only(fleet):
    fleet.up({"a": fixed(1, job={"namespace": "default", "name": "train"})})
    with fleet.client().acquire("a", holder="job"):
        assert fleet.fences() == {("job", None)}
    assert fleet.fences() == {(None, None)}


@staged
async def test_a_flex_start_lease_selects_by_pool_and_is_fenced_as_its_nodes_join(stage):
    await stage.up({"a": fixed(1, capacity="flex-start")})
    stage.autoscale()
    lease = await stage.client().acquire("a", holder="job")
    assert (lease.node_selector[POOL], FENCE in lease.node_selector) == (A0, False)
    stage.kube.put(
        "nodes", {"metadata": {"name": "host", "labels": lease.node_selector}, "spec": {}}
    )
    await sleep(1)
    assert [it["value"] for it in stage.world.marks_on("host")] == [*stage.fences(A0)] == ["job"]


@staged
async def test_an_abandoned_pool_keeps_no_fence(stage):
    await stage.up({"a": fixed(1, deletionPolicy="abandon")})
    stage.autoscale()
    lease = await stage.client().acquire("a", holder="job")
    await stage.up({})
    await until(lambda: lease.lost)
    assert (stage.fences(A0), [stage.world.marks_on(it) for it in stage.world.nodes_of(A0)]) == (
        {None},
        [[], []],
    )


@pytest.mark.parametrize("aim", ["holder", "pool"])
@staged
async def test_why_and_the_pods_event_name_the_toleration_that_it_lacks(stage, aim):
    await stage.up({"a": demand(1, 2)})
    stage.autoscale()
    lease = await stage.client().acquire("a", holder="job")
    selector = lease.node_selector if aim == "holder" else {POOL: A0}
    stage.submit("train", nodeSelector=selector, tolerations=lease.tolerations[:1])
    await sleep(5)
    first, *_ = await stage.client().why("default/train")
    assert first.message == f"{A0} is leased, and it does not tolerate {FENCE}=job"
    assert "lease.tolerations" in first.next_step
    assert any(first.message in event["message"] for event in stage.kube.notices)
    assert stage.pools() == names("a", 0)


@staged
async def test_a_job_hears_of_no_pool_that_cannot_be_fenced_and_why_says_so(stage):
    await stage.up({"a": fixed(1)})
    stage.autoscale()
    stage.world.patches_refused_until = now() + 30
    waiting = ensure_future(stage.client().acquire("a", holder="job"))
    await sleep(20)
    first = (await stage.client().why("job")).reasons[0]
    assert (waiting.done(), first.kind) == (False, "fence-refused")
    assert "a webhook denied the request" in first.message
    assert (await waiting).pools == [A0]
