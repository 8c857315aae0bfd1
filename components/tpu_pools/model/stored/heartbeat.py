"""An autoscaler's proof that it is alive, and has watched the fleet without a break."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from tpu_pools.model.stored.base import Stored

INTERVAL, LIFETIME = 60.0, 150.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Heartbeat(Stored):
    KIND: ClassVar[str] = "autoscaler"
    NEWEST_FORMAT: ClassVar[int] = 1

    holder: str
    since: float
    renewed: float = 0.0
    duration: float = LIFETIME

    def is_live(self, now: float) -> bool:
        return now < self.renewed + self.duration


def is_autoscaled(heartbeats: Iterable[Heartbeat], now: float) -> bool:
    return any(each.is_live(now) for each in heartbeats)
