"""`tpu-pools verify`, against a cloud that keeps the assumptions or breaks one."""

import io
import json
import signal

import pytest
import yaml

from tests.support import specs
from tests.support.command import run, started
from tests.support.waiting import eventually


@pytest.fixture
def words(sandbox, tmp_path):
    sandbox.gke.add_reservation(
        "res", specs.ZONE, "ct6e-standard-4t", chips=64, project="lender", workload_type="BATCH"
    )
    reserved = {"reservation": "projects/lender/reservations/res"}
    sets = {
        "a": specs.fixed(2, accelerator="v6e-4", taints=["x=y:NoSchedule"]),
        "b": specs.fixed(1, accelerator="v6e-64", capacity=reserved),
        "cube": specs.fixed(1, accelerator="tpu7x-128"),
        "plain": specs.fixed(1, accelerator="v6e-1"),
        "shared": specs.fixed(9, accelerator="v6e-1", slicesPerPool=8),
    }
    config = specs.config(sandbox.cluster, sets, limits={"requestTimeout": 1})
    stack = {"config": {f"tpu-pools:{key}": value for key, value in config.items()}}
    (tmp_path / "Pulumi.yaml").write_text("name: ours\nruntime: python\n")
    (tmp_path / "Pulumi.prod.yaml").write_text(yaml.safe_dump(stack))
    return "verify", "--stack", "prod", "--cwd", tmp_path


def having(status, result):
    found = json.loads(result.out)["assumptions"]
    return {each["assumption"] for each in found if each["status"] == status}


def left(sandbox):
    kube = sandbox.kube
    objects = [
        *kube.list("/api/v1/pods"),
        *kube.list("/api/v1/podtemplates"),
        *kube.list("/apis/autoscaling.x-k8s.io/v1/provisioningrequests"),
        *kube.list("/api/v1/configmaps", labelSelector="tpu-pools/kind"),
        *kube.list("/apis/coordination.k8s.io/v1/leases", labelSelector="tpu-pools/kind"),
        *kube.list("/api/v1/namespaces", fieldSelector="status.phase=Active"),
    ]
    names = (each["metadata"].get("namespace", each["metadata"]["name"]) for each in objects)
    return [*sandbox.gke.pools(), *(name for name in names if "verify" in name)]


def test_it_passes_records_nothing_private_and_leaves_nothing(sandbox, words, tmp_path):
    sandbox.gke.add_pool(specs.foreign_pool("theirs"))
    result = run(*words, "--set", "b", "--yes", "--json", "--record", tmp_path / "replies.json")
    assert (result.status, having("not tried", result), left(sandbox)) == (
        0,
        {"no-reservation", "create-instance", "delete-instance"},
        ["theirs"],
    )
    assert "one v6e-8 pool" in result.err
    assert list(json.loads(result.out)["seconds"])[::6] == ["create", "return"]
    text = (tmp_path / "replies.json").read_text()
    assert any("post" in exchange for exchange in json.loads(text))
    private = (
        "acme-ml",
        "lender",
        "123456789012",
        "theirs",
        sandbox.env["GOOGLE_OAUTH_ACCESS_TOKEN"],
    )
    assert [word for word in private if word in text] == []


@pytest.mark.parametrize(
    ("quirk", "broken"),
    [
        ("label_updates_recreate_nodes", "label-update"),
        ("removes_user_taints", "user-taints"),
        ("fails_foreign_requests", "provisioning-request"),
        ("refuses_no_reservation", "no-reservation"),
    ],
)
def test_it_names_the_one_assumption_that_is_broken(sandbox, words, quirk, broken):
    setattr(sandbox.gke.quirks, quirk, True)
    result = run(*words, "--set", "a", "--yes", "--json")
    assert (result.status, having("broken", result), left(sandbox)) == (1, {broken}, [])


def pending_pod(sandbox, **keys):
    shape = {"accelerator": "tpu-v6e-slice", "topology": "1x1"}
    selector = {f"cloud.google.com/gke-tpu-{key}": value for key, value in shape.items()}
    sandbox.kube.run_pod("theirs", chips=1, node_selector=selector, wait=False, **keys)
    return lambda: sandbox.kube.get("/api/v1/namespaces/default/pods/theirs")["status"]["phase"]


def test_a_pending_pod_that_fits_the_pool_does_not_land_there(sandbox, words):
    phase = pending_pod(sandbox)
    result = run(*words, "--set", "plain", "--yes", "--json")
    assert (result.status, having("broken", result), phase()) == (0, set(), "Pending")


def test_a_pod_that_tolerates_every_taint_is_named_and_not_killed(sandbox, words):
    phase = pending_pod(sandbox, tolerations=[{"operator": "Exists"}])
    result = run(*words, "--set", "plain", "--yes")
    assert (result.status, "broken" in result.out, phase()) == (1, False, "Running")
    assert "default/theirs" in result.err


def test_a_slice_that_needs_a_workload_policy_gets_the_fleets_or_is_refused(sandbox, words):
    result = run(*words, "--set", "cube", "--yes")
    assert (result.status, sandbox.gke.writes(), sandbox.kube.writes()) == (2, [], [])
    assert "workload-policy tpu-pools-test-2x2x2" in " ".join(result.err.split())
    sandbox.gke.add_workload_policy("tpu-pools-test-2x2x2", "2x2x2")
    sandbox.gke.set_stock(0)
    assert "stockout" in run(*words, "--set", "cube", "--yes").err


def test_a_stockout_breaks_no_assumption(sandbox, words):
    sandbox.gke.set_stock(0)
    result = run(*words, "--set", "a", "--yes")
    assert (result.status, "broken" in result.out, left(sandbox)) == (1, False, [])
    assert "stockout" in result.err


def test_it_states_the_cost_and_asks_first(sandbox, words, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    result = run(*words, "--set", "a")
    assert "one v6e-1 pool" in result.err
    assert "$2.70 an hour" in result.err
    assert (result.status, sandbox.gke.writes(), sandbox.kube.writes()) == (1, [], [])
    assert run(*words, "--set", "c").status == 2


def test_a_rerun_cleans_up_after_a_kill_and_ctrl_c_leaves_nothing(sandbox, words, tmp_path):
    for ending in (signal.SIGKILL, signal.SIGINT):
        with started(*words, "--set", "a", "--yes", log=(log := tmp_path / "log")) as process:
            eventually(lambda log=log: "pod:" in log.read_text())
            process.send_signal(ending)
            assert process.wait(120) != 0
        assert bool(left(sandbox)) == (ending == signal.SIGKILL)
    assert "which an earlier run left" in log.read_text()


def test_for_a_set_of_shared_pools_it_tries_the_instance_group(sandbox, words):
    result = run(*words, "--set", "shared", "--yes", "--json")
    assert (result.status, having("not tried", result), left(sandbox)) == (0, set(), [])
