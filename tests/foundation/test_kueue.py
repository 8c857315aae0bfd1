"""Kueue's flavors and quota."""

import pulumi
import pytest

from tests.foundation import mocks
from tests.support import specs
from tests.support.waiting import eventually
from tpu_pools.resources.foundation import kueue
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.foundation import Kueue

API = "/apis/kueue.x-k8s.io/v1beta2"
BIG = {"reservation": "big"}
TEXT = {"type": "string"}
ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def parse(sets, chips=None, **keys):
    reservations = {"big": {"name": "big", "chips": chips}}
    return FleetSpec.parse(specs.config("p/us-east5/c", sets, reservations=reservations, **keys))


def having(**properties):
    return {"type": "object", "properties": properties}


def many(item, most):
    return {"type": "array", "items": item, "minItems": 1, "maxItems": most}


def define(sandbox, kind, spec):
    """Kueue's own field names and limits. An apply with any other field is refused."""
    plural, schema = kueue.plural(kind), {"openAPIV3Schema": having(spec=spec, status=ANYTHING)}
    sandbox.kube.apply(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.kueue.x-k8s.io"},
            "spec": {
                "group": "kueue.x-k8s.io",
                "scope": "Namespaced" if kind == "Workload" else "Cluster",
                "names": {"kind": kind, "plural": plural},
                "versions": [
                    {"name": "v1beta2", "served": True, "storage": True, "schema": schema}
                ],
            },
        }
    )
    eventually(lambda: sandbox.kube.status(API) == 200 and plural in str(sandbox.kube.get(API)))


@pytest.mark.parametrize(
    ("sets", "budget", "slices"),
    [
        ({"a": specs.demand(0, 5)}, 8, 5),
        ({"a": specs.demand(0, 5, capacity=BIG)}, None, 5),
        ({"a": specs.demand(0, 5, capacity=BIG)}, 24, 3),
        ({"a": specs.demand(0, 5, capacity=[BIG, "spot"])}, 8, 5),
        ({"a": specs.demand(0, 5, capacity=[BIG, {"type": "spot", "max": 1}])}, 16, 3),
        ({"a": specs.demand(0, 5, capacity=BIG | {"max": 2})}, 80, 2),
        (
            {name: specs.demand(0, 5, capacity=BIG, priority=len(name)) for name in ("a", "bb")},
            40,
            5,
        ),
        ({"a": specs.demand(0, 5, capacity=BIG), "b": specs.demand(0, 2)}, 24, 5),
    ],
)
def test_a_generations_quota_counts_each_reservation_once(sets, budget, slices):
    assert kueue.quotas(parse(sets, budget)) == {"v6e": 8 * slices}


def test_each_generation_has_its_own_and_what_serves_no_request_has_none():
    sets = {
        "a": specs.demand(0, 2, capacity="flex-start"),
        "b": specs.fixed(1, accelerator="v5e-16"),
    }
    assert kueue.quotas(parse(sets)) == {"v5e": 16, "v6e": 16}
    assert kueue.quotas(parse(sets, provisioningRequests=True)) == {"v5e": 16, "v6e": 0}


def declared(fleet, **settings):
    found = kueue.kueue_objects(fleet, Kueue.parse(settings))
    return {(it["kind"], it["metadata"]["name"]): it.get("spec") for it in found}


def test_the_queue_ties_no_job_to_a_set_and_preempts_lower_priorities():
    """Kueue adds a flavor's labels to the pods, and takes the first flavor with quota."""
    found = declared(parse({f"s{i}": specs.demand(0, 1) for i in range(65)}), clusterQueue="tpu")
    queue = found["ClusterQueue", "tpu"]
    [group] = queue["resourceGroups"]
    chips = [(it["name"], it["resources"][0]["nominalQuota"]) for it in group["flavors"]]
    assert chips == [("tpu-pools-test", "0"), ("tpu-pools-test.generation.v6e", "520")]
    assert found["ResourceFlavor", "tpu-pools-test"] is None
    assert found["ResourceFlavor", "tpu-pools-test.generation.v6e"]["nodeLabels"] == {
        "tpu-pools/fleet": "test",
        "cloud.google.com/gke-tpu-accelerator": "tpu-v6e-slice",
    }
    assert queue["preemption"] == {"withinClusterQueue": "LowerPriority"}


