"""Reasons as callers get them: with their words, their numbers and the next step."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tpu_pools.model import reasons as r
from tpu_pools.model.reasons import Reason
from tpu_pools.model.stored.answer import WaitReason
from tpu_pools.report.reasons import words

_NEXT_STEPS: dict[type[Reason], str] = {
    r.BackingOff: "rounds try again by themselves; another zone or a fall-back may have room",
    r.Frozen: "ask whoever froze it, or run `tpu-pools thaw`",
    r.Pinned: "`tpu-pools unpin` lifts the ceiling",
    r.SetFull: "wait for a job to end, or raise the set's maximum through Pulumi",
    r.TooLarge: "ask for fewer, or raise the set's maximum through Pulumi",
    r.EntryLimited: "raise that entry's `max`, or add a fall-back",
    r.EntryFull: "raise that entry's `max`, or add a fall-back",
    r.BudgetFull: "raise the budget or the set's priority, or add a fall-back",
    r.ReservationUnusable: "run `tpu-pools doctor`",
    r.NoAutoscaler: "start `tpu-pools autoscale`, or run `tpu-pools reconcile`",
    r.BehindInLine: "wait, or ask with a higher priority; `tpu-pools lease release` ends a wait",
    r.ZoneSplit: "wait for pools in one zone, or ask for fewer",
    r.PoolsClosed: "`tpu-pools status` names them",
    r.PoolsFree: "the next round grants them",
    r.NotAnswered: "check that `tpu-pools autoscale` is running",
    r.FenceRefused: "let the autoscaler patch nodes; `tpu-pools doctor` checks its rights",
    r.Fenced: "give the pod `lease.tolerations`, or aim it elsewhere",
    r.AimedAtLease: "check that the lease is still held, and is large enough",
    r.NoSetFits: "mend the pod's selectors, tolerations or chips, or declare a set for it",
    r.AimedAtPools: "check that the lease on those pools is still held",
    r.PodsRefused: "mend what the scheduler names, and submit the pod again",
    r.RequestFailed: "mend the job or the fleet; Kueue tries again three times",
    r.Gated: "ask whatever set the gate, such as Kueue",
    r.Leased: "wait for the holder, or end the lease with `tpu-pools lease release`",
    r.Outage: "mend the network or the control plane",
    r.SetSkipped: "see the message, then run `tpu-pools reconcile`",
}


@dataclass(frozen=True, kw_only=True)
class Explained:
    """One reason, as `why` and `LeaseTimeout.reasons` give it.

    kind, details: A stable name, such as `behind-in-line`, and the reason's own numbers and names.
    message, next_step: The reason in words, and what to do about it, if anything.
    set: The set that it is about, if any.
    """

    kind: str
    message: str
    set: str | None
    next_step: str | None
    details: Mapping[str, Any]

    @classmethod
    def of(cls, reason: Reason, set_name: str | None = None, lead: str = "") -> "Explained":
        return cls(
            kind=reason.kind,
            message=lead + words(reason),
            set=set_name,
            next_step=_NEXT_STEPS.get(type(reason)),
            details=reason.details,
        )

    @classmethod
    def from_answer(cls, told: WaitReason, set_name: str) -> "Explained":
        """A reason that was stored in an ask's answer."""
        step = next((it for reason, it in _NEXT_STEPS.items() if reason.kind == told.kind), None)
        return cls(**told._asdict(), set=set_name, next_step=step)

    def to_json(self) -> dict[str, Any]:
        own = {"kind": self.kind, "message": self.message, "set": self.set}
        # Its own keys come first, and win over a detail of the same name.
        return own | dict(self.details) | own | {"next_step": self.next_step}


@dataclass(frozen=True)
class Explanation:
    """What `why` returns. Iterate over it for its `reasons`, the most useful first.

    subject: What `name` was found to be: `pod`, `set`, `pool`, `holder` or `job`.
    """

    subject: str
    name: str
    reasons: Sequence[Explained]

    def __iter__(self) -> Iterator[Explained]:
        return iter(self.reasons)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"reasons": [it.to_json() for it in self]}
