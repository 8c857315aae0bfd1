"""Declarations that other tools got wrong, and published ones, sent to the emulator."""

import re

import pytest

from tests.support.specs import ZONE, fixed, name
from tests.support.virtual import virtual
from tests.support.waiting import sleep
from tpu_pools.errors import NodePoolCreationError

HOST = "ct6e-standard-4t"


def shaped(size=1, **keys):
    """A set whose shape is only what `keys` say."""
    return {key: value for key, value in fixed(size).items() if key != "accelerator"} | keys


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


@virtual
def test_single_host_slices_have_one_node_and_no_placement(fleet):
    shapes = {"a": "v6e-1x1", "b": "v6e-2x2", "c": "v5p-2x2x1", "d": "tpu7x-2x2x1"}
    fleet.up({key: fixed(1, accelerator=shape) for key, shape in shapes.items()})
    assert fleet.sandbox.gke.hosts() == {name(key, 0): 1 for key in shapes}
    assert not any("placementPolicy" in r.body["nodePool"] for r in fleet.sandbox.gke.writes())


@virtual
def test_both_meanings_of_2x4_fit_in_one_fleet(fleet):
    fleet.up(
        {
            "one": shaped(machineType="ct6e-standard-8t", topology="2x4"),
            "two": shaped(machineType=HOST, topology="2x4"),
        }
    )
    assert fleet.sandbox.gke.hosts() == {name("one", 0): 1, name("two", 0): 2}
    assert fleet.preview().in_sync


@virtual
def test_a_workload_policy_of_another_size_is_one_error_with_both_sizes_and_no_retry(fleet):
    fleet.sandbox.gke.add_workload_policy("small", "2x4x4")
    sets = {"a": fixed(1, accelerator="tpu7x-4x4x4", workloadPolicy="small")}
    with pytest.raises(NodePoolCreationError, match=r"'16'.*'8'") as caught:
        fleet.up(sets)
    assert len(caught.value.causes) == 1
    fleet.round()
    assert fleet.sent("POST") == [name("a", 0)]
    assert fleet.pools() == set()


def test_long_set_names_give_valid_distinct_and_stable_pool_names(fleet):
    stem = "a-very-long-name-for-a-set-of-slices"
    fleet.up({stem + "1": fixed(100, accelerator="v6e-1"), stem + "2": fixed(1)})
    assert len(fleet.pools("RUNNING")) == 101
    assert all(re.fullmatch(r"[a-z][-a-z0-9]{0,37}[a-z0-9]", pool) for pool in fleet.pools())
    assert fleet.preview().in_sync


@virtual
def test_an_empty_flex_start_pool_is_healthy(fleet):
    fleet.up({"a": fixed(1, accelerator="v6e-4x4", capacity="flex-start")})
    pool = fleet.sandbox.gke.pools()[name("a", 0)]
    assert pool["config"]["reservationAffinity"] == {"consumeReservationType": "NO_RESERVATION"}
    assert not pool["management"].get("autoRepair")
    assert pool["autoscaling"]["maxNodeCount"] == 4
    assert fleet.sandbox.gke.hosts() == {name("a", 0): 0}

    sleep(3600)
    assert fleet.preview().in_sync
    assert fleet.client().acquire("a", holder="job", timeout=0).pools == [name("a", 0)]


@virtual
def test_reservations_are_sent_as_written_and_looked_up_in_their_own_project(fleet):
    gke = fleet.sandbox.gke
    gke.add_reservation("r", ZONE, HOST, chips=8, project="other")
    gke.add_reservation("r", ZONE, HOST, chips=8, blocks={"b": {"s": 2}})
    refs = {"shared": "projects/other/reservations/r", "block": "r/reservationBlocks/b"}
    fleet.up({key: fixed(1, capacity={"reservation": ref}) for key, ref in refs.items()})
    for key, ref in refs.items():
        assert gke.pools()[name(key, 0)]["config"]["reservationAffinity"]["values"] == [ref]
    assert {request.path for request in gke.requests if "/reservations/" in request.path} == {
        f"/compute/v1/projects/{project}/zones/{ZONE}/reservations/r"
        for project in ("acme-ml", "other")
    }


SCOPES = ["https://www.googleapis.com/auth/devstorage.full_control"]
DRA = {"cloud.google.com/gke-networking-dra-driver": "true"}
ACCOUNT = "nodes@acme-ml.iam.gserviceaccount.com"
RESERVED = {"consumeReservationType": "SPECIFIC_RESERVATION", "values": ["r"]}
NETWORKS = {"additionalNodeNetworkConfigs": [{"network": "net-1", "subnetwork": "sub-1"}]}
STREAMING = {"gcfsConfig": {"enabled": True}, "workloadMetadataConfig": {"mode": "GKE_METADATA"}}
SECURE = {"shieldedInstanceConfig": {"enableSecureBoot": True}}


def test_published_declarations_reach_gke_whole_and_then_show_no_change(fleet):
    gke = fleet.sandbox.gke
    gke.add_reservation("r", ZONE, HOST, chips=48)
    gke.add_workload_policy("named", "2x2x2")
    raw = {"version": gke.cluster.version, "networkConfig": {"acceleratorNetworkProfile": "auto"}}
    gvnic = {"gvnic": {"enabled": True}}
    fleet.up(
        {
            "xpk": shaped(
                accelerator="v6e-4x4",
                capacity={"reservation": "r"},
                oauthScopes=SCOPES,
                maxPodsPerNode=15,
                labels=DRA,
                nodePool=raw | {"config": gvnic},
            ),
            "ironwood": shaped(accelerator="tpu7x-16", capacity="spot", workloadPolicy="named"),
            "toolkit": shaped(
                2,
                machineType=HOST,
                topology="4x4",
                capacity={"reservation": "r"},
                diskType="hyperdisk-balanced",
                diskSizeGb=100,
                autoUpgrade=True,
                serviceAccount=ACCOUNT,
                nodePool={"networkConfig": NETWORKS, "config": SECURE},
            ),
            "samples": shaped(
                machineType="ct6e-standard-8t", capacity="spot", nodePool={"config": STREAMING}
            ),
        }
    )
    disk = {"diskType": "hyperdisk-balanced", "diskSizeGb": 100}
    expected = {
        name("xpk", 0): raw
        | {
            "config": gvnic
            | {"oauthScopes": SCOPES, "labels": DRA, "reservationAffinity": RESERVED},
            "maxPodsConstraint": {"maxPodsPerNode": "15"},
        },
        name("ironwood", 0): {
            "config": {"machineType": "tpu7x-standard-4t", "spot": True},
            "placementPolicy": {"policyName": "named", "tpuTopology": "2x2x2"},
        },
        name("toolkit", 1): {
            "config": SECURE | disk | {"serviceAccount": ACCOUNT, "reservationAffinity": RESERVED},
            "management": {"autoUpgrade": True},
            "networkConfig": NETWORKS,
            "initialNodeCount": 4,
        },
        name("samples", 0): {"config": STREAMING | {"spot": True}, "initialNodeCount": 1},
    }
    pools = gke.pools()
    for pool, fields in expected.items():
        assert contains(pools[pool], fields), pools[pool]
    assert len(fleet.pools("RUNNING")) == 5
    assert fleet.preview().in_sync
