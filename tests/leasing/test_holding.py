"""A lease once won: renewal, re-attaching, resizing and news of trouble."""

import pytest

from tests.support.acting import holders, states
from tests.support.fleet import ASKS
from tests.support.specs import fixed, name, names
from tests.support.stage import staged
from tests.support.virtual import virtual
from tests.support.waiting import eventually
from tpu_pools.errors import LeaseLost, LeaseTimeout

POOL = name("a", 0)


def test_a_lease_is_renewed_in_the_background(fleet):
    fleet.up({"a": fixed(1)})
    fleet.client().acquire("a", holder="job", duration=2)
    renewals = set()

    def renewed_twice():
        renewals.update(ask["spec"]["renewTime"] for ask in fleet.sandbox.kube.list(ASKS))
        return len(renewals) > 2

    eventually(renewed_twice)


def test_a_restarted_scheduler_re_attaches_to_its_pools_and_their_pods(fleet):
    fleet.up({"a": fixed(4), "b": fixed(1)})
    before = fleet.client()
    with before.acquire("a", holder="other"), before.acquire("a", holder="job", slices=2) as lease:
        fleet.sandbox.kube.run_pod(
            "train", affinity=lease.node_affinity, tolerations=lease.tolerations
        )
        lease.detach()
    before.close()

    after = fleet.client()
    assert after.acquire("a", holder="job", slices=2, timeout=0).pools == lease.pools
    assert holders(fleet) == dict.fromkeys(names("a", 1, 2), "job")
    assert after.acquire("b", holder="job").pools == [name("b", 0)]


@pytest.mark.parametrize("sets", [{"a": fixed(1)}, {}], ids=["shrunk", "removed"])
@virtual
def test_a_restarted_scheduler_re_attaches_to_retained_pools(fleet, sets):
    fleet.up({"a": fixed(2)})
    fleet.client().acquire("a", holder="job", slices=2).detach()
    fleet.up(sets)
    lease = fleet.client().acquire("a", holder="job", slices=2, timeout=0)
    assert set(lease.pools) == names("a", 0, 1)
    assert lease.draining


@pytest.mark.parametrize("sets", [{"a": fixed(1)}, {}], ids=["shrunk", "removed"])
@virtual
def test_a_holder_can_give_back_draining_pools_one_by_one(fleet, sets):
    fleet.up({"a": fixed(2)})
    lease = fleet.client().acquire("a", holder="job", slices=2)
    fleet.up(sets)
    eventually(lambda: lease.draining)
    lease.resize(1)
    fleet.up()
    assert fleet.pools() == set(lease.pools) == {POOL}


@virtual
def test_resize_grows_by_all_or_none_and_gives_up_troubled_pools_first(fleet):
    fleet.up({"a": fixed(4)})
    client = fleet.client()
    lease, other = client.acquire("a", holder="job"), client.acquire("a", holder="other")
    with pytest.raises(LeaseTimeout):
        lease.resize(4, timeout=0.1)
    assert holders(fleet) == {POOL: "job", other.pools[0]: "other"}
    lease.resize(3)
    assert set(lease.pools) == names("a", 0, 2, 3)

    fleet.sandbox.gke.preempt(POOL)
    lease.wait_for_trouble(60)
    lease.resize(2)
    assert (set(lease.pools), lease.trouble) == (names("a", 2, 3), {})
    lease.release()
    assert holders(fleet) == {other.pools[0]: "other"}
    with pytest.raises(LeaseLost):
        lease.resize(1)


def test_only_pods_with_a_leases_tolerations_land_on_a_lease_only_set(fleet):
    kube = fleet.sandbox.kube
    fleet.up({"a": fixed(2, leaseOnly=True, taints=["team=ml:NoSchedule"])})
    client = fleet.client()
    client.acquire("a", holder="other")
    lease = client.acquire("a", holder="job")
    team = [{"key": "team", "operator": "Exists"}]
    kube.run_pod("stranger", node_selector=lease.node_selector, tolerations=team, wait=False)
    pod = kube.run_pod("ours", affinity=lease.node_affinity, tolerations=lease.tolerations)
    assert pod["spec"]["nodeName"] in {n["metadata"]["name"] for n in kube.nodes(name("a", 1))}
    stranger = "/api/v1/namespaces/default/pods/stranger"
    eventually(lambda: "untolerated taint" in str(kube.get(stranger)["status"]))


@virtual
def test_a_holder_hears_of_preemption_and_of_its_end(fleet):
    fleet.up({"a": fixed(1, capacity="spot")})
    lease = fleet.client().acquire("a", holder="job")
    assert lease.wait_for_trouble(0.1) == {}
    fleet.sandbox.gke.preempt(POOL, hosts=1)
    assert "1 of" in lease.wait_for_trouble(60)[POOL]
    assert (lease.preempted, lease.lost, lease.draining) == (True, False, False)
    fleet.sandbox.gke.restore(POOL)
    eventually(lambda: not lease.preempted)


@virtual
def test_a_holder_hears_of_a_release_from_outside_and_cannot_undo_the_next_lease(fleet):
    fleet.up({"a": fixed(1)})
    client = fleet.client()
    lease = client.acquire("a", holder="job")
    assert client.release("a", holder="job") == [POOL]
    client.acquire("a", holder="next", timeout=0)
    assert lease.wait_for_trouble(60).keys() == {POOL}
    assert (lease.lost, lease.pools) == (True, [])
    lease.release()
    assert holders(fleet) == {POOL: "next"}


@staged
async def test_a_holder_that_cannot_renew_knows_so_before_anyone_may_take_its_pool(stage):
    await stage.up({"a": fixed(1)})
    lease = await stage.client(process := stage.process("holder")).acquire("a", holder="job")
    process.refusals = {("PUT", "asks"): 503, ("WATCH", "asks"): 503}
    await stage.client().acquire("a", holder="next", timeout=200)
    assert (lease.unconfirmed, lease.lost) == (True, False)
    process.refusals = {}
    assert await lease.wait_for_trouble(60) == {POOL: "it is now held by next"}


@virtual
def test_the_next_job_may_take_a_cooling_pool(fleet):
    fleet.up({"a": fixed(1, ttlAfterFinished="1h")})
    client = fleet.client()
    with pytest.raises(ZeroDivisionError), client.acquire("a", holder="crashing"):
        raise ZeroDivisionError
    assert states(fleet) == {POOL: "cooling"}
    assert client.acquire("a", holder="next", timeout=0).pools == [POOL]
