"""Preemption and caps on the real API server, with its Eviction API and its RBAC."""

import json
import signal
import subprocess
import sys

import pytest

from tests.foundation import mocks
from tests.support import specs
from tests.support.acting import DEADLINE, asks, waiters
from tests.support.autoscaling import Autoscaling
from tests.support.command import naming, run, started
from tests.support.waiting import eventually, in_background
from tpu_pools import LeaseTimeout

TERMS = {"preemption": {"grace": "1s"}}
PODS = "/api/v1/namespaces/default/pods"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
RACE = """
import json, multiprocessing, sys
from tpu_pools import FleetClient, LeaseCancelled

def race(set_name, holder):
    with FleetClient("test", cluster=json.loads(sys.argv[1])) as fleet:
        fleet.leases()
        start.wait(100)
        try:
            fleet.acquire(set_name, holder=holder, team="lab", timeout=200, duration="1h")
        except LeaseCancelled:
            sys.exit(3)

forks = multiprocessing.get_context("fork")  # So that the package is imported only once.
start = forks.Barrier(20)
racers = [forks.Process(target=race, args=("abcd"[i % 4], f"job{i}")) for i in range(20)]
for racer in racers:
    racer.start()
for racer in racers:
    racer.join()
print([racer.exitcode for racer in racers])
"""


def test_a_disruption_budget_holds_an_eviction_up_until_it_is_gone(fleet, sandbox):
    fleet.up({"a": specs.fixed(1, **TERMS)}, limits={"retryAfter": 1})
    client, kube = fleet.client(), sandbox.kube
    low = client.acquire("a", holder="low")
    kube.run_pod("train", low.pools[0], labels={"app": "train"}, tolerations=low.tolerations)
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": "train"}}}
    budget = kube.create(BUDGETS, {"metadata": {"name": "train"}, "spec": spec})
    status = {"observedGeneration": 1, "currentHealthy": 1, "desiredHealthy": 1, "expectedPods": 1}
    kube.replace(f"{BUDGETS}/train/status", budget | {"status": status | {"disruptionsAllowed": 0}})
    with Autoscaling(sandbox):
        urgent = in_background(client.acquire, "a", holder="urgent", priority=1)
        eventually(lambda: "disruption budget" in " ".join(client.status().warnings))
        assert (low.lost, len(kube.list(PODS)), urgent.done()) == (True, 1, False)
        kube.delete(f"{BUDGETS}/train")
        assert urgent.result(DEADLINE).pools == [specs.name("a", 0)]
    assert (kube.list(PODS), fleet.sent("DELETE")) == ([], [])


def test_lease_run_passes_a_notice_on_at_once(fleet, sandbox, tmp_path):
    fleet.up({"a": specs.fixed(1, preemption={"grace": "1h"})}, teams={"lab": {}})
    command = ("lease", "run", "a", "--team", "lab", *naming(sandbox), "--", "sleep", "600")
    with Autoscaling(sandbox), started(*command, log=tmp_path / "log") as job:
        eventually(lambda: [it.team for it in fleet.client().leases()] == ["lab"])
        assert "BORROWED" in run("status", *naming(sandbox)).out
        with pytest.raises(LeaseTimeout):
            fleet.client().acquire("a", holder="borrower", priority=9, timeout=1)
        fleet.client().acquire("a", holder="urgent", team="lab", priority=1, timeout=DEADLINE)
        assert job.wait(DEADLINE) == 128 + signal.SIGTERM
    assert "reclaimed for urgent" in (tmp_path / "log").read_text()


def test_twenty_processes_race_and_their_team_stays_within_its_cap(fleet, sandbox):
    sets = {name: specs.fixed(3, accelerator="v6e-4") for name in "abcd"}
    fleet.up(sets, teams={"lab": {"max": {"v6e": 12}}})
    command, client = [sys.executable, "-c", RACE, json.dumps(sandbox.cluster)], fleet.client()
    race = in_background(subprocess.check_output, command)

    def all_are_answered():
        answered = sum("answer" in ask for ask in asks(fleet).values())
        return answered == 20 and len(waiters(fleet)) <= 17

    eventually(all_are_answered, DEADLINE)
    for holder, ask in waiters(fleet).items():
        client.cancel(ask["set"], holder=holder)
    statuses = json.loads(race.result(DEADLINE))
    assert set(statuses) == {0, 3}
    assert len(client.leases()) == statuses.count(0) == 3


@pytest.mark.parametrize("terms", [TERMS, {}])
def test_the_foundation_grants_eviction_only_for_preemption(sandbox, terms):
    roles = {"roles": {"provisioners": ["user:deploy@example.com"]}}
    config = specs.config(sandbox.cluster, {"a": specs.fixed(1, **terms)}, foundation=roles)
    mocks.declare(config).apply(sandbox)
    evicting = [
        role["metadata"]["name"]
        for role in sandbox.kube.list("/apis/rbac.authorization.k8s.io/v1/clusterroles")
        if role["metadata"]["name"].startswith("tpu-pools:test:")
        if any("pods/eviction" in rule["resources"] for rule in role["rules"])
    ]
    assert evicting == ["tpu-pools:test:provisioner"] * bool(terms)
