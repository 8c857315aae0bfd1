"""Living in Pulumi's provider process: its output, its errors, and its end."""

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
_calls: list[None] = []
"""One item for each call under way. A list, since appending and popping need no lock."""


def say(line: str, **data: object) -> None:
    """Show a line on the stack's row. `pulumi.log` does not work in a provider.

    A `FleetStack` gets `data` with it.
    """
    if text := "\n".join(filter(None, [side_channel.line_for(data), _inert(line)])):
        with suppress(OSError):
            print(text, flush=True)


def call(method: Callable[Params, Result]) -> Callable[Params, Result]:
    """Mark a provider method. Our errors leave it as one message; bugs keep their traceback."""

    @functools.wraps(method)
    def wrapper(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        _calls.append(None)
        try:
            return method(*args, **kwargs)
        except TpuPoolsError as error:
            sys.tracebacklimit = 0
            # The host prints the class's name and the text, and the engine reads markup in both.
            shown = type(type(error).__name__, (Exception,), {"__module__": "builtins"})
            raise shown("\n".join(map(_inert, str(error).splitlines()))) from None
        finally:
            _calls.pop()

    return wrapper


def stop_if_orphaned() -> None:
    if _orphaned.is_set():
        raise StackError("the Pulumi engine has died")


@functools.cache
def outlive_no_engine() -> None:
    """A provider is not told when its engine is killed, and would go on creating pools.

    The engine alone reads our output, so that pipe breaks when it dies. Our parent would not tell:
    by now it may be whichever process took us in. Calls stop between rounds, so that the writer
    Lease is let go; then the process ends.
    """

    def watch() -> None:
        output = select.poll()
        # An event that no pipe has, since macOS reports a break only if some event is asked for.
        output.register(sys.stdout, select.POLLRDBAND)
        output.poll()
        _orphaned.set()
        while _calls:
            time.sleep(0.05)
        os._exit(1)

    threading.Thread(target=watch, name="engine-watch", daemon=True).start()


def _inert(line: str) -> str:
    """Holders and GKE choose some of our text, so it must not reach a terminal as markup."""
    return without_markup("".join(c if c.isprintable() else " " for c in line))
