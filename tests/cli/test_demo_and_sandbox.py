import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.manual.pages import blocks
from tests.support.command import run, started
from tests.support.waiting import eventually
from tpu_pools.cli.demo.terminal import Terminal
from tpu_pools.errors import TpuPoolsError


@pytest.fixture
def scratch(tmp_path):
    """A temporary directory for the command, so that all that it leaves can be found."""
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


def using(directory):
    """The command lines of the processes that run in the directory or name it."""
    lines = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if str(directory) in (line := " ".join([process.cwd(), *process.cmdline()])):
                lines.append(line)
    return lines


def test_the_demo_tells_its_story_and_leaves_nothing(tmp_path, scratch):
    log = tmp_path / "log"
    env = os.environ | {"TMPDIR": str(scratch), "TPU_POOLS_FORCE": "train"}
    with started("demo", log=log, env=env) as demo:
        assert demo.wait(900) == 0, log.read_text()
    story = " ".join(log.read_text().split())
    assert "Warning" not in story
    assert story.count(" ok ") == 8
    for told in (
        "2 → 6 pools",
        "was spared",
        "the cap is 256",
        "grew from 0 to 3",
        "●●●",
        "for urgent",
    ):
        assert told in story
    assert (using(scratch), list(scratch.iterdir())) == ([], [])


def test_ctrl_c_in_the_middle_of_an_up_leaves_nothing(tmp_path, scratch):
    log = tmp_path / "log"
    with started("demo", log=log, env=os.environ | {"TMPDIR": str(scratch)}) as demo:
        eventually(lambda: any("pulumi.dynamic" in line for line in using(scratch)), 300)
        demo.send_signal(signal.SIGINT)
        assert demo.wait(120) == 130
    assert "Traceback" not in log.read_text()
    assert (using(scratch), list(scratch.iterdir())) == ([], [])


def test_a_claim_that_does_not_hold_fails_the_demo(tmp_path):
    with pytest.raises(TpuPoolsError, match="it is not so: no pool is left"):
        Terminal(tmp_path).check(False, "no pool is left")


def test_the_sandboxs_lines_bring_up_a_new_project_with_the_faults_asked_for(tmp_path, scratch):
    log, project = tmp_path / "log", tmp_path / "project"
    run("init", project)
    words = (
        "--port",
        0,
        "--directory",
        scratch / "a b",
        "--create-time",
        "0.1s",
        "--spot-stock",
        0,
    )
    with started("sandbox", *words, log=log) as cloud:
        eventually(lambda: "Ctrl-C" in log.read_text() or cloud.poll() is not None, 300)
        lines = [line for line in log.read_text().splitlines() if line.startswith("  ")]
        assert lines.pop() == "  kubectl get nodes"
        lines += ["tpu-pools pin sweeps --min 1 -s local", "tpu-pools status -s local --json"]
        script = "\n".join(lines).replace("pulumi up", "pulumi up --yes --skip-preview")
        ran = subprocess.run(["sh", "-ec", script], cwd=project, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        assert "2 pools, 32 chips" in ran.stdout
        assert "stockout" in ran.stderr
        assert ran.stdout.count('"capacity": "on-demand"') == 3
        cloud.terminate()
        assert cloud.wait(60) == 0
    assert using(scratch) == []


def test_the_walkthrough_runs(tmp_path):
    first, *rest = blocks("start", "sh")
    log, out = tmp_path / "log", tmp_path / "out"
    with started("sandbox", "--port", 0, "--create-time", "0.1s", "--delete-time", "0.1s", log=log):
        eventually(lambda: "Ctrl-C" in log.read_text(), 300)
        pasted = [line for line in log.read_text().splitlines() if line.startswith("  ")][:-1]
        script = "\n".join([first, *pasted, *rest]).replace("pulumi up", "pulumi up --yes -f")
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        with out.open("w") as file:
            shell = subprocess.Popen(
                ["sh", "-ec", script],
                cwd=tmp_path,
                env=os.environ | {"PATH": path},
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        try:
            assert shell.wait(400) == 0, out.read_text()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    said = " ".join(out.read_text().split())
    for told in (r"sweeps-\w+-0,sweeps-\w+-1", "Set sweeps", "released", r"\d+ deleted"):
        assert re.search(told, said), said
