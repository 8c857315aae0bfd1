"""Sleeping until something has changed."""

import asyncio
from contextlib import suppress


class Changes:
    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self, what: object = None) -> None:
        self._event.set()

    async def wait(self, timeout: float) -> None:
        """Return once anything has changed since the last return, or after `timeout`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._event.wait()
        self._event.clear()
