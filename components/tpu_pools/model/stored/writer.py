"""The fleet's writer Lease: who may write to GKE, and which calls have gone unanswered.

GKE has no fencing tokens, so safety rests on time. A writer sends nothing whose deadline would end
outside its turn, and others wait one more request timeout before they take an expired turn.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

from tpu_pools.model.stored.base import Stored
from tpu_pools.model.stored.freeze import Freeze
from tpu_pools.spec.fleet import Limits

TIMEOUTS_PER_TURN = 3
_MINUTE = 60.0


@dataclass(frozen=True, slots=True)
class Unanswered:
    """A call that GKE may still carry out, up to its deadline."""

    pool: str
    creates: bool
    until: float
    updates: bool = False


@dataclass(frozen=True, kw_only=True)
class Writer(Stored):
    KIND: ClassVar[str] = "writer"
    NEWEST_FORMAT: ClassVar[int] = 3
    """Format 3 has the layout of 2. It stops the rounds of a release that cannot see asks."""

    holder: str | None = None
    renewed: float = 0.0
    duration: float = 0.0
    sent: tuple[tuple[float, int], ...] = ()
    """When each turn of the last minute ended and how many writes it sent, whoever ran it."""
    unanswered: tuple[Unanswered, ...] = ()
    freezes: tuple[Freeze, ...] = ()
    """The freezes. They are kept here so that no turn can be taken without reading them."""

    def frozen(self, now: float) -> tuple[Freeze, ...]:
        """The freezes that are in force."""
        return tuple(freeze for freeze in self.freezes if freeze.is_in_force(now))

    @property
    def free_at(self) -> float:
        if self.holder is None:
            return 0.0
        return self.renewed + self.duration + self.duration / TIMEOUTS_PER_TURN

    def unanswered_at(self, now: float) -> tuple[Unanswered, ...]:
        """The unanswered calls whose deadlines have not passed."""
        return tuple(call for call in self.unanswered if call.until > now)

    def writes_left(self, now: float, limits: Limits) -> int:
        return limits.writes_per_minute - sum(count for _, count in self._recent(now))

    def taken(self, holder: str, now: float, limits: Limits) -> "Writer":
        duration = TIMEOUTS_PER_TURN * limits.request_timeout
        return replace(self, holder=holder, renewed=now, duration=duration)

    def released(self, now: float, writes: int, unanswered: Iterable[Unanswered]) -> "Writer":
        latest = {
            (it.pool, it.creates, it.updates): it for it in (*self.unanswered_at(now), *unanswered)
        }
        return replace(
            self,
            holder=None,
            sent=self._recent(now) + (((now, writes),) if writes else ()),
            unanswered=tuple(latest.values()),
            freezes=self.frozen(now),
        )

    def _recent(self, now: float) -> tuple[tuple[float, int], ...]:
        return tuple((at, count) for at, count in self.sent if now - at < _MINUTE)
