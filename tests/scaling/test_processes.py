"""Processes that are killed, or told to stop."""

import json
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest

from tests.support.fleet import LEASES
from tests.support.specs import FLEET, demand, names
from tests.support.waiting import eventually

REQUESTER = """
import json, sys
from tpu_pools import Fixed, FleetClient

fleet = FleetClient("test", cluster=json.loads(sys.argv[1]))
with fleet.request("a", holder="job", scaling=Fixed(2), duration="3s"):
    sys.stdin.read()
"""


@pytest.fixture
def python(sandbox):
    with ExitStack() as stack:

        def start(*words):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = stack.enter_context(
                subprocess.Popen([sys.executable, *words], stderr=subprocess.STDOUT, **pipes)
            )
            stack.callback(process.kill)
            return process

        yield start


def test_a_killed_requester_stops_counting_when_its_request_expires(
    fleet, sandbox, autoscale, python
):
    fleet.up({"a": demand(0, 4)})
    autoscale()
    requester = python("-c", REQUESTER, json.dumps(sandbox.cluster))
    eventually(lambda: fleet.pools("RUNNING") == names("a", 0, 1))
    requester.kill()
    eventually(lambda: not fleet.pools())
    eventually(lambda: not sandbox.kube.list(LEASES, labelSelector="tpu-pools/kind=request"))


def test_when_a_replica_is_killed_in_mid_round_the_other_carries_on(fleet, sandbox, python):
    fleet.up({"a": demand(0, 4)}, limits={"requestTimeout": 2})
    cluster = sandbox.cluster
    command = [
        *("-m", "tpu_pools.cli", "autoscale", "--fleet", FLEET),
        *("--cluster", sandbox.gke.cluster.path, "--gke-api-endpoint", cluster["gkeApiEndpoint"]),
        *("--compute-api-endpoint", cluster["computeApiEndpoint"]),
    ]
    replicas = {str(each.pid): each for each in (python(*command), python(*command))}
    for replica in replicas.values():
        assert any(b"the target is 0" in line for line in replica.stdout)
    killing = threading.Lock()

    def kill_the_writer(request):
        with killing:
            if request.method == "POST" and len(replicas) == 2:
                writer = sandbox.kube.get(f"{LEASES}/writer")["spec"].get("holderIdentity")
                if writer:
                    replicas.pop(writer.split("/")[1]).kill()

    sandbox.gke.before_request = kill_the_writer
    with fleet.client().acquire("a", holder="job", slices=3, timeout=120):
        assert sorted(fleet.sent("POST")) == sorted(names("a", 0, 1, 2))
    eventually(lambda: not fleet.pools())

    (survivor,) = replicas.values()
    survivor.terminate()
    log = survivor.communicate(timeout=60)[0].decode()
    assert (survivor.returncode, "Traceback" in log) == (0, False), log
    assert not sandbox.kube.get(f"{LEASES}/writer")["spec"].get("holderIdentity")
