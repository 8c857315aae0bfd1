"""Pools that GKE autoscales: taking them over, and giving them back."""

from asyncio import sleep

import pytest

from tests.support import specs
from tests.support.scenes import running
from tests.support.shared_pools import calls, in_pools, sharing
from tests.support.specs import autoscaled_pool, demand, fixed, name
from tests.support.stage import staged
from tests.support.workloads import POOL
from tpu_pools import SpecError

THEIRS = {"adopt": ["theirs"], "deletionPolicy": "abandon", "autoUpgrade": True}
PER_ZONE = {"enabled": True, "minNodeCount": 1, "maxNodeCount": 4, "locationPolicy": "BALANCED"}


def add(stage, body):
    stage.gke.add_pool(body)
    stage.world.sync()
    return sorted(stage.world.nodes_of(body["name"]))


@pytest.mark.parametrize("autoscaling", [specs.AUTOSCALING, PER_ZONE | {"autoprovisioned": True}])
@staged
async def test_it_is_adopted_under_its_pods_and_abandoned_as_it_was(stage, autoscaling):
    nodes = add(
        stage, autoscaled_pool("theirs", 3, autoscaling=autoscaling, config={"labels": {"x": "y"}})
    )
    before, sets = stage.world.node_pools["theirs"], {"a": sharing(demand(0, 8, **THEIRS))}
    stage.run_pod("busy", nodes[0])
    assert "GKE's autoscaling is turned off" in "".join((await stage.preview(sets)).lines)
    scene = await running(stage, sets)
    assert calls(stage) == ["PUT", "setAutoscaling", "deleteInstances"]
    assert stage.pools() == {nodes[0]}
    lease = await scene.hold("job")
    assert (lease.pools, in_pools(stage)) == (["theirs"], {"theirs": 2})

    assert "GKE's autoscaling is turned back on" in "".join((await stage.preview({})).lines)
    await stage.up({})
    await sleep(60)
    after = stage.world.node_pools["theirs"]
    assert (after | {"etag": before["etag"]}, list(stage.kube.objects["pods"])) == (
        before,
        ["busy"],
    )
    assert [it for it in stage.world.nodes_of("theirs") if stage.world.marks_on(it)] == []
    told = {(it.kind, it.pool) for it in await scene.client.history()}
    assert told >= {(kind, it) for kind in ("adopted", "abandoned") for it in ("theirs", nodes[0])}


@staged
async def test_an_adopted_pool_stays_when_it_is_empty_and_gets_the_pods_that_name_it(stage):
    add(stage, autoscaled_pool("theirs", 0))
    await running(stage, {"a": sharing(demand(0, 8, **THEIRS))})
    await sleep(600)
    assert in_pools(stage) == {"theirs": 0}
    stage.submit("serve", nodeSelector={POOL: "theirs"})
    await sleep(30)
    assert in_pools(stage) == {"theirs": 1}


@staged
async def test_two_scalers_fight_only_until_the_next_round(stage):
    add(stage, autoscaled_pool("theirs", 2))
    stage.gke.autoscale()
    await sleep(10)
    assert stage.gke.hosts() == {"theirs": 0}
    await running(stage, {"a": sharing(fixed(2, **THEIRS))})
    ours, path = stage.pools(), f"/v1/{stage.spec.cluster.path}/nodePools/theirs:setAutoscaling"
    stage.gke.handle("POST", path, {"autoscaling": specs.AUTOSCALING})
    await sleep(120)
    stage.gke.autoscale()
    await sleep(60)
    assert (len(ours), stage.pools()) == (2, ours)


@staged
async def test_a_pool_over_two_zones_has_an_entry_for_each(stage):
    zones = ["us-east5-a", "us-east5-b"]
    add(stage, autoscaled_pool("theirs", 1, locations=zones))
    with pytest.raises(SpecError, match="it is on on-demand/us-east5-a,us-east5-b"):
        await stage.up({"a": sharing(fixed(2, **THEIRS))})
    entries = [{"type": "on-demand", "zone": zone, "max": 2} for zone in zones]
    await stage.up({"a": sharing(fixed(4, capacity=entries, **THEIRS))})
    assert sorted(it["locations"][0] for it in stage.world.ours().values()) == sorted(zones * 2)
    assert in_pools(stage) == {"theirs": 4}


@staged
async def test_a_set_without_the_key_is_told_that_it_needs_it(stage):
    add(stage, autoscaled_pool("theirs", 1))
    with pytest.raises(SpecError, match=r"cannot adopt theirs: .* needs slicesPerPool"):
        await stage.up({"a": fixed(1, accelerator="v6e-4", **THEIRS)})
    assert calls(stage) == []


@staged
async def test_an_autoscaled_multi_host_pool_is_adopted_unless_it_is_empty(stage):
    scaled = {"autoscaling": {"enabled": True, "maxNodeCount": 2}}
    add(stage, specs.foreign_pool("theirs") | scaled)
    add(stage, specs.foreign_pool("empty") | scaled | {"initialNodeCount": 0})
    with pytest.raises(SpecError, match="cannot adopt empty: it is empty, and no longer needed"):
        await stage.up({"a": fixed(2, adopt=["theirs", "empty"])})
    await stage.up({"a": fixed(1, **THEIRS)}, wait=False)
    assert not stage.world.ours()["theirs"]["autoscaling"]
    await stage.destroy()
    assert stage.world.node_pools["theirs"]["autoscaling"] == scaled["autoscaling"]


@staged
async def test_a_pool_of_ours_is_abandoned_with_its_nodes_but_not_with_a_failed_one(stage):
    stage.gke.set_stock(2)
    await stage.up({"a": sharing(specs.elastic(1, 3, deletionPolicy="abandon"))}, wait=False)
    await stage.destroy()
    assert (stage.pools(), stage.gke.hosts(), len(stage.gke.slices())) == (
        set(),
        {name("a", 0): 2},
        2,
    )
    assert not stage.world.node_pools[name("a", 0)]["config"].get("labels")
