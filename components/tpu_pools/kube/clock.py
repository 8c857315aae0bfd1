"""The API server's time, which is the only wall clock that the fleet trusts."""

import asyncio
import math

_DRIFT = 1e-4
"""How fast the local monotonic clock may run away from the server's."""


class ServerClock:
    """Brackets the server's time from `Date` headers, which are only good to the second.

    Whoever waits for a stored time compares it with `now`, which is never ahead. Whoever starts a
    wait that others must honour stamps `latest`, which is never behind.
    """

    def __init__(self) -> None:
        self._low, self._high = -math.inf, math.inf
        self._at = 0.0

    def observe(self, date: float, sent: float, received: float) -> None:
        """Narrow the bracket: the server read `date`, rounded down, between two local times."""
        low, high = date - received, date + 1 - sent
        slack = abs(received - self._at) * _DRIFT
        narrowed = max(low, self._low - slack), min(high, self._high + slack)
        # If the two disagree, a clock has stepped or the machine has slept. Start again.
        self._low, self._high = narrowed if narrowed[0] <= narrowed[1] else (low, high)
        self._at = received

    def now(self) -> float:
        return self._reading(self._low)

    def latest(self) -> float:
        return self._reading(self._high)

    @staticmethod
    def _reading(offset: float) -> float:
        assert math.isfinite(offset), "the clock is set by the first reply"
        return round(asyncio.get_running_loop().time() + offset, 6)
