"""A ProvisioningRequest's way from its creation to its slices, with Kueue's part played."""

import asyncio
from asyncio import sleep

import pytest

from tests.simulation.referee import FENCE
from tests.support.kueue import ON, TOLERATIONS, Job, pod_spec
from tests.support.scenes import HAND_OVER, PREEMPTIBLE, RESERVED, running, team
from tests.support.specs import demand, fixed, name, names
from tests.support.stage import staged, until
from tests.support.workloads import shape
from tpu_pools.client.monitor import Monitor
from tpu_pools.spec.names import fence_id

SETS = {"a": demand(0, 4)}


@pytest.mark.parametrize("keys", [{}, {"leaseOnly": True}])
@staged
async def test_from_zero_it_is_provisioned_once_its_slices_are_ready_and_fenced(stage, keys):
    await running(stage, {"a": demand(0, 4, **keys)}, **ON)
    job = Job(stage, "train", 2)
    await sleep(3)
    assert job.condition("Accepted") == ("True", "")
    assert job.condition()[1].startswith("waits for 2 slices of set a: still being created")
    await job.admitted()
    assert (set(job.pools), job.fence) == (names("a", 0, 1), fence_id(job.holder))
    told_at = next(
        version
        for version, _, _, new in stage.kube.events["provisioningrequests"]
        if "provisioningClassDetails" in new.get("status", {})
    )
    fenced = {
        new["metadata"]["name"]
        for version, _, _, new in stage.kube.events["nodes"]
        if version < told_at and new["metadata"]["labels"].get(FENCE) == job.fence
        if {"key": FENCE, "value": job.fence, "effect": "NoSchedule"} in new["spec"]["taints"]
    }
    assert len(fenced) == len(job.pods) == 4


@staged
async def test_through_a_stockout_its_message_says_why_and_it_does_not_fail(stage):
    await running(stage, SETS, **ON)
    stage.gke.set_stock(0)
    job = Job(stage, "train", 2)
    await sleep(3600)
    await until(lambda: "stockout on on-demand/us-east5-b" in job.condition()[1])
    assert (job.condition()[0], job.condition("Failed")) == ("False", None)
    stage.gke.set_stock(None)
    await job.admitted(3600)


@staged
async def test_of_two_sets_of_one_shape_it_runs_on_the_one_with_stock(stage):
    await running(stage, {"a": demand(0, 2, capacity="spot"), "b": demand(0, 2)}, **ON)
    stage.gke.set_stock(0, capacity="spot")
    job = await Job(stage, "train", 2).admitted(120)
    assert set(job.pools) == names("b", 0, 1)
    await sleep(600)
    assert stage.pools() == names("b", 0, 1)


@staged
async def test_it_takes_idle_slices_in_any_set_that_fits_before_it_buys(stage):
    await running(stage, {"a": demand(0, 2, priority=1), "b": fixed(1)}, **ON)
    job = await Job(stage, "train").admitted(3)
    assert (job.pools, stage.pools()) == ([name("b", 0)], names("b", 0))


@staged
async def test_its_selectors_choose_the_set_and_the_capacity_entry(stage):
    sets = {"a": demand(0, 2), "b": demand(0, 2, capacity=["on-demand", "spot"])}
    await running(stage, sets, **ON)
    spot = pod_spec(nodeSelector=shape("2x4") | {"cloud.google.com/gke-spot": "true"})
    [pool] = (await Job(stage, "train", pod_sets=[(2, spot)]).admitted()).pools
    assert (pool, stage.world.ours()[pool]["config"]["spot"]) == (name("b", 0), True)


@staged
async def test_its_pods_may_select_its_own_fence_and_no_other(stage):
    await running(stage, SETS, **ON)
    selector = shape("2x4") | {FENCE: fence_id("workload default/jobset-own")}
    own, other = (
        Job(stage, it, pod_sets=[(2, pod_spec(nodeSelector=selector))]) for it in ("own", "other")
    )
    await own.admitted()
    assert f"it selects on {FENCE}" in other.condition("Failed")[1]


