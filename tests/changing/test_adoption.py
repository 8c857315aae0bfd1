"""Taking in pools that another tool made, and letting them go."""

import json

import pytest
from google.cloud import container_v1
from google.oauth2.credentials import Credentials

from tests.support.specs import ZONE, demand, fixed, foreign_pool, name
from tests.support.virtual import virtual
from tests.support.waiting import eventually
from tpu_pools import SpecError

QUICK = {"limits": {"leaseDuration": 2}}
THEIRS = {"key": "theirs", "value": "yes", "effect": "NO_SCHEDULE"}


def create_with_googles_client(sandbox, body):
    client = container_v1.ClusterManagerClient(
        transport="rest",
        credentials=Credentials(sandbox.env["GOOGLE_OAUTH_ACCESS_TOKEN"]),
        client_options={"api_endpoint": sandbox.cluster["gkeApiEndpoint"]},
    )
    with client:
        pool = container_v1.NodePool.from_json(json.dumps(body))
        client.create_node_pool(parent=sandbox.gke.cluster.path, node_pool=pool)


def uids(sandbox):
    return {node["metadata"]["uid"] for node in sandbox.kube.nodes()}


def test_three_pools_are_adopted_as_they_are_and_the_next_preview_is_empty(project, fleet, sandbox):
    pools = ["old-0", "old-1", "old-2"]
    for pool in pools:
        create_with_googles_client(sandbox, foreign_pool(pool, labels={"made-by": "gcloud"}))
    eventually(lambda: len(fleet.pools("RUNNING")) == 3)
    sandbox.kube.run_pod("train", pool="old-1")
    before = uids(sandbox)
    sandbox.gke.clear_log()

    output = project.declare({"a": fixed(3, adopt=pools)}).up()
    assert "adopt old-0, old-1, old-2" in output
    assert (sorted(fleet.sent("PUT")), fleet.pools()) == (pools, set(pools))
    assert uids(sandbox) == before
    ours = {"made-by": "gcloud", "tpu-pools/fleet": "test", "tpu-pools/set": "a"}
    assert [pool["config"]["labels"] for pool in sandbox.gke.pools().values()] == [ours] * 3
    project.preview("--expect-no-changes")


def test_an_adopted_pool_keeps_what_was_its_own_all_the_way_back_out(fleet, sandbox):
    sandbox.gke.add_pool(foreign_pool("old", labels={"made-by": "xpk"}, taints=[THEIRS]))
    config, before = sandbox.gke.pools()["old"]["config"], uids(sandbox)
    keys = {"adopt": ["old"], "diskSizeGb": 200, "leaseOnly": True, "deletionPolicy": "abandon"}
    fleet.up({"a": fixed(1, labels={"team": "ml"}, **keys)})
    assert sandbox.gke.pools()["old"]["config"]["labels"]["team"] == "ml"
    fleet.up({"a": fixed(1, **keys)})
    fleet.destroy()
    assert (sandbox.gke.pools()["old"]["config"], uids(sandbox)) == (config, before)


@virtual
def test_an_adopted_pool_is_leased_like_any_other_after_one_lease_duration(fleet, sandbox):
    sandbox.gke.add_pool(foreign_pool("old"))
    fleet.up({"a": fixed(1, adopt=["old"])}, **QUICK)
    with fleet.client().acquire("a", holder="job", timeout=60) as lease:
        assert lease.pools == ["old"]


@pytest.mark.parametrize(("channel", "wait"), [("REGULAR", True), (None, False)])
@virtual
def test_an_adopted_pool_is_kept_from_gkes_upgrades_like_a_new_one(fleet, sandbox, channel, wait):
    gke = sandbox.gke
    gke.cluster.release_channel = channel
    for pool in ("old", "willing"):
        gke.add_pool(foreign_pool(pool))
    gke.add_pool(foreign_pool("earlier", labels={"tpu-pools/fleet": "test", "tpu-pools/set": "a"}))
    sets = {
        "a": fixed(2, adopt=["old", "earlier"]),
        "b": fixed(1, adopt=["willing"], nodePool={"management": {"autoUpgrade": True}}),
    }
    lines = fleet.preview(sets).lines
    fleet.up(sets, wait=wait)
    eventually(lambda: "labels" in gke.pools()["old"]["config"])
    assert "earlier" not in [write.pool for write in gke.writes()]
    eventually(lambda: len(fleet.pools("RUNNING")) == 3)
    gke.pause()
    gke.upgrade()
    assert fleet.pools("RUNNING") == {"old"}
    assert [line.split()[1] for line in lines if "upgrade" in line] == ["old:"]


@virtual
def test_the_preview_says_if_a_pool_would_be_adopted_only_to_be_deleted(fleet, sandbox):
    sandbox.gke.add_pool(foreign_pool("old"))
    lines = fleet.preview({"a": demand(0, 4, adopt=["old"])}).lines
    (line,) = (line for line in lines if "adopt old" in line)
    assert "delete" in line


@pytest.mark.parametrize(
    ("pool", "why"),
    [
        (
            {"initialNodeCount": 4, "placementPolicy": {"tpuTopology": "4x4"}},
            "it is ct6e-standard-4t 4x4, and the set is ct6e-standard-4t 2x4",
        ),
        ({"placementPolicy": {}, "initialNodeCount": 2}, "needs slicesPerPool"),
        ({"locations": ["us-east5-a"]}, f"us-east5-a.*on-demand/{ZONE}"),
        (foreign_pool("old", spot=True), f"spot.*on-demand/{ZONE}"),
        (foreign_pool("old", labels={"tpu-pools/fleet": "prod"}), "belongs to fleet prod"),
        (
            {"autoscaling": {"enabled": True, "maxNodeCount": 2}, "initialNodeCount": 0},
            "it is empty",
        ),
        ({"initialNodeCount": 0}, "resized to 0 nodes"),
    ],
    ids=["shape", "many slices", "zone", "capacity", "fleet", "autoscaled", "empty"],
)
@virtual
def test_a_pool_that_does_not_fit_is_refused_before_anything_changes(fleet, sandbox, pool, why):
    sandbox.gke.add_pool(foreign_pool("old") | pool)
    with pytest.raises(SpecError, match=rf"sets\.a\.adopt: cannot adopt old: .*{why}"):
        fleet.up({"a": fixed(2, adopt=["old"])})
    assert (sandbox.gke.writes(), sandbox.kube.writes()) == ([], [])


@virtual
def test_adoption_cannot_pass_the_sets_maximum(fleet, sandbox):
    fleet.up({"a": fixed(1)})
    sandbox.gke.add_pool(foreign_pool("old"))
    with pytest.raises(SpecError, match="2 pools, and its maximum is 1"):
        fleet.up({"a": fixed(1, adopt=["old"])})
    assert fleet.sent("PUT") == []


@virtual
def test_a_missing_name_is_a_warning_and_only_up_adopts(fleet, sandbox):
    fleet.up({"a": demand(1, 2, adopt=["late"])})
    assert fleet.warnings == ["sets.a.adopt: there is no pool late; remove it from the list"]
    sandbox.gke.add_pool(foreign_pool("late"))
    sandbox.gke.clear_log()
    fleet.client().reconcile()
    assert (sandbox.gke.writes(), fleet.pools()) == ([], {"late", name("a", 0)})
