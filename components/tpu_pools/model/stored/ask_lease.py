"""An ask: the one object that a job writes, and in which it reads its answer."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import ClassVar

from tpu_pools.model.stored.answer import Answer
from tpu_pools.model.stored.base import TICK, Stored
from tpu_pools.model.stored.relayed import Relayed
from tpu_pools.spec.names import DEFAULT_TEAM

LIFETIME = 180.0
"""How long an ask that holds nothing outlives its job, at most or by default."""
LONGEST_DURATION = 7 * 86_400.0
_AHEAD = 60.0


@dataclass(frozen=True, slots=True, kw_only=True)
class AskLease(Stored):
    """The stored ask of an `acquire`, or of a `request`, which holds nothing."""

    KIND: ClassVar[str] = "request"
    NEWEST_FORMAT: ClassVar[int] = 1

    set: str
    holder: str
    owner: str | None = None
    """The Kubernetes user who made it, as the admission policy enforces."""
    actor: str | None = None
    waiter: bool = False
    """Whether it is an `acquire`'s, which waits for `max` pools in all, and then keeps them."""
    serial: float = 0.0
    """The ask's generation: the time of its last change other than a renewal."""
    min: int
    max: int
    has: tuple[str, ...] | None = None
    """The pools that the holder means to keep. None for all that are held in its name."""
    once: bool = False
    """Whether it is a single try, which takes its first answer as final and is no demand."""
    done: bool = False
    """Whether the job has stopped renewing it."""
    priority: int = 0
    team: str = DEFAULT_TEAM
    ttl: float | None = None
    since: float = 0.0
    renewed: float = 0.0
    duration: float = LIFETIME
    running: int = 0
    """The slices that the requester's job last said it was running on."""
    cancelled: str | None = None
    """Why a round or an operator ended the wait."""
    relayed: Relayed | None = None
    """The ProvisioningRequest that it stands for. Jobs cannot write it, and it never expires."""
    answer: Answer | None = field(default=None, hash=False)

    @property
    def key(self) -> tuple[str, str, bool]:
        return self.set, self.holder, self.waiter

    @property
    def expires(self) -> float:
        return math.inf if self.relayed else self.renewed + self.duration

    @property
    def reply(self) -> Answer | None:
        """The answer, if it is to the present generation."""
        return self.answer if self.answer and self.answer.serial == self.serial else None

    @property
    def answered_at(self) -> float:
        return self.answer.at if self.answer else 0.0

    @property
    def is_void(self) -> bool:
        """Whether a round has found it expired. Only a new generation brings it back."""
        return self.reply is not None and self.reply.expired

    @property
    def kept(self) -> Collection[str] | None:
        """Which of the pools that it holds it still wants. None for all."""
        return self.reply.slices.keys() if self.reply else self.has

    @property
    def is_open(self) -> bool:
        """Whether it still asks for something."""
        if self.done or self.cancelled:
            return False
        closed = self.reply is not None and (self.reply.served or self.once)
        return not self.waiter or (self.max > 0 and not closed)

    def is_live(self, now: float) -> bool:
        """Whether it is unexpired. A renewal from the future is void, or it could last for ever."""
        return self.renewed - _AHEAD < now < self.expires

    def wants(self, now: float) -> bool:
        return self.is_open and self.is_live(now)

    def answered(self, answer: Answer, now: float) -> "AskLease":
        at = max(now, self.answered_at + TICK)
        return replace(self, answer=replace(answer, at=round(at, 6)))
