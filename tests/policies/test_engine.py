"""The pack under the real engine."""

import json
import re

import pytest

from tests.manual.pages import blocks
from tests.support.project import ROOT
from tests.support.specs import fixed
from tpu_policies import PACK
from tpu_pools import PolicyViolation
from tpu_pools.automation import FleetStack

# Two sets of 48 chips break one rule of each family.
SETS = {"a": fixed(6), "b": fixed(6, capacity=["on-demand", "spot"])}
ONE_OF_EACH = {
    "reservation-required": {"aboveChips": 4},
    "spot-allowed": {"allowed": False},
    "topology-allowed-generations": {"generations": ["v5p"]},
    "fleet-max-chips": {"maxChips": 64},
}
PROGRAM = """
import pulumi
from pulumi import dynamic
from tpu_pools import Cluster, TpuFleet

class Namer(dynamic.ResourceProvider):
    def create(self, props):
        return dynamic.CreateResult("id", {{"name": "training"}})

class Late(dynamic.Resource):
    pass

cluster = {cluster!r}
if {late}:
    cluster["name"] = Late(Namer(), "cluster", {{"name": None}}).name
for name, sets in {fleets!r}.items():
    TpuFleet(name, cluster=Cluster(**cluster), sets=sets, limits={{"poll": 0.05}})
"""


def flags(project, config, pack=PACK):
    path = project.directory / "policy.json"
    path.write_text(json.dumps(config))
    return "--policy-pack", str(pack), "--policy-pack-config", str(path)


def program(project, fleets, late=False):
    text = PROGRAM.format(cluster=dict(project.sandbox.cluster), fleets=fleets, late=late)
    (project.directory / "__main__.py").write_text(text)


def broken(output, level="mandatory"):
    return set(re.findall(rf"\[{level}\]\s+(?:\S+ v\S+\s+)?([a-z-]+)", output))


def assert_untouched(sandbox):
    assert sandbox.gke.writes() == []
    assert sandbox.kube.writes() == []


@pytest.mark.parametrize("command", ["preview", "up"])
def test_a_violation_of_each_family_blocks_before_any_write(project, sandbox, command):
    project.declare(SETS)
    output = getattr(project, command)(*flags(project, ONE_OF_EACH, ROOT / "policies"), ok=False)
    assert broken(output) == ONE_OF_EACH.keys()
    assert "can reach 96 chips (set a 48, set b 48), and the cap is 64" in output
    assert_untouched(sandbox)


def test_a_violation_of_each_family_blocks_put_set_before_any_write(sandbox, tmp_path):
    path = tmp_path / "jobs.policy.json"
    path.write_text(json.dumps(ONE_OF_EACH))
    jobs = FleetStack.inline("jobs", cluster=sandbox.cluster, policy_config=path)
    with pytest.raises(PolicyViolation) as refusal:
        jobs.put_set("run", fixed(12, capacity=["on-demand", "spot"]))
    assert {rule for rule, _ in refusal.value.violations} == ONE_OF_EACH.keys()
    assert_untouched(sandbox)


def test_a_warning_lets_an_update_through_and_a_later_violation_changes_nothing(project, sandbox):
    policy = flags(
        project, {"fleet-max-chips": {"maxChips": 8}, "stack-max-chips": {"maxChips": 8}}
    )
    output = project.declare({"a": fixed(1, zone="us-east5-c")}).up(*policy)
    assert broken(output, "advisory") == {"topology-known-zone"}
    assert len(sandbox.gke.pools()) == 1

    sandbox.gke.clear_log()
    sandbox.kube.clear_log()
    assert broken(project.declare({"b": fixed(2)}).up(*policy, ok=False)) == {"fleet-max-chips"}
    assert_untouched(sandbox)


def test_forbidden_spot_blocks_a_preview_in_which_the_cluster_name_is_unknown(project):
    program(project, {"one": SETS}, late=True)
    output = project.preview(*flags(project, {"spot-allowed": {"allowed": False}}), ok=False)
    assert "The plan is unknown" in output
    assert (broken(output), broken(output, "advisory")) == ({"spot-allowed"}, set())


def test_a_preview_adds_up_the_fleets_of_a_stack(project):
    program(project, {"one": {"a": fixed(6)}, "two": {"b": fixed(6)}})
    caps = {name: {"maxChips": 64} for name in ("fleet-max-chips", "stack-max-chips")}
    output = project.preview(*flags(project, caps), ok=False)
    assert broken(output) == {"stack-max-chips"}
    assert "the stack: can reach 96 chips" in output


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"spot-alowed": "mandatory", "fleet-max-chips": {"maxChip": 1}}, "2 problems"),
        # Given settings and no level, the engine stops before the pack can say more.
        ({"fleet-max-chip": {"maxChips": 1}}, "configuring policy pack"),
    ],
)
def test_a_misspelt_rule_or_key_stops_plain_pulumi(project, sandbox, config, words):
    assert words in project.declare(SETS).up(*flags(project, config), ok=False)
    assert_untouched(sandbox)


def test_the_documented_pack_of_one_family_and_an_own_rule_works(project, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "PulumiPolicy.yaml").write_text("runtime: python\n")
    (tmp_path / "own" / "__main__.py").write_text(blocks("tasks/set-policies", "python")[-1])
    config = {"max-slices": {"most": 5}, "spot-allowed": {"allowed": False}}
    output = project.declare(SETS).preview(*flags(project, config, tmp_path / "own"), ok=False)
    assert broken(output) == config.keys()
    assert "acme-tpu" in output
