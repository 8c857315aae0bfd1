"""Changes that need new nodes."""

import pytest

from tests.support.specs import ZONE, fixed, name, names
from tests.support.virtual import virtual
from tests.support.waiting import eventually, sleep
from tpu_pools import NodePoolCreationError

V6E = "ct6e-standard-4t"
OLD, NEW = "hyperdisk-balanced", "pd-balanced"
RESERVED = {"capacity": {"reservation": "r"}}


def disks(sandbox):
    return {pool: body["config"]["diskType"] for pool, body in sandbox.gke.pools().items()}


def watch_deletes(sandbox):
    """Lists how many pools were running as each delete arrived."""
    running = []

    def count(request):
        if request.method == "DELETE":
            running.append(sum(p["status"] == "RUNNING" for p in sandbox.gke.pools().values()))

    sandbox.gke.clear_log()
    sandbox.gke.before_request = count
    return running


@virtual
def test_a_new_disk_type_rolls_five_of_six_one_at_a_time_in_a_full_reservation(fleet, sandbox):
    sandbox.gke.add_reservation("r", ZONE, V6E, vms=12)
    fleet.up({"a": fixed(6, diskType=OLD, **RESERVED)})
    lease, changed = fleet.client().acquire("a", holder="job"), fixed(6, diskType=NEW, **RESERVED)
    (held,) = lease.pools
    preview = "\n".join(fleet.preview({"a": changed}).lines)
    assert f"roll {name('a', 1)}: diskType {OLD} → {NEW}" in preview
    assert f"keep {held}, held by job, waiting to roll" in preview

    running = watch_deletes(sandbox)
    fleet.up({"a": changed})
    assert running == [6] * 5
    assert [(w.method, w.status) for w in sandbox.gke.writes()] == [
        ("DELETE", 200),
        ("POST", 200),
    ] * 5
    assert disks(sandbox) == dict.fromkeys(names("a", *range(6)), NEW) | {held: OLD}
    assert fleet.warnings[:-1] == [f"{held} is retained, held by job: diskType {OLD} → {NEW}"]
    assert lease.wait_for_trouble(60) == {held: f"diskType {OLD} → {NEW}"}

    lease.release()
    client = fleet.client()
    eventually(lambda: client.reconcile() and list(disks(sandbox).values()) == [NEW] * 6)
    assert fleet.preview().lines == []


@virtual
def test_max_unavailable_bounds_a_roll_and_zero_never_rolls(fleet, sandbox):
    fleet.up({"a": fixed(4)})
    running = watch_deletes(sandbox)
    fleet.up({"a": fixed(4, diskSizeGb=200, maxUnavailable=0)})
    assert running == []
    assert "diskSizeGb 100 → 200 (maxUnavailable is 0)" in fleet.warnings[0]

    fleet.up({"a": fixed(4, diskSizeGb=200, maxUnavailable=2)})
    assert len(running) == 4
    assert min(running) >= 3


@virtual
def test_a_roll_stops_when_a_replacement_fails_and_the_next_up_carries_on(fleet, sandbox):
    fleet.up({"a": fixed(3)})
    sandbox.gke.fail_next_creates(1)
    with pytest.raises(NodePoolCreationError, match="stockout"):
        fleet.up({"a": fixed(3, diskType=NEW)})
    assert list(disks(sandbox).values()) == [OLD, OLD]
    fleet.up()
    assert list(disks(sandbox).values()) == [NEW] * 3


@virtual
def test_a_setting_that_gke_refuses_costs_one_pool_however_often_it_is_tried(fleet, sandbox):
    fleet.up({"a": fixed(3)})
    ubuntu = {"a": fixed(3, nodePool={"config": {"imageType": "UBUNTU_CONTAINERD"}})}
    for _ in range(2):
        with pytest.raises(NodePoolCreationError, match="Ubuntu"):
            fleet.up(ubuntu)
    assert len(fleet.sent("DELETE")) == 1


def test_spot_pools_are_rolled_onto_a_reservation(fleet, sandbox):
    sandbox.gke.add_reservation("r", ZONE, V6E, chips=16)
    fleet.up({"a": fixed(2, capacity="spot")})
    preview = "\n".join(fleet.preview({"a": fixed(2, **RESERVED)}).lines)
    assert f"capacity spot/{ZONE} → reservation/{ZONE}/r" in preview
    running = watch_deletes(sandbox)
    fleet.up({"a": fixed(2, **RESERVED)})
    configs = [pool["config"] for pool in sandbox.gke.pools().values()]
    assert [(c.get("spot"), c["reservationAffinity"]["values"]) for c in configs] == [
        (None, ["r"])
    ] * 2
    assert running == [2, 2]


@virtual
def test_a_larger_shape_rolls_inside_a_reservation_that_it_fills(fleet, sandbox):
    sandbox.gke.add_reservation("r", ZONE, V6E, vms=8)
    fleet.up({"a": fixed(4, **RESERVED)})
    fleet.up({"a": fixed(2, accelerator="v6e-16", **RESERVED)})
    assert list(sandbox.gke.hosts().values()) == [4, 4]
    assert {write.status for write in sandbox.gke.writes()} == {200}


@virtual
def test_a_reservation_is_read_after_the_pools_so_freed_chips_are_not_taken_for_others(fleet):
    gke = fleet.sandbox.gke
    gke.add_reservation("r", ZONE, V6E, vms=4)
    fleet.up({"a": fixed(2, **RESERVED)})

    def remove_as_pools_are_listed(request):
        if request.path.endswith("/nodePools"):
            gke.before_request = None
            sleep(0.3)  # A reservation read at the same time would be answered by now.
            gke.remove_pool(name("a", 1))

    gke.before_request = remove_as_pools_are_listed
    assert [new.name for new in fleet.round().plan.sets["a"].creates] == [name("a", 1)]
