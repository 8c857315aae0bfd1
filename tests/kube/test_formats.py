"""Sharing a cluster with a later release, and with objects that somebody has damaged."""

import pytest

from tests.support.acting import CONFIG_MAPS, rewrite, stored
from tests.support.fleet import LEASES
from tests.support.specs import fixed, name
from tests.support.virtual import virtual
from tpu_pools.errors import FleetError, LeaseTimeout, NodePoolDeletionError

POOL = name("a", 0)
LEASE, RECORD, WRITER = f"{LEASES}/pool-{POOL}", f"{CONFIG_MAPS}/record", f"{LEASES}/writer"


def test_unknown_fields_survive_every_write(fleet):
    kube = fleet.sandbox.kube
    fleet.up({"a": fixed(1)})
    versions = {}
    for path in (LEASE, WRITER):
        rewrite(fleet.sandbox, path, later={"answer": 42})
        raw = kube.patch(path, {"metadata": {"labels": {"team": "ml"}}})
        versions[path] = raw["metadata"]["resourceVersion"]

    with fleet.client().acquire("a", holder="job"):
        fleet.up({"a": fixed(0)})
    for path, version in versions.items():
        raw = kube.get(path)
        assert raw["metadata"]["resourceVersion"] != version
        assert (stored(raw)["later"], raw["metadata"]["labels"]["team"]) == ({"answer": 42}, "ml")


@pytest.mark.parametrize("path", ["later", "spec.later", "spec.sets.a.scaling.later"])
@virtual
def test_an_unknown_key_in_the_record_stops_rounds_and_no_job(fleet, path):
    fleet.up({"a": fixed(1)})
    record = inner = stored(fleet.sandbox.kube.get(RECORD))
    for key in path.split(".")[:-1]:
        inner = inner[key]
    inner["later"] = True
    rewrite(fleet.sandbox, RECORD, **record)
    for attempt in (fleet.round, fleet.up, fleet.destroy):
        with pytest.raises(FleetError, match=f"has '{path}', a key that.*upgrade tpu-pools"):
            attempt()
    assert fleet.client().acquire("a", holder="job", timeout=0).pools == [POOL]
    assert stored(fleet.sandbox.kube.get(RECORD)) == record


@pytest.mark.parametrize(
    "fields", [{"phase": {"state": "hibernating"}}, {"format": 3}, {"facts": {"hosts": "two"}}]
)
@virtual
def test_a_lease_that_cannot_be_read_counts_as_held_and_is_left_as_it_is(fleet, fields):
    fleet.up({"a": fixed(1)})
    rewrite(fleet.sandbox, LEASE, **fields)
    before = fleet.sandbox.kube.get(LEASE)
    with pytest.raises(LeaseTimeout):
        fleet.client().acquire("a", holder="job", timeout=0)
    with pytest.raises(NodePoolDeletionError, match="cannot read"):
        fleet.destroy()
    assert fleet.sandbox.kube.get(LEASE) == before
    assert fleet.destroy(force=[POOL])
    assert fleet.pools() == set()


@virtual
def test_nothing_acts_on_a_newer_record(fleet):
    fleet.up({"a": fixed(1)})
    rewrite(fleet.sandbox, RECORD, format=3)
    fleet.sandbox.kube.clear_log()
    for attempt in (
        lambda: fleet.up({"a": fixed(0)}),
        lambda: fleet.client().acquire("a", holder="job"),
        fleet.round,
        fleet.destroy,
    ):
        with pytest.raises(FleetError, match=r"format 3.*upgrade tpu-pools"):
            attempt()
    assert fleet.sandbox.kube.writes() == []


@virtual
def test_without_its_record_a_fleet_is_left_alone_until_up_restores_it(fleet):
    fleet.up({"a": fixed(1)})
    fleet.sandbox.kube.delete(RECORD)
    fleet.sandbox.gke.clear_log()
    fleet.round()
    with pytest.raises(FleetError, match="pulumi up"):
        fleet.destroy()
    fleet.up()
    assert fleet.sandbox.gke.writes() == []
    assert fleet.destroy()


def test_a_damaged_request_stops_nobody(fleet):
    fleet.up({"a": fixed(1)})
    labels = {"tpu-pools/kind": "request", "tpu-pools/set": "a"}
    fleet.sandbox.kube.create(LEASES, {"metadata": {"name": "waiter-x", "labels": labels}})
    fleet.client().acquire("a", holder="job", timeout=0).release()
    assert fleet.destroy()
