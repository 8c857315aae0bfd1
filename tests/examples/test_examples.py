"""Each program in examples/, run as a user would, against the sandbox."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
import yaml

from tests.support import specs
from tests.support.autoscaling import Autoscaling
from tests.support.project import ROOT
from tests.support.specs import demand, names
from tests.support.waiting import eventually
from tpu_pools.automation import FleetStack

EXAMPLES = ROOT / "examples"
SHARED_SET = ("--fleet", specs.FLEET, "--set", "shared")

# Notes its pools, and trains until the file `done` appears.
TRAINER = """
import os, time
with open("starts", "a") as starts:
    print(os.environ["TPU_POOLS"], file=starts)
while not os.path.exists("done"):
    time.sleep(0.1)
"""


@pytest.fixture
def example(sandbox, tmp_path):
    @contextmanager
    def running(name, *words):
        command = [sys.executable, EXAMPLES / name, "--cluster", json.dumps(sandbox.cluster)]
        with subprocess.Popen(
            [*command, *words], cwd=tmp_path, stdout=subprocess.PIPE, text=True
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    return running


def lines_of(process):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0, output
    return output.splitlines()


def test_each_job_runs_on_its_own_set_and_nothing_is_left(example, fleet, tmp_path):
    jobs = yaml.safe_load((EXAMPLES / "jobs.yaml").read_text())[:2]
    (tmp_path / "jobs.yaml").write_text(yaml.safe_dump(jobs))

    with example("set_per_job.py", "jobs.yaml", "--zone", specs.ZONE) as scheduler:
        ran_on = [line.split(",") for line in sorted(lines_of(scheduler))]

    sets = [[pool.partition("-")[0] for pool in pools] for pools in ran_on]
    assert sets == [["ablation"], ["pretrain", "pretrain"]]
    assert fleet.pools() == set()


def test_queued_jobs_start_in_order_of_priority(example, sandbox, fleet):
    fleet.up({"shared": demand(0, 2, ttlAfterFinished="5m")})
    client = fleet.client()

    with example("priority_queue.py", EXAMPLES / "jobs.yaml", *SHARED_SET) as queue:
        eventually(lambda: len(client.status().sets["shared"].requests) == 3)
        with Autoscaling(sandbox):
            lines = lines_of(queue)

    starts = [line.removesuffix(" starts") for line in lines if line.endswith(" starts")]
    assert starts == ["pretrain", "eval", "ablation"]
    assert sorted(fleet.sent("POST")) == sorted(names("shared", 0, 1))


def test_elastic_training_grows_with_its_grant_and_outlives_a_preemption(
    example, sandbox, fleet, tmp_path
):
    fleet.up({"shared": demand(2, 2, capacity="spot")})
    (starts := tmp_path / "starts").touch()

    def runs_on(*indices):
        last = starts.read_text().splitlines()[-1:]
        return last == [",".join(specs.name("shared", index) for index in indices)]

    other = fleet.client().acquire("shared", holder="other")
    [free] = {0, 1} - {int(other.pools[0][-1])}
    terms = ("--job", "run-42", "--min", "1", "--max", "2", "--interval", "1s")
    trainer = ("--", sys.executable, "-c", TRAINER)
    with Autoscaling(sandbox), example("elastic_training.py", *SHARED_SET, *terms, *trainer) as job:
        try:
            eventually(lambda: runs_on(free))
            other.release()
            eventually(lambda: runs_on(0, 1))
            sandbox.gke.preempt(specs.name("shared", 0))
            eventually(lambda: runs_on(1))
        finally:
            (tmp_path / "done").touch()
        lines_of(job)

    status = fleet.client().status().sets["shared"]
    assert (status.held, list(status.requests)) == (0, [])


def test_the_components_declare_a_set_for_each_team(sandbox, fleet, tmp_path):
    project = shutil.copytree(EXAMPLES / "components", tmp_path / "components")
    config = {"config": {"research:cluster": json.dumps(sandbox.cluster)}}
    (project / "Pulumi.dev.yaml").write_text(yaml.safe_dump(config))
    stack = FleetStack.select("dev", work_dir=project, create=True)

    stack.up()

    with stack.client() as client:
        sets = client.status().sets
    sizes = {name: (it.running, it.max) for name, it in sets.items()}
    assert sizes == {"serving": (2, 2), "speech": (0, 4), "vision": (0, 8)}
    shown = subprocess.check_output(["pulumi", "stack", "output", "-j", "-s", "dev"], cwd=project)
    assert set(json.loads(shown)["servingPools"]) == fleet.pools("RUNNING")


def test_the_priority_queue_gives_way_to_an_urgent_job_and_starts_again(
    example, sandbox, fleet, tmp_path
):
    fleet.up({"shared": demand(1, 1, preemption={"grace": "1h"})}, teams={"lab": {}})
    first_time = f"test -e {tmp_path}/ran || {{ touch {tmp_path}/ran; exec sleep 600; }}"
    jobs = [{"name": "sweep", "team": "lab", "command": ["sh", "-c", first_time]}]
    (tmp_path / "jobs.yaml").write_text(json.dumps(jobs))
    with (
        Autoscaling(sandbox),
        example("priority_queue.py", tmp_path / "jobs.yaml", *SHARED_SET) as queue,
    ):
        eventually((tmp_path / "ran").exists)
        fleet.client().acquire("shared", holder="urgent", team="lab", priority=1).release()
        lines = lines_of(queue)
    assert [line.split()[1] for line in lines] == ["starts", "queues", "starts"]
