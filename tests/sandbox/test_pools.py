"""Pools and operations in the model, in virtual time."""

import pytest

from tests.sandbox.cloud import CLUSTER, OPERATIONS, POOLS, Cloud, pool, refusal, reserved
from tpu_sandbox import SandboxError

TPU_TAINT = {"key": "google.com/tpu", "value": "present", "effect": "NO_SCHEDULE"}
FLEX = {
    "initialNodeCount": 0,
    "management": {"autoUpgrade": True},
    "autoscaling": {"enabled": True, "maxNodeCount": 2},
}


def test_a_pool_goes_through_gkes_statuses_as_the_clock_moves(cloud):
    created = cloud.create("a")
    cloud.time = 299
    assert (cloud.statuses(), cloud.hosts()) == ({"a": "PROVISIONING"}, {"a": 0})
    assert "400 FAILED_PRECONDITION Cluster is running incompatible" in refusal(cloud.delete("a"))
    assert "409 ALREADY_EXISTS" in refusal(cloud.create("a"))

    operation = cloud.outcome(created)
    assert (cloud.statuses(), cloud.hosts()) == ({"a": "RUNNING"}, {"a": 2})
    assert (operation["status"], operation.get("error")) == ("DONE", None)
    assert operation["startTime"] == "2027-01-15T08:00:00.000000Z"
    assert operation["endTime"] == "2027-01-15T08:05:00.000000Z"
    assert operation["targetLink"].endswith("/clusters/training/nodePools/a")
    assert created.body["status"] == "RUNNING", "an earlier reply must not change"

    deleted = cloud.delete("a")
    assert cloud.statuses() == {"a": "STOPPING"}
    assert cloud.outcome(deleted)["status"] == "DONE"
    assert refusal(cloud.delete("a")) == '404 NOT_FOUND Not found: node pool "a" not found.'


def test_the_server_adds_its_own_fields_and_omits_zero_values(cloud):
    cloud.create("a", {"spot": False}, management={"autoRepair": True, "autoUpgrade": False})
    found = cloud.pools()["a"]
    assert found["management"] == {"autoRepair": True}
    assert found["maxPodsConstraint"] == {"maxPodsPerNode": "110"}
    assert found["podIpv4CidrSize"] == 24
    assert "spot" not in found["config"]
    assert found["config"]["taints"] == [TPU_TAINT]
    assert found["config"]["resourceLabels"]["goog-gke-tpu-node-pool-type"] == "multi-host"


def test_a_reserved_pool_gets_a_fourth_resource_label(cloud):
    cloud.add_pool(pool("a"))
    cloud.add_pool(pool("b", reserved("r")))
    plain, fourth = (found["config"]["resourceLabels"] for found in cloud.pools().values())
    assert fourth.keys() - plain.keys() == {"goog-gke-node-pool-protection-tier"}


def test_a_node_offers_its_machines_cpu_and_memory_less_gkes_share(cloud):
    cloud.add_pool(pool("a"))
    cloud.add_pool(
        {"name": "cpu", "initialNodeCount": 1, "config": {"machineType": "n2-highmem-4"}}
    )
    sizes = [
        (status[part]["cpu"], status[part]["memory"])
        for status in (cloud.nodes(name)[0]["status"] for name in ("a", "cpu"))
        for part in ("capacity", "allocatable")
    ]
    assert sizes == [("208", "448Gi"), ("207410m", "442555Mi"), ("4", "32Gi"), ("3920m", "29023Mi")]


def test_a_routes_based_cluster_refuses_a_limit_of_pods(cloud):
    assert cloud.read(CLUSTER)["ipAllocationPolicy"] == {"useIpAliases": True}
    cloud.cluster.routes_based = True
    assert cloud.read(CLUSTER)["ipAllocationPolicy"] == {"useRoutes": True}
    assert "VPC-native" in refusal(cloud.create("a", maxPodsConstraint={"maxPodsPerNode": 15}))
    cloud.create("a")
    assert "maxPodsConstraint" not in cloud.pools()["a"]


def test_a_create_can_run_out_of_addresses_which_no_stock_mends(cloud):
    cloud.fail_next_creates(1, "ip-space")
    assert "[IP_SPACE_EXHAUSTED]" in cloud.outcome(cloud.create("a"))["error"]["message"]
    cloud.set_stock(None)
    cloud.time += 300
    assert (cloud.statuses(), cloud.hosts()) == ({"a": "ERROR"}, {"a": 0})


