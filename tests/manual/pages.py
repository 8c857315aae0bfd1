"""The manual's pages, and a user who follows one on the sandbox."""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from collections import deque
from pathlib import Path

import yaml

from tests.support import specs
from tests.support.command import cluster_name, run
from tests.support.project import ROOT
from tests.support.vault import KMS

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.md")])
_UNATTENDED = {
    "pulumi up": "--yes --skip-preview",
    "pulumi destroy": "--yes --skip-preview",
    "pulumi stack init": f"--secrets-provider {KMS}",
    "tpu-pools verify": "--yes",
}


def page(name):
    return ROOT / "docs" / f"{name}.md"


def fenced(path):
    """Each block of code, with its language."""
    found = re.findall(r"```(\w+)\n(.*?)^ *```", path.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, textwrap.dedent(text)) for language, text in found]


def blocks(name, language):
    return [text for its_language, text in fenced(page(name)) if its_language == language]


def stack_keys(text):
    """The keys of a stack file, or of a piece of one, without their prefix."""
    document = yaml.safe_load(text)
    config = document.get("config", document)
    return {key.removeprefix("tpu-pools:"): value for key, value in config.items()}


class User:
    """Has a new project with the stack `prod`, and takes a page's `sh` and `yaml` blocks in order.

    A `console` block shows what the sandbox cannot run, such as `docker`.
    """

    def __init__(self, sandbox, directory, monkeypatch):
        self.sandbox, self.steps, self._patch = sandbox, deque(), monkeypatch
        assert run("init", directory).status == 0
        monkeypatch.chdir(directory)
        monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        self._keys = {"fleet": "prod"}
        Path("stacks/Pulumi.prod.yaml").write_text("{}")
        Path("stacks/prod.policy.json").write_text("{}")

    def opens(self, name):
        self.steps += (it for it in fenced(page(name)) if it[0] in ("sh", "yaml"))

    def takes(self, language):
        its_language, text = self.steps.popleft()
        assert its_language == language, text
        return text

    def edits(self, stack="prod", **keys):
        """Put these keys, or else the page's next, in the stack's file. Returns all its keys."""
        self._keys |= keys or stack_keys(self.takes("yaml"))
        assert self._keys.pop("cluster", None) in (None, cluster_name(self.sandbox))
        config = self._keys | {"cluster": self.sandbox.cluster, "limits": specs.QUICK}
        path = Path(f"stacks/Pulumi.{stack}.yaml")
        settings = yaml.safe_load(path.read_text()) if path.exists() else {}
        settings["config"] = {f"tpu-pools:{key}": value for key, value in config.items()}
        path.write_text(yaml.safe_dump(settings))
        return dict(self._keys)

    def runs(self, script=None, status=0):
        """Run these commands, or else the page's next. Returns what they printed."""
        lines = (script or self.takes("sh")).replace("\\\n", "").splitlines()
        return "".join(self._run(line, status) for line in lines)

    def _run(self, line, expected):
        for command, flags in _UNATTENDED.items():
            line = line.replace(command, f"{command} {flags}")
        program, *words = shlex.split(line)
        if program == "cd":
            self._patch.chdir(*words)
            return ""
        if program == "tpu-pools" and not {">", "--"} & {*words}:
            status, out, err = run(*words)
        else:
            done = subprocess.run(line, shell=True, capture_output=True, text=True, timeout=240)
            status, out, err = done.returncode, done.stdout, done.stderr
        assert status == expected, f"{line}\n{out}{err}"
        return out + err
