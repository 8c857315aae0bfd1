"""Pods that would not run where they seemed to fit, so that such a pool is not created again."""

from dataclasses import dataclass

MOST_REFUSALS = 200
LONGEST_MESSAGE = 300
_FIRST_BACKOFF, _LONGEST_BACKOFF = 60, 1440
"""In multiples of `limits.retryAfter`: an hour and a day. Each try costs a slice's start."""


@dataclass(frozen=True, slots=True)
class Refusal:
    pods: str
    """The `Pod.template` that the refused pods share."""
    set: str
    entry: str
    message: str
    """What the scheduler said."""
    at: float
    count: int = 1

    def ends(self, retry_after: float) -> float:
        factor = min(_FIRST_BACKOFF << min(self.count - 1, 5), _LONGEST_BACKOFF)
        return self.at + retry_after * factor

    def is_forgotten(self, now: float, retry_after: float) -> bool:
        return now >= self.ends(retry_after) + retry_after * _LONGEST_BACKOFF
