"""Every rule, on each side of its line."""

import re

import pytest
import yaml

from tests.manual.pages import stack_keys
from tests.policies.judging import affinity, batch, judge, node_pool
from tests.support.project import ROOT
from tests.support.specs import demand, elastic, fixed
from tpu_policies.families import select

FULL = "projects/acme-ml/reservations/r"
THEIRS = "projects/other/reservations/r"
ICI = {"labels": {"cloud.google.com/gke-tpu-ici-resiliency": "true"}}
JOB = {"name": "train"}
V5P = {"accelerator": "v5p-16", "zone": "us-east5-a"}
R = {"reservation": "r"}


MOVING = {"capacity": ["spot", "on-demand"], "returnToPreferred": True}


def scheduled(size):
    scaling = {"policy": "fixed", "size": 1, "schedule": [{"days": "sun", "size": size}]}
    return batch({"a": fixed(1) | {"scaling": scaling}})


def guaranteeing(chips):
    return batch({"a": fixed(2)}, teams={"lab": {"guaranteed": {"v6e": chips}}})


def one(size=1, **keys):
    return batch({"a": fixed(size, **keys)})


def on_r(chips, **sets):
    return batch(sets, reservations={"r": {"name": "r", "chips": chips}})


def tpu7x(**placement):
    return node_pool(
        {"machineType": "tpu7x-standard-4t"},
        nodeCount=2,
        placementPolicy={"tpuTopology": "2x2x2", **placement},
    )


def single_hosts(**props):
    return node_pool(placementPolicy=None, **props)


