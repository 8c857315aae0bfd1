"""The real engine turns a stack file into pools, and keeps them so."""

import json
import re

from tests.support.acting import DEADLINE, in_background
from tests.support.project import Project
from tests.support.specs import FLEET, fixed, foreign_pool, name, names
from tests.support.vault import KMS
from tests.support.waiting import eventually


def test_64_pools_of_12_sets_come_up_together_and_a_second_up_writes_nothing(project, fleet):
    gke, kube = fleet.sandbox.gke, fleet.sandbox.kube
    sizes = {f"set{number}": 6 if number < 4 else 5 for number in range(12)}
    project.declare({key: fixed(size) for key, size in sizes.items()})
    # No create can end meanwhile, so a run that waited for any would never send them all.
    gke.pause()
    up = in_background(project.up)
    eventually(lambda: len(fleet.pools("PROVISIONING")) == 64 or up.done(), DEADLINE)
    gke.resume()
    output = up.result(DEADLINE)

    assert fleet.pools("RUNNING") == {name(k, i) for k, size in sizes.items() for i in range(size)}
    assert gke.peak_operations == len(gke.writes()) == 64
    assert 1 <= output.count("pools running") <= 10
    outputs = project.outputs()
    assert {key: each["running"] for key, each in outputs.items()} == sizes
    selector = outputs["set11"].pop("nodeSelector")
    assert outputs["set11"] == {
        "target": 5,
        "running": 5,
        "pools": [name("set11", index) for index in range(5)],
        "retained": {},
        "chips": 40,
    }
    terms = ",".join(f"{key}={value}" for key, value in selector.items())
    assert len(kube.list("/api/v1/nodes", labelSelector=terms)) == 10

    gke.clear_log()
    kube.clear_log()
    project.up("--expect-no-changes")
    assert gke.writes() == kube.writes() == []


def test_each_change_leaves_exactly_the_declared_pools_and_nobody_elses_are_touched(
    project, fleet, tmp_path
):
    sandbox = fleet.sandbox
    sandbox.gke.add_pool(foreign_pool("theirs"))
    theirs = sandbox.gke.pools()["theirs"]

    project.declare({"a": fixed(2), "b": fixed(1)}).up()
    assert fleet.pools() == {"theirs"} | names("a", 0, 1) | names("b", 0)
    project.declare({"a": fixed(4), "b": fixed(1)}).up()
    assert fleet.pools() == {"theirs"} | names("a", 0, 1, 2, 3) | names("b", 0)
    project.declare({"a": fixed(1)}).up()
    assert fleet.pools() == {"theirs"} | names("a", 0)

    sandbox.gke.clear_log()
    sandbox.kube.clear_log()
    second = Project(sandbox, tmp_path / "second", "second", KMS).declare({"c": fixed(1)})
    assert "belongs to another stack" in second.up(ok=False)
    assert "nothing was touched" in second.destroy()
    assert sandbox.gke.writes() == sandbox.kube.writes() == []

    project.destroy()
    assert sandbox.gke.pools() == {"theirs": theirs}
    assert fleet.leases() == {}
    assert fleet.config_maps() == {"ledger"}


def test_a_plain_up_restores_a_deleted_pool_and_one_in_error(project, fleet):
    gke = fleet.sandbox.gke
    project.declare({"a": fixed(3)}).up()
    gke.remove_pool(name("a", 0))
    gke.break_pool(name("a", 1))
    gke.preempt(name("a", 1), hosts=1)
    gke.clear_log()
    fleet.sandbox.kube.clear_log()

    plan = project.preview()
    assert f"create {name('a', 0)}" in plan
    assert f"repair {name('a', 1)}" in plan
    assert gke.writes() == fleet.sandbox.kube.writes() == []

    project.up()
    assert fleet.pools("RUNNING") == fleet.pools() == names("a", 0, 1, 2)
    assert fleet.sent("DELETE") == [name("a", 1)]


def test_what_gke_adds_is_no_change_and_a_refresh_shows_a_real_one(project, fleet):
    gke = fleet.sandbox.gke
    gke.add_workload_policy("cube", "2x2x2")
    sets = {
        "new": fixed(1, accelerator="tpu7x", topology="2x2x2", workloadPolicy="cube"),
        "old": fixed(3, accelerator="v6e-4x4", diskSizeGb=100, labels={"tier": 1}),
    }
    project.declare(sets).up()
    bodies = {request.pool: request.body["nodePool"] for request in gke.writes()}
    assert bodies[name("new", 0)]["placementPolicy"] == {
        "policyName": "cube",
        "tpuTopology": "2x2x2",
    }
    old = gke.pools()[name("old", 2)]
    assert old["placementPolicy"]["type"] == "COMPACT"
    assert (old["config"]["diskSizeGb"], old["config"]["labels"]["tier"]) == (100, "1")
    # The engine hands every number to a provider as a float.
    assert not re.search(r"\d\.0\b", str(bodies))
    assert any(key.startswith("goog-gke-") for key in old["config"]["resourceLabels"])
    assert [taint["key"] for taint in old["config"]["taints"]] == ["google.com/tpu"]

    assert "Plan for fleet" not in project.preview("--refresh", "--expect-no-changes")

    gke.remove_pool(name("old", 2))
    gke.clear_log()
    project.pulumi("refresh", "--yes", "--skip-preview")
    # A refresh runs no program, so it changes the resource's outputs and not the stack's.
    resources = json.loads(project.pulumi("stack", "export"))["deployment"]["resources"]
    (batch,) = (each for each in resources if "token" in each.get("inputs", {}))
    assert batch["outputs"]["sets"]["old"]["running"] == 2
    assert gke.writes() == []


def test_without_wait_up_sends_the_creates_and_reports_the_counts(project, fleet):
    fleet.sandbox.gke.pause()
    project.declare({"a": fixed(2)}, wait=False).up()
    assert fleet.pools("PROVISIONING") == names("a", 0, 1)
    outputs = project.outputs()["a"]
    assert (outputs["target"], outputs["running"]) == (2, 0)


def test_a_fleet_whose_state_is_lost_can_be_taken_over(project, fleet):
    fleet.up({"a": fixed(2)})
    fleet.sandbox.gke.clear_log()
    project.declare({"a": fixed(3)}).up(env={"TPU_POOLS_TAKE_OVER": FLEET})
    assert [request.pool for request in fleet.sandbox.gke.writes()] == [name("a", 2)]

    assert fleet.destroy() is False
    assert fleet.pools() == names("a", 0, 1, 2)
