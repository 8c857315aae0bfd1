"""The short Lease that lets one process at a time grant pools and end holds."""

from dataclasses import dataclass
from typing import ClassVar

from tpu_pools.model.stored.base import Stored

TERM = 10.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Granter(Stored):
    KIND: ClassVar[str] = "granter"
    NEWEST_FORMAT: ClassVar[int] = 1

    holder: str | None = None
    renewed: float = 0.0
    duration: float = TERM
    is_autoscaler: bool = False
    """Whether an autoscaler holds it. A client may stop after any pass, so none relies on it."""

    @property
    def free_at(self) -> float:
        return self.renewed + self.duration if self.holder else 0.0
