"""How long to pause between rounds, for a command and for the autoscaler alike."""

import asyncio
import random

from tpu_pools.spec.fleet import Limits

LONGEST_PAUSE = 10.0


class Pacer:
    def __init__(self) -> None:
        self._clock = asyncio.get_running_loop().time
        self._progressed = self._clock()

    def progressed(self) -> None:
        """Note progress: GKE took a call, nodes came or went, or there was nothing to wait for."""
        self._progressed = self._clock()

    def pause(self, limits: Limits, *, troubled: bool) -> float:
        """A twentieth of the time since the last progress, so polling adds about 5% at most."""
        jitter = random.uniform(1, 2) if troubled else 1
        waited = self._clock() - self._progressed
        return jitter * max(limits.poll, min(waited / 20, LONGEST_PAUSE))
