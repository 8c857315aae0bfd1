"""The light distribution, which is the same code with fewer dependencies."""

import json
import subprocess
import sys
import tomllib

from tests.support.command import naming
from tests.support.project import ROOT
from tests.support.specs import fixed

HEAVY = [
    *("pulumi", "pulumi_policy", "grpc", "google.protobuf", "google.api_core", "google.cloud"),
    *("prometheus_client", "psutil", "rattler", "trustme", "filelock", "platformdirs"),
]
JOB = """
import json, sys
sys.modules.update(dict.fromkeys(json.loads(sys.argv[1])))
from tpu_pools.cli import main
main(sys.argv[2:])
"""


def test_it_has_the_full_packages_version_and_bounds():
    full, light = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "light")
    )
    needs = {*light["dependencies"], *light["optional-dependencies"]["autoscaler"]}
    assert (light["version"], needs - set(full["dependencies"])) == (full["version"], set())


def test_a_job_takes_a_lease_without_the_rest_and_other_commands_say_what_they_lack(fleet, sandbox):
    def light(*words):
        command = [sys.executable, "-c", JOB, json.dumps(HEAVY), *words]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    fleet.up({"a": fixed(1)})
    job = light("lease", "run", "a", *naming(sandbox), "--", "printenv", "TPU_POOLS_POOLS")
    assert (job.stderr, {job.stdout.strip()}) == ("", fleet.pools())
    assert "install tpu-pools in full" in " ".join(light("demo").stderr.split())
