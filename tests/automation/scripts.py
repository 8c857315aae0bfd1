"""Inline stacks, in this process and in others, and the lock files of their backend."""

import json
import socket
import subprocess
import sys
import uuid
from contextlib import contextmanager
from datetime import UTC, datetime

from tests.support import specs
from tests.support.vault import KMS
from tpu_pools.automation import FleetStack

_PUT_SET = """
import json, sys
from tpu_pools.automation import FleetStack

settings, name, spec = json.loads(sys.argv[1])
stack = FleetStack.inline(**settings)
print("ready", flush=True)
sys.stdin.readline()
try:
    stack.put_set(name, spec)
except Exception as error:
    print(type(error).__name__)
"""


def settings(sandbox):
    return {"name": specs.FLEET, "cluster": sandbox.cluster, "limits": specs.QUICK}


def inline(sandbox, **more):
    return FleetStack.inline(**settings(sandbox) | {"secrets_provider": KMS} | more)


@contextmanager
def put_set_elsewhere(sandbox, name, spec, **more):
    """A process that calls `put_set` once it has said "ready" and has been sent a line."""
    with subprocess.Popen(
        [sys.executable, "-c", _PUT_SET, json.dumps([settings(sandbox) | more, name, spec])],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as script:
        try:
            yield script
        finally:
            script.kill()


def go(*scripts):
    for script in scripts:
        assert script.stdout.readline() == "ready\n", script.stderr.read()
    for script in scripts:
        script.stdin.write("\n")
        script.stdin.flush()


def backend(sandbox):
    return sandbox.directory / "pulumi-state"


def lock_folder(root):
    return root / ".pulumi/locks/organization/tpu-pools-inline" / specs.FLEET


def state_file(root):
    return root / ".pulumi/stacks/tpu-pools-inline" / f"{specs.FLEET}.json"


def write_lock(root, pid, since):
    path = lock_folder(root) / f"{uuid.uuid4()}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    when = datetime.fromtimestamp(since, UTC).isoformat()
    lock = {"pid": pid, "username": "ada", "hostname": socket.gethostname(), "timestamp": when}
    path.write_text(json.dumps(lock))
    return path