@pytest.mark.parametrize("is_on", [False, True])
def test_only_a_generations_flavor_behind_the_check_tolerates_the_fence(is_on):
    fleet = parse({"a": specs.demand(0, 1, leaseOnly=True)}, provisioningRequests=is_on)
    found = declared(fleet, clusterQueue="tpu")
    passing = {
        name for (_, name), spec in found.items() if "'key': 'tpu-pools/holder', 'op" in str(spec)
    }
    assert passing == ({"tpu-pools-test.generation.v6e"} if is_on else set())
    assert ("admissionChecksStrategy" in found["ClusterQueue", "tpu"]) == is_on
    assert "nodeTaints" not in found["ResourceFlavor", "tpu-pools-test.generation.v6e"]


def test_topology_without_requests_is_refused_before_anything_is_declared():
    config = specs.config("p/us-east5/c", {}, foundation={"kueue": {"topology": True}})
    with pytest.raises(
        pulumi.RunError, match=r"foundation.kueue.topology: .* provisioningRequests: true"
    ):
        mocks.declare(config)


def test_the_api_server_takes_the_objects_and_a_flavor_fits_its_nodes(sandbox, fleet):
    flavor = having(
        nodeLabels={"type": "object", "additionalProperties": TEXT, "maxProperties": 8},
        nodeTaints=many(having(key=TEXT, value=TEXT, effect=TEXT), 8),
        tolerations=many(having(key=TEXT, operator=TEXT, effect=TEXT), 8),
        topologyName=TEXT,
    )
    quota = having(name=TEXT, resources=many(having(name=TEXT, nominalQuota=TEXT), 64))
    queue = having(
        namespaceSelector=having(),
        resourceGroups=many(having(coveredResources=many(TEXT, 64), flavors=many(quota, 64)), 16),
        preemption=having(withinClusterQueue=TEXT),
        admissionChecksStrategy=having(admissionChecks=many(having(name=TEXT), 64)),
    )
    selector = many(having(key=TEXT, valueFromProvisioningClassDetail=TEXT), 8)
    schemas = {
        "ResourceFlavor": flavor,
        "ClusterQueue": queue,
        "Topology": having(levels=many(having(nodeLabel=TEXT), 16)),
        "AdmissionCheck": having(
            controllerName=TEXT, parameters=having(apiGroup=TEXT, kind=TEXT, name=TEXT)
        ),
        "ProvisioningRequestConfig": having(
            provisioningClassName=TEXT,
            managedResources=many(TEXT, 100),
            podSetUpdates=having(nodeSelector=selector),
        ),
    }
    for kind, schema in schemas.items():
        define(sandbox, kind, schema)

    # The second is named like a generation, and still has a flavor of its own.
    sets = {"a": specs.demand(1, 3, taints=["team=ml:NoSchedule"]), "v6e": specs.fixed(1)}
    foundation = {"kueue": {"clusterQueue": "tpu", "topology": True}}
    config = specs.config(sandbox.cluster, sets, foundation=foundation, provisioningRequests=True)
    program = mocks.declare(config)
    program.apply(sandbox)
    fleet.up(sets)
    assert len({it.urn for it in program.all(":ResourceFlavor")}) == 4
    before_the_queue = (*program.all(":ResourceFlavor"), program.one(":AdmissionCheck"))
    assert {it.urn for it in before_the_queue} <= program.needs(program.one(":ClusterQueue"))

    config = sandbox.kube.get(f"{API}/provisioningrequestconfigs/tpu-pools-test")["spec"]
    assert config["provisioningClassName"] == "tpu-pools-test"
    assert config["podSetUpdates"]["nodeSelector"] == [
        {"key": "tpu-pools/holder", "valueFromProvisioningClassDetail": "Holder"}
    ]
    shared = sandbox.kube.get(f"{API}/resourceflavors/tpu-pools-test.topology.v6e")["spec"]
    levels = sandbox.kube.get(f"{API}/topologies/{shared['topologyName']}")["spec"]["levels"]
    for node in sandbox.kube.nodes():
        labels = node["metadata"]["labels"]
        assert shared["nodeLabels"].items() <= labels.items()
        assert {it["nodeLabel"] for it in levels} <= labels.keys()

    spec = sandbox.kube.get(f"{API}/resourceflavors/tpu-pools-test.a")["spec"]
    pod = sandbox.kube.run_pod(
        "job", node_selector=spec["nodeLabels"], tolerations=spec["nodeTaints"]
    )
    nodes = sandbox.kube.nodes(specs.name("a", 0))
    assert pod["spec"]["nodeName"] in [node["metadata"]["name"] for node in nodes]
