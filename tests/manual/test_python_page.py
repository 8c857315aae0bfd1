"""The examples in the reference of the Python API."""

from tests.manual.pages import blocks
from tests.support import specs
from tests.support.project import Project

SHARED, COMPONENTS, IN_GIT, INLINE, CLIENT = blocks("reference/python", "python")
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
    exec(program(sandbox, CLIENT), {})
    assert len(sandbox.gke.pools()) == 2