# fmt: off
# The rule, its settings, what passes, what fails, and what the violation says.
CASES = [
    ("reservation-required", {"aboveChips": 8}, one(), one(accelerator="v6e-16"),
     "set a: a v6e-16 slice has 16 chips, and above 8 it must be reserved; replace on-demand"),
    ("reservation-required", {"aboveChips": 4}, one(capacity=R), one(capacity=[R, "flex-start"]),
     "replace flex-start with a reservation"),
    ("reservation-required", {"aboveChips": 4}, node_pool(affinity("r")), node_pool(),
     "node pool mine-0: a v6e-16 slice"),
    ("reservation-allowed", {"reservations": [FULL]}, one(capacity=R),
     one(capacity=[R, {"reservation": THEIRS}]), f"the reservation {THEIRS} is not allowed"),
    ("reservation-allowed", {"reservations": ["r"]},
     one(capacity={"reservation": f"{FULL}/reservationBlocks/b"}),
     one(capacity={"reservation": THEIRS}), "use one of: r"),
    ("reservation-allowed", {"reservations": ["r/reservationBlocks/b"]},
     one(capacity={"reservation": "r/reservationBlocks/b/reservationSubBlocks/s"}),
     one(capacity=R), "the reservation r is not allowed"),
    ("reservation-allowed", {"reservations": ["r"]}, on_r(8, a=fixed(1, capacity=R)),
     batch({"a": fixed(1, capacity=R)}, reservations={"r": {"name": "secret"}}),
     "the reservation secret is not allowed"),
    ("reservation-allowed", {"reservations": []}, one(), one(capacity=R), "use one of: none"),
    ("reservation-allowed", {"projects": ["acme-ml"]}, node_pool(affinity("r")),
     node_pool(affinity(THEIRS)), "belongs to other; use one owned by: acme-ml"),
    ("reservation-allowed", {"reservations": ["r"]}, node_pool(affinity(type="NO_RESERVATION")),
     node_pool(), "can draw on any open reservation"),
    ("reservation-allowed", {"reservations": ["r"]}, one(),
     one(capacity={"type": "on-demand", "anyReservation": True}), "remove anyReservation"),
    ("reservation-allowed", {"reservations": [FULL]},
     node_pool(affinity("r"), cluster="training", project="acme-ml"),
     node_pool(affinity("r"), cluster="training"), "set project on the node pool"),
    ("reservation-matches-set", {"reservations": {FULL: {"generation": "v5p"}}},
     one(capacity=R, **V5P), one(capacity=R), "set a is v6e, and the reservation r holds v5p"),
    ("reservation-matches-set", {"reservations": {"r": {"zone": "us-east5-a"}}},
     node_pool(affinity("r"), nodeLocations=["us-east5-a"]), node_pool(affinity("r")),
     "in us-east5-b, and it is in us-east5-a"),
    ("reservation-matches-set", {}, batch({"a": fixed(1, capacity=R), "b": fixed(1, capacity=R)}),
     batch({"a": fixed(1, capacity=R), "b": fixed(1, capacity=R, accelerator="v5p-16")}),
     "set a is v6e and set b is v5p"),
    ("reservation-budget", {}, on_r(64, a=fixed(4, capacity=R), b=elastic(4, 9, capacity=R)),
     on_r(64, a=fixed(6, capacity=R), b=fixed(6, capacity=R)),
     "need 96 chips (set a 48, set b 48) of r, and the budget is 64"),
    ("reservation-budget", {}, on_r(16, a=fixed(4, capacity=[R, {"type": "spot", "max": 2}])),
     on_r(16, a=fixed(4, capacity=[R, {"type": "spot", "max": 1}])), "need 24 chips"),
    ("reservation-budget", {"chips": {"r": 24, "s": 16}},
     one(5, capacity=[{**R, "max": 3}, {"reservation": "s", "max": 2}]),
     one(6, capacity=[R, {"reservation": "s"}]),
     "need 48 chips (set a 48) of r and s, and the budget is 40"),
    ("reservation-budget", {"chips": {FULL: 32}}, on_r(32, a=demand(0, 9, capacity=R)),
     on_r(64, a=demand(0, 9, capacity=R)),
     "can take 64 chips of the reservation r (set a 72), and its share is 32"),
    ("reservation-budget", {"chips": {"r": 8}}, single_hosts(config=affinity("r"), nodeCount=2),
     node_pool(affinity("r")), "can take 16 chips"),
    ("reservation-idle", {}, on_r(16, a=elastic(1, 2, capacity=R), b=fixed(1, capacity="spot")),
     on_r(16, a=demand(1, 2, capacity=R), b=fixed(1, capacity="spot")),
     "8 of the 16 chips of the reservation r can sit idle while set b runs 8-chip slices on spot"),
    ("reservation-idle", {}, on_r(32, a=fixed(6, capacity=[R, "on-demand"])),
     on_r(32, a=fixed(6, capacity=[{**R, "max": 3}, "on-demand"])), "8 of the 32 chips"),
    ("reservation-idle", {}, on_r(32, a=fixed(1, capacity=R), b=fixed(1, **V5P)),
     on_r(32, a=fixed(1, capacity=["on-demand", R])), "32 of the 32 chips"),
    ("spot-allowed", {"allowed": False}, one(), one(capacity=["on-demand", "spot"]),
     "set a: can run on spot, which is not allowed here; remove spot"),
    ("spot-allowed", {"allowed": False}, node_pool({"spot": False}),
     node_pool({"preemptible": True}), "can run on spot"),
    ("spot-allowed", {"allowed": False}, node_pool({"spot": True, "machineType": "n2-standard-4"}),
     node_pool({"spot": "true"}), "can run on spot"),
    ("spot-max-slice", {"maxChips": 8}, one(capacity="spot"),
     one(capacity=[R, "spot"], accelerator="v6e-16"), "has 16 chips, and one on spot may have 8"),
    ("spot-max-share", {"maxPercent": 50}, one(4, capacity=[R, {"type": "spot", "max": 2}]),
     one(4, capacity=[R, {"type": "spot", "max": 3}]),
     "75 percent of its chips (24 of 32: set a 24), and the most is 50"),
    ("spot-max-share", {"maxPercent": 50}, batch({"a": fixed(2), "b": fixed(2, capacity="spot")}),
     batch({"a": demand(1, 9), "b": fixed(2, capacity="spot")}), "66.7 percent"),
    ("spot-max-priority", {"maxPriority": 5}, one(capacity="spot", priority=5),
     one(capacity=[R, "spot"], priority=6), "has priority 6, and spot is for 5 or lower"),
    ("spot-not-for-jobs", {}, one(job=JOB), one(job=JOB, capacity=[R, "spot"]),
     "is bound to the job train"),
    ("spot-not-with-reservation", {}, one(capacity=[R, "spot"]),
     node_pool({"spot": True, **affinity("r")}), "is spot and names the reservation r"),
    ("topology-valid", {}, node_pool(), node_pool(nodeCount=3), "takes 4 nodes, not 3"),
    ("topology-valid", {}, node_pool(nodeCount=0, autoscaling={"maxNodeCount": 4}),
     node_pool(autoscaling={"maxNodeCount": 8}), "takes 4 nodes, not 8"),
    ("topology-valid", {}, one(), node_pool(placementPolicy={"tpuTopology": "2x2x4"}),
     "'2x2x4' is not a v6e topology"),
    ("topology-valid", {}, single_hosts(nodeLocations=["us-east5-a", "us-east5-b"]),
     node_pool(nodeLocations=["us-east5-a", "us-east5-b"]), "in 1 zone, not 2"),
    ("topology-valid", {}, node_pool(nodeLocations=None, location="us-east5-b"),
     node_pool(nodeLocations=None), "names no zone"),
    ("topology-valid", {}, node_pool({"machineType": "c3-standard-4"}),
     node_pool({"machineType": "ct9z-standard-4t"}), "is not a TPU machine type"),
    ("topology-allowed-generations", {"generations": ["v5litepod", "v6e"]},
     one(accelerator="v5e-4"), one(**V5P), "v5p is not allowed here; use one of: v5e, v6e"),
    ("topology-allowed-shapes", {"shapes": ["v6e-2x4"]}, one(machineType="ct6e-standard-8t"),
     node_pool(), "v6e-16 (4x4) is not allowed here; use one of: v6e-2x4"),
    ("topology-allowed-zones", {"zones": ["us-east5-b"]}, one(),
     one(capacity=["spot", {"type": "spot", "zone": "us-east5-a"}]), "us-east5-a is not allowed"),
    ("topology-max-slice", {"maxChips": 8}, one(9), node_pool(), "16 chips, and the most is 8"),
    ("topology-workload-policy", {}, tpu7x(policyName="p"), tpu7x(type="COMPACT"),
     "tpu7x-16 needs a workload policy for 2x2x2"),
    ("topology-workload-policy", {}, one(accelerator="tpu7x-16"), tpu7x(), "policyName"),
    ("topology-job-in-one-zone", {}, one(job=JOB, capacity=[R, "on-demand"]),
     one(job=JOB, capacity=[R, {"type": "on-demand", "zone": "us-east5-a"}]),
     "needs 1 zone, and can spread over 2 (us-east5-b, us-east5-a)"),
    ("topology-ici-resiliency", {}, one(accelerator="v5p-128", iciResiliency=True),
     one(accelerator="v5p-64", iciResiliency=True), "has 32 chips, and ICI resiliency takes 64"),
    ("topology-ici-resiliency", {}, one(iciResiliency=False), node_pool(ICI), "v6e-16"),
    ("topology-known-zone", {"zones": {"v6e": ["us-east5-c"]}}, one(zone="us-east5-c"),
     one(accelerator="v5p-8", zone="us-east5-c"), "us-east5-c is not known to offer v5p"),
    ("fleet-max-chips", {"maxChips": 64}, batch({"a": fixed(4), "b": demand(0, 4)}),
     batch({"a": fixed(6), "b": demand(0, 6)}),
     "fleet test: can reach 96 chips (set a 48, set b 48), and the cap is 64"),
    ("fleet-max-chips", {"maxChips": 24},
     single_hosts(nodeCount=3, nodeLocations=["us-east5-a", "us-east5-b"]),
     single_hosts(autoscaling={"totalMaxNodeCount": 7}), "can reach 28 chips"),
    ("fleet-max-price", {"maxUsdPerHour": 50.76},
     one(4, capacity=["spot", {"type": "on-demand", "max": 1}]),
     one(4, capacity=["spot", "on-demand"]),
     "$86.40 an hour (set a $86.40), and the cap is $50.76"),
    ("fleet-max-price", {"maxUsdPerHour": 8, "prices": {"v6e": {"on-demand": 1}}}, one(),
     batch({"a": fixed(2)}, prices={"v6e": {"on-demand": 0}}), "can cost $16.00"),
    ("fleet-max-chips", {"maxChips": 24}, one(2, **MOVING), one(3, **MOVING), "can reach 32 chips"),
    ("fleet-max-chips", {"maxChips": 32}, one(2, maxSurge=2), one(3, maxSurge=2), "reach 40 chips"),
    ("fleet-max-chips", {"maxChips": 24}, scheduled(3), scheduled(4), "can reach 32 chips"),
    ("fleet-guarantees-fit", {}, guaranteeing(16), guaranteeing(17),
     "guarantees its teams 17 v6e chips, and can have 16"),
    ("fleet-preemption", {"allowed": False}, one(), one(preemption={}), "not allowed here"),
    ("fleet-preemption", {"minGraceSeconds": 300}, one(preemption={}),
     one(preemption={"grace": "1m"}), "set a has a grace of 1m; give it 5m or more"),
    ("stack-max-chips", {"maxChips": 24}, [one(), node_pool()], [one(), one(), node_pool()],
     "the stack: can reach 32 chips (node pool mine-2 16, set a 8, set a 8), and the cap is 24"),
    ("stack-max-price", {"maxUsdPerHour": 30}, [one()], [one(), one()], "can cost $43.20"),
]
# fmt: on


