"""Knowing for sure that the process behind a file backend's lock has gone.

A lock names a host and a pid. That is not enough, since containers can share a host name and not
see each other's processes. So each engine that we start locks a pid file in the backend, which the
kernel unlocks when the engine ends, in whichever container.
"""

import fcntl
import json
import os
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tpu_pools.automation import launcher

_FOLDER = ".pulumi/tpu-pools-engines"
_NAME = re.compile(r"([0-9]+)-([0-9]+)-(.*)")
_START_TIME_ERROR = 2.0
"""Both a lock's time and a process's start time may be cut to whole seconds."""
_LONGEST_START = 600.0
"""A lock that is taken later than this after an engine began is not taken to be that engine's."""
_HOSTS_PID_NAMESPACE = 0xEFFFFFFC


@dataclass(frozen=True)
class _PidFile:
    file: Path
    pid: int
    started: float

    def is_unlocked(self) -> bool:
        with suppress(OSError), self.file.open() as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
        return False


def with_pid_file(backend: Path, command: list[str]) -> list[str]:
    """`command`, made to hold a pid file for as long as it runs."""
    return [sys.executable, "-I", "-S", launcher.__file__, str(backend / _FOLDER), *command]


def is_gone(backend: Path | None, pid: int, locked_at: float) -> bool:
    """Whether the process that took a lock under this host's name has certainly ended."""
    possible = [
        each
        for each in (_pid_files(backend) if backend else ())
        if each.pid == pid and -_START_TIME_ERROR <= locked_at - each.started <= _LONGEST_START
    ]
    if possible:
        return all(each.is_unlocked() for each in possible)
    # It was a plain `pulumi`, which only a list of all the machine's processes can rule out.
    return _sees_every_process() and not any(_may_hold(each, locked_at) for each in _pids_for(pid))


def sweep(backend: Path) -> None:
    """Remove the pid files of engines that have ended and left no lock."""
    with suppress(OSError, ValueError):  # A lock was coming or going. The next sweep will do.
        ended = [each for each in _pid_files(backend) if each.is_unlocked()]
        locks = (backend / ".pulumi/locks").rglob("*.json")
        locking = {json.loads(lock.read_bytes()).get("pid") for lock in locks}
        for each in ended:
            if each.pid not in locking:
                each.file.unlink(missing_ok=True)


def _pid_files(backend: Path) -> Iterator[_PidFile]:
    """This host's pid files. A shared file system may not share locks between machines."""
    for file in (backend / _FOLDER).glob("*"):
        if (name := _NAME.fullmatch(file.name)) and name[3] == socket.gethostname():
            yield _PidFile(file, int(name[1]), int(name[2]) / 1e9)


def _sees_every_process() -> bool:
    if sys.platform != "linux":
        return True
    with suppress(OSError):
        return Path("/proc/self/ns/pid").stat().st_ino == _HOSTS_PID_NAMESPACE
    return False


def _pids_for(pid: int) -> set[int]:
    """The pid itself, and those of the processes that have it inside a container."""
    found = {pid}
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            if re.search(rb"^NSpid:.*\s%d$" % pid, status.read_bytes(), re.MULTILINE):
                found.add(int(status.parent.name))
    return found


def _may_hold(pid: int, locked_at: float) -> bool:
    """Whether this is a live process that could have taken a lock at that time."""
    try:
        with suppress(PermissionError):
            os.kill(pid, 0)
        process = psutil.Process(pid)
        # A clock that was set forward makes a process look younger, so its name counts too.
        younger = process.create_time() > locked_at + _START_TIME_ERROR
        reused = younger and "pulumi" not in process.name()
        return not reused and process.status() != psutil.STATUS_ZOMBIE
    except ProcessLookupError:
        return False
    except psutil.Error:
        return True
