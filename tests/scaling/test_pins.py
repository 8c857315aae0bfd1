"""Sizing a set from a script."""

import asyncio

import pytest

from tests.support.specs import FLEET, demand, elastic, fixed, name, names
from tests.support.stage import staged
from tests.support.virtual import virtual
from tests.support.waiting import eventually
from tpu_pools import AsyncFleetClient, NodePoolCreationError, NodePoolDeletionError, SpecError

JOB = {"job": {"namespace": "ml", "name": "run"}}


@virtual
def test_without_waiting_the_calls_send_and_return_the_count(fleet, sandbox):
    fleet.up({"a": demand(1, 8)})
    client = fleet.client()
    sandbox.gke.pause()
    assert client.create_pools_to("a", 3, wait=False) == 1
    assert client.create_pools_to("a", 3, wait=False) == 1
    assert sorted(fleet.sent("POST")) == sorted(names("a", 0, 1, 2))
    sandbox.gke.resume()
    eventually(lambda: client.create_pools_to("a", 3, wait=False) == 3)

    sandbox.gke.pause()
    assert client.delete_pools_above("a", 1, wait=False) == 2
    assert fleet.pools("STOPPING") == names("a", 1, 2)
    sandbox.gke.resume()
    eventually(lambda: client.delete_pools_above("a", 1, wait=False) == 0)


def test_the_async_client_sizes_two_sets_at_once(fleet, sandbox):
    fleet.up({"a": demand(0, 4), "b": elastic(0, 2)})

    async def script():
        async with AsyncFleetClient(FLEET, cluster=sandbox.cluster) as client:
            calls = client.create_pools_to("a", 2), client.delete_pools_above("b", 1)
            return await asyncio.gather(*calls)

    assert asyncio.run(script()) == [2, 0]
    assert fleet.pools() == names("a", 0, 1) | names("b", 0)


@pytest.mark.parametrize("call", ["create_pools_to", "delete_pools_above"])
@virtual
def test_a_target_outside_the_bounds_is_refused_with_the_bounds(fleet, sandbox, call):
    fleet.up({"a": demand(1, 4)}, wait=False)
    sandbox.kube.clear_log()
    size = getattr(fleet.client(), call)
    for pools in (0, 5):
        with pytest.raises(SpecError, match=f"pools: {pools} is outside .* set a, 1 to 4"):
            size("a", pools)
    with pytest.raises(SpecError, match="no set 'b'; it has a"):
        size("b", 2)
    assert sandbox.kube.writes() == []


@virtual
def test_a_shortfall_is_an_error_that_names_each_pool_and_keeps_the_rest(fleet, sandbox):
    fleet.up({"a": demand(0, 4)})
    sandbox.gke.set_stock(1)
    with pytest.raises(NodePoolCreationError, match="1 of 3") as raised:
        fleet.client().create_pools_to("a", 3)
    assert len(fleet.pools()) == 1
    assert raised.value.causes.keys() == names("a", 0, 1, 2) - fleet.pools()
    assert all("stockout" in cause for cause in raised.value.causes.values())


@virtual
def test_shrinking_takes_idle_pools_and_names_the_holder_in_the_way(fleet, sandbox):
    fleet.up({"a": elastic(0, 3)})
    sandbox.kube.run_pod("train", pool=name("a", 2))
    with pytest.raises(NodePoolDeletionError, match="still has 1 pool above 0") as raised:
        fleet.client().delete_pools_above("a", 0)
    assert raised.value.causes == {name("a", 2): "held by pod default/train"}
    assert fleet.pools() == names("a", 2)


@virtual
def test_a_job_set_is_sized_by_index(fleet, sandbox):
    fleet.up({"a": demand(0, 8, **JOB)})
    client = fleet.client()
    assert client.create_pools_to("a", 4) == 4
    sandbox.gke.remove_pool(name("a", 1))
    client.create_pools_to("a", 4)
    assert fleet.pools("RUNNING") == names("a", 0, 1, 2, 3)

    sandbox.kube.run_pod("train", pool=name("a", 3))
    with pytest.raises(NodePoolDeletionError, match="default/train"):
        client.delete_pools_above("a", 2)
    assert fleet.pools() == names("a", 0, 1, 3)
    sandbox.kube.finish_pod("train")
    assert client.delete_pools_above("a", 2) == 0
    assert fleet.sent("DELETE") == [name("a", 2), name("a", 3)]


@virtual
def test_a_pin_shows_until_it_is_lifted(fleet):
    fleet.up({"a": elastic(0, 2)})
    client = fleet.client()
    client.delete_pools_above("a", 1)
    assert client.status().sets["a"].pin_ceiling == 1
    assert "pinned at 1 or fewer" in fleet.preview().lines[0]
    client.unpin("a")
    after = client.reconcile().sets["a"]
    assert (after.pin_ceiling, after.running) == (None, 2)


@virtual
def test_a_dead_scripts_floor_lapses_unless_it_asked_for_never(fleet, autoscale):
    fleet.up({"a": demand(0, 4), "b": demand(0, 4)})
    with fleet.client() as script:
        script.create_pools_to("b", 1, ttl=None)
        script.create_pools_to("a", 2, wait=False, ttl="2s")
    autoscale()
    eventually(lambda: fleet.pools() == names("b", 0))


@virtual
def test_a_new_process_grows_only_the_set_that_it_names(fleet, sandbox):
    sandbox.gke.add_reservation("r", "us-east5-b", "ct6e-standard-4t", chips=64)
    fleet.up({"a": fixed(1, capacity="spot"), "b": demand(0, 4, capacity={"reservation": "r"})})
    sandbox.gke.clear_log()
    fleet.client().create_pools_to("b", 1)
    (write,) = sandbox.gke.writes()
    config = write.body["nodePool"]["config"]
    assert (write.pool, config.get("spot")) == (name("b", 0), None)
    assert config["reservationAffinity"]["values"] == ["r"]


def test_a_plain_up_after_a_script_changes_no_pool(project, fleet, sandbox):
    project.declare({"a": demand(0, 4), "b": elastic(0, 2)}).up()
    fleet.client().create_pools_to("a", 2)
    fleet.client().delete_pools_above("b", 1)
    sandbox.gke.clear_log()
    project.up()
    assert sandbox.gke.writes() == []
    assert fleet.pools() == names("a", 0, 1) | names("b", 0)


@staged
async def test_a_pin_that_a_newer_one_overrode_counts_again_once_that_is_over(stage):
    await stage.up({"a": demand(0, 40)})
    client = stage.client()

    async def pinned():
        found = (await client.status()).sets["a"]
        return found.pin_floor, found.pin_ceiling

    await client.delete_pools_above("a", 2, owner="finance")
    await client.create_pools_to("a", 30, wait=False, ttl="1h")
    assert await pinned() == (30, 30)
    await client.delete_pools_above("a", 0, wait=False, owner="incident")
    assert await pinned() == (0, 0)
    await client.unpin("a", owner="incident")
    assert await pinned() == (30, 30)
    await asyncio.sleep(3605)
    assert await pinned() == (None, 2)
