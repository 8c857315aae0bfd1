"""`make alerts`: each rule fires for its trouble alone, under promtool, which has to be on PATH."""

import subprocess
import tempfile

import yaml

from tests.support.project import ROOT

FILE = ROOT / "examples" / "alerts.yaml"
RULES = yaml.safe_load(FILE.read_text())["groups"][0]["rules"]
CALM = {
    'rounds_total{job="tpu-pools", result="complete"}': "0+1x90",
    'outage{job="tpu-pools"}': "0x90",
    'ready_pools{job="tpu-pools", set="a"}': "2x90",
    'min_pools{job="tpu-pools", set="a"}': "2x90",
    'oldest_wait_seconds{job="tpu-pools", set="a"}': "60x90",
    'failures_total{job="tpu-pools", set="a", cause="spot-preempted"}': "0x40 1x50",
    'idle_dollars_per_hour{job="tpu-pools"}': "20x90",
}
TROUBLES = {
    "TpuPoolsAutoscalerDown": ("rounds_total", "7x90"),
    "TpuPoolsRepairGuardTripped": ("outage", "1x90"),
    "TpuPoolsMinimumUnmet": ("ready_pools", "1x90"),
    "TpuPoolsLongWait": ("oldest_wait_seconds", "0+60x90"),
    "TpuPoolsSpotKeepsDying": ("failures_total", "0x30 1x10 2x10 3x40"),
    "TpuPoolsIdleCost": ("idle_dollars_per_hour", "500x90"),
}


def case(alert=None, metric=None, values=None):
    series = [
        {
            "series": f"tpu_pools_{name}",
            "values": values if name.startswith(f"{metric}{{") else calm,
        }
        for name, calm in CALM.items()
    ]
    firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    checks = [{"expr": query, "eval_time": "80m", "exp_samples": firing}]
    return {"interval": "1m", "input_series": series, "promql_expr_test": checks}


if __name__ == "__main__":
    assert {rule["alert"] for rule in RULES} == TROUBLES.keys()
    cases = [case(), *(case(alert, *trouble) for alert, trouble in TROUBLES.items())]
    with tempfile.NamedTemporaryFile("w") as tests:
        yaml.safe_dump({"rule_files": [str(FILE)], "tests": cases}, tests)
        tests.flush()
        for words in (["check", "rules", FILE], ["test", "rules", tests.name]):
            subprocess.run(["promtool", *words], check=True)
