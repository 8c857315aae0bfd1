"""Unknown values, overrides, pins, plug-ins and other resource types all meet the rules."""

import itertools
import json
import subprocess
import sys

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.policies.judging import affinity, batch, judge, node_pool
from tests.support.specs import ZONE, demand, elastic, fixed
from tpu_policies import reading, totals
from tpu_policies.families import select
from tpu_pools import SpecError
from tpu_pools.spec.deferred import UNKNOWN
from tpu_pools.spec.prices import price_per_hour

STRICT = {
    "spot-allowed": {"allowed": False},
    "reservation-required": {"aboveChips": 4},
    "reservation-allowed": {"reservations": ["projects/acme-ml/reservations/r"]},
    "topology-allowed-zones": {"zones": ["us-east5-a"]},
    "fleet-max-chips": {"maxChips": 4},
    "fleet-max-price": {"maxUsdPerHour": 1},
}


@pytest.mark.parametrize("key", ["name", "project", "location"])
def test_an_unknown_part_of_the_cluster_puts_off_no_rule_that_can_do_without(key):
    spec = fixed(1, capacity=["spot", {"reservation": "other"}], serviceAccount=UNKNOWN)
    outcome = judge(STRICT, batch({"a": spec}, cluster={key: UNKNOWN}))
    assert (outcome.violations.keys(), outcome.put_off) == (STRICT.keys(), set())


def test_an_unknown_project_puts_off_only_the_reservation_that_depends_on_it():
    sets = {name: fixed(1, capacity={"reservation": name}) for name in ("r", "s")}
    outcome = judge(STRICT, batch(sets, cluster={"project": UNKNOWN}))
    assert outcome.put_off == {"reservation-allowed"}
    assert outcome.violations["reservation-allowed"].startswith("set s: ")


def test_a_zone_that_follows_an_unknown_location_excuses_no_other_entry():
    spec = fixed(1, zone=None, capacity=["spot", {"type": "on-demand", "zone": ZONE}])
    outcome = judge(STRICT, batch({"a": spec}, cluster={"location": UNKNOWN}))
    assert outcome.put_off == {"topology-allowed-zones", "topology-known-zone", "fleet-max-price"}
    assert {"spot-allowed", "topology-allowed-zones", "fleet-max-chips"} <= {*outcome.violations}


@pytest.mark.parametrize(
    ("props", "put_off"),
    [
        ({"cluster": UNKNOWN}, set()),
        ({"nodeCount": UNKNOWN}, {"topology-valid", "fleet-max-chips", "fleet-max-price"}),
    ],
)
def test_an_unknown_value_of_a_hand_written_pool_puts_off_only_its_rules(props, put_off):
    outcome = judge(STRICT, node_pool({"spot": True, "serviceAccount": UNKNOWN}, **props))
    assert outcome.put_off == put_off
    assert "spot-allowed" in outcome.violations


def test_a_workload_policy_whose_name_is_unknown_counts_as_named():
    pool = node_pool(
        {"machineType": "tpu7x-standard-4t"},
        placementPolicy={"tpuTopology": "2x2x4", "policyName": UNKNOWN},
    )
    outcome = judge({}, pool)
    assert (outcome.violations.keys(), outcome.put_off) == ({"topology-known-zone"}, set())


def test_a_pool_inside_a_cluster_is_judged_beside_one_that_is_unknown():
    pools = [{"nodeConfig": {"machineType": UNKNOWN}}, node_pool({"spot": True})[1]]
    outcome = judge(STRICT, (reading.CLUSTER, {"location": "us-east5", "nodePools": pools}))
    assert outcome.violations["spot-allowed"].startswith("nodePools[1] of cluster mine-0: ")
    assert "spot-allowed" in outcome.put_off


def test_a_short_reservation_name_belongs_to_the_providers_project():
    pool = node_pool(affinity("r"), cluster="training")
    for project, passes in [("acme-ml", True), ("other", False)]:
        found = judge(STRICT, pool, provider={"project": project}).violations
        assert ("reservation-allowed" not in found) == passes


def test_a_set_whose_scaling_policy_is_not_installed_is_judged_by_its_bounds():
    type, props = batch({"a": fixed(1)})
    props["fleet"]["sets"]["a"]["scaling"] = {"policy": "theirs", "min": 0, "max": 9, "gain": 2}
    assert "can reach 72 chips" in judge(STRICT, (type, props)).violations["fleet-max-chips"]


@pytest.mark.parametrize(
    "raw",
    [
        {"config": {"spot": True}},
        {"config": {"machine_type": "ct5p-hightpu-4t"}},
        {"config": affinity("secret")},
        {"config": {"labels": {"cloud.google.com/gke-tpu-ici-resiliency": "true"}}},
        {"locations": ["us-east5-c"]},
        {"initialNodeCount": 64},
        {"autoscaling": {"enabled": True, "maxNodeCount": 64}},
        {"placement_policy": {"tpuTopology": "16x16"}},
    ],
)
def test_a_node_pool_override_of_anything_judged_is_refused_by_the_program_and_the_pack(raw):
    with pytest.raises(SpecError):
        batch({"a": fixed(1, nodePool=raw)})
    type, props = batch({"a": fixed(1)})
    props["fleet"]["sets"]["a"]["nodePool"] = raw
    assert judge({}, (type, props)).violations.keys() == select().keys()


