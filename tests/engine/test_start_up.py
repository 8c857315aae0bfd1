"""What every `pulumi up` pays for before its first create."""

import subprocess
import sys

from tests.support.specs import fixed


def test_a_program_imports_no_planner_no_http_client_and_no_policy_rules():
    code = "import sys; from tpu_pools import TpuFleet; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "tpu_pools.resources.components" in modules
    assert {"tpu_pools.planner", "httpx2", "tpu_policies.families"}.isdisjoint(modules)


def test_a_first_up_describes_the_cluster_once(project, sandbox):
    project.declare({"a": fixed(1)}).up()
    cluster = f"/clusters/{sandbox.cluster['name']}"
    assert sum(request.path.endswith(cluster) for request in sandbox.gke.requests) == 1
