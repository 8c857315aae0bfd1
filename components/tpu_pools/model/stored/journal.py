"""What has been done to a pool, as kept in its Lease until a round has put it on record.

An entry is written by the same swap as its change, so no crash can lose or double it, and a job
needs no right beyond Leases.
"""

from typing import NamedTuple

CREATING, UPDATING, DELETING = INTENTS = ("creating", "updating", "deleting")
"""A call is about to be sent. It becomes an event only once GKE shows its effect."""
ENDS = ("released", "expired", "evicted", "preempted")
DROPPED = "dropped"
"""Stands for entries that did not fit."""


class Entry(NamedTuple):
    stamp: float
    """It rises with each entry, so a reader can tell which it has seen."""
    time: float
    kind: str
    actor: str | None = None
    holder: str | None = None
    team: str | None = None
    reason: str | None = None
