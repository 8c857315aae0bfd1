"""A stack's lock: who holds it, waiting for it, and recovering it from a dead process.

`pulumi cancel` is never used, since it removes whichever lock is there by then. Each lock is a
file with a name of its own, so removing the one that was judged dead cannot break its successor.
"""

import gzip
import json
import random
import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from filelock import FileLock

from tpu_pools.automation.pid_files import is_gone
from tpu_pools.automation.results import Event
from tpu_pools.errors import StackBusy
from tpu_pools.spec.durations import format_duration
from tpu_pools.spec.names import BATCH_TYPE, OWNER_TYPE

_LOCKS = "/.pulumi/locks/"
_LISTED = re.compile(
    r"^\s*(?P<url>\S.*): created by (?P<user>.*)@(?P<host>.*)"
    r" \(pid (?P<pid>\d+)\) at (?P<at>\S+)$",
    re.MULTILINE,
)
_CONTENDED = re.compile(
    r"the stack is currently locked|Another update is currently in progress"
    # A lock that went, or was half written, while Pulumi was reading it. Google Cloud Storage's
    # driver calls a 403 NotFound too.
    r"|\.pulumi/locks/.*(\(code=NotFound\)(?!.*\b403\b)|\bEOF\b|end of JSON input)"
)
_OWN_LOCK_STAYS = "there was a problem deleting the lock"
_POLL, _LONGEST_PAUSE = 0.25, 10.0
_OUR_TYPES = (OWNER_TYPE, BATCH_TYPE, "pulumi:providers:pulumi-python")


@dataclass(frozen=True)
class Lock:
    """One process's lock on a stack, as Pulumi reports it."""

    user: str
    host: str
    pid: int
    since: float
    file: Path | None
    """None unless the backend is a directory."""

    def __str__(self) -> str:
        return f"{self.user}@{self.host} (pid {self.pid})"

    @property
    def backend(self) -> Path | None:
        return self.file and Path(str(self.file).rpartition(_LOCKS)[0])

    def is_dead(self) -> bool:
        """Whether its process has certainly ended."""
        return self.host == socket.gethostname() and is_gone(self.backend, self.pid, self.since)


def locks_in(stderr: str) -> list[Lock] | None:
    """The locks that a failed command names, if any. None if it failed for another reason."""
    if not _CONTENDED.search(stderr) or _OWN_LOCK_STAYS in stderr:
        return None
    return [
        Lock(
            user=it["user"],
            host=it["host"],
            pid=int(it["pid"]),
            since=datetime.fromisoformat(it["at"]).timestamp(),
            file=_file(it["url"]),
        )
        for it in _LISTED.finditer(stderr)
    ]


def backend_directory(url: str) -> Path | None:
    """The directory of a `file://` backend, or None for any other."""
    if not url.startswith("file://"):
        return None
    root = url.removeprefix("file://").partition("?")[0]
    return Path(root if Path(root, ".pulumi").is_dir() else unquote(root)).expanduser()


def _file(url: str) -> Path | None:
    # The backend's query comes before the lock's key in some releases, and after it in others.
    backend, _, key = url.partition(_LOCKS)
    root = backend_directory(backend)
    return root and Path(f"{root}{_LOCKS}{key.partition('?')[0]}")


class LockWait:
    """One command's wait for the lock, under one deadline."""

    def __init__(self, stack: str, timeout: float, notify: Callable[[Event], None]) -> None:
        self._stack, self._timeout, self._notify = stack, timeout, notify
        self._started = time.monotonic()
        self._announced: list[Lock] | None = None

    def wait(self, locks: list[Lock]) -> None:
        """Return when another try is worthwhile, or raise `StackBusy`."""
        if not locks or not all(lock.file for lock in locks):
            waited = time.monotonic() - self._started
            self._pause(locks, min(max(1, waited / 4), _LONGEST_PAUSE))
            return
        remaining = self._remaining(locks)
        while remaining:
            self._pause(remaining, _POLL)
            remaining = self._remaining(remaining)

    def _remaining(self, locks: list[Lock]) -> list[Lock]:
        """The locks that are still there, after recovering them if all their holders are dead."""
        remaining = [lock for lock in locks if lock.file and lock.file.exists()]
        # While one holder lives, the state may be changing.
        if remaining and all(lock.is_dead() for lock in remaining):
            with suppress(PermissionError):
                for lock in filter(recover, remaining):
                    self._notify(Event("recovered", f"{lock} had died with {self._stack} locked"))
                return []
        return remaining

    def _pause(self, locks: list[Lock], seconds: float) -> None:
        oldest = min(locks, key=lambda lock: lock.since, default=None)
        holder, age = (str(oldest), max(0, time.time() - oldest.since)) if oldest else (None, None)
        message = f"stack {self._stack} is locked by {holder or 'another update'}"
        if age is not None:
            message += f", since {format_duration(round(age))} ago"
        left = self._started + self._timeout - time.monotonic()
        if left <= 0:
            fix = "Raise lock_timeout, or run `pulumi cancel` if that process is gone."
            raise StackBusy(f"{message}. {fix}", holder, age)
        if locks != self._announced:
            self._announced = locks
            self._notify(Event("waiting", message))
        # Two commands that lock at the same moment both give way, so they must not stay in step.
        time.sleep(min(left, seconds * random.uniform(0.5, 1.5)))


def recover(lock: Lock) -> bool:
    """Remove a dead process's lock and its pending operations. False if someone else just has.

    The lock goes last. Until then it keeps every Pulumi command away from the state, which
    `refresh --clear-pending-creates` would read before it has locked anything.
    """
    assert lock.file
    root, _, key = str(lock.file.parent).rpartition(_LOCKS)
    with FileLock(Path(root, ".pulumi", "tpu-pools-recovery.lock")):
        if not lock.file.exists():
            return False
        stack = key.removeprefix("organization/")
        _drop_pending(Path(root, ".pulumi", "stacks", f"{stack}.json"))
        Path(f"{lock.file}.attrs").unlink(missing_ok=True)
        lock.file.unlink(missing_ok=True)
        return True


def _drop_pending(plain: Path) -> None:
    """Remove the fleet's pending operations from a stack's state.

    That is safe because the cluster records what they did. Other resources' may have leaked, and
    stay. A state in an unknown format is not changed, and Pulumi warns of what is pending.
    """
    codecs: dict[Path, tuple[Callable[[bytes], bytes], Callable[[bytes], bytes]]] = {
        plain: (bytes, bytes),
        Path(f"{plain}.gz"): (gzip.decompress, gzip.compress),
    }
    for path, (unpack, pack) in codecs.items():
        if not path.exists():
            continue
        state = json.loads(unpack(path.read_bytes()))
        latest = state.get("checkpoint", {}).get("latest") or {}
        pending: list[dict[str, Any]] = latest.get("pending_operations") or []
        theirs = [it for it in pending if not it["resource"]["type"].startswith(_OUR_TYPES)]
        if theirs != pending:
            latest["pending_operations"] = theirs
            draft = path.with_name(f"{path.name}.recovering")
            draft.touch(mode=path.stat().st_mode)
            draft.write_bytes(pack(json.dumps(state, indent=4).encode()))
            draft.replace(path)
