"""Shared pools with the real engine, API server and scheduler, and pools as people have them."""

import signal
import threading

import pytest
import yaml

from tests.foundation import mocks
from tests.soak.killing import kill
from tests.support import specs
from tests.support.acting import DEADLINE
from tests.support.autoscaling import Autoscaling
from tests.support.command import cluster_name, endpoints, naming, run, started
from tests.support.shared_pools import calls, sharing
from tests.support.specs import ZONE, autoscaled_pool, demand, fixed, name
from tests.support.waiting import eventually
from tests.support.workloads import PODS, shape
from tpu_pools import SpecError
from tpu_pools.cli.fleet_options import load_stack
from tpu_pools.resources.foundation import identities


def nodes(sandbox):
    return {it["metadata"]["name"] for it in sandbox.kube.nodes()}


def running(sandbox):
    pods = sandbox.kube.list(PODS, fieldSelector="status.phase=Running")
    return {it["metadata"]["uid"]: it["spec"]["nodeName"] for it in pods}


def test_128_slices_come_up_in_two_pools_and_shrink_around_their_pods(project, sandbox):
    def of(size):
        return {"a": fixed(size, accelerator="v6e-1", slicesPerPool=64)}

    project.declare(of(128)).up()
    pools = [name("a", 0), name("a", 1)]
    assert sandbox.gke.hosts() == dict.fromkeys(pools, 64)
    assert sorted(calls(sandbox)) == ["POST", "POST", "createInstances", "createInstances"]
    outputs = project.outputs()["a"]
    assert (outputs["pools"], outputs["running"], outputs["chips"]) == (pools, 128, 128)

    for index in range(40):
        sandbox.kube.run_pod(f"serve-{index}", node_selector=outputs["nodeSelector"], wait=False)
    before = eventually(lambda: len(found := running(sandbox)) == 40 and found)
    project.declare(of(40)).up()
    assert (running(sandbox), nodes(sandbox)) == (before, set(before.values()))


@pytest.mark.parametrize("call", ["createInstances", "deleteInstances"])
def test_sigkill_during_a_call_leaks_no_node_and_no_pool(sandbox, fleet, tmp_path, call):
    is_sent, is_killed = threading.Event(), threading.Event()

    def hold_up(request):
        if request.path.endswith(call) and not is_sent.is_set():
            is_sent.set()
            is_killed.wait(DEADLINE)

    fleet.up({"a": sharing(demand(0, 6), 4)}, limits={"requestTimeout": 1})
    sandbox.gke.before_request = hold_up
    with started("autoscale", *naming(sandbox), log=tmp_path / "log", start_new_session=True) as it:
        for index in range(6):
            sandbox.kube.run_pod(f"job-{index}", node_selector=shape("2x2"), wait=False)
        eventually(lambda: is_sent.is_set() or len(running(sandbox)) == 6)
        for index in range(6):
            sandbox.kube.delete_pod(f"job-{index}")
        assert is_sent.wait(DEADLINE)
        kill(it)
    is_killed.set()
    assert it.returncode == -signal.SIGKILL
    with Autoscaling(sandbox):
        eventually(lambda: not (sandbox.gke.pools() or nodes(sandbox) or fleet.leases()))


def initialised(sandbox, directory):
    result = run(
        "init",
        directory,
        "--from-cluster",
        cluster_name(sandbox),
        *endpoints(sandbox),
        "--stack",
        "test",
    )
    assert result.status == 0, result.err
    config = yaml.safe_load((directory / "stacks/Pulumi.test.yaml").read_text())["config"]
    assert load_stack("test", directory)
    return result.out, config["tpu-pools:sets"], config.get("tpu-pools:reservations", {})


def test_autoscaled_pools_on_one_reservation_become_sets_that_share_its_chips(
    sandbox, fleet, tmp_path
):
    gke = sandbox.gke
    gke.add_reservation("ci", ZONE, "tpu7x-standard-4t", chips=8)
    gke.add_workload_policy("pair", "2x2x2")
    key = "compute.googleapis.com/reservation-name"
    affinity = {"consumeReservationType": "SPECIFIC_RESERVATION", "key": key, "values": ["ci"]}

    def pool(called, chips, size, most, **fields):
        config = {"machineType": f"tpu7x-standard-{chips}t", "reservationAffinity": affinity}
        scaled = {"enabled": True, "maxNodeCount": most}
        gke.add_pool(autoscaled_pool(called, size, config=config, autoscaling=scaled, **fields))

    pool("one", 1, 4, 128)
    pool("four", 4, 1, 32)
    pool("multi", 4, 0, 2, placementPolicy={"policyName": "pair"})
    pod = sandbox.kube.run_pod("test", pool="one")
    said, sets, reservations = initialised(sandbox, tmp_path)
    assert "left out multi: it is empty, and no longer needed" in said
    assert reservations == {"ci": {"name": "ci", "zone": ZONE}}
    assert {
        it: (keys.get("adopt"), keys.get("slicesPerPool"), keys["scaling"]["max"])
        for it, keys in sets.items()
    } == {
        "tpu7x-2-reserved": (["one"], 128, 128),
        "tpu7x-8-reserved": (["four"], 32, 32),
        "tpu7x-16-reserved": (None, None, 1),
    }

    sets = {it: keys | {"ttlAfterFinished": 0} for it, keys in sets.items()}
    fleet.up(sets, reservations=reservations, limits={"leaseDuration": 3})
    assert running(sandbox) == {pod["metadata"]["uid"]: pod["spec"]["nodeName"]}
    assert not any(it.get("autoscaling") for it in map(gke.pools().get, ("one", "four")))
    sandbox.kube.finish_pod("test")
    with (
        Autoscaling(sandbox),
        fleet.client().acquire("tpu7x-16-reserved", holder="big", timeout=60),
    ):
        assert gke.hosts() == {"one": 0, "four": 0, "multi": 0, name("tpu7x-16-reserved", 0): 2}


