import json

import pytest
from google.cloud.container_v1 import NodeConfig, NodePool

from tests.spec.builders import (
    ACCOUNT,
    AUTH,
    GKE_DEFAULT_SCOPES,
    NETWORK,
    SCOPES,
    a_set,
    as_gke_returns,
    body_of,
    config,
    fleet_with,
    problems,
    through_pulumi,
)
from tpu_pools.gke import reading
from tpu_pools.spec import body as bodies
from tpu_pools.spec.body import ClusterTraits
from tpu_pools.spec.drift import recreate_reasons
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.live import budget_of, gke_taint, read_pool
from tpu_pools.spec.node_pool import CLOSED_FIELDS, OPEN_FIELDS, merge

DRA = "cloud.google.com/gke-networking-dra-driver"
SUB_BLOCK = "projects/other/reservations/r/reservationBlocks/b/reservationSubBlocks/s"


def reserved(ref):
    key = "compute.googleapis.com/reservation-name"
    affinity = {"consumeReservationType": "SPECIFIC_RESERVATION", "key": key, "values": [ref]}
    return {"config": {"reservationAffinity": affinity}}


# A set's keys, and what its create body must carry.
DECLARATIONS = {
    "multi-host": (
        {"capacity": "on-demand"},
        {
            "initialNodeCount": 4,
            "locations": ["us-east5-b"],
            "placementPolicy": {"type": "COMPACT", "tpuTopology": "4x4"},
            "config": {"reservationAffinity": {"consumeReservationType": "NO_RESERVATION"}},
        },
    ),
    "flex-start": (
        {"capacity": ["flex-start", "spot"], "autoRepair": True},
        {
            "initialNodeCount": 0,
            "autoscaling": {"enabled": True, "maxNodeCount": 4, "locationPolicy": "ANY"},
            "management": {"autoRepair": False},
            "config": {
                "flexStart": True,
                "reservationAffinity": {"consumeReservationType": "NO_RESERVATION"},
            },
        },
    ),
    **{
        ref: ({"capacity": {"reservation": ref}}, reserved(ref))
        for ref in ("projects/other/reservations/r", "r/reservationBlocks/b", SUB_BLOCK)
    },
    "xpk v6e": (
        {
            "capacity": {"reservation": "r"},
            "oauthScopes": SCOPES,
            "maxPodsPerNode": 15,
            "labels": {DRA: True},
            "nodePool": {
                "version": "1.33.5-gke.1200",
                "config": {"gvnic": {"enabled": "yes"}},
                "networkConfig": {"acceleratorNetworkProfile": "auto"},
            },
        },
        {
            "version": "1.33.5-gke.1200",
            "maxPodsConstraint": {"maxPodsPerNode": "15"},
            "networkConfig": {"acceleratorNetworkProfile": "auto"},
            "config": {"gvnic": {"enabled": True}, "oauthScopes": SCOPES, "labels": {DRA: "true"}},
        },
    ),
    "xpk tpu7x": (
        {"accelerator": "tpu7x-16", "workloadPolicy": "mine"},
        {
            "placementPolicy": {"policyName": "mine"},
            "config": {"spot": True, "diskType": "hyperdisk-balanced"},
        },
    ),
    "cluster-toolkit": (
        {
            "accelerator": None,
            "machineType": "ct6e-standard-4t",
            "topology": "4x4",
            "scaling": {"policy": "fixed", "size": 2},
            "capacity": {"reservation": "r"},
            "diskType": "hyperdisk-balanced",
            "diskSizeGb": 100,
            "autoUpgrade": True,
            "serviceAccount": ACCOUNT,
            "nodePool": {"networkConfig": NETWORK},
        },
        {
            "management": {"autoUpgrade": True},
            "networkConfig": NETWORK,
            "config": {
                **reserved("r")["config"],
                "diskType": "hyperdisk-balanced",
                "diskSizeGb": 100,
                "serviceAccount": ACCOUNT,
                "shieldedInstanceConfig": {"enableSecureBoot": True},
            },
        },
    ),
    "kubernetes-engine-samples": (
        {
            "accelerator": None,
            "machineType": "ct6e-standard-8t",
            "nodePool": {
                "config": {
                    "gcfs_config": {"enabled": True},
                    "workload_metadata_config": {"mode": "GKE_METADATA"},
                }
            },
        },
        {
            "initialNodeCount": 1,
            "config": {
                "gcfsConfig": {"enabled": True},
                "workloadMetadataConfig": {"mode": "GKE_METADATA"},
            },
        },
    ),
    "axlearn": (
        {
            "accelerator": "v5p-128",
            "job": {"namespace": "ml", "name": "run", "priorityLabel": 3},
            "locationHint": "cell-1",
            "iciResiliency": False,
            "smartRepair": True,
            "confidentialStorage": True,
            "bootDiskKmsKey": "projects/p/locations/l/keyRings/r/cryptoKeys/k",
            "taints": ["google.com/tpu=present:NoSchedule"],
        },
        {
            "config": {
                "enableConfidentialStorage": True,
                "bootDiskKmsKey": "projects/p/locations/l/keyRings/r/cryptoKeys/k",
                "labels": {
                    "pre-provisioner-id": "run",
                    "job-priority": "3",
                    "cloud.google.com/gke-location-hint": "cell-1",
                    "cloud.google.com/gke-tpu-ici-resiliency": "false",
                    "cloud.google.com/gke-tpu-auto-restart": "true",
                },
            }
        },
    ),
}


