"""Waiting, and working in the background, on whichever time the test runs."""

import threading
import time
from concurrent.futures import Future


class RealTime:
    time, sleep = staticmethod(time.monotonic), staticmethod(time.sleep)

    def start(self, work):
        """Its thread is a daemon, so a test that fails does not hang."""
        future = Future()
        threading.Thread(target=settle, args=(future, work), daemon=True).start()
        return future


clock = RealTime()
"""A `@virtual` test puts its `BlockingLoop` here."""


def settle(future, work):
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


def sleep(seconds):
    clock.sleep(seconds)


def in_background(work, *args, **kwargs):
    """The future of a call on a thread of its own."""
    return clock.start(lambda: work(*args, **kwargs))


def eventually(check, timeout=60):
    """Return `check()` once it is truthy. The deadline only ends a failure, so it is long."""
    deadline = clock.time() + timeout
    while not (result := check()):
        assert clock.time() < deadline, f"still {result!r} after {timeout} s"
        sleep(0.05)
    return result
