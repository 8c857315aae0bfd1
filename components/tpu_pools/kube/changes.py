"""Sleeping until something has changed."""

import asyncio

from tpu_pools.together import until_set


class Changes:
    """A flag for one waiter, which many notifications set just once."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self, what: object = None) -> None:
        self._event.set()

    async def wait(self, timeout: float) -> None:
        """Return once anything has changed since the last return, or after `timeout`."""
        await until_set(self._event, timeout)
        self._event.clear()
