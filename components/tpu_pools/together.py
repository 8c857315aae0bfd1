"""Concurrent calls whose errors look like those of sequential ones."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress


@asynccontextmanager
async def together() -> AsyncIterator[asyncio.TaskGroup]:
    """A task group whose first error cancels the rest and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def until_set(event: asyncio.Event, timeout: float) -> None:
    """Wait for the event or the timeout. Python 3.11's `wait_for` can lose a cancellation."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
