"""docs/python-api.md: its examples run, and its tables keep up with the code."""

import inspect
import re

import pytest

import tpu_pools
from tests.support import specs
from tests.support.autoscaling import Autoscaling
from tests.support.project import ROOT, Project
from tpu_pools.automation import FleetStack, InlineFleetStack

PAGE = (ROOT / "docs" / "python-api.md").read_text()
SHARED, COMPONENTS, IN_GIT, INLINE, *CLIENTS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
SETS = {"sweeps": specs.demand(0, 8)}


def program(sandbox, example):
    return f"{SHARED}\ncluster = Cluster.parse({sandbox.cluster!r})\n{example}"


def test_the_components_example(sandbox, project):
    (project.directory / "__main__.py").write_text(program(sandbox, COMPONENTS))
    preview = project.preview()
    assert "research-batch" in preview
    assert "eval-batch" in preview
    assert "tpu-v6e-slice" in preview


def test_the_inline_example(sandbox, fleet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs.policy.json").write_text('{"fleet-max-chips": {"maxChips": 64}}')
    exec(program(sandbox, INLINE), {})
    assert len(fleet.sent("POST")) == len(fleet.sent("DELETE")) == 2


def test_the_examples_on_a_stack_kept_in_git(sandbox, tmp_path, monkeypatch):
    monkeypatch.setattr(specs, "FLEET", "prod")
    monkeypatch.chdir(Project(sandbox, tmp_path, "prod").declare(SETS).directory)
    exec(program(sandbox, IN_GIT), {})
    with Autoscaling(sandbox):
        for example in CLIENTS:
            exec(program(sandbox, example), {})
    assert len(CLIENTS) == 4


def calls():
    for owner in (FleetStack, InlineFleetStack, tpu_pools.FleetClient):
        yield from ((name, getattr(owner, name)) for name in vars(owner) if name[0] != "_")
    for owner in (tpu_pools.Lease, tpu_pools.Request):
        yield from ((name, it) for name, it in vars(owner).items() if name[0] != "_")
    for name in ("TpuFleet", "TpuNodePoolSet", "FleetClient"):
        yield name, getattr(tpu_pools, name)


@pytest.mark.parametrize(("name", "call"), list(calls()), ids=[name for name, _ in calls()])
def test_every_call_is_listed_with_its_arguments(name, call):
    listed = [
        re.findall(r"(?:^|, )(\w+)", arguments)
        for arguments in re.findall(rf"`(?:\w+\.)?{name}\((.*?)\)`", PAGE)
    ]
    assert [it for it in inspect.signature(call).parameters if it != "self"] in listed
