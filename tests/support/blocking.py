"""Virtual time for code that blocks.

Time passes only while the test's own thread waits. Other threads take turns with the loop, so only
one ever runs, and a test does the same each time.
"""

import asyncio
import contextvars
import threading
from concurrent.futures import Future
from functools import partial

from tests.simulation.virtual_time import VirtualLoop
from tests.support.waiting import eventually, settle
from tpu_pools import FleetError
from tpu_pools.kube.transport import CLOSED

_LONGEST_CALL = 1000
_OWNER = contextvars.ContextVar("owner", default=None)


class BlockingLoop(VirtualLoop):
    def create_task(self, coroutine, **how):
        task = super().create_task(coroutine, **how)
        if owner := _OWNER.get():
            owner.tasks.add(task)
            task.add_done_callback(owner.tasks.discard)
        return task

    def wait(self, coroutine, within=_LONGEST_CALL):
        """Block the calling thread until the coroutine has ended, and return its result."""
        task = self.create_task(coroutine)
        if isinstance(thread := threading.current_thread(), _Thread):
            task.add_done_callback(lambda _: thread.take_turn())
            thread.end_turn()
        else:
            self.run_until_complete(asyncio.wait([task], timeout=within))
            assert task.done(), f"a call had not returned after {within} s of virtual time"
        return task.result()

    def call(self, function, *args, **kwargs):
        """Call a function that needs the running loop, from on that loop or off it."""

        async def calling():
            return function(*args, **kwargs)

        is_on_it = self.is_running() and not isinstance(threading.current_thread(), _Thread)
        return function(*args, **kwargs) if is_on_it else self.wait(calling())

    def sleep(self, seconds):
        self.wait(asyncio.sleep(seconds), within=None)

    def run(self, main):
        """In place of `asyncio.run`."""
        guest = GuestLoop(self)
        try:
            return guest.run(lambda: main)
        finally:
            guest.close(partial(asyncio.sleep, 0))

    def start(self, work):
        future = _Future()
        thread = _Thread(partial(settle, future, work))
        thread.start()
        self.call_soon(thread.take_turn)
        return future

    def run_in_executor(self, _, function, *args):
        return asyncio.wrap_future(self.start(partial(function, *args)), loop=self)


class GuestLoop:
    """What would be an event loop of its own, such as a `FleetClient`'s: its tasks end with it."""

    def __init__(self, host):
        self.tasks, self._host, self._is_closed = set(), host, False

    def run(self, call):
        async def own():
            _OWNER.set(self)
            return await asyncio.ensure_future(call())

        if self._is_closed:
            raise FleetError(CLOSED)
        try:
            return self._host.wait(own())
        except asyncio.CancelledError:
            raise FleetError(CLOSED) from None

    def close(self, last):
        async def wind_down():
            for task in self.tasks:
                task.cancel()
            await asyncio.gather(*self.tasks, return_exceptions=True)
            await last()

        if not self._is_closed:
            self._is_closed = True
            self._host.wait(wind_down())


class _Thread(threading.Thread):
    """Runs only while the loop waits for it."""

    def __init__(self, work):
        super().__init__(daemon=True)
        self._work, self._began, self._ended = work, threading.Semaphore(0), threading.Semaphore(0)

    def run(self):
        self._began.acquire()
        self._work()
        self._ended.release()

    def take_turn(self):
        self._began.release()
        self._ended.acquire()

    def end_turn(self):
        self._ended.release()
        self._began.acquire()


class _Future(Future):
    """Lets time pass while it is waited for."""

    def result(self, timeout=_LONGEST_CALL):
        eventually(self.done, timeout)
        return super().result()

    def exception(self, timeout=_LONGEST_CALL):
        eventually(self.done, timeout)
        return super().exception()
