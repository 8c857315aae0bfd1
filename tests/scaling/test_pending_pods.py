"""Pods scale a set from zero with no script."""

from tests.support.specs import demand, name, names
from tests.support.virtual import virtual
from tests.support.waiting import eventually
from tpu_pools.spec.names import job_key

SLICE = {"accelerator": "v6e-16"}
SHAPE = {
    "cloud.google.com/gke-tpu-accelerator": "tpu-v6e-slice",
    "cloud.google.com/gke-tpu-topology": "4x4",
}
PODS = "/api/v1/namespaces/default/pods"


def pend(sandbox, pod, selector=SHAPE, **how):
    sandbox.kube.run_pod(pod, node_selector=selector, chips=4, wait=False, **how)


def target(fleet):
    return fleet.client().status().sets["a"].target


@virtual
def test_four_leader_pods_of_a_job_set_get_four_slices_in_one_round(fleet, sandbox):
    fleet.up({"a": demand(0, 8, **SLICE)})
    for job in range(4):
        labels = {
            "jobset.sigs.k8s.io/jobset-name": "run",
            "jobset.sigs.k8s.io/job-index": str(job),
        }
        pend(sandbox, f"leader-{job}", labels=labels, owner=("Job", f"run-job-{job}"))
    fleet.round()
    assert set(fleet.sent("POST")) == names("a", 0, 1, 2, 3)


@virtual
def test_each_ray_replica_is_one_slice(fleet, sandbox):
    fleet.up({"a": demand(0, 8, **SLICE)})
    replicas = [
        {"ray.io/cluster": "new", "ray.io/worker-group-replica-name": "tpu-x1"},
        {"ray.io/cluster": "new", "ray.io/worker-group-replica-name": "tpu-x2"},
        {"ray.io/cluster": "old", "replicaIndex": "tpu-0"},
        {"ray.io/cluster": "older", "replicaIndex": "tpu-0"},
    ]
    for index, labels in enumerate(replicas * 2):
        pend(sandbox, f"worker-{index}", labels=labels, owner=("RayCluster", "ray"))
    assert target(fleet) == 4


def test_a_ray_replica_with_no_toleration_gets_one_slice_and_runs(fleet, sandbox):
    """As in KubeRay's v6e sample, which leaves the toleration to GKE."""
    fleet.up({"a": demand(0, 8, **SLICE)})
    labels = {"ray.io/cluster": "v6e", "ray.io/group": "tpu-group", "replicaIndex": "tpu-group-0"}
    limits = {"cpu": "24", "memory": "200G", "google.com/tpu": "4"}
    worker = {"name": "ray-worker", "image": "ray", "resources": {"limits": limits}}
    for host in range(4):
        metadata = {"name": f"worker-{host}", "labels": labels}
        spec = {"nodeSelector": SHAPE, "containers": [worker]}
        sandbox.kube.create(PODS, {"metadata": metadata, "spec": spec})
    fleet.round()
    eventually(lambda: all(pod["status"]["phase"] == "Running" for pod in sandbox.kube.list(PODS)))
    assert (fleet.sent("POST"), target(fleet)) == ([name("a", 0)], 1)


def test_loose_pods_of_40_chips_get_3_slices_and_the_rounding_is_shown(fleet, sandbox, autoscale):
    fleet.up({"a": demand(0, 8, **SLICE)})
    for index in range(10):
        pend(sandbox, f"loose-{index}")
    assert "40 chips, rounded up to slices of 16" in fleet.client().status().sets["a"].why

    scaler = autoscale()
    eventually(lambda: all(pod["status"]["phase"] == "Running" for pod in sandbox.kube.list(PODS)))
    scaler.fresh_round()
    assert len(fleet.sent("POST")) == 3


def test_a_new_pod_wakes_the_autoscaler_and_its_end_empties_the_set(fleet, sandbox, autoscale):
    fleet.up({"a": demand(0, 8, **SLICE)})
    autoscale().fresh_round()
    sandbox.kube.run_pod("train", node_selector=SHAPE)
    sandbox.kube.finish_pod("train")
    eventually(lambda: not fleet.pools())
    assert fleet.sent("POST") == fleet.sent("DELETE") == [name("a", 0)]


def test_a_gated_pod_counts_only_once_its_gate_is_lifted(fleet, sandbox):
    fleet.up({"a": demand(0, 8, **SLICE)})
    spec = {
        "schedulingGates": [{"name": "kueue.x-k8s.io/admission"}],
        "nodeSelector": SHAPE,
        "containers": [{"name": "c", "image": "i", "resources": {"limits": {"google.com/tpu": 4}}}],
    }
    sandbox.kube.create(PODS, {"metadata": {"name": "gated"}, "spec": spec})
    assert target(fleet) == 0
    sandbox.kube.patch(f"{PODS}/gated", {"spec": {"schedulingGates": None}})
    assert target(fleet) == 1


def test_pods_that_wait_for_a_leased_pool_add_nothing(fleet, sandbox):
    fleet.up({"a": demand(1, 8, **SLICE)})
    with fleet.client().acquire("a", holder="job") as lease:
        sandbox.gke.preempt(*lease.pools)
        for index in range(4):
            pend(sandbox, f"mine-{index}", selector={}, affinity=lease.node_affinity)
        assert target(fleet) == 1
        pend(sandbox, "somebody-elses")
        assert target(fleet) == 2


@virtual
def test_a_job_sets_highest_pending_replica_decides_its_size(fleet, sandbox):
    fleet.up({"a": demand(0, 8, job={"namespace": "default", "name": "run"}, **SLICE)})
    pend(sandbox, "third", SHAPE | {"job-key": job_key(fleet.spec.sets["a"].job, 2)})
    fleet.round()
    assert set(fleet.sent("POST")) == names("a", 0, 1, 2)
