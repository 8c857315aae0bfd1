"""An event loop with no I/O, whose clock jumps to the next timer."""

import asyncio


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._selector = self
        self._clock_resolution = 1e-7

    def time(self):
        return self._now

    def select(self, timeout):
        assert timeout is not None, "every task waits for another"
        self._now += timeout
        return []

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


def now():
    return asyncio.get_running_loop().time()
