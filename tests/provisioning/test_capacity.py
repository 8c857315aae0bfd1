"""Creates that fail: repair, stockouts and fall-back."""

import pytest

from tests.support.specs import ZONE, elastic, fixed, name, names
from tests.support.virtual import virtual
from tests.support.waiting import sleep
from tpu_pools.errors import NodePoolCreationError

FALL_BACK = ["spot", "on-demand"]


def spot_creates(fleet):
    writes = fleet.sandbox.gke.writes()
    return [r.pool for r in writes if r.body and r.body["nodePool"]["config"].get("spot")]


def test_one_create_of_four_that_ends_in_error_is_repaired_without_a_conflict(fleet):
    fleet.sandbox.gke.fail_next_creates(1, "internal")
    fleet.up({"a": fixed(4)})
    assert fleet.pools("RUNNING") == names("a", 0, 1, 2, 3)
    assert (len(fleet.sent("POST")), len(fleet.sent("DELETE"))) == (5, 1)
    assert {request.status for request in fleet.sandbox.gke.writes()} == {200}
    fleet.destroy()
    assert fleet.pools() == set()


@virtual
def test_a_stockout_keeps_what_came_names_what_did_not_and_leaves_nothing_to_bill(fleet):
    fleet.sandbox.gke.set_stock(5)
    with pytest.raises(NodePoolCreationError, match="5 of 8") as caught:
        fleet.up({"a": fixed(8)})
    assert len(fleet.pools("RUNNING")) == len(fleet.pools()) == 5
    assert caught.value.causes.keys() == names("a", *range(8)) - fleet.pools()
    assert all("stockout" in cause for cause in caught.value.causes.values())

    fleet.sandbox.gke.set_stock(None)
    fleet.round()
    assert len(fleet.pools()) == 5, "a round keeps to the back-off"
    fleet.up()
    assert fleet.pools("RUNNING") == names("a", *range(8))


@pytest.mark.parametrize("cause", ["quota", "queued"])
@virtual
def test_a_pool_that_got_no_capacity_is_deleted_and_the_next_entry_is_tried(fleet, cause):
    fleet.sandbox.gke.fail_next_creates(1, cause)
    fleet.up({"a": fixed(1, capacity=FALL_BACK)})
    (pool,) = fleet.sandbox.gke.pools().values()
    assert (pool["status"], pool["config"].get("spot", False)) == ("RUNNING", False)


@virtual
def test_a_shortfall_above_the_minimum_is_a_warning(fleet):
    fleet.sandbox.gke.set_stock(2)
    fleet.up({"a": elastic(1, 3)})
    assert len(fleet.pools()) == 2
    warning, _no_autoscaler = fleet.warnings
    assert "2 of 3" in warning
    assert "stockout" in warning


@virtual
def test_a_fall_back_is_remembered_by_other_processes_until_its_back_off_ends(fleet):
    gke = fleet.sandbox.gke
    gke.set_stock(0, capacity="spot")
    fleet.up({"a": fixed(2, capacity=FALL_BACK)}, limits={"retryAfter": "10m"})
    assert len(spot_creates(fleet)) == 2

    gke.clear_log()
    gke.set_stock(None)
    gke.remove_pool(min(fleet.pools()))
    fleet.client().reconcile()
    assert (len(fleet.pools("RUNNING")), spot_creates(fleet)) == (2, [])

    sleep(601)
    gke.remove_pool(min(fleet.pools()))
    fleet.client().reconcile()
    assert (len(fleet.pools("RUNNING")), len(spot_creates(fleet))) == (2, 1)


@virtual
def test_after_a_spot_wipe_out_the_fall_back_is_ready(fleet):
    gke, client = fleet.sandbox.gke, fleet.client()
    fleet.up({"a": fixed(2, capacity=FALL_BACK)})
    for pool in fleet.pools():
        gke.preempt(pool)
    assert client.reconcile().sets["a"].ready == 0
    sleep(300)
    client.reconcile()
    assert fleet.sent("DELETE") == [], "GKE has ten minutes to bring the hosts back"

    sleep(302)
    pools = client.reconcile().sets["a"].pools
    assert [(pool.phase, pool.capacity) for pool in pools] == [("ready", "on-demand")] * 2
    assert len(client.acquire("a", holder="job", slices=2, timeout=0).pools) == 2


@virtual
def test_hosts_that_come_back_in_time_save_their_pool(fleet):
    fleet.up({"a": fixed(1, capacity=FALL_BACK)})
    for _ in range(2):
        fleet.sandbox.gke.preempt(name("a", 0), hosts=1)
        fleet.round()
        sleep(400)
        fleet.round()
        fleet.sandbox.gke.restore(name("a", 0))
        fleet.round()
    assert fleet.sent("DELETE") == []
    assert fleet.marks() == set()


@virtual
def test_one_running_one_stopping_and_one_in_error_end_as_three_running(fleet):
    gke = fleet.sandbox.gke
    fleet.up({"a": fixed(3)})
    gke.pause()
    gke.handle("DELETE", f"/v1/{gke.cluster.path}/nodePools/{name('a', 1)}")
    gke.break_pool(name("a", 2))
    gke.preempt(name("a", 2), hosts=1)
    fleet.round()
    assert fleet.pools("STOPPING") == names("a", 1)
    gke.resume()
    fleet.up()
    assert fleet.pools("RUNNING") == fleet.pools() == names("a", 0, 1, 2)


@virtual
def test_a_full_reservation_that_answers_429_is_not_taken_for_a_rate_limit(fleet):
    fleet.sandbox.gke.add_reservation("r", ZONE, "ct6e-standard-4t", vms=2, used_by_others=2)
    reservations = {"ours": {"name": "r", "chips": 8}}
    fleet.up({"a": fixed(1, capacity=[{"reservation": "ours"}, "spot"])}, reservations=reservations)
    assert [body["config"].get("spot") for body in fleet.sandbox.gke.pools().values()] == [True]
