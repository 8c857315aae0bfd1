"""A live lock is waited for and never broken; a dead one is recovered."""

import gzip
import json
import os
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tests.automation import scripts
from tests.support.specs import fixed, names
from tests.support.waiting import eventually
from tpu_pools import StackBusy
from tpu_pools.automation import pid_files
from tpu_pools.automation.locks import Lock, LockWait, locks_in, recover

OURS = {"type": "creating", "resource": {"type": "pulumi-python:dynamic/tpu-pools:Batch"}}
THEIRS = {"type": "creating", "resource": {"type": "gcp:serviceaccount/account:Account"}}


def lock(root, pid, since=None):
    since = time.time() if since is None else since
    return Lock("ada", socket.gethostname(), pid, since, scripts.write_lock(root, pid, since))


def pending(state):
    return json.loads(state)["checkpoint"]["latest"].get("pending_operations", [])


@pytest.fixture
def on_the_host(monkeypatch):
    monkeypatch.setattr(pid_files, "_sees_every_process", lambda: True)


@pytest.fixture
def dead(tmp_path, on_the_host):
    with subprocess.Popen(["true"]) as process:
        process.wait()
    # Long ago, so that it is dead even if its pid has been given out again.
    return lock(tmp_path, process.pid, since=0)


@pytest.fixture
def in_a_container(monkeypatch):
    monkeypatch.setattr(pid_files, "_sees_every_process", lambda: False)


def test_a_script_killed_in_mid_create_loses_no_update_and_is_recovered(
    sandbox, fleet, in_a_container
):
    events, root = [], scripts.backend(sandbox)
    impatient = scripts.inline(sandbox, lock_timeout=0)
    patient = scripts.inline(sandbox, on_event=events.append)
    sandbox.gke.pause()
    with scripts.put_set_elsewhere(sandbox, "a", fixed(2)) as script, ThreadPoolExecutor() as pool:
        try:
            scripts.go(script)
            eventually(lambda: len(fleet.pools()) == 2, timeout=120)
            [held] = scripts.lock_folder(root).glob("*.json")
            engine = psutil.Process(json.loads(held.read_text())["pid"])

            with pytest.raises(StackBusy) as busy:
                impatient.put_set("c", fixed(1))
            assert busy.value.holder.endswith(f"@{socket.gethostname()} (pid {engine.pid})")
            assert 0 < busy.value.age < 600

            second = pool.submit(patient.put_set, "b", fixed(1))
            eventually(lambda: events, timeout=120)
            assert held.exists()
            assert pending(scripts.state_file(root).read_text())
            script.kill()
            engine.kill()
        finally:
            sandbox.gke.resume()
        result = second.result(timeout=240)

    assert [event.kind for event in events[:2]] == ["waiting", "recovered"]
    assert fleet.pools("RUNNING") == names("a", 0, 1) | names("b", 0)
    assert len(fleet.sent("POST")) == 3
    assert "pending" not in result.output
    assert pending(scripts.state_file(root).read_text()) == []
    assert list((root / ".pulumi/tpu-pools-engines").iterdir()) == []


def test_only_a_process_that_is_certainly_gone_is_dead(tmp_path, dead):
    assert dead.is_dead()
    assert not replace(dead, host="elsewhere").is_dead()
    assert not lock(tmp_path, os.getpid()).is_dead()


def test_a_pid_that_a_container_cannot_see_may_live_in_its_neighbour(dead, in_a_container):
    assert not dead.is_dead()


def test_a_container_knows_by_its_witness_whether_an_engine_lives(tmp_path, in_a_container):
    (tmp_path / ".pulumi").mkdir()
    # Like an engine, it leaves a child behind, which reads the same input.
    command = pid_files.with_pid_file(tmp_path, ["sh", "-c", "echo started; cat; :"])
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as engine:
        engine.stdout.readline()
        held = lock(tmp_path, engine.pid)
        assert not held.is_dead()
        engine.kill()
        engine.wait()
        pid_files.sweep(tmp_path)
        assert held.is_dead()
    assert not replace(held, since=held.since + 3600).is_dead()


@pytest.mark.parametrize(("program", "reused"), [("sleep", True), ("pulumi", False)])
def test_a_pid_is_reused_if_a_younger_process_that_is_not_pulumi_has_it(
    tmp_path, on_the_host, program, reused
):
    (tmp_path / program).symlink_to("/bin/sh")
    with subprocess.Popen([tmp_path / program], stdin=subprocess.PIPE) as process:
        assert lock(tmp_path, process.pid, since=time.time() - 3600).is_dead() == reused


