"""Kubernetes' own Job and Deployment controllers, and its scheduler, against an autoscaler."""

import pytest
from google.oauth2.credentials import Credentials

from tests.foundation import mocks
from tests.foundation.test_kueue import ANYTHING, define
from tests.support import kueue, specs
from tests.support.acting import holders
from tests.support.autoscaling import Autoscaling
from tests.support.specs import demand, name
from tests.support.waiting import eventually
from tests.support.workloads import PODS, POOL, exclusive, of_leader_worker_set, shape, submit
from tpu_pools.resources.foundation import identities
from tpu_sandbox import Sandbox, Timings

JOBS = "/apis/batch/v1/namespaces/default/jobs"
REQUESTS = f"/apis/{kueue.AUTOSCALING}/namespaces/default/provisioningrequests"
WORKLOADS = f"/apis/{kueue.KUEUE}/namespaces/default/workloads"
A0, A1, A2 = (name("a", index) for index in range(3))
PLAIN = {"tolerations": []}


@pytest.fixture(scope="module")
def with_controllers():
    with Sandbox(cache_lag=1, controllers=True) as box:
        yield box


@pytest.fixture
def sandbox(with_controllers, monkeypatch):
    for variable, value in with_controllers.env.items():
        monkeypatch.setenv(variable, value)
    with_controllers.gke.timings = Timings(create=0.2, delete=0.02, update=0.02)
    yield with_controllers
    with_controllers.reset()


def start_job(sandbox, called, pod_spec, labels=None, **keys):
    template = {"metadata": {"labels": labels}, "spec": pod_spec}
    spec = {"parallelism": 2, "completions": 2, "template": template} | keys
    sandbox.kube.create(JOBS, {"metadata": {"name": called}, "spec": spec})


def placed(sandbox, selector=""):
    """Each running pod's pool."""
    pools = {it["metadata"]["name"]: it["metadata"]["labels"][POOL] for it in sandbox.kube.nodes()}
    return {
        it["metadata"]["name"]: pools.get(it["spec"]["nodeName"])
        for it in sandbox.kube.list(PODS, labelSelector=selector)
        if it["status"]["phase"] == "Running" and "deletionTimestamp" not in it["metadata"]
    }


def once_running(sandbox, count, selector=""):
    return eventually(lambda: len(found := placed(sandbox, selector)) == count and found)


def is_closed(fleet, pool):
    return "tpu-pools/closed" in fleet.marks(pool)


def test_a_job_grows_its_set_from_zero_and_replaces_a_pod_under_a_failure_policy(sandbox, fleet):
    fleet.up({"a": demand(0, 2)})
    rule = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [42]}}
    with Autoscaling(sandbox):
        start_job(sandbox, "train", kueue.pod_spec(**PLAIN), podFailurePolicy={"rules": [rule]})
        deleted = min(once_running(sandbox, 2))
        sandbox.kube.delete(f"{PODS}/{deleted}")
        eventually(lambda: deleted not in placed(sandbox))
        for pod in once_running(sandbox, 2):
            sandbox.kube.finish_pod(pod)
        eventually(lambda: sandbox.kube.get(f"{JOBS}/train")["status"].get("succeeded") == 2)
        eventually(lambda: not fleet.pools())
    assert fleet.sent("POST") == [A0]


def test_a_job_set_that_loses_a_host_restarts_on_the_spare(sandbox, fleet):
    def start(attempt):
        for index in range(2):
            key, called = "jobset.sigs.k8s.io/job-key", f"run-{index}-{attempt}"
            labels = {"jobset.sigs.k8s.io/jobset-name": "run", key: called}
            spec = kueue.pod_spec(affinity=exclusive(key, called), **PLAIN)
            start_job(sandbox, called, spec, labels)
        return set(once_running(sandbox, 4).values())

    fleet.up({"a": demand(3, 3, spare=1, ttlAfterFinished="5m")}, limits={"settle": 5})
    with Autoscaling(sandbox):
        broken = min(start(0))
        sandbox.gke.fail_nodes(broken, 1)
        eventually(lambda: is_closed(fleet, broken))
        for index in range(2):
            sandbox.kube.delete(f"{JOBS}/run-{index}-0", propagationPolicy="Foreground")
        eventually(lambda: not sandbox.kube.list(PODS))
        assert start(1) == {A0, A1, A2} - {broken}


def test_a_leader_worker_sets_groups_move_off_outdated_slices_when_it_is_rolled(sandbox, fleet):
    def roll(group, revision):
        for pod in placed(sandbox, f"leaderworkerset.sigs.k8s.io/group-index={group}"):
            sandbox.kube.delete_pod(pod)
        for worker in range(2):
            pod = of_leader_worker_set("serve", group, worker, shape("2x4"))
            labels = pod["metadata"]["labels"]
            labels["leaderworkerset.sigs.k8s.io/template-revision-hash"] = revision
            if worker:
                pod["spec"]["nodeSelector"][POOL] = placed(sandbox)[f"serve-{group}-0"]
            submit(sandbox, pod)
            eventually(lambda pod=pod: pod["metadata"]["name"] in placed(sandbox))

    sets = {"a": demand(0, 4, ttlAfterFinished="5m")}
    fleet.up(sets)
    with Autoscaling(sandbox):
        for group in range(2):
            roll(group, "one")
        fleet.up({"a": sets["a"] | {"diskSizeGb": 200}})
        for group in range(2):
            eventually(lambda: is_closed(fleet, A0) and is_closed(fleet, A1))
            roll(group, "two")
        disks = {
            sandbox.gke.pools()[it]["config"].get("diskSizeGb") for it in placed(sandbox).values()
        }
        assert disks == {200}


