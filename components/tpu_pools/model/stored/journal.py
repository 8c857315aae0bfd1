"""Something that was done to a pool: when, by whom and why. History is made from these."""

from typing import NamedTuple

CREATING, UPDATING, DELETING = INTENTS = ("creating", "updating", "deleting")
"""Kinds of entry for a call about to be sent. Each is an event once GKE shows its effect."""
RELEASED, EXPIRED, EVICTED, PREEMPTED = ENDS = ("released", "expired", "evicted", "preempted")
LEASED, DROPPED = "leased", "dropped"
"""`DROPPED` stands for entries that did not fit a Lease of format 1."""
STARTED, FINISHED = "started", "finished"
"""Kinds of event, never of entry, for a job's pods on a slice that is not leased."""
SCALED_DOWN = "scaled-down"
"""The kind of event for a flex-start pool whose nodes GKE has taken back."""
WARNING_KINDS = ("failed", "vanished", "expired", "evicted", "preempted", "spot-preempted")
"""The kinds of event that are shown as warnings."""
WRITER = ""
"""A placeholder for the actor who writes the Lease. The store fills in the name."""


class JournalEntry(NamedTuple):
    stamp: float
    """A time that rises with each entry of a pool, so a reader can tell which it has seen."""
    time: float
    kind: str
    actor: str | None = None
    holder: str | None = None
    team: str | None = None
    reason: str | None = None
