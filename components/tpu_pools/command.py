"""The command that this process runs, which the ledger records beside the actor."""

import sys
from contextvars import ContextVar
from pathlib import Path

running_command: ContextVar[str | None] = ContextVar("running_command", default=None)
"""What the user typed, such as `tpu-pools pin`."""


def this_command() -> str:
    return running_command.get() or Path(sys.argv[0] if sys.argv else "").name or "python"
