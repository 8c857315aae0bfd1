"""Lists that are short, empty or stale, and pools that GKE denies."""

from asyncio import sleep

import pytest

from tests.support.specs import demand, fixed, foreign_pool, name, names
from tests.support.stage import staged
from tests.support.world import World, held, returning
from tpu_pools import NodePoolDeletionError
from tpu_pools.gke.api import Gke
from tpu_pools.model.plan import Disposition
from tpu_pools.model.snapshot import FleetTaint, Node, Pool
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.writer import Unanswered, Writer
from tpu_pools.planner.identity import is_for
from tpu_pools.spec.live import read_pool

POOL = name("a", 0)


@staged
async def test_a_leased_pool_that_a_list_leaves_out_is_untouched_while_the_set_grows(stage):
    await stage.up({"a": fixed(1)})
    lease = await stage.client().acquire("a", holder="job")
    stage.world.unlisted = {POOL}
    await stage.up({"a": fixed(2)})
    other = await stage.client().acquire("a", holder="other")
    assert (lease.pools, lease.trouble, other.pools) == ([POOL], {}, [name("a", 1)])
    assert stage.sent() == [POOL, name("a", 1)]


@staged
async def test_no_holder_notices_an_empty_list(stage):
    await stage.up({"a": fixed(3)})
    leases = [await stage.client().acquire("a", holder=holder) for holder in "xy"]
    stage.world.unlisted = stage.pools()
    stage.gke.clear_log()
    stage.autoscale()
    await sleep(100)
    assert ([lease.trouble for lease in leases], stage.gke.writes()) == ([{}, {}], [])


@staged
async def test_nodes_give_away_a_pool_that_has_lost_its_lease_and_its_place_in_the_list(stage):
    await stage.up({"a": fixed(1)})
    stage.world.restore({"leases": {}})
    stage.world.unlisted = {POOL}
    await stage.destroy()
    assert stage.pools() == set()


@staged
async def test_a_pool_in_use_is_not_gone_until_its_nodes_are(stage, monkeypatch):
    async def denied(gke, pool, real=Gke.get_pool):
        return None if pool == POOL else await real(gke, pool)

    await stage.up({"a": demand(1, 2)})
    lease = await stage.client().acquire("a", holder="job")
    stage.world.unlisted = {POOL}
    monkeypatch.setattr(Gke, "get_pool", denied)
    assert "its nodes are there and it is held by job" in "".join(await stage.up())
    assert (lease.trouble, stage.sent()) == ({}, [POOL, name("a", 1)])
    with pytest.raises(NodePoolDeletionError, match="held by job"):
        await stage.destroy()

    stage.gke.remove_pool(POOL)
    await stage.destroy()
    await sleep(1)
    assert lease.trouble == {POOL: "the pool is gone"}


@staged
async def test_a_pool_is_read_by_itself_before_its_delete(stage, monkeypatch):
    await stage.up({"a": fixed(1)})
    stage.gke.break_pool(POOL)
    stage.gke.preempt(POOL)
    stale = stage.gke.pools()
    stage.gke.remove_pool(POOL)
    stage.gke.add_pool(stale[POOL])
    stage.gke.preempt(POOL)

    async def listed(_):
        return dict(stale)

    monkeypatch.setattr(Gke, "list_pools", listed)
    stage.autoscale()
    await sleep(60)
    assert (stage.stored(f"pool-{POOL}")["state"], stage.sent("DELETE")) == ("returning", [])


@staged
async def test_a_stale_list_does_not_pass_an_earlier_pool_off_as_the_new_one(stage, monkeypatch):
    await stage.up({"a": fixed(1)})
    stale, list_pools = stage.gke.pools(), Gke.list_pools
    await stage.up({"a": fixed(0)})

    async def listed(gke):
        fresh = await list_pools(gke)
        return dict(stale) if fresh.get(POOL, {}).get("status") == "PROVISIONING" else fresh

    monkeypatch.setattr(Gke, "list_pools", listed)
    await stage.up({"a": fixed(1)})
    assert stage.gke.pools()[POOL]["status"] == "RUNNING"


