"""What a reviewer is told of a change. A slice has 8 chips, and costs $21.60 an hour."""

import json
import shutil
import subprocess
from asyncio import sleep

import pytest
import yaml

from tests.policies.judging import batch, judge, node_pool
from tests.support.command import naming, run
from tests.support.project import ROOT
from tests.support.specs import ZONE, demand, fixed, name
from tests.support.stage import staged
from tpu_policies.rule import set_rule
from tpu_policies.settings import Settings
from tpu_pools import PolicyViolation
from tpu_pools.automation import FleetStack, Setting, Totals
from tpu_pools.cli.comment import comment
from tpu_pools.report.plan_data import Action, Review, Violation
from tpu_pools.spec.deferred import UNKNOWN
from tpu_sandbox import toolchain

POOL = name("a", 0)


def deleted(seen):
    return [it.pool for it in seen.review.actions if it.deletes]


@staged
async def test_a_change_that_makes_no_pool_shows_its_worst_case_and_its_keys(stage):
    await stage.up({"a": demand(0, 6, accelerator="v6e-16", capacity="spot")})
    seen = await stage.preview({"a": demand(0, 80, accelerator="v6e-16")})
    assert seen.review.worst_case == Totals(96, 1280, 116.64, 3456.0)
    assert seen.review.settings == (
        Setting("sets.a.capacity", "spot", "on-demand"),
        Setting("sets.a.scaling.max", 6, 80),
    )
    assert "$116.64 → $3,456.00 an hour (+$3,339.36)" in seen.lines[1]
    page = "\n".join(comment(seen.review, ()))
    assert "| At worst | 96 → 1,280 (+1,184) | 116.64 → 3,456.00 (**+3,339.36**) |" in page
    assert "| `sets.a.scaling.max` | `6` | `80` |" in page


@staged
async def test_the_policy_pack_refuses_the_worst_case_that_the_preview_shows(stage):
    capacity = ["spot", {"type": "on-demand", "max": 2}]
    sets = {"a": demand(0, 5, capacity=capacity, maxSurge=1), "b": fixed(1)}
    worst = (await stage.preview(sets)).review.worst_case
    caps = {"fleet-max-price": {"maxUsdPerHour": 1}, "fleet-max-chips": {"maxChips": 1}}
    said = judge(caps, batch(sets)).violations
    assert (worst.chips_after, worst.cost_after) == (56, 103.68)
    assert ("$103.68" in said["fleet-max-price"], "56 chips" in said["fleet-max-chips"]) == (1, 1)


@pytest.mark.parametrize("sets", [{}, {"a": fixed(0)}, {"a": fixed(1, capacity="spot")}], ids=str)
@staged
async def test_a_delete_that_waits_for_a_job_is_a_delete(stage, sets):
    await stage.up({"a": fixed(1)})
    stage.run_pod("train", POOL)
    seen = await stage.preview(sets)
    assert deleted(seen) == [POOL]
    assert "**delete later**" in "\n".join(comment(seen.review, ()))


@staged
async def test_a_pool_that_waits_out_its_ttl_anyway_or_is_abandoned_is_no_delete(stage):
    sets = {"a": demand(0, 2, ttlAfterFinished="1h"), "b": fixed(1, deletionPolicy="abandon")}
    await stage.up(sets)
    stage.autoscale()
    await (await stage.client().acquire("a", holder="job")).release()
    await sleep(60)
    seen = await stage.preview({"a": sets["a"]})
    assert ([it.verb for it in seen.review.actions], deleted(seen)) == (["keep", "abandon"], [])
    assert (seen.review.change.cost_change, seen.review.change.bills_on) == (0, 21.6)
    assert deleted(await stage.preview({**sets, "a": demand(0, 0)})) == [POOL]


@staged
async def test_new_prices_are_shown_apart(stage):
    await stage.up({"a": fixed(1)})
    seen = await stage.preview({"a": fixed(8)}, prices={"v6e": {"on-demand": 0.01}})
    change = seen.review.change
    assert (change.cost_before, change.cost_change, change.repricing) == (21.6, 151.2, -172.16)
    worst = (await stage.preview({"a": demand(0, 80)}, prices={"v6e": {"on-demand": 3.7}})).review
    assert (worst.worst_case.cost_after, worst.worst_case.repricing) == (1728, 640)


@staged
async def test_a_lower_budget_saves_nothing(stage):
    stage.world.reserve(32, 0)
    sets = {"a": fixed(1, capacity={"reservation": "res"})}
    await stage.up(sets, reservations={"res": {"name": "res", "chips": 32}})
    seen = await stage.preview(sets, reservations={"res": {"name": "res", "chips": 8}})
    assert (seen.review.change.cost_change, seen.review.change.bills_on) == (0, 64.8)


@staged
async def test_before_is_what_status_shows_when_a_set_moves_to_another_reservation(stage):
    stage.world.reserve(32, 0)
    stage.gke.add_reservation("new", ZONE, "ct6e-standard-4t", chips=64)
    await stage.up(
        {"a": fixed(1, capacity={"reservation": "res"})}, reservations={"res": {"name": "res"}}
    )
    seen = await stage.preview({"a": fixed(1, capacity={"reservation": "new"})})
    change = seen.review.change
    assert change.cost_before == (await stage.client().status()).price_per_hour == 86.4
    assert (change.cost_after, change.bills_on) == (259.2, 86.4)


@staged
async def test_a_flex_start_pool_without_nodes_changes_no_total(stage):
    await stage.up({"a": fixed(1, capacity="flex-start")})
    seen = await stage.preview()
    assert (seen.review.change.cost_change, seen.lines) == (0, [])


