"""SIGKILL for a command that was started in a session of its own."""

import os
import signal
from contextlib import suppress

import psutil


def descendants(process):
    try:
        return psutil.Process(process.pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def end(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def kill(process, alone=False):
    """Kill the command, with all that it started unless `alone`. Returns what it had started.

    Pulumi gives each plugin a process group of its own, so killing the group is not enough.
    """
    started = descendants(process)
    if alone:
        process.kill()
    else:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        end(started)
    process.wait()
    return started
