"""Each node of a shared pool is a slice, on virtual time. A slice has 4 chips."""

import asyncio
from asyncio import sleep
from dataclasses import replace

import pytest

from tests.support.scenes import HAND_OVER, RESERVED, running
from tests.support.shared_pools import calls, in_pools, sharing
from tests.support.specs import demand, fixed, name
from tests.support.stage import staged, until
from tpu_pools import NodePoolCreationError, NodePoolDeletionError, PermissionDenied, SpecError
from tpu_pools.planner import admit

A0, A1, A2 = (name("a", index) for index in range(3))


@staged
async def test_pools_are_created_empty_filled_by_name_and_deleted_once_empty(stage):
    await stage.up({"a": sharing(fixed(6), 4)})
    assert in_pools(stage) == {A0: 4, A1: 2}
    assert calls(stage) == ["POST", "POST", "createInstances", "createInstances"]
    assert (await stage.preview()).in_sync
    await stage.up({"a": sharing(fixed(0), 4)})
    assert (stage.world.our_node_pools(), calls(stage)[4:]) == (
        {},
        ["deleteInstances", "deleteInstances", "DELETE", "DELETE"],
    )
    assert not [it for it in stage.kube.objects["leases"] if it.startswith("pool-")]


@staged
async def test_without_waiting_the_slices_are_still_sent(stage):
    await stage.up({"a": sharing(fixed(3))}, wait=False)
    assert [it["status"] for it in stage.world.ours().values()] == ["PROVISIONING"] * 3


@staged
async def test_a_lease_has_slices_each_with_its_own_fence_and_ttl(stage):
    scene = await running(stage, {"a": sharing(demand(0, 4, ttlAfterFinished="5m"))})
    pair, single = await scene.hold("pair", slices=2), await scene.hold("single")
    assert (pair.pools, single.pools, len({*pair.slices, *single.slices})) == ([A0], [A0], 3)
    assert {it: stage.world.fence_on(it) for it in stage.world.nodes_of(A0)} == {
        **dict.fromkeys(pair.slices, "pair"),
        single.slices[0]: "single",
    }
    [listed] = [it for it in await scene.client.leases() if it.holder == "pair"]
    assert (listed.pools, listed.slices) == ([A0], pair.slices)
    first, second = pair.slices
    await pair.release(first)
    await sleep(280)
    assert (pair.slices, first in stage.pools()) == ([second], True)
    await pair.release(A0)
    await sleep(HAND_OVER)
    assert (pair.slices, stage.pools()) == ([], {second, *single.slices})
    await single.release()
    await sleep(300 + HAND_OVER)
    assert stage.world.our_node_pools() == {}


@staged
async def test_a_holder_hears_only_of_its_own_nodes(stage):
    scene = await running(stage, {"a": sharing(demand(0, 2, capacity="spot"))})
    unlucky, lucky = await scene.hold("unlucky"), await scene.hold("lucky")
    stage.gke.preempt(taken := unlucky.slices[0])
    await sleep(5)
    assert (list(unlucky.trouble), unlucky.hosts_lost, lucky.trouble) == ([taken], True, {})
    assert [it.pool for it in await scene.client.history() if it.kind == "spot-preempted"] == [
        taken
    ]


@staged
async def test_a_node_that_fails_to_come_falls_back_alone(stage):
    stage.gke.set_stock(3, capacity="spot")
    await stage.up({"a": sharing(fixed(5, capacity=["spot", "on-demand"]))})
    assert in_pools(stage) == {A0: 3, A1: 2}
    assert [stage.world.node_pools[it]["config"].get("spot") for it in (A0, A1)] == [True, None]


@staged
async def test_a_stockout_fails_the_up_and_leaves_no_empty_pool(stage):
    stage.gke.set_stock(0)
    with pytest.raises(NodePoolCreationError, match=r"stockout.*does not have enough resources"):
        await stage.up({"a": sharing(fixed(2))})
    assert stage.world.our_node_pools() == {}


@staged
async def test_a_vm_whose_node_is_slow_to_join_is_waited_for(stage):
    stage.gke.timings = replace(stage.gke.timings, join=240)
    scene = await running(stage, {"a": sharing(demand(0, 8))})
    asks = [scene.start(f"job{index}") for index in range(4)]
    await sleep(200)
    status = await scene.client.status()
    assert (status.sets["a"].creating, status.outage) == (4, False)
    await asyncio.gather(*asks)
    assert calls(stage) == ["POST", "createInstances"]


@staged
async def test_a_vm_whose_node_never_joins_is_replaced(stage):
    stage.gke.timings = replace(stage.gke.timings, join=10**7)
    scene = await running(stage, {"a": sharing(demand(0, 1, replaceUnreadyAfter="20m"))})
    ask = scene.start("job", timeout=None)
    await sleep(60)
    [first] = stage.pools()
    stage.gke.timings = replace(stage.gke.timings, join=0)
    assert (await scene.won(ask, 1300)).slices != [first]


