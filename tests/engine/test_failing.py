"""Runs of the real engine that fail, are refused or are killed."""

import sys
import threading
from contextlib import contextmanager, suppress

import psutil

from tests.support.acting import DEADLINE
from tests.support.fleet import LEASES
from tests.support.specs import fixed, name, names
from tests.support.waiting import eventually


@contextmanager
def running_up(project, until):
    """Yields the engine and the processes that it has started, once `until()` holds."""
    own_children = {"PULUMI_PYTHON_CMD": sys.executable}
    with project.start("up", "--yes", "--skip-preview", env=own_children) as started:
        family = [engine := psutil.Process(started.pid)]
        try:
            eventually(lambda: until() or started.poll() is not None, DEADLINE)
            assert started.poll() is None, started.stdout.read()
            family += engine.children(recursive=True)
            yield family
        finally:
            kill(family)


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_destroy_after_a_first_up_that_failed_leaves_no_pool(project, fleet):
    fleet.sandbox.gke.set_stock(2)
    output = project.declare({"a": fixed(3)}).up(ok=False)
    assert "NodePoolCreationError: set a has 2 of 3 pools running" in output
    assert "GCE_STOCKOUT" in output
    assert len(fleet.pools()) == 2

    project.destroy()
    assert fleet.pools() == set()


def test_destroy_after_a_first_up_killed_in_mid_send_leaves_no_pool(project, fleet):
    sandbox, killed = fleet.sandbox, threading.Event()
    sandbox.gke.before_request = lambda r: r.pool == name("a", 3) and killed.wait(DEADLINE)
    project.declare({"a": fixed(4)}, limits={"requestTimeout": 30})
    with running_up(project, until=lambda: len(fleet.pools()) == 3) as family:
        kill(family)
        eventually(lambda: all(map(has_ended, family)))
    killed.set()
    eventually(lambda: len(fleet.pools()) == 4)

    # It died holding the writer Lease. Ageing that saves waiting for it to run out.
    assert sandbox.kube.get(f"{LEASES}/writer")["spec"]["holderIdentity"]
    sandbox.kube.patch(f"{LEASES}/writer", {"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}})
    project.pulumi("cancel", "--yes")
    project.destroy()
    assert fleet.pools() == set()


def test_a_provider_stops_when_its_engine_is_killed(project, fleet):
    fleet.sandbox.gke.pause()
    project.declare({"a": fixed(4)}, limits={"operations": 2}, timeout="1h")
    with running_up(project, until=lambda: len(fleet.pools()) == 2) as (engine, *others):
        providers = [p for p in others if "pulumi.dynamic" in " ".join(p.cmdline())]
        assert providers
        engine.kill()
        eventually(lambda: all(map(has_ended, providers)))
    assert fleet.pools() == names("a", 0, 1)
    assert not fleet.sandbox.kube.get(f"{LEASES}/writer")["spec"].get("holderIdentity")


def test_a_stack_keeps_its_fleet_and_cluster_and_can_be_destroyed_once_that_is_gone(project, fleet):
    gke, sets = fleet.sandbox.gke, {"a": fixed(1)}
    project.declare(sets).up()
    gke.clear_log()

    output = project.declare(sets, fleet="renamed").up(ok=False)
    assert "cannot become renamed" in output
    assert "use a new stack" in output
    output = project.declare(sets, cluster=fleet.sandbox.cluster | {"name": "other"}).up(ok=False)
    assert "cannot become test on acme-ml/us-east5/other" in output
    assert gke.writes() == []

    gke.remove_cluster()
    project.declare(sets).destroy()
    assert "dynamic" not in project.pulumi("stack", "export")


def test_all_mistakes_in_a_stack_file_are_reported_together_before_any_call(project, sandbox):
    in_fields = [
        (fixed(1, ttlAfterFinish="5m"), "ttlAfterFinish", "ttlAfterFinished"),
        (fixed(1, accelerator="v9z-8"), "accelerator", "v9z-8"),
        (fixed(1, zone="europe-west-2a"), "zone", "europe-west-2a"),
        (fixed(1, labels={"tpu-pools/set": "x"}), "labels", "tpu-pools/set", "reserved"),
        (fixed(1, labels={"long": "x" * 64}), "labels", "64", "63"),
        (fixed(5000), "scaling", "5000"),
    ]
    across_fields = [
        (fixed(1, accelerator="v6e", topology="3x5"), "topology", "3x5"),
        (
            fixed(1, capacity={"type": "spot", "reservation": "r"}),
            "capacity",
            "spot",
            "reservation",
        ),
        (fixed(1, zone="europe-west4-a"), "zone", "europe-west4-a", "us-east5"),
    ]
    for mistakes in (in_fields, across_fields):
        sets = {f"s{number}": spec for number, (spec, *_) in enumerate(mistakes)}
        said = project.declare(sets).preview(ok=False)
        for number, (_, key, *words) in enumerate(mistakes):
            wanted = (f"sets.s{number}.{key}", *words)
            assert any(all(w in line for w in wanted) for line in said.splitlines()), said
    assert sandbox.gke.requests == sandbox.kube.writes() == []
