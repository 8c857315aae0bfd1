"""Kueue's flavors and quota."""

import pytest

from tests.foundation import mocks
from tests.support import specs
from tests.support.waiting import eventually
from tpu_pools import SpecError
from tpu_pools.resources.foundation.kueue import kueue_objects, quotas
from tpu_pools.spec.fleet import FleetSpec

API = "/apis/kueue.x-k8s.io/v1beta2"
BIG = {"reservation": "big"}
TEXT = {"type": "string"}


def parse(sets, chips=None):
    reservations = {"big": {"name": "big", "chips": chips}}
    return FleetSpec.parse(specs.config("p/us-east5/c", sets, reservations=reservations))


def having(**properties):
    return {"type": "object", "properties": properties}


def many(item, most):
    return {"type": "array", "items": item, "minItems": 1, "maxItems": most}


def define(sandbox, kind, spec):
    """Kueue's own field names and limits. An apply with any other field is refused."""
    plural, schema = f"{kind.lower()}s", {"openAPIV3Schema": having(spec=spec)}
    sandbox.kube.apply(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.kueue.x-k8s.io"},
            "spec": {
                "group": "kueue.x-k8s.io",
                "scope": "Cluster",
                "names": {"kind": kind, "plural": plural},
                "versions": [
                    {"name": "v1beta2", "served": True, "storage": True, "schema": schema}
                ],
            },
        }
    )
    eventually(lambda: sandbox.kube.status(API) == 200 and plural in str(sandbox.kube.get(API)))


@pytest.mark.parametrize(
    ("sets", "budget", "pools"),
    [
        ({"a": specs.demand(0, 5)}, 8, [5]),
        ({"a": specs.demand(0, 5, capacity=BIG)}, None, [5]),
        ({"a": specs.demand(0, 5, capacity=BIG)}, 30, [3]),
        ({"a": specs.demand(0, 5, capacity=[BIG, "spot"])}, 8, [5]),
        ({"a": specs.demand(0, 5, capacity=[BIG, {"type": "spot", "max": 1}])}, 16, [3]),
        ({"a": specs.demand(0, 5, capacity=BIG | {"max": 2})}, 80, [2]),
        (
            {
                "a": specs.demand(1, 5, capacity=BIG),
                "b": specs.demand(0, 5, capacity=BIG, priority=1),
            },
            40,
            [1, 4],
        ),
    ],
)
def test_quota_follows_the_maximums_within_the_budgets(sets, budget, pools):
    assert list(quotas(parse(sets, budget)).values()) == [8 * each for each in pools]


def test_more_sets_than_a_queue_holds_are_refused():
    fleet = parse({f"s{i}": specs.fixed(1) for i in range(65)})
    assert len(kueue_objects(fleet, None)) == 65
    with pytest.raises(SpecError, match=r"clusterQueue: .* 64 flavors .* 65 sets"):
        kueue_objects(fleet, "tpu")


def test_the_api_server_takes_the_objects_and_a_flavor_fits_its_nodes(sandbox, fleet):
    flavor = having(
        nodeLabels={"type": "object", "additionalProperties": TEXT, "maxProperties": 8},
        nodeTaints=many(having(key=TEXT, value=TEXT, effect=TEXT), 8),
        tolerations=many(having(key=TEXT, operator=TEXT, effect=TEXT), 8),
    )
    quota = having(name=TEXT, resources=many(having(name=TEXT, nominalQuota=TEXT), 64))
    group = having(coveredResources=many(TEXT, 64), flavors=many(quota, 64))
    define(sandbox, "ResourceFlavor", flavor)
    define(
        sandbox, "ClusterQueue", having(namespaceSelector=having(), resourceGroups=many(group, 16))
    )

    sets = {"a": specs.demand(1, 3, taints=["team=ml:NoSchedule"]), "b": specs.fixed(1)}
    config = specs.config(sandbox.cluster, sets, foundation={"kueue": {"clusterQueue": "tpu"}})
    mocks.declare(config).apply(sandbox)
    fleet.up(sets)

    queue = sandbox.kube.get(f"{API}/clusterqueues/tpu")["spec"]
    assert queue["namespaceSelector"] == {}
    tpus, others = queue["resourceGroups"]
    assert {each["name"]: each["resources"] for each in tpus["flavors"]} == {
        "tpu-pools-test.a": [{"name": "google.com/tpu", "nominalQuota": "24"}],
        "tpu-pools-test.b": [{"name": "google.com/tpu", "nominalQuota": "8"}],
    }
    assert "spec" not in sandbox.kube.get(f"{API}/resourceflavors/{others['flavors'][0]['name']}")

    spec = sandbox.kube.get(f"{API}/resourceflavors/tpu-pools-test.a")["spec"]
    pod = sandbox.kube.run_pod(
        "job", node_selector=spec["nodeLabels"], tolerations=spec["nodeTaints"]
    )
    nodes = sandbox.kube.nodes(specs.name("a", 0))
    assert pod["spec"]["nodeName"] in [node["metadata"]["name"] for node in nodes]
