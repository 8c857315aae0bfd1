"""GKE's upgrades, labels that it reads only at a create, and what the cluster would refuse."""

from asyncio import sleep

import pytest

from tests.spec.builders import AUTH
from tests.support.specs import ZONE, fixed, foreign_pool, name
from tests.support.stage import staged
from tests.support.virtual import virtual
from tpu_pools import NodePoolCreationError, SpecError

POOL = name("a", 0)


@virtual
def test_on_a_channel_new_pools_are_excluded_and_old_ones_when_the_set_says_so(fleet, sandbox):
    def exposed():
        return [pool.auto_upgrade for pool in fleet.client().status().sets["a"].pools]

    sandbox.gke.cluster.release_channel = "REGULAR"
    fleet.up({"a": fixed(1, autoUpgrade=True)})
    fleet.up({"a": fixed(2)})
    assert (exposed(), fleet.sent("PUT")) == ([True, False], [])
    nodes = sandbox.kube.nodes()
    fleet.up({"a": fixed(2, autoUpgrade=False)})
    assert (exposed(), fleet.sent("PUT")) == ([False, False], [POOL])

    old, new = sandbox.gke.cluster.version, sandbox.gke.upgrade()
    assert sandbox.kube.nodes() == nodes
    status = fleet.client().status()
    assert (status.version, {pool.version for pool in status.sets["a"].pools}) == (new, {old})


@staged
async def test_a_version_is_rolled_around_a_job(stage):
    await stage.up({"a": fixed(2)})
    lease = await stage.client().acquire("a", holder="job")
    with pytest.raises(SpecError, match="upgrade the control plane first"):
        await stage.up({"a": fixed(2, nodePool={"version": "1.99"})})
    new = stage.gke.upgrade()
    await stage.up({"a": fixed(2, nodePool={"version": new})})
    await sleep(1)
    assert (stage.sent("DELETE"), lease.draining) == ([name("a", 1)], True)
    await lease.release()
    await stage.up()
    assert {pool["version"] for pool in stage.world.ours().values()} == {new}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"locationHint": "near"}),
        ({"locationHint": "near"}, {}),
        ({"iciResiliency": True}, {"iciResiliency": False}),
        ({}, {"labels": {"cloud.google.com/gke-nodepool-group-name": "serving"}}),
    ],
)
@staged
async def test_a_label_that_gke_reads_at_create_is_changed_by_a_roll(stage, before, after):
    await stage.up({"a": fixed(1, accelerator="v5p-128", **before)})
    await stage.up({"a": fixed(1, accelerator="v5p-128", **after)})
    await stage.up()
    assert [write.method for write in stage.gke.writes()] == ["POST", "DELETE", "POST"]


@staged
async def test_a_routes_based_cluster_gets_no_limit_of_pods(stage):
    stage.gke.cluster.routes_based = True
    await stage.up({"a": fixed(1)})
    with pytest.raises(SpecError, match="routes-based"):
        await stage.preview({"a": fixed(1, maxPodsPerNode=20)})
    assert stage.pools() == {POOL}


@staged
async def test_an_entry_can_leave_out_the_affinity_that_gke_refuses(stage):
    await stage.up({"a": fixed(1)})
    stage.gke.quirks.refuses_no_reservation = True
    with pytest.raises(NodePoolCreationError, match="anyReservation: true"):
        await stage.up({"a": fixed(2)})
    await stage.up({"a": fixed(2, capacity={"type": "on-demand", "anyReservation": True})})
    affinities = ["reservationAffinity" in pool["config"] for pool in stage.world.ours().values()]
    assert (affinities, stage.sent("DELETE")) == ([True, False], [])


@staged
async def test_a_pool_with_wider_scopes_than_new_ones_get_stays_as_it_is(stage):
    wide, ours = [AUTH + "cloud-platform"], {"tpu-pools/fleet": "test", "tpu-pools/set": "a"}
    stage.gke.add_pool(foreign_pool(POOL, oauthScopes=wide, labels=ours))
    await stage.up({"a": fixed(1)})
    await stage.up({"a": fixed(1, oauthScopes=wide)})
    await stage.up({"a": fixed(2, diskSizeGb=100)})
    status = await stage.client().reconcile()
    assert stage.sent() == [name("a", 1)]
    assert [pool.wanted_back for pool in status.sets["a"].pools] == [None, None]
    assert stage.world.ours()[name("a", 1)]["config"]["oauthScopes"] != wide


@staged
async def test_running_out_of_addresses_is_a_quota(stage):
    stage.gke.fail_next_creates(1, "ip-space")
    warning, _no_autoscaler = await stage.up(
        {"a": fixed(1) | {"scaling": {"policy": "elastic", "min": 0, "max": 1}}}
    )
    assert "quota on" in warning
    assert "out of IP addresses" in warning


@pytest.mark.parametrize(("free", "warned"), [(240, True), (320, False)])
@staged
async def test_a_preview_warns_of_a_reservation_with_less_room_than_its_budget(stage, free, warned):
    stage.world.reserve(1024, 1024 - free)
    budget = {"res": {"name": "res", "zone": ZONE, "chips": 1024}}
    seen = await stage.preview(
        {"a": fixed(40, capacity={"reservation": "res"})}, reservations=budget
    )
    assert ("need 320 chips" in seen.lines[-1] and "240 free" in seen.lines[-1]) == warned