@pytest.mark.parametrize(
    ("body", "keys"),
    [
        (
            autoscaled_pool(
                "p",
                2,
                config={"machineType": "ct4p-hightpu-4t"},
                autoscaling={"enabled": True, "totalMinNodeCount": 1, "totalMaxNodeCount": 32},
            ),
            {"slicesPerPool": 32, "scaling": {"policy": "demand", "min": 1, "max": 32}},
        ),
        (
            autoscaled_pool(
                "p",
                1,
                locations=["us-east5-a", ZONE],
                autoscaling={"enabled": True, "maxNodeCount": 3},
            ),
            {
                "capacity": [
                    {"type": "on-demand", "zone": it, "max": 3} for it in ("us-east5-a", ZONE)
                ]
            },
        ),
        (
            autoscaled_pool("p", 3, autoscaling={}, config={"machineType": "ct5l-hightpu-1t"}),
            {"machineType": "ct5l-hightpu-1t", "scaling": {"policy": "fixed", "size": 3}},
        ),
        (
            specs.foreign_pool("p", machineType="ct5lp-hightpu-4t")
            | {"placementPolicy": {"type": "COMPACT", "tpuTopology": "2x4", "policyName": "near"}},
            {"workloadPolicy": "near"},
        ),
    ],
)
def test_init_writes_a_set_that_adopts_the_pool_as_it_is(sandbox, fleet, tmp_path, body, keys):
    sandbox.gke.add_pool(body)
    before = nodes(sandbox)
    _, sets, _ = initialised(sandbox, tmp_path)
    [written] = sets.values()
    assert keys.items() <= written.items()
    fleet.up(sets, wait=False)
    status = fleet.client().status().sets[next(iter(sets))]
    assert (nodes(sandbox), {it.node_pool for it in status.pools}) == (before, {"p"})
    assert not [it for it in status.pools if it.wanted_back == "outdated"]


def test_a_compact_policy_and_a_maintenance_policy_are_declared(sandbox, fleet):
    policies = "/compute/v1/projects/acme-ml/regions/us-east5/resourcePolicies"
    sandbox.gke.handle("POST", policies, {"name": "near", "groupPlacementPolicy": {}})
    periodic = {"hostMaintenancePolicy": {"maintenanceInterval": "PERIODIC"}}
    keys = {"accelerator": "v5e-16", "workloadPolicy": "near", "nodePool": {"config": periodic}}
    fleet.up({"a": fixed(1, **keys)})
    sent = sandbox.gke.writes()[-1]
    pool = sent.body["nodePool"]
    assert (sent.path[:9], periodic.items() <= pool["config"].items()) == ("/v1beta1/", True)
    assert pool["placementPolicy"] == {
        "type": "COMPACT",
        "policyName": "near",
        "tpuTopology": "4x4",
    }
    assert fleet.preview().in_sync


def test_up_refuses_a_policy_under_which_slices_span_pools(sandbox, fleet):
    sandbox.gke.add_workload_policy("dynamic", "4x4x4", "PROVISION_ONLY")
    sets = {"a": fixed(1, accelerator="tpu7x-128", workloadPolicy="dynamic")}
    for command in (fleet.preview, fleet.up):
        with pytest.raises(SpecError, match=r"sets.a.workloadPolicy: dynamic is PROVISION_ONLY"):
            command(sets)
    assert sandbox.gke.writes() == []


def test_why_names_both_policies_for_a_job_that_selects_another(sandbox, fleet):
    theirs = "tpu7x-128-4x4x4-placement-policy"
    fleet.up({"a": demand(0, 1, accelerator="tpu7x-128")})
    selector = shape("4x4x4") | {"cloud.google.com/gke-tpu-accelerator": "tpu7x"}
    selector["cloud.google.com/placement-policy-name"] = theirs
    sandbox.kube.run_pod("train", node_selector=selector, wait=False)
    said = fleet.client().why("default/train").reasons[-1].message
    assert f"which is tpu-pools-test-4x4x4 there, and not {theirs}; name that as" in said
    assert said.endswith("workloadPolicy")


@pytest.mark.parametrize("slices_per_pool", [1, 8])
def test_only_a_fleet_with_the_key_gets_rights_to_instance_groups(sandbox, slices_per_pool):
    sets, parts = (
        {"a": sharing(fixed(1), slices_per_pool)},
        {"autoscaler": {"image": "a.example/b:1"}},
    )
    program = mocks.declare(specs.config(sandbox.cluster, sets, foundation=parts))
    granted = set(program.one(":IAMCustomRole").inputs["permissions"])
    more = granted - set(identities.AUTOSCALER_PERMISSIONS)
    assert more == (set(identities.SHARED_POOL_PERMISSIONS) if slices_per_pool > 1 else set())
