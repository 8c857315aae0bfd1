"""Doing one thing to many objects at once."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import nullcontext
from typing import TypeVar

from tpu_pools.together import together

Item = TypeVar("Item")
Result = TypeVar("Result")


async def for_each(
    items: Iterable[Item], work: Callable[[Item], Awaitable[Result]], limit: int | None = None
) -> list[Result]:
    """Run `work` on the items, `limit` at a time. The first error cancels the rest."""
    slots = asyncio.Semaphore(limit) if limit else nullcontext()

    async def run(item: Item) -> Result:
        async with slots:
            return await work(item)

    async with together() as group:
        tasks = [group.create_task(run(item)) for item in items]
    return [task.result() for task in tasks]