def test_enums_are_read_either_way_and_written_as_asked(cloud):
    cloud.create("a", placementPolicy={"type": 1, "tpuTopology": "2x2x2"})
    assert cloud.read(f"{POOLS}/a")["placementPolicy"]["type"] == "COMPACT"
    numbered = cloud.read(f"{POOLS}/a?%24alt=json%3Benum-encoding%3Dint")
    assert (numbered["status"], numbered["config"]["taints"][0]["effect"]) == (1, 1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "a" * 41}, "less than 40 characters"),
        ({"name": "Upper"}, "lowercase"),
        ({"colour": "red"}, 'Unknown name "colour"'),
        ({"config": {"spott": True}}, 'Unknown name "spott"'),
        ({"initialNodeCount": "many"}, "Invalid JSON payload"),
        ({"initialNodeCount": 3}, "Node count 3"),
        ({"locations": ["europe-west4-b"]}, "not a zone of the region"),
        ({"locations": ["us-east5-a", "us-east5-b"]}, "exactly one zone"),
        ({"placementPolicy": {"tpuTopology": "2x2x1"}}, "single-host TPU slice pool"),
        ({"placementPolicy": {"tpuTopology": "8x4x4"}}, "not supported"),
        ({"placementPolicy": {"tpuTopology": "4x4"}}, "not supported"),
        (
            {"placementPolicy": {"policyName": "absent", "tpuTopology": "2x2x2"}},
            '"absent" not found',
        ),
        ({"placementPolicy": {"type": "COMPACT"}}, "takes no placement policy"),
        ({"autoscaling": {"enabled": True, "totalMaxNodeCount": 2}}, "Maximum node count 0"),
        ({"autoscaling": {"maxNodeCount": 2, "totalMaxNodeCount": 2}}, "mutually exclusive"),
        ({"config": {"machineType": "ct5p-hightpu-8t"}}, "not a TPU machine type"),
        ({"config": {"imageType": "UBUNTU_CONTAINERD"}}, "Ubuntu"),
        ({"config": {"labels": {"cloud.google.com/gke-spot": "true"}}}, "managed by GKE"),
        ({"config": {"labels": {"a": "b" * 64}}}, "Kubernetes syntax"),
        ({"config": {"labels": {f"k{i}": "v" * 60 for i in range(17)}}}, "limit is 1024"),
        ({"config": {"taints": [{"key": "a"}]}}, "needs an effect"),
        ({"config": {"resourceLabels": {"Team": "x"}}}, "Invalid resource label"),
        ({"config": {"spot": True, **reserved("r")}}, "Reservations cannot"),
        ({"config": reserved("zones/a/r")}, "exactly one reservation"),
        ({"config": {"spot": True, "flexStart": True}, **FLEX}, "Spot VMs cannot"),
        ({"config": {"flexStart": True}}, "auto-repair"),
        ({"config": {"flexStart": True}, **FLEX, "initialNodeCount": 2}, "count of 0"),
    ],
)
def test_a_bad_create_is_refused_and_leaves_nothing(cloud, fields, message):
    answer = refusal(cloud.create(**fields))
    assert answer.startswith("400 INVALID_ARGUMENT")
    assert message in answer
    assert cloud.read(OPERATIONS) == {}


def test_a_release_channel_demands_auto_upgrade(cloud):
    assert cloud.create("a", management={"autoRepair": True}).status == 200
    cloud.cluster.release_channel = "REGULAR"
    assert cloud.read(CLUSTER)["releaseChannel"] == {"channel": "REGULAR"}
    assert "release_channel REGULAR" in refusal(cloud.create("b", management={"autoRepair": True}))


def test_the_cluster_names_a_dns_endpoint_that_is_closed_to_users(cloud):
    config = cloud.read(CLUSTER)["controlPlaneEndpointsConfig"]
    assert list(config["dnsEndpointConfig"]) == ["endpoint"]


def test_nodes_say_whether_they_have_workload_identity(cloud):
    cloud.create("with")
    cloud.outcome(cloud.create("without", {"workloadMetadataConfig": {"mode": "GCE_METADATA"}}))
    labels = [cloud.nodes(name)[0]["metadata"]["labels"] for name in ("with", "without")]
    assert [each.get("iam.gke.io/gke-metadata-server-enabled") for each in labels] == ["true", None]


def test_a_flex_start_pool_runs_with_no_nodes(cloud):
    cloud.outcome(cloud.create("a", {"flexStart": True}, **FLEX))
    assert (cloud.statuses(), cloud.nodes("a")) == ({"a": "RUNNING"}, [])
    cloud.restore("a")
    assert cloud.hosts() == {"a": 2}


def test_tpu7x_takes_its_topology_from_a_workload_policy(cloud):
    tpu7x, by_policy = {"machineType": "tpu7x-standard-4t"}, {"policyName": "small"}
    cloud.add_workload_policy("small", "2x2x2")
    compact = cloud.outcome(cloud.create("compact", tpu7x))
    too_big = cloud.outcome(
        cloud.create("big", tpu7x, placementPolicy=by_policy, initialNodeCount=4)
    )
    cloud.outcome(cloud.create("good", tpu7x, placementPolicy=by_policy))

    assert "Use workload policy instead" in compact["error"]["message"]
    assert too_big["error"]["code"] == 3
    assert cloud.statuses() == {"compact": "ERROR", "big": "ERROR", "good": "RUNNING"}
    assert cloud.pools()["good"]["placementPolicy"] == by_policy | {"tpuTopology": "2x2x2"}


