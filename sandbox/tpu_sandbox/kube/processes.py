"""Child processes that cannot outlive this one, and ports for them to listen on."""

import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tpu_sandbox.errors import SandboxError

# A shell waits beside the program on a pipe that only we write to. However we end, SIGKILL
# included, the pipe closes and the shell kills its own process group. Linux's PR_SET_PDEATHSIG
# would tie the child to the thread that started it, and macOS has nothing like it.
_TETHER = 'exec 3<&0; (read -r _ <&3; kill -s KILL 0) & exec "$@" </dev/null 3<&-'


class Child:
    def __init__(self, command: Sequence[str | Path], log: Path) -> None:
        self._name = Path(command[0]).name
        self._log = log
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _TETHER, "sh", *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                # Empty but for this, so that no proxy or ETCD_* setting of the user's applies.
                env={"ETCD_UNSUPPORTED_ARCH": "arm64"},
                start_new_session=True,
            )
        self.pid = self._process.pid

    def check(self) -> None:
        if (status := self._process.poll()) is not None:
            tail = "\n".join(self._log.read_text(errors="replace").splitlines()[-5:])
            raise SandboxError(f"{self._name} exited with status {status}:\n{tail}")

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.communicate()


def reserve_port() -> int:
    """A free port that the kernel will give nobody else for a while.

    Closing an accepted connection first leaves the port in TIME_WAIT. Requests for any free port
    then pass it over, while a server that asks for it by number gets it.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
        with socket.create_connection(("127.0.0.1", port)):
            listener.accept()[0].close()
    return port
