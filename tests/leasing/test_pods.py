"""Jobs that know nothing of leases: which pods hold a pool, and for how long after they end."""

from tests.support.acting import declare, states
from tests.support.specs import fixed, name, names
from tests.support.virtual import virtual
from tests.support.waiting import sleep

TTL = "tpu-pools/ttl-after-finished"
ARENA_TTL = "arena.kubeflow.org/pod.ttlSecondsAfterFinished"
POOL = name("a", 0)


def test_only_a_workloads_unfinished_pod_holds_its_pool(fleet):
    kube = fleet.sandbox.kube
    holding = {
        "bare": {},
        "jobset": {"owner": ("Job", "train-0"), "namespace": "team"},
        "ray": {"owner": ("RayCluster", "ray")},
        "no-chips": {"chips": 0},
    }
    others = {
        "daemon": {"owner": ("DaemonSet", "logs"), "chips": 0},
        "dns": {"namespace": "kube-system", "chips": 0},
        "metrics": {"namespace": "gke-managed-cim", "chips": 0},
        "succeeded": {},
        "failed": {},
    }
    fleet.up({key: fixed(1) for key in (*holding, *others, "mirror")})
    for key, how in (holding | others).items():
        kube.run_pod(key, name(key, 0), **how)
    kube.finish_pod("succeeded")
    kube.finish_pod("failed", phase="Failed")
    mirror = {
        "metadata": {"name": "mirror", "annotations": {"kubernetes.io/config.mirror": "x"}},
        "spec": {
            "nodeName": kube.nodes(name("mirror", 0))[0]["metadata"]["name"],
            "containers": [{"name": "main", "image": "proxy"}],
        },
    }
    kube.create("/api/v1/namespaces/default/pods", mirror)

    fleet.up({})
    assert fleet.pools() == {name(key, 0) for key in holding}
    assert any("held by pod team/jobset" in warning for warning in fleet.warnings)


@virtual
def test_the_ttl_is_the_leases_or_else_the_pods_or_else_the_sets(fleet):
    kube, client = fleet.sandbox.kube, fleet.client()
    # Each set's pod annotations, and the minutes for which its pool should outlast the pod.
    cases = {
        "zero": ({TTL: "0"}, 0),
        "negative": ({TTL: "-5m"}, 0),
        "arena": ({ARENA_TTL: "600s"}, 10),
        "plain": ({}, 20),
        "bad": ({TTL: "soon"}, 20),
        "go": ({TTL: "0.25h15m", ARENA_TTL: "1s"}, 30),
        "leased": ({TTL: "1s"}, 40),
        "greedy": ({TTL: "100h"}, 60),
    }
    fleet.up({key: fixed(1, ttlAfterFinished="20m") for key in cases})
    lease = client.acquire("leased", holder="job", ttl="40m")
    for key, (annotations, _) in cases.items():
        kube.run_pod(key, name(key, 0), annotations=annotations, tolerations=lease.tolerations)
    fleet.up()
    (warning,) = fleet.warnings
    assert "default/bad" in warning
    assert "'soon'" in warning
    for key in cases:
        kube.finish_pod(key)
    lease.release()

    declare(fleet, {key: fixed(0, ttlAfterFinished="20m") for key in cases})
    sleep(300)
    for minutes in range(5, 70, 10):
        client.reconcile()
        left = {name(key, 0) for key, (_, ttl) in cases.items() if ttl > minutes}
        assert fleet.pools() == left, minutes
        sleep(600)


@virtual
def test_a_pod_holds_its_pool_after_the_lease_it_ran_under_has_ended(fleet):
    fleet.up({"a": fixed(1)})
    with fleet.client().acquire("a", holder="job") as lease:
        fleet.sandbox.kube.run_pod("train", POOL, tolerations=lease.tolerations)
    fleet.up({})
    assert (fleet.pools(), states(fleet)) == ({POOL}, {POOL: "held"})


def test_a_job_that_finished_unseen_still_gets_its_ttl(fleet):
    fleet.up({"a": fixed(1)})
    fleet.sandbox.kube.run_pod("train", POOL, annotations={TTL: "10m"})
    fleet.sandbox.kube.finish_pod("train")
    fleet.up({"a": fixed(0)})
    assert states(fleet) == {POOL: "cooling"}
    assert "cooling for" in fleet.warnings[0]


@virtual
def test_a_jobset_that_restarts_within_the_ttl_keeps_its_pool(fleet):
    kube = fleet.sandbox.kube
    fleet.up({"a": fixed(1, ttlAfterFinished=600)})
    kube.run_pod("first", POOL, owner=("Job", "train-0"))
    fleet.up({"a": fixed(0, ttlAfterFinished=600)})
    # However long ago the pod was seen, the TTL starts when the pool is first seen empty.
    sleep(3600)
    kube.delete_pod("first")
    fleet.up()
    sleep(300)
    fleet.up()
    kube.run_pod("second", POOL, owner=("Job", "train-0"))
    sleep(3600)
    fleet.up()
    assert states(fleet) == {POOL: "held"}

    kube.delete_pod("second")
    fleet.up()
    assert fleet.sent("DELETE") == []
    sleep(602)
    fleet.up()
    assert fleet.pools() == set()


@virtual
def test_a_pod_bound_between_the_plan_and_the_taint_keeps_its_pool(fleet, tap):
    fleet.up({"a": fixed(2)})
    tap.once_before(
        lambda call: call.pool == name("a", 1),
        lambda: fleet.sandbox.kube.run_pod("late", name("a", 1)),
    )
    fleet.up({"a": fixed(1)})
    assert states(fleet) == {name("a", 1): "held"}
    assert fleet.sent("DELETE") == [name("a", 0)]
    assert fleet.marks() == set()


@virtual
def test_a_pod_bound_just_after_the_taint_keeps_its_pool(fleet):
    kube = fleet.sandbox.kube
    fleet.up({"a": fixed(1)})
    declare(fleet, {"a": fixed(0)}, limits={"settle": "10m"})
    fleet.round()
    (returning,) = fleet.marks()
    sleep(300)
    fleet.round()
    assert states(fleet) == {POOL: "returning"}

    # A toleration stands in for a scheduler whose cache does not have the taint yet.
    kube.run_pod("late", POOL, tolerations=[{"key": returning, "operator": "Exists"}])
    sleep(600)
    fleet.up()
    assert fleet.sent("DELETE") == []
    taints = [taint for node in kube.nodes(POOL) for taint in node["spec"]["taints"]]
    assert {t["key"] for t in taints if t["effect"] == "NoSchedule"} == {"google.com/tpu"}


@virtual
def test_a_return_is_undone_when_the_pool_is_wanted_again(fleet):
    fleet.up({"a": fixed(1)})
    declare(fleet, {"a": fixed(0)})
    fleet.round()
    assert fleet.marks()
    fleet.up({"a": fixed(1)})
    assert (states(fleet), fleet.marks()) == ({POOL: "free"}, set())
    assert fleet.sent("DELETE") == []


@virtual
def test_acquire_passes_over_a_pool_with_a_pod_even_one_that_lands_as_it_is_granted(fleet, tap):
    kube = fleet.sandbox.kube
    fleet.up({"a": fixed(3)})
    kube.run_pod("early", name("a", 0))
    tap.once_before(lambda call: call.holder, lambda: kube.run_pod("late", name("a", 1)))
    assert set(fleet.client().acquire("a", holder="job").pools) == names("a", 2)
    assert fleet.leases()[name("a", 1)]["holder"] is None
