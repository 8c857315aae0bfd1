"""The timeout of an `acquire` or a `resize`. Time lost to an outage counts towards it."""

import asyncio
import logging
import math
import random
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from tpu_pools.errors import LeaseTimeout, Unavailable
from tpu_pools.model.reasons import Unreachable
from tpu_pools.report.explanation import Explained
from tpu_pools.spec.durations import format_duration
from tpu_pools.spec.values import counted

Result = TypeVar("Result")
log = logging.getLogger("tpu_pools")


class AcquireDeadline:
    def __init__(self, set_name: str, holder: str, slices: int, timeout: float | None) -> None:
        self._set, self._holder, self.slices, self.timeout = set_name, holder, slices, timeout
        self._clock = asyncio.get_running_loop().time
        self.at = self._clock() + (math.inf if timeout is None else timeout)

    async def through_outage(self, call: Callable[[], Awaitable[Result]]) -> Result:
        """Repeat `call` while Kubernetes is unavailable, and raise `LeaseTimeout` in the end."""
        warned = False
        while True:
            try:
                return await call()
            except Unavailable as error:
                if self.timeout == 0:
                    raise
                if self._clock() >= self.at:
                    why = Explained.of(Unreachable(str(error)), self._set)
                    raise self.exhausted([why]) from None
                if not warned:
                    log.warning("%s waits for Kubernetes: %s", self._holder, error)
                    warned = True
            await asyncio.sleep(min(random.uniform(1, 2), self.at - self._clock()))

    def exhausted(self, found: Sequence[Explained]) -> LeaseTimeout:
        return LeaseTimeout(
            f"{self._holder} did not get {counted(self.slices, 'slice')} of set {self._set} within "
            f"{format_duration(self.timeout or 0)}: {'; '.join(it.message for it in found)}",
            found,
        )
