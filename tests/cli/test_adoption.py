"""What `init --from-cluster` makes of each pool: a set that declares it, or words on why not."""

import pytest

from tests.spec.builders import AUTH, GKE_DEFAULT_SCOPES
from tests.support import specs
from tpu_pools import Cluster
from tpu_pools.adoption.proposal import propose
from tpu_pools.gke import reading
from tpu_pools.spec.node_pool import merge

GKE = "cloud.google.com/"
DESCRIPTION = {
    "currentMasterVersion": "1.34.3-gke.100",
    "ipAllocationPolicy": {"useIpAliases": True, "clusterSecondaryRangeName": "pods"},
}
FROM_GKE = {
    "status": "RUNNING",
    "etag": "1",
    "version": "1.34.3-gke.100",
    "management": {"autoRepair": True, "autoUpgrade": True},
    "maxPodsConstraint": {"maxPodsPerNode": "15"},
    "networkConfig": {"podRange": "pods", "podIpv4CidrBlock": "10.4.0.0/14"},
    "config": {
        "imageType": "COS_CONTAINERD",
        "serviceAccount": "default",
        "metadata": {"disable-legacy-endpoints": "true"},
        "resourceLabels": {"goog-gke-tpu-node-pool-type": "multi-host"},
        "taints": [{"key": "google.com/tpu", "value": "present", "effect": "NO_SCHEDULE"}],
    },
}


def proposed(**pools):
    bodies = (merge(merge(FROM_GKE, specs.foreign_pool(n)), more) for n, more in pools.items())
    live = [reading.pool(body, "acme-ml", None) for body in bodies]
    return propose("prod", Cluster.parse("acme-ml/us-east5/c"), DESCRIPTION, live)


def labelled(labels):
    return {"config": {"labels": labels}}


@pytest.mark.parametrize(
    "name", ["compute-class", "gke-tpu-dra-driver", "gke-nodepool-group-name", "gke-workload-type"]
)
def test_pools_that_gke_would_treat_differently_get_a_set_each(name):
    one, other = ({GKE + name: value} for value in ("true", "false"))
    adoption = proposed(a=labelled(one), b=labelled(other), c={})
    assert [keys.get("labels") for keys in adoption.sets.values()] == [one, other, None]
    assert adoption.undeclared == {}


def test_a_pool_with_queued_provisioning_is_left_out():
    queued = {"queuedProvisioning": {"enabled": True}, "config": {"flexStart": True}}
    adoption = proposed(queued=queued, system={"config": {"machineType": "e2-standard-4"}})
    assert adoption.sets == {}
    assert "queued provisioning" in adoption.left_out["queued"]
    assert adoption.left_out["system"] == "it has no TPUs"


@pytest.mark.parametrize("placement", [{}, {"placementPolicy": {"tpuTopology": ""}}])
def test_a_pool_that_was_resized_to_nothing_is_left_out(placement):
    adoption = proposed(empty={"initialNodeCount": 0} | placement)
    assert adoption.sets == {}
    assert "resized to 0 nodes" in adoption.left_out["empty"]


def test_scopes_are_told_only_where_a_replacement_would_have_others():
    def having(*scopes):
        return {"config": {"oauthScopes": [AUTH + scope for scope in scopes]}}

    adoption = proposed(usual=having(*reversed(GKE_DEFAULT_SCOPES)), wide=having("cloud-platform"))
    assert adoption.undeclared == {
        "v6e-8-on-demand": {f'config.oauthScopes: ["{AUTH}cloud-platform"]': ["wide"]}
    }


def test_whatever_a_replacement_would_lack_is_told():
    adoption = proposed(
        a=labelled({"own": "x", "node.gke.io/odd": "y"}),
        b={"version": "1.33.1-gke.1", "networkConfig": {"podRange": "spare"}},
        c={"config": {"gvnic": {"enabled": True}, "fieldOfNextYear": [1]}},
        d={"config": {"gvnic": {"enabled": True}}},
    )
    assert adoption.undeclared == {
        "v6e-8-on-demand": {
            'config.labels.own: "x"': ["a"],
            'config.labels.node.gke.io/odd: "y"': ["a"],
            'version: "1.33.1-gke.1"': ["b"],
            'networkConfig.podRange: "spare"': ["b"],
            "config.gvnic.enabled: true": ["c", "d"],
            "config.fieldOfNextYear: [1]": ["c"],
        }
    }


def test_auto_repair_stays_off():
    [keys] = proposed(a={"management": {"autoRepair": False}}).sets.values()
    assert keys["autoRepair"] is False
