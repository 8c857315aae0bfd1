"""Every path that removes a pool asks its lease first."""

import pytest

from tests.support.acting import credentials_with, declare, holders, states
from tests.support.fleet import LEASES
from tests.support.specs import fixed, name, names
from tests.support.virtual import virtual
from tests.support.waiting import eventually, sleep
from tpu_pools.errors import (
    FleetError,
    LeaseTimeout,
    NodePoolCreationError,
    NodePoolDeletionError,
    PermissionDenied,
    SpecError,
    Unavailable,
)

POOL = name("a", 0)


def test_held_pools_outlive_a_shrink_a_rename_a_removal_and_a_destroy(fleet):
    fleet.up({"a": fixed(3)})
    client = fleet.client()
    for index in range(3):
        client.acquire("a", holder=f"run-{index}")
    held = holders(fleet)

    for sets, retained in [({"a": fixed(2)}, [2]), ({"b": fixed(3)}, range(3)), ({}, range(3))]:
        fleet.up(sets)
        assert [warning.partition(":")[0] for warning in fleet.warnings[:-1]] == [
            f"{name('a', index)} is retained, held by run-{index}" for index in retained
        ]
    with pytest.raises(NodePoolDeletionError) as caught:
        fleet.destroy()
    assert caught.value.causes == {pool: f"held by {holder}" for pool, holder in held.items()}
    assert fleet.pools() == held.keys() == names("a", 0, 1, 2)
    assert holders(fleet) == held


@virtual
def test_a_lease_taken_between_preview_and_update_keeps_its_pool(fleet):
    fleet.up({"a": fixed(1)})
    assert f"  delete {POOL}" in fleet.preview({"a": fixed(0)}).lines
    fleet.client().acquire("a", holder="job")
    fleet.up({"a": fixed(0)})
    assert fleet.pools() == {POOL}


@virtual
def test_a_pool_that_is_being_returned_cannot_be_leased(fleet):
    fleet.up({"a": fixed(2)})
    declare(fleet, {"a": fixed(1)})
    fleet.round()
    client = fleet.client()
    assert client.acquire("a", holder="first").pools == [POOL]
    with pytest.raises(LeaseTimeout):
        client.acquire("a", holder="second", timeout=0)


@virtual
def test_a_held_pool_in_error_is_repaired_only_after_its_release(fleet):
    fleet.up({"a": fixed(1)})
    lease = fleet.client().acquire("a", holder="run-42")
    fleet.sandbox.gke.break_pool(POOL)
    fleet.sandbox.gke.preempt(POOL, hosts=1)
    with pytest.raises(NodePoolCreationError, match="held by run-42"):
        fleet.up()
    assert fleet.sent("DELETE") == []
    eventually(lambda: lease.draining)
    lease.release()
    fleet.up()
    assert (fleet.sent("DELETE"), fleet.pools("RUNNING")) == ([POOL], {POOL})


@virtual
def test_a_retained_pool_drains_and_stops_draining_when_it_is_wanted_again(fleet):
    fleet.up({"a": fixed(2)})
    client = fleet.client()
    client.acquire("a", holder="first")
    lease = client.acquire("a", holder="second", ttl="10m")
    fleet.up({"a": fixed(1)})
    assert lease.wait_for_trouble(60).keys() == {name("a", 1)}
    assert (lease.draining, lease.lost) == (True, False)
    for node in fleet.sandbox.kube.nodes(name("a", 1)):
        assert "PreferNoSchedule" in {taint["effect"] for taint in node["spec"]["taints"]}

    lease.release()
    fleet.up()
    assert states(fleet)[name("a", 1)] == "cooling"
    with pytest.raises(LeaseTimeout):
        client.acquire("a", holder="third", timeout=0)
    fleet.up({"a": fixed(2)})
    assert fleet.marks() == set()
    assert client.acquire("a", holder="third", timeout=0).pools == [name("a", 1)]


@virtual
def test_destroy_waits_for_the_ttl_of_a_job_that_vanished(fleet):
    fleet.up({"a": fixed(1, ttlAfterFinished="10m")})
    fleet.client().acquire("a", holder="job", duration=2).detach()
    sleep(4)
    with pytest.raises(NodePoolDeletionError, match="cooling for"):
        fleet.destroy()
    sleep(600)
    assert fleet.destroy()


@virtual
def test_force_evicts_only_from_what_it_names_and_only_for_one_run(fleet):
    fleet.up({"a": fixed(2), "b": fixed(1), "c": fixed(1)})
    client = fleet.client()
    evicted = client.acquire("a", holder="job")
    fleet.sandbox.kube.run_pod("train", name("a", 1))
    client.acquire("b", holder="job")
    client.acquire("c", holder="job")

    fleet.up({"a": fixed(0), "b": fixed(0), "c": fixed(1)}, force=["a", "c"])
    assert fleet.pools() == names("b", 0) | names("c", 0)
    eventually(lambda: evicted.lost)


@virtual
def test_force_says_whom_it_evicted_even_if_gke_refuses_the_first_delete(fleet, caplog):
    gke = fleet.sandbox.gke
    fleet.up({"a": fixed(1)})
    fleet.client().acquire("a", holder="run-42")
    gke.busy()
    gke.before_request = lambda _: any(r.status == 400 for r in gke.writes()) and gke.idle()
    with caplog.at_level("INFO", "tpu_pools"):
        fleet.destroy(force=["a"])
    assert "evicting run-42" in caplog.text