@staged
async def test_a_leader_and_its_workers_share_slices_and_a_head_needs_none(stage):
    await running(stage, SETS, **ON)
    head = (1, pod_spec(chips=0, nodeSelector={}, tolerations=[]))
    job = await Job(stage, "serve", pod_sets=[(1, pod_spec()), (3, pod_spec()), head]).admitted()
    assert len(job.pools) == 2


@staged
async def test_a_higher_priority_gets_new_slices_and_the_running_job_keeps_its_own(stage):
    await running(stage, {"a": demand(0, 2, **PREEMPTIBLE)}, **ON)
    low = await Job(stage, "low").admitted()
    high = await Job(stage, "high", priority=100).admitted()
    assert (low.pools, high.pools, len(low.pods)) == ([name("a", 0)], [name("a", 1)], 2)


@staged
async def test_it_preempts_a_lease_and_is_never_a_victim_itself(stage):
    scene = await running(stage, {"a": fixed(1, **PREEMPTIBLE)}, **ON)
    lease = await scene.hold("script")
    job = await Job(stage, "train", priority=1).admitted(90)
    assert lease.lost
    urgent, later = await scene.ask("urgent", priority=100), Job(stage, "later", priority=200)
    await sleep(600)
    assert (job.pools, len(job.pods)) == ([name("a", 0)], 2)
    assert (urgent.done(), later.is_provisioned) == (False, False)


@staged
async def test_its_workload_gives_its_priority_even_when_that_changes(stage):
    scene = await running(stage, {"a": fixed(1)}, **ON)
    lease, first = await scene.hold("script"), Job(stage, "first", priority=5)
    await sleep(3)
    second = Job(stage, "second", priority=1)
    await sleep(3)
    assert f"number 2 in line, behind {first.holder}" in second.condition()[1]
    stage.kube.put("workloads", second.workload | {"spec": {"priority": 9}})
    await sleep(3)
    await lease.release()
    await second.admitted(3)
    assert not first.is_provisioned


@staged
async def test_its_namespace_gives_its_team_and_the_teams_cap_holds(stage):
    await running(stage, SETS, teams={"lab": team(cap=1) | {"namespaces": ["lab"]}}, **ON)
    first = await Job(stage, "first", namespace="lab").admitted()
    second, other = Job(stage, "second", namespace="lab"), Job(stage, "other")
    await other.admitted()
    assert "team lab would pass its max of 8" in second.condition()[1]
    first.end()
    first.stop_pods()
    await second.admitted()


@staged
async def test_a_large_job_gathers_a_full_reservation_from_small_ones(stage):
    sets = {"a": demand(0, 4, **RESERVED), "b": demand(0, 1, accelerator="v6e-32", **RESERVED)}
    await running(stage, sets, reserved=4, **ON)
    small = [await Job(stage, f"small{index}").admitted() for index in range(4)]
    large = Job(stage, "large", pod_sets=[(8, pod_spec("4x8"))])
    await sleep(3)
    later = Job(stage, "later")
    for job in small:
        job.end()
        job.stop_pods()
        await sleep(HAND_OVER)
    await large.admitted()
    assert (stage.pools(), later.is_provisioned) == (names("b", 0), False)


NEVER = {
    "a: it selects on cloud.google.com/gke-tpu-topology, which is 2x4": [(4, pod_spec("4x4"))],
    "a: it needs 5 slices, and the set's maximum is 4": [(10, pod_spec())],
    "it needs 1,073,741,824 slices": [(2**31 - 1, pod_spec())],
    "a: it asks for 2 chips, and a host has 4": [(2, pod_spec(chips=2))],
    "toleration of tpu-pools/holder": [(2, pod_spec(tolerations=TOLERATIONS[:1]))],
    "none of its pods asks for TPUs": [(2, pod_spec(chips=0))],
    "fit v6e-32 and v6e-8; select one with": [(2, pod_spec(nodeSelector={}))],
    "submit each shape as a job of its own": [(2, pod_spec()), (8, pod_spec("4x8"))],
    "flex: it is flex-start": [(16, pod_spec("8x8"))],
    "b: it needs 2 slices in one zone, and the best zone has 1": [(16, pod_spec("4x8"))],
    "cannot be read": [(2, pod_spec(chips="many"))],
    "ppt-bad-1-0 cannot be read": [(2, pod_spec(chips="1e999"))],
    "take over 32 KB": [(2, pod_spec(tolerations=TOLERATIONS * 400))],
    "needs a PodTemplate's name and a count": [(0, pod_spec())],
    "over 32 pod sets": [(1, pod_spec())] * 33,
}