def test_a_comment_keeps_within_githubs_limit_and_text_stays_text():
    text = "@all <b>|`" * 500
    many = range(3000)
    review = Review(
        actions=tuple(Action("delete", f"s{i}", "p", text, deletes=True) for i in many),
        settings=tuple(Setting(f"k{i}", text, text) for i in many),
        violations=tuple(Violation(f"r{i}", "mandatory", text) for i in many),
    )
    page = "\n".join(comment(review, [text] * 3000))
    assert (len(page) < 65_536, page.count("more rows"), "<b>|" in page) == (True, 4, False)


@set_rule(Settings)
def cost_centre(pools, settings):
    """Every pool has a cost centre, and an account of ours."""
    if "cost-centre" not in pools.node_config.get("resourceLabels", {}):
        yield "has no cost centre"
    elif not pools.node_config.get("serviceAccount", "").startswith("nodes@"):
        yield "runs as a stranger"
    elif pools.spec and pools.spec.ttl_after_finished > 60:
        yield "idles"


def test_a_rule_sees_the_whole_set():
    def verdict(*resources):
        outcome = judge({}, *resources, rules={"cost-centre": cost_centre})
        return outcome.violations.get("cost-centre", "put off" if outcome.put_off else "ok")

    labels, account = {"cost-centre": "7"}, "nodes@acme-ml.iam.gserviceaccount.com"
    good = fixed(1, resourceLabels=labels)
    assert verdict(batch({"a": fixed(1)})) == "set a: has no cost centre"
    assert verdict(batch({"a": good})) == "set a: runs as a stranger"
    assert verdict(batch({"a": good}, defaultServiceAccount=account)) == "ok"
    assert verdict(batch({"a": good | {"serviceAccount": UNKNOWN}})) == "put off"
    slow = good | {"serviceAccount": account, "ttlAfterFinished": "1h"}
    assert verdict(batch({"a": slow})) == "set a: idles"
    assert verdict(node_pool({"resourceLabels": labels, "serviceAccount": account})) == "ok"


def test_a_refused_change_is_shown_whole(project, sandbox):
    policy = {"spot-allowed": {"allowed": False}}
    policy |= {"fleet-max-chips": {"maxChips": 1, "enforcementLevel": "advisory"}}
    (project.directory / "stacks/test.policy.json").write_text(json.dumps(policy))
    project.declare({"a": fixed(2, capacity="spot")})
    result = run("preview", "--json", "--stack", "test", "--cwd", project.directory)
    plan = json.loads(result.out)
    assert (result.status, "spot-allowed: set a" in result.err) == (1, True)
    assert [(it["rule"], it["level"]) for it in plan["violations"]] == [
        ("spot-allowed", "mandatory"),
        ("fleet-max-chips", "advisory"),
    ]
    assert ([it["verb"] for it in plan["actions"]], plan["chips_after"]) == (["create"] * 2, 16)
    assert {"path": "sets.a.scaling.size", "before": None, "after": 2} in plan["settings"]

    stack = FleetStack.inline(
        "script",
        cluster=sandbox.cluster,
        policy_config=project.directory / "stacks/test.policy.json",
    )
    with pytest.raises(PolicyViolation) as refused:
        stack.put_set("a", fixed(1, capacity="spot"))
    assert refused.value.result.violations[0].rule == "spot-allowed"
    assert sandbox.gke.writes() == []


def test_commands_work_for_a_fleet_that_python_declares(sandbox, fleet, tmp_path):
    project = shutil.copytree(ROOT / "examples/components", tmp_path / "components")
    config = {"config": {"research:cluster": json.dumps(sandbox.cluster)}}
    (project / "Pulumi.dev.yaml").write_text(yaml.safe_dump(config))
    (project / "jobs.csv").write_text("submit,duration,slices,set\n0,1h,2,speech\n")
    stack, named = FleetStack.select("dev", project, create=True), ("-s", "dev", "--cwd", project)

    def data(*words, status=0):
        result = run(*words, "--json")
        assert result.status == status, result.err
        return json.loads(result.out)

    assert data("doctor", *named)["ok"]
    [replayed] = data("simulate", *named, "--jobs", project / "jobs.csv")["runs"]
    assert replayed["used_chip_hours"] == 32
    stack.up()
    assert set(data("status", *named)["sets"]) == {"serving", "speech", "vision"}
    assert data("doctor", *naming(sandbox), "--fleet", "research")["ok"]
    assert "it has research" in run("status", *named, "--fleet", "other").err

    (project / "__main__.py").write_text("import pulumi\n")
    plan = data("preview", *named, "--fleet", "research", "--fail-on-delete", status=3)
    assert ([it["deletes"] for it in plan["actions"]], plan["chips_after"]) == ([True] * 2, 0)


WITH_A_SECRET = """
import pulumi
from tpu_pools import TpuFleet
account = pulumi.Output.secret("hunter2@acme-ml.iam.gserviceaccount.com")
TpuFleet("test", cluster={cluster}, sets={{"a": {declared} | {{"serviceAccount": account}}}})
"""


def test_a_secret_stays_out_of_the_comment(project, sandbox):
    program = WITH_A_SECRET.format(declared=fixed(0), cluster=sandbox.cluster)
    (project.directory / "__main__.py").write_text(program)
    page = run("preview", "--markdown", "--stack", "test", "--cwd", project.directory).out
    assert ('`sets.a.serviceAccount` |  | `"[secret]"`' in page, "hunter2" in page) == (True, False)


def test_the_workflow_passes_actionlint():
    program = toolchain.install(["actionlint"], "actionlint") / "actionlint"
    subprocess.run([program, ROOT / "examples/preview.yml"], check=True)
