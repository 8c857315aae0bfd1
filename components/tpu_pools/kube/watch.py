"""Waking up when something changes.

A watch is only ever a hint to look again: nothing is decided from its events, and every waiter
also has a timer, so a lost event costs time and nothing else.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from tpu_pools.errors import CloudError
from tpu_pools.kube.api import KubeApi
from tpu_pools.kube.transport import WATCH_SECONDS

_RECONNECT = 1.0
_AFTER_ERROR = 5.0


@dataclass(frozen=True)
class Watch:
    path: str
    selector: str = ""
    containing: str = ""
    """Events without this text are ignored."""


class Changes:
    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()

    async def wait(self, timeout: float) -> None:
        """Return once anything has changed since the last return, or after `timeout`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._event.wait()
        self._event.clear()


@asynccontextmanager
async def watching(
    api: KubeApi, *watches: Watch, into: Changes | None = None
) -> AsyncIterator[Changes]:
    changes = into or Changes()
    tasks = [asyncio.create_task(_follow(api, watch, changes)) for watch in watches]
    try:
        yield changes
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _follow(api: KubeApi, watch: Watch, changes: Changes) -> None:
    selectors = {"labelSelector": watch.selector} if watch.selector else {}
    while True:
        try:
            version = await api.version(watch.path, **selectors)
            changes.notify()  # For whatever happened before that version.
            params = {
                "watch": "1",
                "resourceVersion": version,
                "timeoutSeconds": str(WATCH_SECONDS),
            }
            async for line in api.transport.stream(watch.path, params | selectors):
                if watch.containing in line:
                    changes.notify()
        except CloudError:
            await asyncio.sleep(_AFTER_ERROR)
        else:
            await asyncio.sleep(_RECONNECT)
