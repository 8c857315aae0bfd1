"""Running `tpu-pools`, in this process or as one of its own."""

import io
import logging
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import NamedTuple

import pytest

from tests.support import specs
from tpu_pools.cli import main

PROGRAM = (sys.executable, "-m", "tpu_pools.cli")


class Result(NamedTuple):
    status: int
    out: str
    err: str


def run(*words):
    out, err, log = io.StringIO(), io.StringIO(), logging.getLogger("tpu_pools")
    handlers, level = list(log.handlers), log.level
    try:
        with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
            main([str(word) for word in words])
    finally:
        log.handlers = handlers
        log.setLevel(level)
    return Result(ended.value.code, out.getvalue(), err.getvalue())


@contextmanager
def started(*words, log, **popen):
    """Its output goes to the file `log`. It is ended when the block is."""
    with log.open("w") as file:
        process = subprocess.Popen([*PROGRAM, *map(str, words)], stdout=file, stderr=file, **popen)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


def endpoints(sandbox):
    url = sandbox.cluster["gkeApiEndpoint"]
    return "--gke-api-endpoint", url, "--compute-api-endpoint", url


def cluster_name(sandbox):
    return "{project}/{location}/{name}".format(**sandbox.cluster)


def naming(sandbox):
    """The options for the `fleet` fixture's fleet."""
    return "--fleet", specs.FLEET, "--cluster", cluster_name(sandbox), *endpoints(sandbox)
