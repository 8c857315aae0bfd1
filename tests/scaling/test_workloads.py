"""Published workloads scale a set to the right size in one batch, and the scheduler places them."""

import pytest

from tests.support.acting import quick_operations  # noqa: F401
from tests.support.specs import ZONE, demand, name, names
from tests.support.waiting import eventually
from tests.support.workloads import (
    PODS,
    POOL,
    container,
    exclusive,
    of_job_set,
    of_leader_worker_set,
    pod,
    pools_once_placed,
    shape,
    submit,
)

TOLERANT = [{"key": "google.com/tpu", "operator": "Exists"}]
V5E = shape("4x4", "tpu-v5-lite-podslice")


def bought(fleet):
    """The pools that one round creates."""
    fleet.sandbox.gke.clear_log()
    fleet.round()
    return set(fleet.sent("POST"))


@pytest.mark.parametrize("warm", [0, 1])
def test_a_leader_worker_sets_leaders_get_their_slices_at_once(fleet, sandbox, warm):
    fleet.up({"a": demand(warm, 8, accelerator="v5e-16")})
    submit(sandbox, *(of_leader_worker_set("vllm", group, 0, V5E) for group in range(4)))
    assert bought(fleet) == names("a", *range(warm, 4))
    for group, pool in enumerate(pools_once_placed(sandbox).values()):
        workers = (of_leader_worker_set("vllm", group, i, V5E | {POOL: pool}) for i in (1, 2, 3))
        submit(sandbox, *workers)
    assert bought(fleet) == set()
    assert len(set(pools_once_placed(sandbox).values())) == 4


def test_a_job_sets_exclusive_leaders_get_the_slices_that_are_not_warm(fleet, sandbox):
    fleet.up({"a": demand(2, 8)})
    for job in range(3):
        apart = exclusive("jobset.sigs.k8s.io/job-key", f"run-slice-{job}")
        submit(sandbox, of_job_set("run", "slice", job, 0, shape("2x4"), affinity=apart))
    assert bought(fleet) == names("a", 2)
    assert len(set(pools_once_placed(sandbox).values())) == 3


def test_a_pathways_head_buys_the_one_slice_that_its_workers_then_share(fleet, sandbox):
    fleet.up({"a": demand(0, 8)})
    idle = {"containers": [container(0)], "tolerations": TOLERANT}
    submit(sandbox, of_job_set("pw", "pathways-head", 0, 0, shape("2x4"), **idle))
    assert bought(fleet) == names("a", 0)
    pools_once_placed(sandbox)
    submit(sandbox, *(of_job_set("pw", "worker", 0, host, shape("2x4")) for host in range(2)))
    assert bought(fleet) == set()
    assert set(pools_once_placed(sandbox).values()) == names("a", 0)


def test_a_trainers_one_child_job_gets_a_slice_for_each_pod_beyond_the_warm_one(fleet, sandbox):
    fleet.up({"a": demand(1, 8, accelerator="v6e-4")})
    submit(sandbox, *(of_job_set("train", "node", 0, host, shape("2x2")) for host in range(3)))
    eventually(lambda: any("nodeName" in each["spec"] for each in sandbox.kube.list(PODS)))
    assert bought(fleet) == names("a", 1, 2)
    assert len(set(pools_once_placed(sandbox).values())) == 3


@pytest.mark.parametrize("owner", ["Job", "ReplicaSet"])
def test_pods_of_4_chips_grow_the_set_whose_hosts_have_4(fleet, sandbox, owner):
    eight = {"accelerator": None, "machineType": "ct6e-standard-8t", "topology": "2x4"}
    fleet.up({"a": demand(0, 8, **eight), "b": demand(0, 8)})
    submit(sandbox, *(pod(f"serve-{i}", shape("2x4"), owner=(owner, "serve")) for i in range(2)))
    assert bought(fleet) == names("b", 0)
    assert set(pools_once_placed(sandbox).values()) == names("b", 0)


def test_an_init_containers_chips_count(fleet, sandbox):
    fleet.up({"a": demand(0, 8, accelerator="v6e-4")})
    spec = {"containers": [container(0)], "initContainers": [container() | {"name": "check"}]}
    submit(sandbox, *(pod(f"job-{i}", shape("2x2"), **spec) for i in range(2)))
    assert bought(fleet) == names("a", 0, 1)
    assert set(pools_once_placed(sandbox).values()) == names("a", 0, 1)


@pytest.mark.parametrize(
    ("device", "selector", "pools"),
    [("tpu.google.com", shape("2x2"), 2), ("tpu.google.com", {}, 2), ("gpu.nvidia.com", {}, 0)],
)
def test_a_resource_claim_for_tpus_counts_as_a_host(fleet, sandbox, device, selector, pools):
    driver = {"cloud.google.com/gke-tpu-dra-driver": "true"}
    fleet.up({"a": demand(0, 8, accelerator="v6e-4", labels=driver)})
    request = {"name": "all", "exactly": {"deviceClassName": device, "allocationMode": "All"}}
    template = {
        "metadata": {"name": "chips"},
        "spec": {"spec": {"devices": {"requests": [request]}}},
    }
    sandbox.kube.create(
        "/apis/resource.k8s.io/v1/namespaces/default/resourceclaimtemplates", template
    )
    spec = {
        "containers": [container(0)],
        "tolerations": TOLERANT,
        "resourceClaims": [{"name": "all", "resourceClaimTemplateName": "chips"}],
    }
    submit(sandbox, *(pod(f"job-{i}", selector, **spec) for i in range(2)))
    assert len(bought(fleet)) == pools


def test_a_pod_runs_in_the_second_zone_when_the_first_has_no_stock(fleet, sandbox, autoscale):
    one = {"accelerator": "v6e-4"}
    fleet.up({"a": demand(0, 8, **one, zone="us-east5-a"), "b": demand(0, 8, **one, zone=ZONE)})
    sandbox.gke.set_stock(0, zone="us-east5-a")
    submit(sandbox, pod("job", shape("2x2")))
    autoscale()
    assert pools_once_placed(sandbox) == {"job": name("b", 0)}
    assert fleet.sent("POST") == [name("a", 0), name("b", 0)]


def test_a_pod_that_the_scheduler_refuses_buys_one_slice_and_is_named(fleet, sandbox, autoscale):
    fleet.up({"a": demand(0, 8, accelerator="v5p-16")}, limits={"retryAfter": 1})
    greedy = {"containers": [container(memory="2Ti")]}
    submit(sandbox, pod("first", shape("2x2x2", "tpu-v5p-slice"), **greedy))
    autoscaler = autoscale()
    eventually(lambda: fleet.sent("DELETE") and not fleet.pools())
    submit(sandbox, pod("retry", shape("2x2x2", "tpu-v5p-slice"), **greedy))
    autoscaler.fresh_round()
    [warning] = fleet.client().status().warnings
    assert "default/first (and 1 like it)" in warning
    assert "Insufficient memory" in warning
    assert fleet.sent("POST") == [name("a", 0)]