@virtual
def test_only_pulumi_honours_the_force_variable(fleet, monkeypatch):
    fleet.up({"a": fixed(1)})
    fleet.client().acquire("a", holder="job")
    declare(fleet, {"a": fixed(0)})
    monkeypatch.setenv("TPU_POOLS_FORCE", "a")
    fleet.client().reconcile()
    assert fleet.pools() == {POOL}


@virtual
def test_abandon_keeps_the_pools_and_their_jobs_and_drops_our_labels(fleet):
    fleet.up({"a": fixed(2, deletionPolicy="abandon", labels={"team": "ml"})})
    fleet.sandbox.kube.run_pod("train", POOL)
    assert fleet.destroy()
    labels = [pool["config"]["labels"] for pool in fleet.sandbox.gke.pools().values()]
    assert labels == [{"team": "ml"}] * 2
    assert (fleet.leases(), fleet.marks()) == ({}, set())
    assert len(fleet.sandbox.kube.list("/api/v1/pods")) == 1


@virtual
def test_prevent_refuses_removal_and_destroy_before_any_write_but_allows_a_shrink(fleet):
    fleet.up({"a": fixed(2, deletionPolicy="prevent"), "b": fixed(1)})
    fleet.sandbox.kube.clear_log()
    for attempt in (lambda: fleet.up({}, force=["a"]), fleet.destroy):
        with pytest.raises(FleetError, match="deletionPolicy is prevent for a"):
            attempt()
    assert fleet.sandbox.kube.writes() == []
    fleet.up({"a": fixed(1, deletionPolicy="prevent")})
    assert fleet.pools() == {POOL}


def test_no_new_work_lands_on_a_drained_pool_until_that_is_undone(fleet):
    kube, client = fleet.sandbox.kube, fleet.client()
    fleet.up({"a": fixed(1)})
    client.drain(POOL)
    with pytest.raises(LeaseTimeout):
        client.acquire("a", holder="job", timeout=0)
    kube.run_pod("new", POOL, wait=False)

    def status():
        return kube.get("/api/v1/namespaces/default/pods/new")["status"]

    eventually(lambda: "untolerated taint" in str(status()))
    fleet.up()
    assert status()["phase"] == "Pending"
    client.drain(POOL, undo=True)
    eventually(lambda: status()["phase"] == "Running")
    assert fleet.sent("DELETE") == []


@virtual
def test_replace_waits_for_the_holder_unless_it_is_forced(fleet):
    fleet.up({"a": fixed(2)})
    client = fleet.client(forcing=[name("a", 1)])
    polite, evicted = client.acquire("a", holder="polite"), client.acquire("a", holder="evicted")
    client.replace(POOL)
    eventually(lambda: polite.draining)
    assert fleet.sent("DELETE") == []
    polite.release()
    client.reconcile()
    assert fleet.sent("DELETE") == [POOL]

    assert client.replace(name("a", 1), force=True).sets["a"].ready == 2
    assert fleet.sent("DELETE") == [POOL, name("a", 1)]
    eventually(lambda: evicted.lost)
    assert states(fleet) == dict.fromkeys(names("a", 0, 1), "free")
    with pytest.raises(SpecError, match="no pool 'default-pool'"):
        client.replace("default-pool", force=True)


@virtual
def test_a_pool_found_without_a_lease_is_held_for_one_lease_duration(fleet):
    limits = {"leaseDuration": "10m"}
    fleet.up({"a": fixed(1)})
    fleet.sandbox.kube.delete(f"{LEASES}/pool-{POOL}")
    fleet.up({"a": fixed(0)}, limits=limits, wait=False)
    assert states(fleet) == {POOL: "held"}
    sleep(602)
    fleet.up({"a": fixed(0)}, limits=limits)
    assert (fleet.pools(), fleet.leases()) == (set(), {})


@virtual
def test_a_pool_deleted_by_hand_loses_its_lease_and_its_successor_is_free(fleet):
    fleet.up({"a": fixed(1)})
    lease = fleet.client().acquire("a", holder="job")
    fleet.sandbox.gke.remove_pool(POOL)
    fleet.up()
    eventually(lambda: lease.lost)
    assert states(fleet) == {POOL: "free"}


def test_with_the_api_server_down_nothing_is_deleted_and_a_preview_says_so(fleet):
    fleet.up({"a": fixed(1)})
    declare(fleet, {"a": fixed(0)}, timeout=0.1)
    fleet.round()
    with fleet.sandbox.kube.down():
        for attempt in (fleet.up, fleet.destroy):
            with pytest.raises(Unavailable, match="cannot reach Kubernetes"):
                attempt()
        assert fleet.preview().lines[0].startswith("Holders are unknown")
    assert fleet.sent("DELETE") == []


@pytest.mark.parametrize(("resource", "verbs"), [("pods", "get"), ("nodes", "list")])
def test_with_a_right_missing_nothing_is_deleted_and_the_message_names_it(fleet, resource, verbs):
    fleet.up({"a": fixed(1)})
    rules = dict.fromkeys(["leases", "configmaps", "nodes", "pods"], "*") | {resource: verbs}
    with pytest.raises(PermissionDenied, match=f'403.*cannot .* resource "{resource}"'):
        fleet.up({"a": fixed(0)}, credentials=credentials_with(fleet.sandbox, rules))
    assert fleet.sent("DELETE") == []
    fleet.up({"a": fixed(1)})
    assert states(fleet) == {POOL: "free"}
