"""Something that was done to a pool: when, by whom and why. History is made from these."""

from typing import NamedTuple

CREATING, UPDATING, DELETING = INTENTS = ("creating", "updating", "deleting")
"""A call is about to be sent. It becomes an event only once GKE shows its effect."""
RELEASED, EXPIRED, EVICTED, PREEMPTED = ENDS = ("released", "expired", "evicted", "preempted")
LEASED, DROPPED = "leased", "dropped"
"""`DROPPED` stands for entries that did not fit a Lease of format 1."""
STARTED, FINISHED = "started", "finished"
"""Of a job's pods on a slice that is not leased. These are events, and never entries."""
SCALED_DOWN = "scaled-down"
"""Likewise, of a flex-start pool whose nodes GKE has taken back."""
BAD_NEWS = ("failed", "vanished", "expired", "evicted", "preempted", "spot-preempted")
"""The kinds of event that are shown as warnings."""
WRITER = ""
"""As an actor: whoever writes the Lease. The store fills in the name."""


class JournalEntry(NamedTuple):
    stamp: float
    """It rises with each entry of a pool, so a reader can tell which it has seen."""
    time: float
    kind: str
    actor: str | None = None
    holder: str | None = None
    team: str | None = None
    reason: str | None = None
