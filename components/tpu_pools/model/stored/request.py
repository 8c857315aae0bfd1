"""A job's ask for slices, as it is stored."""

from dataclasses import dataclass
from typing import ClassVar

from tpu_pools.model.stored.base import Stored
from tpu_pools.spec.names import DEFAULT_TEAM

LIFETIME = 180.0
RENEWALS_PER_LIFETIME = 9


@dataclass(frozen=True, slots=True, kw_only=True)
class SliceRequest(Stored):
    """An expiring ask. It holds nothing."""

    KIND: ClassVar[str] = "request"
    NEWEST_FORMAT: ClassVar[int] = 1

    set: str
    holder: str
    waiter: bool = False
    """Whether this is an `acquire` that waits for exactly `max` pools in all."""
    min: int
    max: int
    priority: int = 0
    team: str = DEFAULT_TEAM
    borrows: bool = False
    """Whether it goes beyond its team's guarantee. Each reader works that out for itself."""
    since: float = 0.0
    renewed: float = 0.0
    duration: float = LIFETIME
    running: int = 0
    """The slices that the requester's job last said it was running on."""
    cancelled: str | None = None

    @property
    def expires(self) -> float:
        return self.renewed + self.duration

    def is_live(self, now: float) -> bool:
        return self.cancelled is None and now < self.expires

    def credit(self, leased: int, unleased: int) -> int:
        """How many of the `unleased` pools in use are taken to be its job's.

        Pods without a lease do not say whose they are, so they are credited to a requester who
        reports running on more slices than it has leased. Otherwise such a job would count twice.
        """
        return min(unleased, max(0, self.running - leased))
