"""Stacks kept in git, on the real engine."""

import json

import pytest
import yaml

from tests.support.project import Project
from tests.support.specs import fixed, names
from tests.support.waiting import eventually
from tpu_pools import SpecError, StackError
from tpu_pools.automation import FleetStack


def files(project):
    paths = (path for path in project.directory.rglob("*") if path.suffix != ".pyc")
    return {path: path.read_bytes() for path in paths if path.is_file()}


def test_an_up_that_does_not_wait_changes_no_file_and_no_input(sandbox, fleet, tmp_path):
    project = Project(sandbox, tmp_path).declare({"a": fixed(2)}, wait=True)
    unsalted = {"config": yaml.safe_load(project.stack_file.read_text())["config"]}
    project.stack_file.write_text(f"# As committed.\n{yaml.safe_dump(unsalted)}")
    before = files(project)
    stack = FleetStack.select("test", work_dir=project.directory)

    sandbox.gke.pause()
    assert stack.up(wait=False).sets["a"].running == 0
    assert files(project) == before

    sandbox.gke.resume()
    with stack.client() as client:
        eventually(lambda: client.reconcile().sets["a"].ready == 2)
    assert fleet.pools("RUNNING") == names("a", 0, 1)
    preview = project.preview()
    assert "[diff:" not in preview
    assert "No pool of fleet test changes" in preview


def test_the_stack_file_is_read_as_pulumi_reads_it(project):
    """To YAML 1.1, `no` is false. `pulumi config set` stores an object as JSON text."""
    cluster = json.dumps(json.dumps(project.sandbox.cluster))
    project.stack_file.write_text(f"config:\n  fleet: no\n  tpu-pools:cluster: {cluster}\n")
    with FleetStack.select("test", work_dir=project.directory).client() as client:
        assert (client.fleet, client.cluster.name) == ("no", project.sandbox.cluster["name"])


def test_mistakes_in_the_stack_file_come_back_as_a_spec_error(project):
    project.declare({"a": fixed(1, accelerator="v6e-9"), "b": fixed(1, prioritty=1)})
    with pytest.raises(SpecError) as bad:
        FleetStack.select("test", work_dir=project.directory).preview()
    assert {it.path for it in bad.value.problems} == {"sets.a.accelerator", "sets.b.prioritty"}


def test_bad_arguments_are_refused_with_the_fix(project, tmp_path, monkeypatch):
    with pytest.raises(SpecError, match=r"has no Pulumi\.yaml"):
        FleetStack.select("test", work_dir=tmp_path)
    with pytest.raises(StackError, match="pulumi stack init tset"):
        FleetStack.select("tset", work_dir=project.directory)
    with pytest.raises(SpecError, match="name the sets or pools"):
        FleetStack.select("test", work_dir=project.directory).destroy(force=True)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(StackError, match="Put the Pulumi CLI"):
        FleetStack.select("test", work_dir=project.directory)