def test_an_update_replaces_whole_sets_and_honours_the_etag(cloud):
    cloud.add_pool(pool("a", {"labels": {"old": "1"}}))
    etag = cloud.pools()["a"]["etag"]
    update = {"labels": {}, "taints": {}, "etag": etag}
    reply = cloud.handle("PUT", f"{POOLS}/a", update)
    assert cloud.statuses() == {"a": "RECONCILING"}
    cloud.outcome(reply)

    config = cloud.pools()["a"]["config"]
    assert ("labels" in config, config["taints"]) == (False, [TPU_TAINT])
    assert "409 ABORTED" in refusal(cloud.handle("PUT", f"{POOLS}/a", update))
    assert "does not emulate" in refusal(cloud.handle("PUT", f"{POOLS}/a", {"diskSizeGb": 50}))


def test_changing_resource_labels_recreates_the_nodes(cloud):
    cloud.add_pool(pool("a"))
    before = {node["metadata"]["name"] for node in cloud.nodes("a")}
    cloud.outcome(cloud.handle("PUT", f"{POOLS}/a", {"resourceLabels": {"labels": {"t": "x"}}}))
    after = {node["metadata"]["name"] for node in cloud.nodes("a")}
    assert (len(after), before & after) == (2, set())


def test_a_cluster_operation_blocks_all_but_set_management(cloud):
    cloud.add_pool(pool("a"))
    cloud.busy(1000)
    assert "incompatible operation" in refusal(cloud.create("b"))
    change = {"management": {"autoRepair": True}}
    cloud.outcome(cloud.handle("POST", f"{POOLS}/a:setManagement", change))
    assert cloud.pools()["a"]["management"] == {"autoRepair": True}
    cloud.time = 1000
    assert cloud.create("b").status == 200
    cloud.busy(None)
    cloud.time = 10**6
    assert cloud.create("c").status == 400
    cloud.idle()
    assert cloud.create("c").status == 200


def test_the_101st_operation_is_refused(cloud):
    assert {cloud.create(f"p{i}").status for i in range(100)} == {200}
    assert "429 RESOURCE_EXHAUSTED Too many operations" in refusal(cloud.create("more"))
    cloud.time = 300
    assert (cloud.create("more").status, cloud.peak_operations) == (200, 100)


def test_the_601st_write_in_a_minute_is_refused(cloud):
    assert {cloud.delete("absent").status for _ in range(600)} == {404}
    cloud.time = 59
    assert "Write requests per minute" in refusal(cloud.create("a"))
    cloud.time = 60
    assert cloud.create("a").status == 200


def test_nothing_ends_while_paused(cloud):
    cloud.pause()
    assert cloud.outcome(cloud.create("a"))["status"] == "RUNNING"
    cloud.resume()
    assert cloud.statuses() == {"a": "RUNNING"}


def test_throttling_precedes_the_work_and_a_lost_reply_follows_it(cloud):
    cloud.throttle(1)
    assert {cloud.create(f"p{i}").status for i in range(20)} == {429, 503}
    assert cloud.pools() == {}
    cloud.throttle(0)
    cloud.lose_replies(1)
    assert {cloud.create(f"p{i}").status for i in range(20)} == {0, 503}
    assert len(cloud.read(POOLS)["nodePools"]) == 21
    assert [write.pool for write in cloud.writes()[-2:]] == ["p18", "p19"]


def test_a_seed_fixes_the_history():
    def history(seed):
        cloud = Cloud(seed)
        cloud.throttle(0.5)
        return [cloud.create(f"p{i}") for i in range(20)]

    assert history(1) == history(1) != history(2)


def test_a_removed_pool_ends_its_operation_and_frees_its_name(cloud):
    first = cloud.create("a")
    cloud.time = 200
    cloud.remove_pool("a")
    cloud.create("a")
    cloud.time = 300
    assert cloud.statuses() == {"a": "PROVISIONING"}
    assert cloud.outcome(first)["status"] == "DONE"


def test_a_missing_cluster_reads_differently_from_a_missing_pool(cloud):
    cloud.remove_cluster()
    assert refusal(cloud.delete("a")).endswith("projects/acme-ml/zones/us-east5/clusters/training.")


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda cloud: cloud.preempt("absent"), "there are: default-pool"),
        (lambda cloud: cloud.preempt("default-pool", -1), "0 or more"),
        (lambda cloud: cloud.throttle(20), "from 0 to 1"),
        (lambda cloud: cloud.fail_next_creates(1, "flood"), "'stockout'"),
        (lambda cloud: cloud.add_pool({"nmae": "a"}), 'Unknown name "nmae"'),
        (lambda cloud: cloud.add_reservation("r", "z", "ct5p-hightpu-4t"), "either chips or vms"),
    ],
)
def test_a_misused_switch_says_what_it_takes(cloud, misuse, message):
    with pytest.raises(SandboxError, match=message):
        misuse(cloud)
