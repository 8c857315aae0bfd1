"""Installing the sandbox's programs, and leaving none of them running."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tpu_sandbox import SandboxError, toolchain
from tpu_sandbox.kube.api import wait_for
from tpu_sandbox.kube.processes import Child

PARENT = """
import pathlib, sys
from tpu_sandbox.kube.processes import Child
child = Child(["/bin/sleep", "600"], pathlib.Path(sys.argv[1]))
print(child.pid, flush=True)
sys.stdin.read()
"""


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_child_dies_when_its_parent_is_killed(tmp_path):
    command = [sys.executable, "-c", PARENT, tmp_path / "log"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        family = [child, *wait_for("the watcher", child.children)]
        assert all(map(alive, family))
        parent.kill()
    wait_for("the children to die", lambda: not any(map(alive, family)))


def test_a_child_that_fails_is_reported_with_its_last_words(tmp_path):
    child = Child(["/bin/sh", "-c", "echo no such flag; exit 3"], tmp_path / "log")
    with pytest.raises(SandboxError, match="status 3:\nno such flag"):
        wait_for("the failure", child.check)
    child.stop()


def test_an_interrupted_install_is_redone_and_a_finished_one_is_not(tmp_path, monkeypatch):
    attempts = []

    async def fetch(packages, prefix, cache):
        attempts.append(prefix)
        (prefix / "bin").mkdir(parents=True)
        if len(attempts) == 1:
            raise ConnectionError("connection reset")

    monkeypatch.setenv("TPU_SANDBOX_CACHE", str(tmp_path))
    monkeypatch.setattr(toolchain, "_solve_and_install", fetch)
    with pytest.raises(SandboxError, match=r"Could not install tool .* connection reset"):
        toolchain.install(["tool"], "tools")
    installed = toolchain.install(["tool"], "tools")
    assert (toolchain.install(["tool"], "tools"), len(attempts)) == (installed, 2)
    assert installed.is_relative_to(tmp_path.resolve())


def test_a_pulumi_on_the_path_is_used_as_it_is(tmp_path, monkeypatch):
    (tmp_path / "pulumi").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert toolchain.search_path() == f"{Path(sys.executable).parent}:{tmp_path}"


def test_the_pytest_plugin_imports_nothing_until_it_is_used():
    script = (
        "import sys, tpu_sandbox.pytest_plugin\n"
        "print(*sorted(name for name in sys.modules if name.startswith('tpu_sandbox')))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert loaded.split() == ["tpu_sandbox", "tpu_sandbox.pytest_plugin"]