@staged
async def test_a_pool_to_adopt_that_a_list_leaves_out_counts_towards_its_set(stage):
    stage.gke.add_pool(foreign_pool("legacy"))
    stage.world.unlisted = {"legacy"}
    await stage.up({"a": fixed(1, adopt=["legacy"])})
    assert (stage.pools(), stage.sent("PUT")) == ({"legacy"}, ["legacy"])
    assert set(stage.sent()) == {"legacy"}


@staged
async def test_creating_64_pools_takes_at_most_one_and_a_half_requests_each(stage):
    stage.gke.timings = type(stage.gke.timings)(create=20)
    await stage.up({"a": fixed(64)})
    assert stage.pools() == names("a", *range(64))
    assert len(stage.gke.requests) <= 1.5 * 64


@pytest.mark.parametrize(
    ("lease", "deleted"),
    [
        ({"incarnation": "this"}, True),
        ({"incarnation": "an-earlier-one"}, False),
        ({"incarnation": "an-earlier-one", "marks": {FleetTaint.RETURNING}}, False),
        ({"incarnation": None}, False),
        ({"incarnation": None, "marks": {FleetTaint.RETURNING}}, True),
    ],
)
def test_a_forced_delete_is_for_one_incarnation_even_if_its_lease_names_none(lease, deleted):
    world = World({"a": fixed(1)}).pool("a", 0, state="deleting", forced=True, **lease)
    world.snapshot.pools[POOL].body["instanceGroupUrls"] = ["zones/z/instanceGroupManagers/this"]
    assert world.running_pod("a", 0).deletes_sent() == ({POOL} if deleted else set())


def test_a_lease_of_another_incarnation_loses_its_orders_and_the_pool_is_held_for_a_while():
    world = World({"a": fixed(1)}).pool("a", 0, incarnation="old", condemned=True, **held())
    world.snapshot.pools[POOL].body["instanceGroupUrls"] = ["new"]
    [step] = world.plan().steps
    lease = step.lease
    assert (lease.has_unknown_holder, lease.orders.condemned, lease.facts.incarnation) == (
        True,
        False,
        "new",
    )


@pytest.mark.parametrize("under_way", ["in the air", "running"])
def test_no_node_is_tainted_while_an_update_may_be_abandoning_its_pool(under_way):
    forced = returning(0) | {"state": "deleting", "forced": True, "marks": (), "incarnation": "g"}
    status = "RECONCILING" if under_way == "running" else "RUNNING"
    world = World({"a": fixed(1)}).pool("a", 0, status, awaited=True, **forced)
    world.snapshot.pools[POOL].body["instanceGroupUrls"] = ["g"]
    if under_way == "in the air":
        world.having(writer=Writer(unanswered=(Unanswered(POOL, False, 10**6, updates=True),)))
    assert world.indices(Disposition.DELETE) == {0}
    assert not any(step.nodes for step in world.plan().steps)


@staged
async def test_a_pool_whose_nodes_have_our_labels_counts_though_a_list_shows_it_without(stage):
    stage.gke.add_pool(foreign_pool("legacy"))
    before = list(stage.gke.pools().values())
    await stage.up({"a": fixed(1, adopt=["legacy"])})
    await stage.up({"a": fixed(1)})
    stage.world.unlease("legacy")
    process = stage.process("script")
    process._as_listed = lambda _: {"nodePools": before}
    await process.provisioner.round()
    assert stage.pools() == {"legacy"}


@pytest.mark.parametrize(("status", "is_its"), [("PROVISIONING", True), ("RUNNING", False)])
def test_the_nodes_of_a_deleted_pool_do_not_cost_its_successor_its_lease(status, is_its):
    left = [Node("old", POOL, taints=frozenset({FleetTaint.RETURNING}))]
    pool = Pool(POOL, status, {}, read_pool({}, "project"))
    assert is_for(PoolLease(pool=POOL, set="a"), pool, left, ()) is is_its