@pytest.mark.parametrize("said", NEVER)
@staged
async def test_one_that_can_never_fit_fails_with_the_reason_and_harms_no_other(stage, said):
    sets = SETS | {
        "b": demand(0, 4, accelerator="v6e-32", capacity={"type": "spot", "max": 1}),
        "flex": demand(0, 1, accelerator="v6e-64", capacity="flex-start"),
    }
    await running(stage, sets, **ON)
    bad, good = Job(stage, "bad", pod_sets=NEVER[said]), Job(stage, "good")
    await good.admitted()
    assert bad.condition("Failed")[0] == "True"
    assert said in bad.condition("Failed")[1]
    assert stage.sent("POST") == good.pools


@staged
async def test_a_missing_template_is_waited_for_and_then_fails_the_request(stage):
    await running(stage, SETS, **ON)
    late, never = Job(stage, "late"), Job(stage, "never")
    templates = dict(stage.kube.objects["podtemplates"])
    stage.kube.objects["podtemplates"].clear()
    await sleep(5)
    assert late.condition() == ("False", "there is no PodTemplate ppt-late-1-0")
    stage.kube.put("podtemplates", templates["ppt-late-1-0"])
    await late.admitted()
    await sleep(60)
    assert never.condition("Failed") == ("True", "there is no PodTemplate ppt-never-1-0")


@staged
async def test_unreadable_objects_and_other_classes_are_left_alone(stage):
    await running(stage, SETS, **ON)
    foreign = Job(stage, "foreign", of_class="queued-provisioning.gke.io")
    metadata = {"name": "odd", "namespace": "default"}
    stage.kube.put("provisioningrequests", {"metadata": metadata, "spec": {"podSets": "many"}})
    stage.kube.put("workloads", {"metadata": metadata, "status": {"conditions": [{}]}})
    good = await Job(stage, "good").admitted()
    assert (foreign.condition("Accepted"), stage.pools()) == (None, set(good.pools))


@staged
async def test_a_waiting_request_fails_when_its_set_is_removed_or_moves_to_another(stage):
    sets = {"a": fixed(1), "b": fixed(1, accelerator="v6e-32")}
    scene = await running(stage, sets, **ON)
    await scene.hold("one"), await scene.hold("other", "b")
    moves, fails = Job(stage, "moves"), Job(stage, "fails", pod_sets=[(8, pod_spec("4x8"))])
    await sleep(5)
    await stage.up({"c": demand(0, 1)}, **ON)
    assert (await moves.admitted()).pools == [name("c", 0)]
    assert "It fits no set" in fails.condition("Failed")[1]


@pytest.mark.parametrize("missing", ["provisioningrequests", "workloads"])
@staged
async def test_an_api_that_is_installed_after_the_autoscaler_starts_is_served(stage, missing):
    await stage.up(SETS, **ON)
    process = stage.process("autoscaler")
    stage.kube.not_installed.add(missing)
    stage.autoscale(process)
    lease = await stage.client().acquire("a", holder="script", timeout=45)
    await sleep(600)
    assert process.requests["LIST", missing] < 80
    stage.kube.not_installed.clear()
    job = await Job(stage, "train").admitted(60)
    assert (lease.pools, job.pools) == ([name("a", 0)], [name("a", 1)])


