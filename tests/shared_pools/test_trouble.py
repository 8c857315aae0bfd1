"""Shared pools when Compute, GKE or an adoption goes wrong."""

import asyncio
from asyncio import sleep
from contextlib import suppress
from dataclasses import replace

import pytest

from tests.shared_pools.test_adopting import THEIRS, add
from tests.support.scenes import running
from tests.support.shared_pools import calls, in_pools, sharing
from tests.support.specs import autoscaled_pool, demand, fixed, name
from tests.support.stage import staged
from tests.support.workloads import POOL
from tpu_pools import LeaseTimeout, NodePoolError, TpuPoolsError
from tpu_pools.adoption.survey import survey
from tpu_sandbox.gke.replies import invalid, not_found, unavailable

A0, A1 = name("a", 0), name("a", 1)


def answering(stage, matches, refusal):
    """The emulator refuses the requests that match."""
    handle = stage.gke.handle

    def faulty(method, path, body=None, role="admin"):
        return refusal.reply if matches(method, path) else handle(method, path, body, role)

    stage.gke.handle = faulty
    return lambda: setattr(stage.gke, "handle", handle)


@staged
async def test_a_group_that_answers_404_does_not_cost_the_running_pods(stage):
    await running(stage, {"a": sharing(demand(0, 4))})
    lease = await stage.client().acquire("a", holder="job")
    stage.run_pod("busy", lease.slices[0])
    await sleep(30)
    answering(stage, lambda _, path: "listManagedInstances" in path, not_found("the group"))
    await sleep(180)
    assert list(stage.kube.objects["pods"]) == ["busy"], calls(stage)


@staged
async def test_one_unreadable_group_does_not_stop_the_other_sets(stage):
    scene = await running(stage, {"a": sharing(fixed(1)), "b": demand(0, 1)})
    answering(stage, lambda _, path: "listManagedInstances" in path, unavailable())
    ask = scene.start("job", "b", timeout=None)
    await sleep(120)
    assert ask.done()


@staged
async def test_three_vms_that_never_join_are_given_up(stage):
    stage.gke.timings = replace(stage.gke.timings, join=10**7)
    scene = await running(stage, {"a": sharing(demand(0, 3, replaceUnreadyAfter="2m"))})
    asks = [scene.start(f"job{i}", timeout=None) for i in range(3)]
    await sleep(60)
    first = stage.pools()
    stage.gke.timings = replace(stage.gke.timings, join=0)
    await sleep(400)
    status = await scene.client.status()
    assert (status.outage, stage.pools() & first, [it.done() for it in asks]) == (
        False,
        set(),
        [True] * 3,
    )


@staged
async def test_an_up_whose_nodes_never_join_fails(stage):
    stage.gke.timings = replace(stage.gke.timings, join=10**7)
    with pytest.raises(NodePoolError, match="has not joined the cluster"):
        await stage.up({"a": sharing(fixed(2))}, timeout=1800)


@staged
async def test_a_pod_that_names_the_adopted_pool_gets_a_node_in_it(stage):
    add(stage, autoscaled_pool("theirs", 0, config={"spot": True}))
    sets = {"a": sharing(demand(1, 8, capacity=["spot", "on-demand"], **THEIRS))}
    stage.gke.set_stock(0, capacity="spot")
    await running(stage, sets)
    assert in_pools(stage) == {"theirs": 0, A0: 1}
    stage.gke.set_stock(None, capacity="spot")
    await sleep(600)
    stage.submit("serve", nodeSelector={POOL: "theirs"})
    await sleep(40)
    await sleep(200)
    assert in_pools(stage)["theirs"] == 1


@staged
async def test_no_slice_is_bought_elsewhere_for_a_pod_that_names_an_outdated_pool(stage):
    add(stage, autoscaled_pool("theirs", 0))
    await running(stage, {"a": sharing(demand(0, 8, **THEIRS))})
    await stage.up({"a": sharing(demand(0, 8, diskSizeGb=200, **THEIRS))})
    for index in range(3):
        stage.submit(f"serve{index}", nodeSelector={POOL: "theirs"})
    await sleep(200)
    assert A0 not in in_pools(stage), in_pools(stage)


@staged
async def test_a_set_grows_while_its_adoption_is_unfinished(stage):
    add(stage, autoscaled_pool("theirs", 0))
    stage.gke.fail_next_updates(10)
    with suppress(TpuPoolsError):
        await stage.up({"a": sharing(demand(0, 8, **THEIRS))})
    stage.gke.cancel_failures()
    stage.autoscale()
    ask = asyncio.create_task(stage.client().acquire("a", holder="job", timeout=None).__aenter__())
    await sleep(120)
    assert ask.done(), [it.message for it in await stage.client().why("job")]


@staged
async def test_no_slice_is_granted_while_gkes_autoscaler_can_take_it(stage):
    add(stage, autoscaled_pool("theirs", 2))
    answering(stage, lambda _, path: path.endswith(":setAutoscaling"), invalid("No."))
    with suppress(TpuPoolsError):
        await stage.up({"a": sharing(fixed(2, **THEIRS))})
    stage.autoscale()
    await sleep(100)
    with pytest.raises(LeaseTimeout):
        await stage.client().acquire("a", holder="job", timeout=60)


