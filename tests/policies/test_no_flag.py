"""A stack's policy file applies to a program that is run with no flags."""

import json
import re
import shutil

import pulumi
import pytest

from tests.foundation import mocks
from tests.foundation.mocks import BATCH, OWNER
from tests.manual.pages import blocks
from tests.support.command import run
from tests.support.specs import fixed
from tpu_pools import TpuFleet, TpuNodePoolSet

OWN_RULE = blocks("tasks/set-policies", "python")[-1]
CLUSTER = {"project": "acme-ml", "location": "us-east5-b", "name": "training"}
NO_SPOT = {"spot-allowed": {"allowed": False}}
SPOT = {"a": fixed(1, capacity="spot")}
LATE_SECOND_FLEET = """
from pulumi import dynamic
from tpu_pools import TpuFleet

class Locating(dynamic.ResourceProvider):
    def create(self, props):
        return dynamic.CreateResult("id", {{"location": "us-east5-b"}})

class Late(dynamic.Resource):
    pass

location = Late(Locating(), "cluster", {{"location": None}}).location
TpuFleet("one", cluster={cluster}, sets={{"a": {one}}})
TpuFleet("two", cluster={cluster} | {{"location": location}}, sets={{"a": {two}}})
"""


def test_plain_pulumi_writes_nothing_for_a_new_project_that_breaks_a_rule(
    project, sandbox, fleet, tmp_path
):
    assert run("init", tmp_path / "new").status == 0
    shutil.copytree(tmp_path / "new/policies", project.directory / "policies")
    policy = project.directory / "stacks/test.policy.json"
    project.declare({"a": fixed(2, capacity="spot")})

    policy.write_text(json.dumps(NO_SPOT))
    assert "spot-allowed: set a:" in project.pulumi("up", "--yes", ok=False)
    (project.directory / "policies/__main__.py").write_text(OWN_RULE)
    policy.write_text(json.dumps({"max-slices": {"most": 1}}))
    assert "max-slices: set a: can have 2 slices" in project.up(ok=False)
    assert sandbox.gke.writes() == sandbox.kube.writes() == []

    policy.write_text("{}")
    assert "stacks/test.policy.json" in project.up()
    assert len(fleet.pools()) == 2

    policy.write_text(json.dumps(NO_SPOT))
    project.declare({"a": fixed(3, capacity="spot")})
    assert "--target" in project.up("--target", "**Batch::fleet-batch", ok=False)
    assert len(fleet.pools()) == 2
    project.destroy()
    assert fleet.pools() == set()


def test_a_cap_on_the_stack_waits_for_a_value_that_only_the_update_knows(project, sandbox):
    text = LATE_SECOND_FLEET.format(
        cluster=dict(sandbox.cluster), one=fixed(1), two=fixed(1, zone=None)
    )
    (project.directory / "__main__.py").write_text(text)
    policy = {"stack-max-price": {"maxUsdPerHour": 30}}
    (project.directory / "stacks/test.policy.json").write_text(json.dumps(policy))

    assert "stack-max-price: the stack: can cost $43.20" in project.up(ok=False)
    assert sandbox.gke.writes() == sandbox.kube.writes() == []


@pytest.fixture
def judged(tmp_path, monkeypatch):
    """Runs a program under mocks. Returns why it is refused, and what it logs."""
    (tmp_path / "Pulumi.yaml").write_text("name: test\nruntime: python\n")
    monkeypatch.chdir(tmp_path)

    def judged(policy, program, pack=None, **how):
        if policy is not None:
            text = policy if isinstance(policy, str) else json.dumps(policy)
            (tmp_path / "stack.policy.json").write_text(text)
        if pack is not None:
            (tmp_path / "policies").mkdir(exist_ok=True)
            (tmp_path / "policies/PulumiPolicy.yaml").write_text("runtime: python\n")
            (tmp_path / "policies/__main__.py").write_text(pack)
        logged = []
        for level in ("info", "warn"):
            monkeypatch.setattr(pulumi.log, level, logged.append)
        declared = mocks.run(program, **how)
        refusals = declared.all(":Refusal")
        for each in declared if refusals else ():
            assert each in refusals or declared.needs(each) & {it.urn for it in refusals}
        return "\n".join({each.inputs["reason"] for each in refusals}), "\n".join(logged)

    return judged


def one_fleet(sets=SPOT, cluster=CLUSTER, **keys):
    return lambda: TpuFleet("one", cluster=cluster, sets=sets, **keys)


def test_the_output_says_that_there_is_no_file(judged):
    assert judged(None, one_fleet()) == ("", "No policy applies: there is no stack.policy.json.")


def test_the_foundation_waits_for_the_verdict_too(judged):
    refused, _ = judged(NO_SPOT, one_fleet(foundation={"nodeServiceAccount": True}))
    assert "spot-allowed" in refused


@pytest.mark.parametrize(
    ("policy", "refuses", "warns"),
    [
        ({}, False, False),
        ({"all": "advisory", **NO_SPOT}, False, True),
        ({"all": "disabled", **NO_SPOT}, False, False),
        ({"spot-allowed": {"allowed": False, "enforcementLevel": "advisory"}}, False, True),
        (
            {
                "all": "disabled",
                "spot-allowed": {"allowed": False, "enforcementLevel": "remediate"},
            },
            True,
            False,
        ),
    ],
)
def test_levels_mean_what_they_do_to_pulumi(judged, policy, refuses, warns):
    refused, logged = judged(policy, one_fleet())
    assert ("spot-allowed" in refused, "spot-allowed" in logged) == (refuses, warns)