@staged
async def test_slices_count_against_a_reservation_and_a_large_job_gathers_their_chips(stage):
    sets = {
        "a": sharing(demand(0, 8, **RESERVED)),
        "b": demand(0, 1, accelerator="v6e-16", **RESERVED),
    }
    scene = await running(stage, sets, reserved=2)
    small = await scene.hold_each(4)
    large, later = await scene.ask("large", "b"), await scene.ask("later")
    await scene.release_in_turn(small)
    assert ((await scene.won(large)).pools, later.done()) == ([name("b", 0)], False)
    assert list(stage.world.our_node_pools()) == [name("b", 0)]


@staged
async def test_drain_and_replace_take_a_slice_or_its_whole_pool(stage):
    await stage.up({"a": sharing(fixed(3))})
    client, (first, second, third) = stage.client(), sorted(stage.pools())
    await client.drain(first)
    assert [it for it in stage.pools() if stage.world.marks_on(it)] == [first]
    await client.replace(first)
    assert (len(stage.pools()), stage.pools() & {first, second, third}) == (3, {second, third})
    await client.drain(A0)
    assert all(map(stage.world.marks_on, stage.pools()))
    stage.run_pod("busy", second)
    await client.replace(A0)
    assert (len(stage.pools()), stage.pools() & {second, third}) == (3, {second})
    (process := stage.process("script")).may_force([A0])
    await stage.client(process).replace(A0, force=True)
    assert (len(stage.pools()), second in stage.pools()) == (3, False)


@staged
async def test_labels_change_in_place_with_one_call_and_the_slices_stay(stage):
    await stage.up({"a": sharing(fixed(3))})
    before = stage.pools()
    await stage.up({"a": sharing(fixed(3, labels={"team": "x"}))})
    nodes = stage.kube.objects["nodes"]
    assert {nodes[it]["metadata"]["labels"]["team"] for it in before} == {"x"}
    assert (stage.pools(), calls(stage)[2:]) == (before, ["PUT"])


@staged
async def test_a_taint_that_evicts_waits_for_every_slice_of_the_pool(stage):
    await stage.up({"a": sharing(fixed(2))})
    stage.run_pod("busy", max(stage.pools()))
    warnings = await stage.up({"a": sharing(fixed(2, taints=["x=y:NoExecute"]))})
    assert (calls(stage)[2:], "default/busy" in " ".join(warnings)) == ([], True)


@staged
async def test_a_roll_moves_idle_slices_to_a_new_pool_and_the_old_one_goes_last(stage):
    await stage.up({"a": sharing(fixed(3))})
    stage.run_pod("busy", busy := min(stage.pools()))
    stage.world.referee.rolling = {"a": (3, 1)}
    await stage.up({"a": sharing(fixed(3, diskSizeGb=200))})
    assert (in_pools(stage), busy in stage.pools()) == ({A0: 1, A1: 2}, True)
    stage.kube.drop("pods", "busy")
    await stage.up()
    assert (in_pools(stage), stage.world.node_pools[A1]["config"]["diskSizeGb"]) == ({A1: 3}, 200)


@pytest.mark.parametrize(("before", "after"), [(1, 8), (8, 1), (8, 2)])
@staged
async def test_changing_the_key_rolls_nothing(stage, before, after):
    await stage.up({"a": sharing(fixed(3), before)})
    slices = stage.pools()
    await stage.up({"a": sharing(fixed(4), after)})
    assert (len(stage.pools()), slices < stage.pools()) == (4, True)


@staged
async def test_nodes_that_others_add_or_remove_are_reconciled(stage):
    scene = await running(stage, {"a": sharing(fixed(2))})
    ours = stage.pools()
    stage.gke.resize(A0, 4)
    await sleep(70)
    used = min(stage.pools() - ours)
    stage.run_pod("theirs", used)
    await sleep(600)
    assert (len(stage.pools()), used in stage.pools()) == (2, True)
    stage.gke.remove_pool(used)
    await sleep(120)
    assert (len(stage.pools()), in_pools(stage)) == (2, {A0: 2})
    told = {(it.kind, it.pool) for it in await scene.client.history()}
    assert told >= {("adopted", used), ("vanished", used)}


@staged
async def test_a_pool_that_gets_a_node_just_before_its_delete_is_not_deleted(stage):
    await stage.up({"a": sharing(fixed(1))})
    shrinking = asyncio.create_task(stage.up({"a": sharing(fixed(0))}))
    await until(lambda: stage.stored(f"pool-{A0}")["state"] == "returning")
    stage.gke.resize(A0, 1)
    await until(lambda: stage.world.nodes_of(A0))
    stage.run_pod("theirs", A0)
    await shrinking
    assert (in_pools(stage), list(stage.kube.objects["pods"])) == ({A0: 1}, ["theirs"])