def test_a_pin_cannot_take_a_set_past_the_size_that_was_judged(fleet):
    fleet.up({"a": demand(0, 3)})
    client = fleet.client()
    with pytest.raises(SpecError, match="outside the bounds"):
        client.create_pools_to("a", 4)
    client.create_pools_to("a", 3, wait=True)

    smaller = {"a": demand(0, 2)}
    assert not judge({"fleet-max-chips": {"maxChips": 16}}, batch(smaller)).violations
    fleet.up(smaller)
    client.reconcile(wait=True)
    assert len(fleet.pools()) == 2


def test_a_pool_is_read_as_the_gcp_sdk_sends_it():
    script = """
import json, pulumi, pulumi_gcp as gcp

class Printer(pulumi.runtime.Mocks):
    def new_resource(self, args):
        print(json.dumps([args.typ, args.inputs]))
        return args.name, args.inputs

    def call(self, args):
        return {}

pulumi.runtime.set_mocks(Printer())
pulumi.runtime.test(lambda: gcp.container.NodePool(
    "mine", cluster="training", project="acme-ml", node_locations=["us-east5-b"],
    autoscaling={"total_max_node_count": 4}, placement_policy={"type": "", "tpu_topology": "4x4"},
    node_config={
        "machine_type": "ct6e-standard-4t", "spot": True,
        "reservation_affinity": {
            "consume_reservation_type": "SPECIFIC_RESERVATION", "values": ["secret"]
        },
    },
).id)()
"""
    sent = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    found = judge(STRICT, sent).violations
    assert found.keys() == {*STRICT, "spot-not-with-reservation"}
    assert "can reach 16 chips" in found["fleet-max-chips"]


def test_a_name_cannot_bring_the_engines_markup_into_a_message():
    found = judge(STRICT, node_pool(nodeLocations=["<{%fg 1%}>\x1b[2J"])).violations
    assert "<{%" not in found["topology-allowed-zones"]
    assert "\x1b" not in found["topology-allowed-zones"]


def test_the_pack_imports_no_client_and_its_folder_is_free_to_find():
    script = """
import sys, tpu_policies
assert (tpu_policies.PACK / "PulumiPolicy.yaml").is_file() and "pydantic" not in sys.modules
import tpu_policies.config
assert "pulumi" not in sys.modules
import tpu_policies.server
heavy = ("google.cloud", "google.auth", "lightkube", "pulumi_gcp", "tpu_pools.client")
assert not [name for name in sys.modules if name.startswith(heavy)]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


SHAPES = ["v6e-4", "v6e-16", "v5p-16"]
ENTRIES = [{"type": kind} for kind in ("spot", "on-demand", "flex-start")] + [
    {"type": "spot", "zone": "us-east5-a"},
    {"reservation": "r"},
]


@st.composite
def small_sets(draw):
    entries = draw(st.permutations(ENTRIES))[: draw(st.integers(1, 3))]
    caps = [draw(st.none() | st.integers(0, 3)) for _ in entries]
    low, high = sorted([draw(st.integers(0, 4)), draw(st.integers(0, 4))])
    assume(None in caps or sum(caps) >= low)
    capacity = [{**entry, "max": cap} for entry, cap in zip(entries, caps, strict=True)]
    return elastic(low, high, capacity=capacity, accelerator=draw(st.sampled_from(SHAPES)))


def spreads(pools):
    """Every way that a set can stand: (chips, spot chips, USD an hour)."""
    low, high = pools.bounds
    ranges = [range((high if offer.max is None else offer.max) + 1) for offer in pools.offers]
    for counts in itertools.product(*ranges):
        if low <= sum(counts) <= high:
            on = list(zip(counts, pools.offers, strict=True))
            yield (
                sum(counts) * pools.shape.chips,
                sum(n for n, offer in on if offer.type == "spot") * pools.shape.chips,
                sum(n * price_per_hour(pools.shape, offer.type, offer.zone) for n, offer in on),
            )


@settings(max_examples=60)
@given(small_sets(), small_sets(), st.integers(0, 99))
def test_the_totals_are_the_worst_of_every_way_that_the_sets_can_stand(a, b, percent):
    type, props = batch({"a": a, "b": b})
    fleet = reading.read(type, "", props, {})
    states = [
        [sum(pair) for pair in zip(*both, strict=True)]
        for both in itertools.product(*map(spreads, fleet.members))
    ]
    assert sum(map(totals.most_chips, fleet.members)) == max(state[0] for state in states)
    assert sum(totals.most_per_hour(each, {}) for each in fleet.members) == pytest.approx(
        max(state[2] for state in states)
    )
    rule = select()["spot-max-share"]
    refused = rule.evaluate(fleet, rule.settings(max_percent=percent)).violations
    assert bool(refused) == any(100 * spot > percent * chips for chips, spot, _ in states)