@pytest.mark.parametrize(
    ("text", "words"),
    [("", "is empty"), ('{"spot-alowed": {}}', "did you mean spot-allowed?")],
)
def test_a_bad_file_is_refused_and_named(judged, text, words):
    refused, _ = judged(text, one_fleet())
    assert re.fullmatch(rf"SpecError: \S*stack.policy.json: .*{re.escape(words)}.*", refused)


def test_the_sum_includes_a_fleet_that_is_declared_after_a_blocking_call(judged):
    def program():
        TpuFleet("one", cluster=CLUSTER, sets={"a": fixed(1)})
        for _ in range(20):
            pulumi.runtime.invoke("gcp:compute:getDefaultServiceAccount", {"project": "acme-ml"})
        TpuNodePoolSet("two", cluster=CLUSTER, spec=fixed(1))

    refused, _ = judged({"stack-max-chips": {"maxChips": 8}}, program)
    assert "stack-max-chips: the stack: can reach 16 chips" in refused


def test_a_fleet_may_take_a_value_from_another(judged, monkeypatch):
    def program():
        one = TpuFleet("one", cluster=CLUSTER, sets={"a": fixed(1)})
        location = one.sets["a"].pools.apply(lambda _: "us-east5-b")
        TpuFleet("two", cluster=CLUSTER | {"location": location}, sets={"a": fixed(1, zone=None)})

    assert "can reach 16 chips" in judged({"stack-max-chips": {"maxChips": 8}}, program)[0]
    monkeypatch.setattr("tpu_pools.resources.policy_check._PATIENCE", 0)
    assert judged({"stack-max-price": {"maxUsdPerHour": 50}}, program)[0] == ""
    assert "can cost $21.60" in judged({"stack-max-price": {"maxUsdPerHour": 20}}, program)[0]


def test_an_unknown_value_puts_off_only_the_rules_that_read_it(judged):
    def program():
        location = pulumi.CustomResource("test:index:Cluster", "gke").id
        sets = {"a": fixed(1, capacity="spot", zone=None)}
        TpuFleet("one", cluster=CLUSTER | {"location": location}, sets=sets)

    policy = {"all": "advisory", "topology-allowed-zones": {"zones": []}, **NO_SPOT}
    _, logged = judged(policy, program, first_preview=True)
    assert "topology-allowed-zones: waits for the update, which will know cluster.loc" in logged
    assert "spot-allowed: set a:" in logged


def test_a_rule_gets_the_values_of_outputs_and_of_the_foundation(judged):
    pack = """
from tpu_policies import serve
from tpu_policies.rule import fleet_rule
from tpu_policies.settings import Settings

@fleet_rule(Settings, "advisory")
def tell(fleet, _):
    yield f"{fleet.members[0].project} {fleet.spec.default_service_account}"

serve(tell)
"""

    def program():
        cluster = CLUSTER | {"project": pulumi.Output.from_input("acme-ml")}
        TpuFleet("one", cluster=cluster, sets=SPOT, foundation={"nodeServiceAccount": True})

    assert "tell: fleet one: acme-ml tpu-nodes-one-" in judged({}, program, pack)[1]


def test_a_pack_may_keep_its_rules_in_other_files_and_is_read_afresh(judged, tmp_path):
    (tmp_path / "policies").mkdir()
    pack = "from ours import *\nif __name__ == '__main__':\n    serve(max_slices)"
    for most in (0, 10):
        rule = OWN_RULE.rpartition("serve(")[0].replace("default=16", f"default={most}")
        (tmp_path / "policies/ours.py").write_text(rule)
        assert ("max-slices" in judged({}, one_fleet(), pack)[0]) == (most == 0)


@pytest.mark.parametrize(
    ("pack", "words"),
    [
        ("import acme", "__main__.py: cannot be loaded: ModuleNotFoundError: No module named"),
        ("raise SystemExit(0)", "__main__.py: cannot be loaded: SystemExit"),
        (OWN_RULE.replace("bounds[1] >", "bounds[2] >"), "max-slices: set a: the rule failed"),
    ],
    ids=["import", "exit", "rule"],
)
def test_a_pack_that_fails_refuses_the_fleet(judged, pack, words):
    assert words in judged({}, one_fleet(), pack)[0]


def test_a_pack_of_other_policies_is_left_to_pulumi(judged):
    pack = "from pulumi_policy import PolicyPack\nPolicyPack('ours', [object()])"
    refused, logged = judged({"freeze": "mandatory", **NO_SPOT}, one_fleet(), pack)
    assert "spot-allowed" in refused
    assert "--policy-pack" in logged


def test_a_fleet_that_passes_declares_nothing_more(judged):
    judged({}, one_fleet())
    program = mocks.run(one_fleet())
    assert [each.type for each in program] == [OWNER, BATCH]
    assert list(program.one(OWNER).request.dependencies) == []