@staged
async def test_destroy_keeps_the_pool_for_a_slice_in_use(stage):
    await stage.up({"a": sharing(fixed(3))})
    stage.run_pod("busy", busy := min(stage.pools()))
    with pytest.raises(NodePoolDeletionError, match=f"{busy}: held by pod default/busy"):
        await stage.destroy()
    assert stage.pools() == {busy}
    await stage.destroy(force=[A0])
    assert stage.world.our_node_pools() == {}


@staged
async def test_a_delete_that_the_group_fails_is_tried_again(stage):
    await running(stage, {"a": sharing(fixed(2))})
    stage.gke.fail_next_deletes(1)
    await stage.up({"a": sharing(fixed(1))}, wait=False)
    await sleep(300)
    assert (in_pools(stage), calls(stage).count("deleteInstances")) == ({A0: 1}, 2)


@staged
async def test_lost_replies_make_no_slice_twice_and_leave_nothing(stage):
    stage.gke.lose_replies(1)
    await stage.up({"a": sharing(fixed(6), 4)})
    assert in_pools(stage) == {A0: 4, A1: 2}
    await stage.destroy()
    await sleep(120)
    assert stage.world.our_node_pools() == {}


@staged
async def test_more_slices_than_one_call_takes_come_in_further_rounds(stage, monkeypatch):
    monkeypatch.setattr(admit, "_MOST_SLICES", 4)
    await stage.up({"a": sharing(fixed(7))})
    assert [len(it.body["instances"]) for it in stage.gke.writes()[1:]] == [4, 3]


@staged
async def test_previews_status_why_and_usage_count_slices(stage):
    preview = await stage.preview({"a": sharing(fixed(6), 4)})
    assert preview.lines[:6] == [
        "a (v6e-4): 0 → 6 slices; fixed 6",
        f"  create {A0}, {A1} on on-demand/us-east5-b, empty",
        f"  create 6 slices on on-demand/us-east5-b, in {A0}, {A1}",
        *(
            f"{it}: 0 → 24 chips (+24); $0.00 → $64.80 an hour (+$64.80)"
            for it in ("Now", "At worst")
        ),
        "Prices are the stack's own, or list prices of 2026-10-04.",
    ]
    scene = await running(stage, {"a": sharing(fixed(6), 4)})
    lease = await scene.hold("job", slices=2)
    await sleep(3600)
    status = (await scene.client.status()).sets["a"]
    assert (status.running, status.held, status.chips, status.price_per_hour) == (6, 2, 24, 64.8)
    assert {it.node_pool for it in status.pools} == {A0, A1}
    assert (await scene.why(A0), await scene.why(lease.slices[0])) == (["sharing"], ["leased"])
    [row] = await scene.client.usage(by="set")
    assert (row.used_chip_hours, row.idle_chip_hours) == pytest.approx((8, 16), rel=0.02)


@staged
async def test_a_set_without_the_key_never_reaches_an_instance_group(stage):
    stage.gke.add_pool(
        {"name": "theirs", "initialNodeCount": 3, "config": {"machineType": "ct6e-standard-4t"}}
    )
    await stage.up({"a": fixed(2, accelerator="v6e-4")})
    assert "slicesPerPool" not in stage.stored("record")["spec"]["sets"]["a"]
    assert not {"parent", "is_shared"} & stage.stored(f"pool-{A0}").keys()
    await stage.destroy()
    assert not [it for it in stage.gke.requests if "instanceGroupManagers" in it.path]


@staged
async def test_without_the_right_readers_go_on_and_so_does_a_fleet_that_has_dropped_the_key(stage):
    await stage.up({"a": sharing(fixed(2)), "b": demand(0, 1)})
    stage.run_pod("busy", busy := min(stage.pools()))
    (process := stage.process("autoscaler")).role = "pools-only"
    assert (await stage.client(process).status()).sets["a"].held == 1
    with pytest.raises(PermissionDenied, match=r"compute.instanceGroupManagers.list"):
        await stage.client(process).reconcile()

    await stage.up({"b": demand(0, 1)})
    stage.autoscale(process)
    stage.kube.drop("pods", "busy")
    await stage.client().acquire("b", holder="job", timeout=60)
    await sleep(600)
    assert busy in stage.pools()
    assert f"{A0} is left alone" in " ".join((await stage.client(process).status()).warnings)
    await stage.up()
    assert list(stage.world.our_node_pools()) == [name("b", 0)]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"accelerator": "v6e-16"}, "8 cannot go with v6e-16, whose 4 hosts need a pool"),
        ({"capacity": ["spot", "flex-start"]}, "8 cannot go with flex-start"),
        ({"job": {"name": "train"}}, "8 cannot go with job"),
        ({"slicesPerPool": 1001}, "1001"),
        ({"slicesPerPool": 0}, "0"),
    ],
)
@staged
async def test_the_key_is_refused_where_a_node_cannot_be_a_slice(stage, keys, said):
    with pytest.raises(SpecError, match=f"sets.a.slicesPerPool: {said}"):
        stage.parse({"a": sharing(fixed(1)) | keys})