def violations(rule, settings, resources):
    resources = resources if isinstance(resources, list) else [resources]
    outcome = judge({rule: settings}, *resources)
    assert not outcome.put_off
    return outcome.violations.get(rule)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_a_rule_passes_what_is_within_it(case):
    rule, settings, within, _, _ = case
    assert violations(rule, settings, within) is None


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_a_rule_says_what_breaks_it(case):
    rule, settings, _, beyond, words = case
    assert words in violations(rule, settings, beyond)


def test_every_rule_is_tried_described_and_documented():
    page = (ROOT / "docs/reference/rules.md").read_text()
    assert {case[0] for case in CASES} == select().keys()
    for name, rule in select().items():
        assert re.fullmatch(r"[a-z]+(-[a-z]+)+", name)
        assert rule.description.endswith(".")
        (row,) = re.findall(rf"^- `{name}`.*", page, re.MULTILINE)
        assert all(f"`{key}`" in row for key in rule.settings.properties())


def test_with_no_settings_an_ordinary_fleet_passes():
    assert not judge({}, one(2000, capacity=[R, "spot"]), node_pool()).violations


@pytest.mark.parametrize("env", ["local", "dev", "staging", "prod"])
def test_a_shipped_stack_passes_its_own_policy_file_and_a_grown_one_does_not(env):
    keys = stack_keys((ROOT / "stacks" / f"Pulumi.{env}.yaml").read_text())
    keys.pop("foundation", None)
    policy = yaml.safe_load((ROOT / "stacks" / f"{env}.policy.json").read_text())
    assert judge(policy, batch(**keys)).violations == {}

    keys["sets"]["more"] = demand(0, 100)
    assert "fleet-max-chips" in judge(policy, batch(**keys)).violations
