"""Which differences between a pool and its set need new nodes."""

import pytest

from tests.spec.builders import ACCOUNT, NETWORK, SCOPES, as_gke_returns, body_of, fleet_with
from tpu_pools.spec.drift import recreate_reasons, settings_fingerprint


def raw_config(**fields):
    return {"nodePool": {"config": fields}}


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"accelerator": "v6e-32"}, "shape v6e-16 → v6e-32"),
        ({"diskType": "hyperdisk-balanced"}, "diskType pd-balanced → hyperdisk-balanced"),
        ({"diskSizeGb": 10}, "diskSizeGb 100 → 10"),
        ({"maxPodsPerNode": 32}, "maxPodsPerNode 15 → 32"),
        ({"serviceAccount": ACCOUNT}, f"serviceAccount unset → {ACCOUNT}"),
        ({"oauthScopes": SCOPES}, "oauthScopes "),
        (raw_config(gvnic={"enabled": True}), "gvnic.enabled unset → true"),
        (raw_config(shieldedInstanceConfig={"enableSecureBoot": False}), "shieldedInstanceConfig"),
        ({"nodePool": {"version": "1.35"}}, "version 1.34.1-gke.100 → 1.35"),
        ({"nodePool": {"networkConfig": NETWORK}}, "networkConfig.additionalNodeNetworkConfigs"),
    ],
)
def test_a_setting_that_needs_new_nodes_is_a_reason(keys, reason):
    before, after = fleet_with(), fleet_with(**keys)
    (found,) = recreate_reasons(after, "a", as_gke_returns(body_of(before)))
    assert found.startswith(reason)
    assert settings_fingerprint(after, "a") != settings_fingerprint(before, "a")


@pytest.mark.parametrize(
    "keys",
    [
        {"labels": {"a": "b"}, "taints": "a:NoSchedule", "leaseOnly": True, "smartRepair": True},
        {"autoRepair": False, "autoUpgrade": True, "resourceLabels": {"a": "b"}},
        {"zone": "us-east5-a", "capacity": "on-demand", "priority": 3},
        {"accelerator": "v6e", "topology": "4x4"},
        {"nodePool": {"upgradeSettings": {"maxSurge": 2}, "config": {"labels": {"a": "b"}}}},
    ],
)
def test_other_changes_are_no_reason_and_keep_the_fingerprint(keys):
    before, after = fleet_with(), fleet_with(**keys)
    assert recreate_reasons(after, "a", as_gke_returns(body_of(before))) == ()
    assert settings_fingerprint(after, "a") == settings_fingerprint(before, "a")


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"confidentialStorage": False},
        {"nodePool": {"version": "1.33"}},
        {"nodePool": {"networkConfig": {"subnetwork": "sub", "createPodRange": True}}},
        raw_config(imageType="cos_containerd", localSsdCount=0, gvnic={"enabled": False}),
        raw_config(kubeletConfig={"podPidsLimit": 4096}),
    ],
)
def test_neither_our_defaults_nor_gkes_spelling_is_a_reason(keys):
    made_elsewhere = {
        "placementPolicy": {"type": "COMPACT", "tpuTopology": "4x4"},
        "maxPodsConstraint": {"maxPodsPerNode": "110"},
        "networkConfig": {"subnetwork": "projects/p/regions/r/subnetworks/sub"},
        "config": {"machineType": "ct6e-standard-4t", "kubeletConfig": {"podPidsLimit": "4096"}},
    }
    assert recreate_reasons(fleet_with(**keys), "a", as_gke_returns(made_elsewhere)) == ()