def test_drain_after_upgrades_a_deployment_within_its_disruption_budget(sandbox, fleet):
    kube, app = sandbox.kube, {"matchLabels": {"app": "serve"}}
    pod_spec = kueue.pod_spec("2x2", restartPolicy="Always", **PLAIN)
    template = {"metadata": {"labels": app["matchLabels"]}, "spec": pod_spec}
    budget = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
    sets = {"a": demand(0, 3, accelerator="v6e-4", ttlAfterFinished="1h", drainAfter=0.5)}
    old = sets["a"] | {"nodePool": {"version": "1.33.5-gke.1000000"}}
    new = sets["a"] | {"nodePool": {"version": "1.34.3-gke.1000000"}}

    def versions():
        pools = sandbox.gke.pools()
        return [pools[pool]["version"][:4] for pool in placed(sandbox).values() if pool in pools]

    fleet.up({"a": old}, limits={"retryAfter": 0.3})
    with Autoscaling(sandbox):
        spec = {"replicas": 2, "selector": app, "template": template}
        kube.create(
            "/apis/apps/v1/namespaces/default/deployments",
            {"metadata": {"name": "serve"}, "spec": spec},
        )
        before = once_running(sandbox, 2)
        kube.create(
            budget, {"metadata": {"name": "serve"}, "spec": {"minAvailable": 2, "selector": app}}
        )
        fleet.up({"a": new}, limits={"retryAfter": 0.3})
        eventually(lambda: "disruption budget" in str(fleet.client().status().warnings))
        assert placed(sandbox) == before
        kube.patch(f"{budget}/serve", {"spec": {"minAvailable": 1}})
        eventually(lambda: versions() == ["1.34", "1.34"])
    evicted = [
        it.name for it in kube.writes() if it.resource == "pods/eviction" and it.status == 201
    ]
    assert sorted(evicted) == sorted(before)


def test_through_requests_a_higher_priority_class_kills_no_job_and_the_role_suffices(
    sandbox, fleet
):
    kube, sets = sandbox.kube, {"a": demand(0, 2)}
    parts = {"autoscaler": {"image": "example.com/tpu-pools:1"}, "roles": {"viewers": "user:ada"}}
    program = mocks.declare(specs.config(sandbox.cluster, sets, foundation=parts, **kueue.ON))
    for manifest in (it for it in program.manifests() if it["kind"] != "Deployment"):
        kube.apply(manifest)
    token = sandbox.issue_token(identities.account_email("scaler", "test", "acme-ml"))
    eventually(lambda: kube.status(REQUESTS, token) == 200)
    viewer = fleet.client(credentials=Credentials(sandbox.issue_token("ada", gke="viewer")))
    urgent = {"metadata": {"name": "urgent"}, "value": 1000}
    kube.create("/apis/scheduling.k8s.io/v1/priorityclasses", urgent)
    define(sandbox, "Workload", ANYTHING)

    def run(job, **keys):
        body = kueue.workload(job)
        del body["metadata"]["ownerReferences"]  # The garbage collector would find no JobSet.
        owner, spec = kube.create(WORKLOADS, body), kueue.pod_spec(**keys)
        for each in kueue.request(job, [(2, spec)], owner):
            kube.apply(each)
        status = lambda: kube.get(f"{REQUESTS}/{job}").get("status", {})  # noqa: E731
        fence = eventually(lambda: status().get("provisioningClassDetails"))["Holder"]
        spec["nodeSelector"]["tpu-pools/holder"] = fence
        start_job(sandbox, job, spec)
        return once_running(sandbox, 2, f"job-name={job}")

    fleet.up(sets, **kueue.ON)
    with Autoscaling(sandbox, Credentials(token)):
        low, high = run("low"), run("high", priorityClassName="urgent")
        kube.delete(f"{REQUESTS}/low")
        assert viewer.why("default/jobset-low").reasons[0].message == f"it holds {A0}"
        for pod in high:
            kube.finish_pod(pod)
        finished = {"conditions": [{"type": "Finished", "status": "True", "message": "done"}]}
        kube.patch(f"{WORKLOADS}/jobset-high", {"status": finished})
        eventually(lambda: holders(fleet) == {A0: "workload default/jobset-low"})
        assert eventually(lambda: fleet.pools() == {A0})
        assert viewer.why("default/jobset-high").reasons[-1].kind == "kueue"
    assert placed(sandbox) == low
    assert [it for it in kube.writes() if it.status == 403] == []


def test_why_explains_a_job_by_its_pods(sandbox, fleet):
    fleet.up({"a": demand(0, 1)})
    start_job(sandbox, "train", kueue.pod_spec("4x4", **PLAIN))
    eventually(lambda: len(sandbox.kube.list(PODS)) == 2)
    found = fleet.client().why("default/train")
    assert (found.subject, [it.kind for it in found]) == ("job", ["no-set-fits", "unselected"])
