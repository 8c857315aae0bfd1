"""Each task page, followed as a user would: with the real commands, on the sandbox."""

import json
import shutil
import time
from pathlib import Path

import pytest
import yaml

from tests.manual.pages import User, blocks
from tests.support import specs, workloads
from tests.support.autoscaling import Autoscaling
from tests.support.project import ROOT
from tests.support.specs import demand, fixed, name, names
from tests.support.waiting import eventually
from tpu_pools.spec.stack import parse_stack_config
from tpu_sandbox import Sandbox

V5P = {"accelerator": "v5p-32", "zone": "us-east5-a"}
SHIPPED_RESERVATION = {
    "name": "v5p-2027",
    "zone": "us-east5-a",
    "machine_type": "ct5p-hightpu-4t",
    "chips": 1024,
    "project": "acme-capacity",
}
VERSION = "1.35.1-gke.1000000"


@pytest.fixture
def user(sandbox, tmp_path, monkeypatch):
    monkeypatch.setattr(specs, "FLEET", "prod")
    yield (user := User(sandbox, tmp_path / "project", monkeypatch))
    assert not user.steps, "the page has steps that the test does not take"


@pytest.fixture
def elsewhere(user, monkeypatch):
    """Moves the user to a second cluster, which runs Kubernetes' controllers."""
    with Sandbox(cluster="acme-ml/us-east5/batch", cache_lag=1, controllers=True) as user.sandbox:
        for key, value in user.sandbox.env.items():
            monkeypatch.setenv(key, value)
        yield user.sandbox


def test_every_task_has_a_test():
    tests = "".join(it.read_text() for it in Path(__file__).parent.glob("test_*.py"))
    tasks = [it.stem for it in ROOT.glob("docs/tasks/*.md")]
    assert [it for it in tasks if f'"tasks/{it}"' not in tests] == []


def test_going_to_production(user, sandbox):
    user.opens("tasks/go-to-production")
    user.edits(sets={"sweeps": demand(0, 2)})
    user.edits()
    output = user.runs()
    assert "held" in output
    assert sandbox.gke.writes()
    assert not sandbox.gke.pools()


def test_reviewing_and_deploying_in_ci(user, fleet):
    user.opens("tasks/review-in-ci")
    user.edits(sets={"train": fixed(2)})
    user.runs("pulumi stack init prod")
    user.runs()
    assert name("train", 1) in Path("comment.md").read_text()
    assert not fleet.pools()
    user.runs()
    assert fleet.pools() == names("train", 0, 1)
    assert name("train", 1) in user.runs()
    assert fleet.sent("DELETE") == []


def test_setting_policies(user):
    user.opens("tasks/set-policies")
    [settings] = blocks("tasks/set-policies", "json")
    Path("stacks/prod.policy.json").write_text(settings)
    user.edits(sets={"big": demand(0, 33, capacity="spot")})
    user.runs("pulumi stack init prod")
    output = user.runs(status=255)
    assert "spot-allowed" in output
    assert "fleet-max-chips" in output


