"""The light distribution, which is the library alone with fewer dependencies."""

import json
import subprocess
import sys
import tomllib

import pytest

from tests.support import specs
from tests.support.command import naming
from tests.support.project import ROOT

FULL = [
    *("pulumi", "pulumi_policy", "tpu_sandbox", "tpu_policies"),
    *("psutil", "rattler", "trustme", "filelock", "platformdirs"),
]
AUTOSCALER = ["grpc", "google.protobuf", "google.api_core", "google.cloud", "prometheus_client"]
CLI = ["typer", "rich", "lightkube", "yaml"]
COMMAND = "from tpu_pools.cli import main; main(sys.argv[1:])"
JOB = """
from tpu_pools import FleetClient, TpuPoolsError
name, cluster = sys.argv[1], json.loads(sys.argv[2])
with FleetClient(name, cluster=cluster) as fleet:
    with fleet.acquire("a", holder="job", timeout=30) as lease:
        print(*lease.pools)
    for beyond in (
        lambda: FleetClient(name, cluster=cluster | {"kubeconfig": "config"}),
        lambda: fleet.create_pools_to("a", 2, timeout=30),
    ):
        try:
            beyond()
        except TpuPoolsError as error:
            print(error)
"""


def without(modules, code, *words):
    hide = f"import json, sys; sys.modules.update(dict.fromkeys({modules}))\n"
    command = [sys.executable, "-c", hide + code, *words]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_it_has_the_full_packages_version_and_bounds():
    full, light = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "light")
    )
    needs = set(light["dependencies"]).union(*light["optional-dependencies"].values())
    strays = {it for it in needs - set(full["dependencies"]) if not it.startswith(light["name"])}
    assert (light["version"], strays) == (full["version"], set())


def test_a_job_takes_a_lease_without_the_rest_and_is_told_which_extra_does_more(fleet, sandbox):
    fleet.up({"a": specs.demand(1, 2)})
    (pool,) = fleet.pools()
    words = "lease", "run", "a", *naming(sandbox), "--", "printenv", "TPU_POOLS_POOLS"
    command = without(FULL + AUTOSCALER, COMMAND, *words)
    assert (command.stderr, command.stdout.strip()) == ("", pool)

    job = without(FULL + AUTOSCALER + CLI, JOB, specs.FLEET, json.dumps(sandbox.cluster))
    assert job.stderr == ""
    leased, kubeconfig = job.stdout.splitlines()
    assert (leased, len(fleet.pools())) == (pool, 2)
    assert "[kubeconfig]" in kubeconfig


@pytest.mark.parametrize(
    ("missing", "words", "fix"),
    [(FULL + CLI, ["status"], "[cli]"), (FULL, ["sandbox", "--port", "0"], "tpu-pools in full")],
)
def test_a_command_that_is_not_installed_says_so_in_one_line(missing, words, fix):
    ended = without(missing, COMMAND, *words)
    assert (ended.returncode, ended.stderr.count("\n")) == (1, 1)
    assert fix in ended.stderr
