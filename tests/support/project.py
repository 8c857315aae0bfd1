"""The real Pulumi engine, run on a scratch project against the sandbox."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import yaml

from tests.support import specs

ROOT = Path(__file__).parents[2]


class Project:
    def __init__(self, sandbox, directory, stack="test", secrets="passphrase"):
        self.sandbox, self.directory, self.stack = sandbox, directory, stack
        (directory / "stacks").mkdir(parents=True)
        settings = {"name": "tpu-pools", "runtime": "python", "stackConfigDir": "stacks"}
        (directory / "Pulumi.yaml").write_text(yaml.safe_dump(settings))
        shutil.copy(ROOT / "__main__.py", directory)
        self.pulumi("stack", "init", "--secrets-provider", secrets)
        self.stack_file = directory / "stacks" / f"Pulumi.{stack}.yaml"

    def declare(self, sets, **keys):
        config = specs.config(keys.pop("cluster", self.sandbox.cluster), sets, **keys)
        stack = yaml.safe_load(self.stack_file.read_text())
        stack["config"] = {f"tpu-pools:{key}": value for key, value in config.items()}
        self.stack_file.write_text(yaml.safe_dump(stack))
        return self

    def start(self, *words, env=None, **popen):
        return subprocess.Popen(
            ["pulumi", *words, "--stack", self.stack, "--non-interactive", "--color=never"],
            cwd=self.directory,
            env=os.environ | self.sandbox.env | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **popen,
        )

    def pulumi(self, *words, ok=True, env=None):
        """Returns the output. Asserts that the command succeeded, or with `ok=False` failed."""
        with self.start(*words, env=env) as process:
            output, _ = process.communicate(timeout=240)
        assert (process.returncode == 0) == ok, output
        assert "Traceback" not in output, output
        return output

    def up(self, *words, **how):
        return self.pulumi("up", "--yes", "--skip-preview", *words, **how)

    def preview(self, *words, **how):
        return self.pulumi("preview", *words, **how)

    def destroy(self, **how):
        return self.pulumi("destroy", "--yes", "--skip-preview", **how)

    def outputs(self):
        return json.loads(self.pulumi("stack", "output", "--json"))["sets"]
