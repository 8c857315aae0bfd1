"""Pulumi's provider process: its output, its errors, and its exit."""

import functools
import os
import select
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import ParamSpec, TypeVar

from tpu_pools.errors import StackError, TpuPoolsError
from tpu_pools.resources import side_channel
from tpu_pools.spec.values import without_markup

Params = ParamSpec("Params")
Result = TypeVar("Result")

_orphaned = threading.Event()
_running: list[None] = []
"""One item for each running method. A list, since appending and popping need no lock."""


def say(line: str, **data: object) -> None:
    """Show a line, and send `data` to any `FleetStack`. `pulumi.log` does not work here."""
    if text := "\n".join(filter(None, [side_channel.line_for(data), _sanitized(line)])):
        with suppress(OSError):
            print(text, flush=True)


def call(method: Callable[Params, Result]) -> Callable[Params, Result]:
    """Mark a provider method. Our errors leave it as one message; bugs keep their traceback."""

    @functools.wraps(method)
    def wrapper(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        _running.append(None)
        try:
            return method(*args, **kwargs)
        except TpuPoolsError as error:
            sys.tracebacklimit = 0
            # The host prints the class's name and the text, and the engine reads markup in both.
            shown = type(type(error).__name__, (Exception,), {"__module__": "builtins"})
            raise shown("\n".join(map(_sanitized, str(error).splitlines()))) from None
        finally:
            _running.pop()

    return wrapper


def stop_if_orphaned() -> None:
    if _orphaned.is_set():
        raise StackError("the Pulumi engine has died")


@functools.cache
def exit_with_engine() -> None:
    """Exit when the engine dies. A provider is not told of that, and would go on creating pools.

    Only the engine reads our output, so that pipe breaks when it dies. The parent's ID would not
    show it, since we may have been reparented already. Running methods first stop between rounds,
    which releases the writer Lease.
    """

    def watch() -> None:
        output = select.poll()
        # An event that no pipe has, since macOS reports a break only if some event is asked for.
        output.register(sys.stdout, select.POLLRDBAND)
        output.poll()
        _orphaned.set()
        while _running:
            time.sleep(0.05)
        os._exit(1)

    threading.Thread(target=watch, name="engine-watch", daemon=True).start()


def _sanitized(line: str) -> str:
    """The line without control characters or markup, since holders and GKE choose some text."""
    return without_markup("".join(c if c.isprintable() else " " for c in line))