@staged
async def test_without_the_right_to_requests_leases_go_on_and_the_log_says_so(stage, caplog):
    await stage.up(SETS, **ON)
    process = stage.process("autoscaler")
    process.refusals["LIST", "provisioningrequests"] = 403
    stage.autoscale(process)
    job = Job(stage, "train")
    await stage.client().acquire("a", holder="script", timeout=45)
    assert caplog.text.count("cannot serve ProvisioningRequests for now") == 1
    process.refusals.clear()
    await job.admitted(60)


@staged
async def test_without_the_key_nothing_is_read_or_served(stage):
    await stage.up(SETS)
    stage.autoscale(process := stage.process("autoscaler"))
    job = Job(stage, "train")
    await sleep(120)
    asked = {kind for _, kind in process.requests} & {"provisioningrequests", "workloads"}
    assert (asked, job.condition("Accepted"), stage.pools()) == (set(), None, set())
    await stage.up(SETS, **ON)
    await job.admitted()


@staged
async def test_at_rest_it_reads_and_writes_nothing(stage):
    await stage.up({"a": fixed(1)}, **ON)
    stage.autoscale(process := stage.process("autoscaler"))
    await Job(stage, "runs").admitted()
    Job(stage, "waits")
    await sleep(30)
    process.requests.clear()
    await sleep(600)
    kinds = ("provisioningrequests", "workloads", "podtemplates")
    assert {verb for verb, kind in process.requests if kind in kinds} == {"WATCH"}


@staged
async def test_reconcile_serves_requests_where_no_autoscaler_runs(stage):
    await stage.up(SETS, **ON)
    job = Job(stage, "train", 2)
    await stage.client().reconcile()
    await job.admitted(1)
    job.end()
    job.stop_pods()
    await stage.client().reconcile()
    assert stage.holders() == {}


@staged
async def test_it_shows_in_status_why_the_metrics_history_and_usage(stage):
    await stage.up({"a": fixed(1)}, **ON)
    stage.autoscale(on_round=(monitor := Monitor()).on_round)
    client, job = stage.client(), stage.client(stage.process("job"))
    first = await Job(stage, "first", namespace="lab").admitted()
    second = Job(stage, "second", priority=7)
    await sleep(3600)

    [waiting] = (await client.status()).sets["a"].requests
    assert (waiting.holder, waiting.waiting, waiting.priority) == (second.holder, True, 7)
    for asker in (client, job):
        for called in ("default/second", "default/jobset-second", "default/second-1"):
            found = await asker.why(called)
            assert (found.subject, found.reasons[0].kind) == ("job", "set-full")
        assert (await asker.why("lab/first")).reasons[0].message == f"it holds {name('a', 0)}"
    metrics = monitor.respond("/metrics")[2].decode()
    assert 'tpu_pools_oldest_wait_seconds{set="a"} 35' in metrics
    [leased] = await client.history(first.holder)
    assert (leased.kind, leased.team, leased.actor) == ("leased", "lab", "JobSet lab/first")
    used = {row.key: row.used_chip_hours for row in await client.usage(by="team")}
    assert used["lab"] == pytest.approx(8, rel=0.01)
    assert [(it.holder, it.expires_in) for it in await client.leases()] == [(first.holder, None)]


@staged
async def test_why_gives_kueues_word_for_a_job_without_quota_and_the_reason_for_a_failed_one(stage):
    scene = await running(stage, SETS, **ON)
    queued, failed = Job(stage, "queued"), Job(stage, "failed", 9)
    queued.delete_request()
    queued.mark("QuotaReserved", "False", "insufficient unused quota")
    await sleep(3)
    [said] = await scene.client.why("default/queued")
    assert said.message == "Kueue, of Workload jobset-queued: insufficient unused quota"
    assert await scene.why("default/failed") == ["request-failed", "kueue"]
    assert failed.condition("Failed")


@staged
async def test_many_requests_at_once_are_one_batch(stage):
    await running(stage, {"a": demand(0, 30)}, **ON)
    jobs = [Job(stage, f"job{index}") for index in range(30)]
    await asyncio.gather(*(job.admitted(12) for job in jobs))
    assert len(set(stage.holders().values())) == len(stage.sent("POST")) == 30