@pytest.mark.parametrize(("keys", "carried"), DECLARATIONS.values(), ids=DECLARATIONS)
def test_the_body_carries_the_declaration_and_then_shows_no_change(keys, carried):
    fleet = FleetSpec.parse(through_pulumi(fleet_with(**keys).to_wire()))
    body = body_of(fleet)
    assert merge(body, carried) == body
    assert ".0" not in json.dumps(body)

    pool = as_gke_returns(body)
    live, offer = read_pool(pool, "acme-ml"), fleet.offers("a")[0]
    assert recreate_reasons(fleet, "a", pool) == ()
    assert live.shape == fleet.sets["a"].shape
    assert live.fits(offer)
    assert budget_of(fleet, live) == offer.budget
    assert (live.labels, live.taints) == (bodies.pool_labels(fleet, "a", 0), ())


@pytest.mark.parametrize("name", ["v6e-1x1", "v6e-2x2", "v5p-2x2x1", "tpu7x-2x2x1"])
def test_a_single_host_pool_has_one_node_and_no_placement(name):
    body = body_of(fleet_with(accelerator=name))
    assert body["initialNodeCount"] == 1
    assert "placementPolicy" not in body


def test_tpu7x_names_a_workload_policy_and_no_placement_type():
    sets = {"a": a_set(accelerator="tpu7x-2x2x2"), "b": a_set()}
    fleet = FleetSpec.parse(config(sets=sets))
    policy = {"policyName": "tpu-pools-prod-2x2x2", "tpuTopology": "2x2x2"}
    assert body_of(fleet, "a")["placementPolicy"] == policy
    assert bodies.workload_policy_name(fleet, "b") is None


def test_defaults_follow_the_cluster():
    plain = body_of(fleet_with())
    managed = body_of(fleet_with(), traits=ClusterTraits(True, True))
    assert (plain["management"]["autoUpgrade"], managed["management"]["autoUpgrade"]) == (
        False,
        True,
    )
    assert "workloadMetadataConfig" not in plain["config"]
    assert managed["config"]["workloadMetadataConfig"] == {"mode": "GKE_METADATA"}


ON_A_CHANNEL = reading.traits({"releaseChannel": {"channel": "REGULAR"}})


@pytest.mark.parametrize(
    ("keys", "excluded"),
    [
        ({}, True),
        ({"autoUpgrade": False}, True),
        ({"nodePool": {"management": {"autoUpgrade": False}}}, True),
        ({"autoUpgrade": True}, False),
        ({"nodePool": {"management": {"autoUpgrade": True}}}, False),
    ],
)
def test_a_release_channel_gets_an_exclusion_in_place_of_auto_upgrade_off(keys, excluded):
    pool = as_gke_returns(body_of(fleet_with(**keys), traits=ON_A_CHANNEL))
    exclusion = {"exclusionUntilEndOfSupport": {"enabled": True}}
    assert pool["management"]["autoUpgrade"]
    assert pool.get("maintenancePolicy") == (exclusion if excluded else None)
    assert "maintenancePolicy" not in body_of(fleet_with(**keys))


def test_an_upgrade_needs_no_spare_chips_unless_the_set_has_settings_of_its_own():
    body = body_of(fleet_with(capacity={"reservation": "r"}), traits=ON_A_CHANNEL)
    assert body["upgradeSettings"] == {"strategy": "SURGE", "maxSurge": 0, "maxUnavailable": 1}
    own = {"upgradeSettings": {"maxSurge": 2}}
    assert body_of(fleet_with(nodePool=own))["upgradeSettings"] == own["upgradeSettings"]
    assert "upgradeSettings" not in body_of(fleet_with(capacity="flex-start"))


@pytest.mark.parametrize(
    ("addresses", "sent"),
    [({"useIpAliases": True}, True), ({"useRoutes": True}, False), ({}, False)],
)
@pytest.mark.parametrize("keys", [{}, {"maxPodsPerNode": 32}])
def test_only_a_vpc_native_cluster_is_sent_a_limit_on_pods(addresses, sent, keys):
    traits = reading.traits({"ipAllocationPolicy": addresses})
    assert ("maxPodsConstraint" in body_of(fleet_with(**keys), traits=traits)) == sent


