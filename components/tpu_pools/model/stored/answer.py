"""A round's answer to an ask. The job could have written it too, so no round trusts it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple


class HeldSlice(NamedTuple):
    """What a holder knows of one of its pools."""

    hosts: int
    accelerator: str = ""
    topology: str = ""
    """This and `accelerator` are empty while the pool has no nodes."""
    dormant: bool = False
    """Whether it is a flex-start pool, which gets its nodes only when pods ask."""
    is_new: bool = False
    """Whether it was granted for the ask's present generation."""
    preempted: bool = False
    has_pods: bool = False
    draining: bool = False
    trouble: str | None = None
    deadline: float | None = None
    parent: str | None = None
    """The shared pool that it is a node of."""


class LossKind(StrEnum):
    LOST = "lost"
    RECLAIMED = "reclaimed"
    SWAPPED = "swapped"


class Loss(NamedTuple):
    """How a holder lost a pool, as a `LossKind`, and why, as text."""

    way: str
    why: str


class WaitReason(NamedTuple):
    """A reason for waiting, with its text."""

    kind: str
    message: str
    details: dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Answer:
    serial: float
    """The generation of the ask that this answers."""
    at: float = 0.0
    """When it was written. This always rises, so that no write is a no-op to Kubernetes."""
    attended: bool = False
    """Whether an autoscaler gave it, and so will keep it current."""
    expired: bool = False
    served: bool = False
    groups: tuple[tuple[HeldSlice, tuple[str, ...]], ...] = ()
    """The holder's pools. Those that are alike are grouped, so that 2,000 fit a Lease."""
    losses: Mapping[str, Loss] = field(default_factory=dict)
    waiting: tuple[WaitReason, ...] = ()
    granted: int = 0
    """For a request: the slices that it could have now."""
    spared: int | None = None
    """For a request whose holder has pools under notice: how many of its pools are not."""

    @property
    def slices(self) -> dict[str, HeldSlice]:
        return {pool: each for each, pools in self.groups for pool in pools}

    @property
    def swapped(self) -> dict[str, str]:
        """The pools being swapped out, and why. Each stays held until the holder asks again."""
        return {pool: it.why for pool, it in self.losses.items() if it.way == LossKind.SWAPPED}

    def is_like(self, other: "Answer") -> bool:
        """Whether two answers differ at most in their reasons' numbers, so need no write."""
        same_kinds = [it.kind for it in self.waiting] == [it.kind for it in other.waiting]
        same = replace(other, at=self.at, attended=self.attended, waiting=self.waiting)
        return same_kinds and self == same
