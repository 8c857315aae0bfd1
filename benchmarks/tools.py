"""The two tools under test, each declaring the same pools to the same emulator."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.meter import Figures, output_of
from tests.support import specs
from tests.support.project import ROOT, Project
from tpu_pools.spec.fleet import FleetSpec, Limits
from tpu_sandbox import Sandbox, toolchain

DEFAULT_PARALLELISM = 10


class Ours:
    """The real engine and the repository's own program, with default limits."""

    def __init__(self, box: Sandbox, stack: str = "bench") -> None:
        self.box = box
        self.project = Project(box, _scratch(box) / "project", stack)

    def declare(
        self, sets: dict[str, Any], keys: dict[str, Any] | None = None, **limits: int
    ) -> "Ours":
        # Spelled out, because a test project would otherwise shorten every wait.
        defaults = Limits().model_dump(by_alias=True)
        timeout = FleetSpec.model_fields["timeout"].default
        self.project.declare(sets, limits=defaults | limits, timeout=timeout, **(keys or {}))
        return self

    def up(self, *, preview: bool = False) -> "subprocess.Popen[str]":
        return self._start("up", "--yes", f"--skip-preview={not preview}")

    def destroy(self) -> "subprocess.Popen[str]":
        return self._start("destroy", "--yes", "--skip-preview")

    def recover(self) -> None:
        self.project.pulumi("cancel", "--yes")
        self.project.pulumi("refresh", "--yes", "--clear-pending-creates")

    def command(self, *words: str) -> "subprocess.Popen[str]":
        """Start `tpu-pools` on this stack."""
        command = [sys.executable, "-m", "tpu_pools.cli", *words, f"--stack={self.project.stack}"]
        return start(command, self.project.directory, os.environ | self.box.env)

    def probe(self, name: str, *arguments: int) -> "subprocess.Popen[str]":
        """Start one of `benchmarks.probes` on this fleet."""
        words = [name, json.dumps(self.box.cluster), *map(str, arguments)]
        command = [sys.executable, "-m", "benchmarks.probes", *words]
        return start(command, ROOT, os.environ | self.box.env)

    @contextmanager
    def autoscaling(self) -> Iterator[None]:
        """Keep an autoscaler running, from the moment when it says that it is ready."""
        with self.probe("autoscale") as scaler:
            try:
                assert scaler.stdout
                scaler.stdout.readline()
                yield
            finally:
                scaler.terminate()  # So that it leaves no turn for the next to wait out.

    def probed(self, name: str, *arguments: int) -> Figures:
        """The figures that a probe reports."""
        output = output_of(lambda: self.probe(name, *arguments))
        figures: Figures = json.loads(output.splitlines()[-1])
        return figures

    def _start(self, *words: str) -> "subprocess.Popen[str]":
        process: subprocess.Popen[str] = self.project.start(*words, start_new_session=True)
        return process


class Terraform:
    """OpenTofu with HashiCorp's Google provider and local state, already initialised."""

    def __init__(self, box: Sandbox, pools: int, parallelism: int) -> None:
        self.parallelism = parallelism
        # Terraform has no use for Nodes, and waiting for them would make it miss a 10 s poll.
        box.gke.registers_nodes = False
        self._directory = _scratch(box)
        self._tofu = tofu_bin() / "tofu"
        emulator = box.cluster["gkeApiEndpoint"]
        self._env = {
            "PATH": os.defpath,
            "HOME": str(self._directory),
            "GOOGLE_OAUTH_ACCESS_TOKEN": box.env["GOOGLE_OAUTH_ACCESS_TOKEN"],
            "CHECKPOINT_DISABLE": "1",
            "NO_GCE_CHECK": "true",
            # The provider asks Google who it is. The emulator refuses, and the provider goes on.
            "HTTPS_PROXY": emulator,
            "HTTP_PROXY": emulator,
            "NO_PROXY": "127.0.0.1",
        }
        (self._directory / "main.tf.json").write_text(json.dumps(_module(box.cluster, pools)))
        output_of(lambda: self._start("init", f"-plugin-dir={tofu_bin().parent / 'plugins'}"))

    def up(self) -> "subprocess.Popen[str]":
        return self._start("apply", "-auto-approve", f"-parallelism={self.parallelism}")

    def destroy(self) -> "subprocess.Popen[str]":
        return self._start("destroy", "-auto-approve", f"-parallelism={self.parallelism}")

    def recover(self) -> None:
        """The lock on local state ends with its process, so there is nothing to undo."""

    def _start(self, *words: str) -> "subprocess.Popen[str]":
        command = [str(self._tofu), *words, "-input=false", "-no-color"]
        return start(command, self._directory, self._env)


def tofu_bin() -> Path:
    return toolchain.install(["opentofu", "terraform-provider-google"], "opentofu")


def fixed_sets(pools: int, sets: int = 1) -> dict[str, Any]:
    return {f"set-{index}": specs.fixed(pools // sets) for index in range(sets)}


def _module(cluster: dict[str, str], pools: int) -> dict[str, Any]:
    like = specs.foreign_pool("")
    provider = {
        "project": cluster["project"],
        "container_custom_endpoint": f"{cluster['gkeApiEndpoint']}/v1/",
        "compute_custom_endpoint": f"{cluster['computeApiEndpoint']}/compute/v1/",
    }
    pool = {
        "count": pools,
        "name": "tpu-${count.index}",
        "cluster": cluster["name"],
        "location": cluster["location"],
        "node_locations": like["locations"],
        "node_count": like["initialNodeCount"],
        "node_config": {"machine_type": like["config"]["machineType"]},
        "placement_policy": {
            "type": "COMPACT",
            "tpu_topology": like["placementPolicy"]["tpuTopology"],
        },
    }
    source = {"source": "registry.terraform.io/hashicorp/google"}
    return {
        "terraform": {"required_providers": {"google": source}},
        "provider": {"google": provider},
        "resource": {"google_container_node_pool": {"tpu": pool}},
    }


def _scratch(box: Sandbox) -> Path:
    return Path(tempfile.mkdtemp(dir=box.directory))


def start(
    command: list[str], directory: Path, env: dict[str, str] | None = None
) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        command,
        cwd=directory,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