@pytest.mark.parametrize("name", ["compute-class", "gke-tpu-dra-driver"])
def test_the_labels_that_gke_leaves_to_users_can_be_declared(name):
    label = {f"cloud.google.com/{name}": "true"}
    assert label.items() <= body_of(fleet_with(labels=label))["config"]["labels"].items()


def test_raw_labels_and_taints_add_to_ours():
    raw = {"labels": {"my_key": 2}, "taints": [{"key": "b", "effect": "NO_EXECUTE"}]}
    fleet = fleet_with(leaseOnly=True, taints="a=1:NoSchedule", nodePool={"config": raw})
    sent, taints = body_of(fleet)["config"], bodies.pool_taints(fleet, "a")
    assert sent["labels"] == {"my_key": "2", "tpu-pools/fleet": "prod", "tpu-pools/set": "a"}
    assert [str(taint) for taint in taints] == [
        "a=1:NoSchedule",
        "b:NoExecute",
        "tpu-pools/lease-only=a:NoSchedule",
    ]
    assert sent["taints"] == [gke_taint(taint) for taint in taints]
    assert read_pool(as_gke_returns(body_of(fleet)), "acme-ml").taints == taints


def test_nodes_match_the_selector_and_only_the_job_key_differs_by_pool():
    fleet = fleet_with(job={"name": "run"}, priority=7)
    labels = bodies.node_labels(fleet, "a", fleet.offers("a")[0])
    assert bodies.node_selector("prod", "a", fleet.sets["a"].shape).items() <= labels.items()
    assert (labels["cloud.google.com/gke-spot"], labels["job-priority"]) == ("true", "7")
    first, second = (bodies.pool_labels(fleet, "a", index).items() for index in (0, 1))
    assert {key for key, _ in first ^ second} == {"job-key"}
    assert "job-key" not in labels


@pytest.mark.parametrize(
    "raw",
    [
        {"name": "x"},
        {"initial_node_count": 8},
        {"InitialNodeCount": 8},
        {"locations": ["us-east5-a"]},
        {"autoscaling": {"enabled": True}},
        {"placement_policy": None},
        {"queuedProvisioning": {"enabled": True}},
        {"config": None},
        {"config": []},
        {"config": "x"},
        {"config.spot": True},
        {"config": {"machine_type": "n2-standard-4"}},
        {"config": {"spot": False}},
        {"config": {"preemptible": True}},
        {"config": {"flex_start": True}},
        {"config": {"reservation_affinity": {}}},
        {"config": {"labels": None}},
        {"config": {"labels": [{"key": "tpu-pools/set", "value": "b"}]}},
        {"config": {"labels": {"tpu-pools/fleet": "other"}}},
        {"config": {"labels": {"cloud.google.com/gke-tpu-ici-resiliency": "false"}}},
        {"config": {"resource_labels": {"tpu-pools-fleet": "other"}}},
        {"config": {"disk_type": "pd-ssd", "diskType": "pd-ssd"}},
    ],
    ids=json.dumps,
)
def test_raw_fields_cannot_get_round_the_policies(raw):
    (path,) = problems(fleet_with, nodePool=raw)
    assert path.startswith("sets.a.nodePool.")


def test_the_listed_raw_fields_are_googles():
    types = {(): NodePool, ("config",): NodeConfig}
    listed = [*CLOSED_FIELDS, *((*at, name) for at, names in OPEN_FIELDS.items() for name in names)]
    listed.remove(("config", "hostMaintenancePolicy"))  # Only the beta API has it.
    for *parent, name in listed:
        assert name in types[tuple(parent)].pb().DESCRIPTOR.fields_by_camelcase_name


@pytest.mark.parametrize(
    ("of_fleet", "of_set", "scopes"),
    [
        (None, {}, GKE_DEFAULT_SCOPES),
        (ACCOUNT, {"serviceAccount": "default"}, GKE_DEFAULT_SCOPES),
        (ACCOUNT, {}, ["cloud-platform"]),
        (None, {"serviceAccount": ACCOUNT}, ["cloud-platform"]),
        (None, {"nodePool": {"config": {"serviceAccount": ACCOUNT}}}, ["cloud-platform"]),
        (None, {"oauthScopes": AUTH + "cloud-platform"}, ["cloud-platform"]),
    ],
)
def test_only_a_named_service_account_gets_every_scope(of_fleet, of_set, scopes):
    fleet = FleetSpec.parse(config(sets={"a": a_set(**of_set)}, defaultServiceAccount=of_fleet))
    assert body_of(fleet)["config"]["oauthScopes"] == [AUTH + scope for scope in scopes]


@pytest.mark.parametrize("entry", [{"type": "spot"}, {"type": "flex-start"}, {"reservation": "r"}])
def test_any_reservation_is_for_on_demand_entries(entry):
    found = problems(fleet_with, capacity=entry | {"anyReservation": True})
    assert "on-demand" in found["sets.a.capacity.anyReservation"]
