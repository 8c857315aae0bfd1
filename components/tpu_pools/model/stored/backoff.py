"""Failures that the fleet remembers, so that back-off and fall-back work across runs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

from tpu_pools.model.stored.base import Stored
from tpu_pools.spec.fleet import FleetSpec

_FREE_TRIES = 2
"""A failure of no known cause says nothing of capacity, so it is retried this often at once."""
_LONGEST_BACKOFF = 30
"""In multiples of `limits.retryAfter`."""

UPDATE_ENTRY = "update"
"""An update that GKE refuses would be refused for every pool of the set."""


class Cause(StrEnum):
    STOCKOUT = "stockout"
    QUOTA = "quota"
    RESERVATION = "reservation"
    UNREADY = "unready"
    ERROR = "error"
    INVALID = "invalid"
    UNDELETABLE = "undeletable"


@dataclass(frozen=True, slots=True)
class Failure:
    cause: Cause
    message: str
    operation: str = ""
    """The update or delete that ended in it, so that it is counted once."""

    def __str__(self) -> str:
        return f"{self.cause}: {self.message}"


@dataclass(frozen=True, slots=True)
class Note:
    set: str
    entry: str
    """The key of a capacity entry, `UPDATE_ENTRY`, `update_entry(pool)` or `delete_entry(pool)`."""
    cause: str
    message: str
    pools: tuple[str, ...]
    count: int
    """How many tries in a row have failed."""
    retry_at: float
    operation: str = ""

    @property
    def strikes(self) -> int:
        """The failed tries that count towards the back-off."""
        return self.count - (_FREE_TRIES if self.cause == Cause.ERROR else 0)

    def __str__(self) -> str:
        return f"{self.cause} on {self.entry}: {self.message}"


def stops(notes: Iterable[Note]) -> bool:
    """Whether GKE has called a set's spec invalid, so that nothing is created or updated in it."""
    return any(note.cause == Cause.INVALID for note in notes)


def against_update(notes: Mapping[str, Note], pool: str) -> Note | None:
    """The note, of a set's by entry, that keeps a pool from being updated."""
    invalid = (note for note in notes.values() if note.cause == Cause.INVALID)
    return notes.get(update_entry(pool)) or notes.get(UPDATE_ENTRY) or next(invalid, None)


def update_entry(pool: str) -> str:
    return f"update/{pool}"


def delete_entry(pool: str) -> str:
    return f"delete/{pool}"


@dataclass(frozen=True, kw_only=True)
class Notes(Stored):
    failures: tuple[Note, ...] = ()
    forgiven: tuple[str, ...] = ()
    """Pools that had failed before the last `up`, which tries once more whatever they say."""
    others: Mapping[str, int] = field(default_factory=dict)
    """The chips that others used of each reservation, when we last began to create on it."""
    rolling: Mapping[str, int] = field(default_factory=dict)
    """How many pools each rolling set had when its roll began."""

    def noted(
        self,
        fleet: FleetSpec,
        set_name: str,
        entry: str,
        pool: str,
        failure: Failure,
        now: float,
        *,
        same_try: bool = False,
    ) -> "Notes":
        """With one more failed pool. Pools that fail together count as one try."""
        horizon = now - _LONGEST_BACKOFF * fleet.limits.retry_after
        kept = {
            (note.set, note.entry): note
            for note in self.failures
            if note.cause == Cause.INVALID or note.retry_at > horizon
        }
        last = kept.get((set_name, entry))
        if last and failure.operation and failure.operation == last.operation:
            return self
        if last and (same_try or last.retry_at > now):
            pools, count = tuple(sorted({*last.pools, pool})), last.count
        else:
            pools, count = (pool,), last.count + 1 if last else 1
        kept[set_name, entry] = Note(
            set_name, entry, failure.cause, failure.message, pools, count, now, failure.operation
        )
        return replace(self, failures=tuple(kept.values())).rearmed(fleet, set_name, entry, now)

    def rearmed(self, fleet: FleetSpec, set_name: str, entry: str, now: float) -> "Notes":
        """Restart the back-off of an entry and of those that the set prefers to it.

        A pool takes longer to fail and be deleted than a back-off lasts. Without this, a set
        would return to its first entry before it had reached its last.
        """
        entries = up_to(fleet, set_name, entry)

        def rearm(note: Note) -> Note:
            if note.set != set_name or note.entry not in entries or note.strikes < 1:
                return note
            factor = min(2 ** (note.strikes - 1), _LONGEST_BACKOFF)
            return replace(note, retry_at=now + factor * fleet.limits.retry_after)

        return replace(self, failures=tuple(map(rearm, self.failures)))

    def in_force(self, set_name: str, now: float, pinned: Iterable[str] = ()) -> dict[str, Note]:
        """A set's notes that stand in the way, by entry. Those on `pinned` entries cannot lapse."""
        pinned = set(pinned)
        return {
            note.entry: note
            for note in self.failures
            if note.set == set_name
            and note.strikes > 0
            and (note.cause == Cause.INVALID or note.retry_at > now or note.entry in pinned)
        }

    def only(self, set_names: Iterable[str]) -> "Notes":
        names = set(set_names)
        return replace(self, failures=tuple(note for note in self.failures if note.set in names))


def up_to(fleet: FleetSpec, set_name: str, entry: str) -> list[str]:
    """The keys of a set's capacity entries, from its first to `entry`."""
    keys = [offer.key for offer in fleet.offers(set_name)] if set_name in fleet.sets else []
    return keys[: keys.index(entry) + 1] if entry in keys else [entry]