@pytest.mark.parametrize(
    ("suffix", "pack", "unpack"), [("", bytes, bytes), (".gz", gzip.compress, gzip.decompress)]
)
def test_recovery_forgets_only_our_pending_operations(tmp_path, dead, suffix, pack, unpack):
    state = Path(f"{scripts.state_file(tmp_path)}{suffix}")
    state.parent.mkdir(parents=True)
    latest = {"resources": ["kept"], "pending_operations": [OURS, THEIRS]}
    state.write_bytes(pack(json.dumps({"checkpoint": {"latest": latest}}).encode()))

    assert recover(dead)

    after = json.loads(unpack(state.read_bytes()))["checkpoint"]["latest"]
    assert after == {"resources": ["kept"], "pending_operations": [THEIRS]}
    assert not dead.file.exists()


def test_a_live_lock_that_has_replaced_the_dead_one_is_left_alone(tmp_path, dead):
    dead.file.unlink()
    live = lock(tmp_path, os.getpid())
    state = scripts.state_file(tmp_path)
    state.parent.mkdir(parents=True)
    state.write_text(json.dumps({"checkpoint": {"latest": {"pending_operations": [OURS]}}}))

    assert not recover(dead)
    assert live.file.exists()
    assert pending(state.read_text()) == [OURS]


def test_nothing_is_recovered_while_one_holder_lives(tmp_path, dead):
    with pytest.raises(StackBusy):
        LockWait("test", 0, print).wait([dead, lock(tmp_path, os.getpid())])
    assert dead.file.exists()


def test_one_of_many_recoverers_does_the_work(dead):
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(recover, [dead] * 8)) == 1


def locked(url, pid=7):
    return (
        "error: the stack is currently locked by 1 lock(s). Either wait or cancel.\n"
        f"  {url}: created by ada@{socket.gethostname()} (pid {pid}) at 2020-01-01T00:00:00Z\n"
    )


@pytest.mark.parametrize(
    "url",
    [
        "file:///my state/.pulumi/locks/p/s/1.json",
        "file:///my%20state/.pulumi/locks/p/s/1.json?no_tmp_dir=true",
        "file:///my state?no_tmp_dir=true/.pulumi/locks/p/s/1.json",
    ],
)
def test_a_locks_file_is_found_in_pulumis_message(url):
    assert [it.file for it in locks_in(locked(url))] == [Path("/my state/.pulumi/locks/p/s/1.json")]


def test_a_lock_in_a_bucket_is_only_waited_for(dead):
    events, locks = [], locks_in(locked("gs://state/.pulumi/locks/p/s/1.json", dead.pid))
    LockWait("prod", 600, events.append).wait(locks)
    assert [event.kind for event in events] == ["waiting"]
    with pytest.raises(StackBusy) as busy:
        LockWait("prod", 0, print).wait(locks)
    assert busy.value.holder == str(dead)


def test_pulumi_cloud_names_no_holder():
    locks = locks_in("error: [409] Conflict: Another update is currently in progress.")
    with pytest.raises(StackBusy, match="locked by another update") as busy:
        LockWait("prod", 0, print).wait(locks)
    assert (busy.value.holder, busy.value.age) == (None, None)


BLOB = 'error: blob (key ".pulumi/locks/p/s/1.json")'


@pytest.mark.parametrize("how", ["(code=NotFound): no such key", "(code=Unknown): EOF"])
def test_a_lock_that_went_or_was_half_written_while_pulumi_read_it_is_tried_again(how):
    assert locks_in(f"{BLOB} {how}") == []


@pytest.mark.parametrize(
    "stderr",
    [
        "error: incorrect passphrase",
        "error: open /s/.pulumi/locks/p/s/1.json: permission denied",
        f"{BLOB} (code=Unknown): AccessDenied: Access Denied\n  status code: 403",
        f"{BLOB} (code=PermissionDenied): googleapi: Error 403: no storage.objects.create access",
        f"{BLOB} (code=NotFound): googleapi: Error 403: no storage.objects.create access",
        f"{BLOB} (code=Unknown): RESPONSE 403: AuthorizationPermissionMismatch",
        f"{BLOB} (code=Unknown): ExpiredToken: The provided token has expired",
        f"{BLOB} (code=Unknown): open /s/.pulumi/locks/p/s/1.json: read-only file system",
        "error: there was a problem deleting the lock at s3://b/.pulumi/locks/p/s/2.json: denied\n"
        + locked("s3://b/.pulumi/locks/p/s/1.json"),
    ],
)
def test_other_failures_are_not_waited_out(stderr):
    assert locks_in(stderr) is None
