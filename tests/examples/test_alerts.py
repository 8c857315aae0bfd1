"""The alert rules, in a real Prometheus. conda-forge's has no promtool; `make alerts` uses that."""

import re
import subprocess

import httpx2

from tests.examples.alerts import FILE, RULES
from tests.support.waiting import eventually
from tpu_pools.client.monitor import Monitor
from tpu_sandbox import toolchain
from tpu_sandbox.kube.processes import reserve_port


def test_prometheus_evaluates_every_rule_and_misses_the_autoscaler(tmp_path):
    def states():
        try:
            reply = httpx2.get(f"http://{address}/api/v1/rules", trust_env=False)
            [group] = reply.raise_for_status().json()["data"]["groups"]
        except (httpx2.HTTPError, ValueError):
            return None
        is_done = all(rule["health"] == "ok" for rule in group["rules"])
        return is_done and {rule["name"]: rule["state"] for rule in group["rules"]}

    (tmp_path / "prometheus.yml").write_text(
        f"global: {{evaluation_interval: 200ms}}\nrule_files: ['{FILE}']\n"
    )
    program, address = (
        toolchain.install(["prometheus"], "prometheus") / "prometheus",
        f"127.0.0.1:{reserve_port()}",
    )
    with subprocess.Popen([program, f"--web.listen-address={address}"], cwd=tmp_path) as server:
        try:
            found = eventually(states)
        finally:
            server.kill()
    assert found == {rule["alert"]: "inactive" for rule in RULES} | {
        "TpuPoolsAutoscalerDown": "pending"
    }


def test_the_rules_use_only_metrics_that_are_served():
    served = re.findall(r"# TYPE (\w+)", Monitor().respond("/metrics")[2].decode())
    assert set(re.findall(r"tpu_pools_\w+", FILE.read_text())) <= set(served)