def test_running_jobs(user, fleet, sandbox):
    user.opens("tasks/run-jobs")
    fleet.up(**user.edits())
    [job_set] = yaml.safe_load_all((ROOT / "examples/workloads/jobset.yaml").read_text())
    pod = job_set["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    shapes = user.runs()
    assert all(f"{key}: {value}" in shapes for key, value in pod["nodeSelector"].items())
    with Autoscaling(sandbox):
        selector = json.loads(next(it for it in user.runs().splitlines() if it[:1] == "{"))
    assert "tpu-pools/holder" in selector
    assert fleet.pools() == names("jobs", 0, 1)


def test_using_kueue(user, fleet, sandbox):
    """Kueue is not in the sandbox. tests/kueue plays its part."""
    user.opens("tasks/use-kueue")
    spec, foundation = parse_stack_config(user.edits() | {"cluster": sandbox.cluster})
    queue = yaml.safe_load(user.takes("yaml"))
    assert spec.provisioning_requests
    assert queue["spec"]["clusterQueue"] == foundation.kueue.cluster_queue


class ElasticJob:
    """Is done once it has been started."""

    def __init__(self):
        self.slices, self.deadline = 0, time.monotonic() + 60

    def done(self):
        assert time.monotonic() < self.deadline
        time.sleep(0.05)
        return self.slices > 0

    def restart(self, slices):
        self.slices = slices


def test_leasing_from_python(user, fleet, sandbox):
    fleet.up({"sweeps": demand(0, 8, ttlAfterFinished="1m")})
    scope = {"cluster": sandbox.cluster, "job": ElasticJob()}
    with Autoscaling(sandbox):
        for example in blocks("tasks/lease-from-python", "python"):
            exec(example, scope)
    assert scope["job"].slices in (2, 3)
    assert fleet.client().leases() == []


def test_sharing_between_teams(user, sandbox):
    user.opens("tasks/share-between-teams")
    sandbox.gke.add_reservation(**SHIPPED_RESERVATION)
    user.edits()
    user.runs("pulumi stack init prod")
    with Autoscaling(sandbox):
        assert "evals" in user.runs()


def test_serving_and_upgrading(user, elsewhere):
    def versions_under_pods():
        pods = elsewhere.kube.list(workloads.PODS)
        running = [it["spec"]["nodeName"] for it in pods if it["status"]["phase"] == "Running"]
        nodes = {it["metadata"]["name"]: it["metadata"]["labels"] for it in elsewhere.kube.nodes()}
        pools = elsewhere.gke.pools()
        assert len(elsewhere.gke.slices()) <= 4
        return [pools[nodes[it][workloads.POOL]]["version"] for it in running if it in nodes]

    user.opens("tasks/serve")
    old = elsewhere.gke.cluster.version
    user.edits()
    user.runs("pulumi stack init prod\npulumi up")
    with Autoscaling(elsewhere):
        for manifest in yaml.safe_load_all(user.takes("yaml")):
            manifest["metadata"]["namespace"] = "default"
            elsewhere.kube.apply(manifest)
        eventually(lambda: versions_under_pods() == [old] * 2)
        elsewhere.gke.upgrade(VERSION)
        sets = user.edits()["sets"]
        user.edits(sets={"infer": sets["infer"] | {"drainAfter": "1s"}})
        user.runs()
        eventually(lambda: versions_under_pods() == [VERSION] * 2)


def test_upgrading_gke(user, fleet, sandbox):
    user.opens("tasks/upgrade-gke")
    user.edits(sets={"pretrain": fixed(2, **V5P)})
    user.runs("pulumi stack init prod\npulumi up")
    sandbox.gke.upgrade(VERSION)
    assert VERSION not in {pool["version"] for pool in sandbox.gke.pools().values()}
    user.edits()
    assert user.runs().count(f'"version": "{VERSION}"') == 3


def test_renaming_a_set(user, fleet, sandbox):
    user.opens("tasks/rename-a-set")
    user.edits(sets={"train": fixed(2, **V5P)})
    user.runs("pulumi stack init prod\npulumi up")
    sandbox.kube.run_pod("job", pool=name("train", 0))
    user.runs()
    user.edits()
    user.runs("pulumi up")
    user.edits(sets={})
    assert name("train", 1) in user.runs("pulumi up")
    user.edits()
    user.runs("pulumi up")
    pools = fleet.client().status().sets["pretrain"].pools
    assert {pool.name for pool in pools} == names("train", 0, 1)
    assert (len(fleet.sent("POST")), fleet.sent("DELETE")) == (2, [])
    assert len(sandbox.kube.list(workloads.PODS)) == 1


def test_moving_to_a_new_reservation(user, fleet, sandbox):
    def reservations():
        pools = sandbox.gke.pools().values()
        return sorted(it["config"]["reservationAffinity"]["values"][0][-4:] for it in pools)

    user.opens("tasks/move-to-a-new-reservation")
    for year in (2026, 2027):
        sandbox.gke.add_reservation(f"v5p-{year}", "us-east5-a", "ct5p-hightpu-4t", chips=32)
    user.edits(sets={"pretrain": fixed(2, capacity={"reservation": "v5p-2026"}, **V5P)})
    user.runs("pulumi stack init prod\npulumi up")
    user.edits()
    with fleet.client().acquire("pretrain", holder="job", ttl=0) as lease:
        user.runs()
        assert reservations()[:2] == ["2026", "2027"]
        assert not lease.lost
    with Autoscaling(sandbox):
        eventually(lambda: reservations() == ["2027"] * 2)
    sandbox.gke.clear_log()
    user.edits()
    user.runs("pulumi up")
    assert sandbox.gke.writes() == []


def test_adding_a_cluster(user, sandbox, elsewhere):
    user.opens("tasks/add-a-cluster")
    elsewhere.gke.add_reservation(**SHIPPED_RESERVATION)
    shutil.copy(ROOT / "stacks/prod.policy.json", "stacks")
    user.runs("pulumi stack init prod")
    user.edits("batch")
    assert "stacks/batch.policy.json" in user.runs()
    assert (len(elsewhere.gke.pools()), sandbox.gke.requests) == (1, [])


def test_adopting_pools(user, fleet, sandbox, monkeypatch):
    user.opens("tasks/adopt-pools")
    for api in ("GKE", "COMPUTE"):
        monkeypatch.setenv(f"TPU_POOLS_{api}_API_ENDPOINT", sandbox.cluster["gkeApiEndpoint"])
    sandbox.gke.add_pool(specs.foreign_pool("by-terraform"))
    user.runs()
    assert sandbox.cluster["gkeApiEndpoint"] in Path("stacks/Pulumi.prod.yaml").read_text()
    assert "adopt by-terraform" in user.runs()
    assert sandbox.gke.pools()["by-terraform"]["config"]["labels"]["tpu-pools/fleet"] == "prod"
    assert fleet.sent("DELETE") == []


def test_explaining_a_wait_and_a_bill(user, fleet, sandbox):
    user.opens("tasks/explain-waits-and-costs")
    fleet.up(**user.edits(sets={"sweeps": demand(0, 2)}))
    workloads.submit(sandbox, workloads.pod("train-0", workloads.shape("2x4")))
    [shown] = blocks("tasks/explain-waits-and-costs", "text")
    output = " ".join(user.runs().split())
    assert " ".join(shown.split()) in output
    assert "declared" in output
    assert "<svg" in Path("report.html").read_text()


def test_tuning_with_a_replay(user):
    user.opens("tasks/tune-with-a-replay")
    [shown] = blocks("tasks/tune-with-a-replay", "text")
    assert shown.split() == user.runs().split()


def test_recovering(user, fleet, sandbox):
    user.opens("tasks/recover")
    user.edits(sets={"sweeps": fixed(2)})
    user.runs("pulumi stack init prod\npulumi up")
    assert "sweeps" in user.runs()
    user.runs()
    assert not fleet.client().status().freezes
    user.runs()
    assert fleet.sent("DELETE") == [name("sweeps", 0)]

    lease = fleet.client().acquire("sweeps", holder="run-42")
    assert "run-42" in user.runs()
    eventually(lambda: lease.lost)

    sandbox.gke.clear_log()
    user.runs()
    user.runs("pulumi stack rm --yes --force --preserve-config\npulumi stack init prod")
    user.runs()
    assert sandbox.gke.writes() == []

    sandbox.kube.run_pod("job", pool=name("sweeps", 0))
    assert "default/job" in user.runs()
    assert not fleet.pools()


def test_testing_on_the_sandbox(sandbox):
    """tests/cli/test_trial.py runs `sandbox --stack`."""
    [example] = blocks("tasks/test-on-the-sandbox", "python")
    exec(example, scope := {})
    scope["test_a_preemption_takes_the_job"](sandbox)
    assert sandbox.gke.hosts() == {"spare": 0}
