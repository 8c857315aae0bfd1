"""Standard output and error that can fail: a closed pipe, a full disk, a closed descriptor.

This is done below Python's buffers, so that it covers `print`, rich, logging and the last flush.
"""

import io
import os
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from tpu_pools.errors import TpuPoolsError


class _Descriptor(io.FileIO):
    """Drops what cannot be written. If it is essential, the first failure ends the command."""

    is_essential = False
    _is_stuck = False

    def write(self, data: Any) -> int:
        try:
            if not self.is_essential:  # A reader that has stopped must not hold up renewals.
                self._is_stuck = not select.select([], [self], [], 0 if self._is_stuck else 0.5)[1]
                data = data if self._is_stuck else data[: select.PIPE_BUF]
            return len(data) if self._is_stuck else os.write(self.fileno(), data)
        except OSError as error:
            if not self.is_essential:
                return len(data)
            self.is_essential = False
            if isinstance(error, BrokenPipeError):  # The reader has had enough, as `head` does.
                raise SystemExit(1) from None
            raise TpuPoolsError(f"cannot write the output: {error.strerror}") from None


def guard_streams() -> None:
    """Wrap standard output and error, unless the calling program has replaced them."""
    if sys.stdout is sys.__stdout__:
        sys.stdout = _guarded(sys.stdout, is_essential=True)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _guarded(sys.stderr, is_essential=False)


@contextmanager
def ignoring_output_errors() -> Iterator[None]:
    """Let a command go on if standard output fails. For those that do more than print."""
    if isinstance(raw := getattr(getattr(sys.stdout, "buffer", None), "raw", None), _Descriptor):
        raw.is_essential = False
    yield


def _guarded(stream: TextIO | None, *, is_essential: bool) -> TextIO:
    # A closed descriptor gets a stand-in that refuses writes too. Otherwise a socket would take it.
    number = stream.fileno() if stream else os.open(os.devnull, os.O_RDONLY)
    raw = _Descriptor(number, "w", closefd=False)
    raw.is_essential = is_essential
    encoding = stream.encoding if stream else None
    return io.TextIOWrapper(
        io.BufferedWriter(raw), encoding, errors="backslashreplace", line_buffering=True
    )
