"""The one compare-and-swap loop."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tpu_pools.kube.api import Conflict

Result = TypeVar("Result")
_TRIES = 12


async def retry_on_conflict(attempt: Callable[[bool], Awaitable[Result]]) -> Result:
    """Repeat a read, edit and write while it conflicts. `attempt` gets True on a repeat."""
    for lost in range(_TRIES - 1):
        try:
            return await attempt(lost > 0)
        except Conflict:
            await asyncio.sleep(random.uniform(0, 0.01 * lost**2))
    return await attempt(True)
