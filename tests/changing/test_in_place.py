"""Changes that keep the nodes, and differences that are no change."""

import shutil
import sysconfig
import venv
from pathlib import Path

import tpu_policies
import tpu_pools
from tests.support.specs import fixed, name
from tests.support.virtual import virtual
from tpu_pools.spec import body


def nodes(sandbox):
    """Each node's `team` label and taint keys, by its uid."""
    return {
        node["metadata"]["uid"]: (
            node["metadata"]["labels"].get("team"),
            {taint["key"] for taint in node["spec"]["taints"]} - {"google.com/tpu"},
        )
        for node in sandbox.kube.nodes()
    }


def test_labels_and_taints_change_under_a_running_job_down_to_none(fleet, sandbox):
    fleet.up({"a": fixed(2, labels={"team": "web"})})
    sandbox.kube.run_pod("train", pool=name("a", 0))
    uids = nodes(sandbox).keys()
    changed = {"a": fixed(2, labels={"team": "ml"}, taints=["own=ml:NoSchedule"])}
    (line,) = (line for line in fleet.preview(changed).lines if "in place" in line)
    assert "labels" in line
    assert "taints" in line

    fleet.up(changed)
    assert nodes(sandbox) == dict.fromkeys(uids, ("ml", {"own"}))
    fleet.up({"a": fixed(2)})
    assert nodes(sandbox) == dict.fromkeys(uids, (None, set()))
    assert fleet.preview().lines == []


@virtual
def test_a_taint_that_would_evict_waits_for_the_job_and_says_so(fleet, sandbox):
    fleet.up({"a": fixed(1)})
    sandbox.kube.run_pod("train", pool=name("a", 0))
    fleet.up({"a": fixed(1, taints=["own=ml:NoExecute"])})
    assert fleet.sent("PUT") == []
    assert any(name("a", 0) in warning for warning in fleet.warnings)
    sandbox.kube.delete_pod("train")
    fleet.up()
    assert [taints for _, taints in nodes(sandbox).values()] == [{"own"}] * 2


@virtual
def test_auto_repair_changes_in_place(fleet, sandbox):
    fleet.up({"a": fixed(1)})
    fleet.up({"a": fixed(1, autoRepair=False, autoUpgrade=True)})
    assert sandbox.gke.pools()[name("a", 0)]["management"] == {"autoUpgrade": True}
    assert fleet.sent("DELETE") == []


@virtual
def test_neither_a_changed_default_nor_gkes_own_fields_are_a_change(fleet, sandbox, monkeypatch):
    fleet.up({"a": fixed(1)})
    sandbox.gke.clear_log()
    sandbox.gke.cluster.workload_identity, sandbox.gke.cluster.release_channel = False, "REGULAR"
    monkeypatch.setattr(body, "_defaults", lambda *_: {"config": {"diskSizeGb": 500}})
    preview = fleet.preview()
    assert (preview.lines, preview.in_sync) == ([], True)
    fleet.up({"a": fixed(1, diskSizeGb=100, maxPodsPerNode=15)})
    assert sandbox.gke.writes() == []


def install(directory, edit=""):
    """A virtual environment with a copy of the package of its own, which `edit` is added to."""
    venv.create(directory, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": directory}))
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    for package in (tpu_pools, tpu_policies):
        shutil.copytree(Path(package.__file__).parent, packages / package.__name__)
    with (packages / "tpu_pools/resources/providers.py").open("a") as providers:
        providers.write(edit)
    return {"PULUMI_PYTHON_CMD": str(directory / "bin/python")}


UPGRADE = """
def _delete(self, _id, _props, before=OwnerProvider.delete):
    host.say("the upgraded provider")
    before(self, _id, _props)

OwnerProvider.delete = _delete
"""


def test_an_upgrade_at_another_path_is_no_change_and_runs_the_destroy(project, fleet, tmp_path):
    project.declare({"a": fixed(1)}).up(env=install(tmp_path / "old"))
    shutil.rmtree(tmp_path / "old")
    upgraded = install(tmp_path / "new", UPGRADE)
    project.preview("--expect-no-changes", env=upgraded)
    assert "the upgraded provider" in project.destroy(env=upgraded)
    assert fleet.pools() == set()
