"""`launcher.py FOLDER COMMAND...`: lock a pid file in FOLDER, and exec the command.

It runs with the standard library alone. `is_gone` reads the file.
"""

import fcntl
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path


def main(folder: str, *command: str) -> None:
    # Without a pid file the command runs all the same, and only its lock is harder to recover.
    with suppress(OSError):
        Path(folder).mkdir(exist_ok=True)
        name = f"{os.getpid()}-{time.time_ns()}-{socket.gethostname()}"
        draft = Path(folder, f".{name}")
        file = os.open(draft, os.O_CREAT | os.O_RDWR, 0o644)
        os.set_inheritable(file, True)
        # This kind of lock lasts through `exec`, and no child process inherits it.
        fcntl.lockf(file, fcntl.LOCK_EX)
        draft.rename(Path(folder, name))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and so would the engine.
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