@staged
async def test_time_under_gkes_repair_does_not_count(stage):
    await running(stage, {"a": sharing(fixed(1, capacity="spot"))})
    [before] = stage.pools()
    stage.gke.timings = replace(stage.gke.timings, repair=1500)
    stage.gke.repair(before)
    stage.world.sync()
    await sleep(1600)
    assert stage.pools() == {before}


@staged
async def test_replacing_a_pool_gives_the_control_planes_version(stage):
    await stage.up({"a": sharing(fixed(2))})
    version = stage.gke.upgrade()
    await stage.client().replace(A0)
    assert {it["version"] for it in stage.world.our_node_pools().values()} == {version}


@staged
async def test_replace_gets_past_a_shared_pool_whose_create_hangs(stage):
    stage.gke.hang_next_creates(1)
    scene = await running(stage, {"a": sharing(demand(0, 2))})
    ask = await scene.ask("job", timeout=None)
    await sleep(60)
    await scene.client.replace(A0, wait=False)
    await sleep(300)
    assert ask.done(), in_pools(stage)


@staged
async def test_a_batch_that_outlasts_a_turn_makes_progress(stage):
    """Kubernetes serves this client 2 requests a second; 100 slices are 50 s of a 60 s turn."""
    make = stage.process

    def slow(role):
        (process := make(role)).limit_connections(1, 0.5)
        return process

    stage.process = slow
    with suppress(TpuPoolsError):
        await stage.up({"a": sharing(fixed(100), 100)}, timeout=200)
    assert len(stage.pools()) > 0


@staged
async def test_a_failed_release_of_a_pool_can_be_called_again(stage):
    await running(stage, {"a": sharing(demand(0, 2))})
    process = stage.process("job")
    lease = await stage.client(process).acquire("a", holder="job", slices=2)
    process.refusals = {(verb, "asks"): 403 for verb in ("PUT", "PATCH")}
    with pytest.raises(TpuPoolsError):
        await lease.release(A0)
    process.refusals = {}
    await lease.release(A0)
    await sleep(1)
    assert stage.holders() == {}


@staged
async def test_a_lost_lease_of_the_pool_does_no_harm(stage):
    await stage.up({"a": sharing(fixed(2))})
    before = stage.pools()
    stage.world.unlease(A0)
    await stage.up()
    assert stage.pools() == before
    await stage.destroy()


@staged
async def test_new_resource_labels_reach_new_slices(stage):
    await stage.up({"a": sharing(fixed(1))})
    sets = {"a": sharing(fixed(3, resourceLabels={"cost": "x"}))}
    await stage.up(sets)
    pools = stage.world.our_node_pools().values()
    assert any("cost" in it["config"]["resourceLabels"] for it in pools)


@staged
async def test_new_slices_have_the_sets_service_account(stage):
    add(stage, autoscaled_pool("theirs", 0))
    account = "safe@acme-ml.iam.gserviceaccount.com"
    await stage.up({"a": sharing(fixed(2, serviceAccount=account, **THEIRS))})
    assert {it["config"].get("serviceAccount") for it in stage.world.ours().values()} == {account}


@staged
async def test_a_vm_that_stays_creating_can_be_deleted(stage):
    await stage.up({"a": sharing(fixed(1))})
    stage.gke.hang_next_creates(1)
    await stage.up({"a": sharing(fixed(2))}, wait=False)
    await stage.destroy()
    assert stage.world.our_node_pools() == {}


@staged
async def test_without_waiting_slices_are_sent_to_a_slow_pool(stage):
    stage.gke.timings = replace(stage.gke.timings, create=180)
    await stage.up({"a": sharing(fixed(2))}, wait=False)
    assert in_pools(stage) == {A0: 2}


@staged
async def test_without_waiting_an_abandon_is_finished(stage):
    add(stage, autoscaled_pool("theirs", 2))
    await stage.up({"a": sharing(fixed(2, **THEIRS))})
    await stage.up({}, wait=False)
    await sleep(30)
    assert in_pools(stage) == {}


@staged
async def test_init_says_why_it_leaves_out_a_pool_with_an_error(stage):
    add(stage, autoscaled_pool("theirs", 2))
    stage.gke.break_pool("theirs", "RUNNING_WITH_ERROR")
    found = await survey(stage.process("init").provisioner.cloud.gke, "test")
    assert found.left_out["theirs"].startswith("it is RUNNING_WITH_ERROR")


@pytest.mark.parametrize("loss", ["restored", "wiped"])
@staged
async def test_no_slice_is_added_while_a_create_that_the_leases_forgot_may_land(stage, loss):
    await stage.up({"a": sharing(demand(1, 3))})
    backup, handle, late = stage.world.backup(["leases"]), stage.gke.handle, []

    def delayed(method, path, *rest):
        if not path.endswith("createInstances"):
            return handle(method, path, *rest)
        late.append((method, path, *rest))
        return unavailable().reply

    stage.gke.handle = delayed
    await stage.client().create_pools_to("a", 3, wait=False)
    stage.gke.handle = handle
    stage.world.restore(backup if loss == "restored" else {"leases": {}})
    stage.autoscale()
    await sleep(15)
    assert handle(*late[0])[0] == 200
    stage.world.sync()
    await sleep(10)
    assert in_pools(stage) == {A0: 3}
    await sleep(120)
    assert (await stage.client().status()).sets["a"].running == 3
