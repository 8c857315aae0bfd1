"""The pods that GKE refuses, and what it adds to the others."""

import pytest

from tests.sandbox.cloud import pool
from tests.support.waiting import eventually
from tpu_sandbox import KubeError

ACCELERATOR, TOPOLOGY = "cloud.google.com/gke-tpu-accelerator", "cloud.google.com/gke-tpu-topology"
PODS = "/api/v1/namespaces/default/pods"
MISSING = "Missing nodeSelector/nodeAffinity label "


def shape(accelerator="tpu-v5p-slice", topology="2x2x2"):
    return {ACCELERATOR: accelerator, TOPOLOGY: topology}


def containers(*chips, prefix="c", **limits):
    return [
        {
            "name": f"{prefix}{i}",
            "image": "i",
            "resources": {"limits": {"google.com/tpu": n} | limits},
        }
        for i, n in enumerate(chips)
    ]


def spec(*chips, selector=None, terms=(), init=(), **limits):
    fields = {"nodeSelector": selector, "initContainers": containers(*init, prefix="init")}
    if terms:
        alternatives = [
            {
                "matchExpressions": [
                    {"key": k, "operator": "In", "values": [v]} for k, v in t.items()
                ]
            }
            for t in terms
        ]
        required = {"nodeSelectorTerms": alternatives}
        fields["affinity"] = {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}
        }
    return fields | {"containers": containers(*chips, **limits), "restartPolicy": "Never"}


def verdict(sandbox, pod_spec, path=PODS):
    try:
        sandbox.kube.create(f"{path}?dryRun=All", {"metadata": {"name": "p"}, "spec": pod_spec})
    except KubeError as error:
        assert "GKE Warden rejected the request" in str(error)  # noqa: PT017
        assert "[denied by tpu-accelerator-topology-constraints]" in str(error)  # noqa: PT017
        return str(error)
    return "admitted"


@pytest.mark.parametrize(
    ("pod_spec", "expected"),
    [
        (spec(0), "admitted"),
        (spec(4, 0, selector=shape()), "admitted"),
        (spec(4, terms=[shape(), shape(topology="2x2x4")]), "admitted"),
        (spec(4, selector={ACCELERATOR: "tpu7x"}, terms=[{TOPOLOGY: "2x2x1"}]), "admitted"),
        (spec(4, selector={"cloud.google.com/gke-nodepool": "a"}), MISSING + ACCELERATOR),
        (spec(4, selector={ACCELERATOR: "tpu7x"}), MISSING + TOPOLOGY),
        (spec(4, terms=[shape(), {ACCELERATOR: "tpu7x"}]), MISSING + TOPOLOGY),
        (spec(0, init=[4]), MISSING + ACCELERATOR),
        (spec(4, init=[4], selector=shape()), "admitted"),
        (spec(0, init=[1], selector=shape()), "one of [4]"),
        (spec(1, selector=shape()), "one of [4] for accelerator tpu-v5p-slice and topology 2x2x2"),
        (spec(2, 2, selector=shape()), "one of [4]"),
        (spec(4, 4, selector=shape()), "one of [4]"),
        (spec(2, 2, selector=shape("tpu7x")), "admitted"),
        (spec(2, selector=shape("tpu7x")), "one of [4]"),
        (spec(1, selector=shape("tpu-v6e-slice", "1x1")), "admitted"),
        (spec(4, selector=shape("tpu-v6e-slice", "1x1")), "one of [1]"),
        (spec(8, selector=shape("tpu-v6e-slice", "2x4")), "admitted"),
        (spec(2, selector=shape("tpu-v6e-slice", "2x4")), "one of [4 8]"),
        (spec(8, selector=shape("tpu-v6e-slice", "4x4")), "one of [4]"),
    ],
)
def test_a_tpu_pod_names_its_slice_and_asks_for_a_whole_host(sandbox, pod_spec, expected):
    assert expected in verdict(sandbox, pod_spec)


def test_a_job_is_judged_by_its_template(sandbox):
    jobs = "/apis/batch/v1/namespaces/default/jobs"
    assert MISSING in verdict(sandbox, {"template": {"spec": spec(4)}}, jobs)
    assert verdict(sandbox, {"template": {"spec": spec(4, selector=shape())}}, jobs) == "admitted"


def test_a_pod_needs_no_toleration_but_must_fit_its_host(sandbox):
    def status_of(name, pod_spec):
        sandbox.kube.create(PODS, {"metadata": {"name": name}, "spec": pod_spec})
        return lambda: str(sandbox.kube.get(f"{PODS}/{name}")["status"])

    sandbox.gke.add_pool(pool("a"))
    fits = status_of("fits", spec(4, selector=shape(), cpu=200, memory="400Gi"))
    too_big = status_of("too-big", spec(4, selector=shape(), memory="448Gi"))
    eventually(lambda: "Running" in fits() and "Insufficient memory" in too_big())

    eight = {"machineType": "ct6e-standard-8t"}
    sandbox.gke.add_pool(pool("b", eight, initialNodeCount=1, placementPolicy={}))
    half = status_of("half", spec(4, selector=shape("tpu-v6e-slice", "2x4")))
    eventually(lambda: "you must request all 8 chips" in half())
