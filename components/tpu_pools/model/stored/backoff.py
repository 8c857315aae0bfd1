"""Failures that the fleet remembers, so that back-off and fall-back work across runs."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from itertools import accumulate
from typing import Any, ClassVar

from tpu_pools.model.stored.base import Stored
from tpu_pools.model.stored.refusal import Refusal
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.values import clipped

_FREE_TRIES = 2
"""A failure of no known cause says nothing of capacity, so it is retried this often at once."""
_LONGEST_BACKOFF = 30
"""In multiples of `limits.retryAfter`."""
SHORT_LIFE = 1800.0
"""Two spot pools in a row that are preempted this soon count as a failure."""

_MOST_BYTES = 600_000
"""The most that back-offs may take of the notes. A ConfigMap holds 1 MiB."""
_MESSAGE_LENGTHS = (2000, 400, 80)

UPDATE_ENTRY = "update"
"""The key of a back-off on all of a set's updates: GKE would refuse them for every pool."""


class Cause(StrEnum):
    STOCKOUT = "stockout"
    QUOTA = "quota"
    RESERVATION = "reservation"
    UNREADY = "unready"
    SPOT_PREEMPTED = "spot-preempted"
    ERROR = "error"
    INVALID = "invalid"
    UNDELETABLE = "undeletable"
    UNTAINTABLE = "untaintable"
    UNEVICTABLE = "unevictable"


@dataclass(frozen=True, slots=True)
class Failure:
    cause: Cause
    message: str
    operation: str = ""
    """The ID of the update or delete that failed, so that it is counted once."""

    def __str__(self) -> str:
        return f"{self.cause}: {clipped(self.message, _MESSAGE_LENGTHS[0])}"


@dataclass(frozen=True, slots=True)
class Backoff:
    """A run of failures of one capacity entry, or of one kind of write, and when to retry."""

    set: str
    entry: str
    """A capacity entry's key, `UPDATE_ENTRY`, or a key for one pool such as `delete_entry`'s."""
    cause: str
    message: str
    pools: tuple[str, ...]
    count: int
    """How many tries in a row have failed."""
    retry_at: float
    operation: str = ""

    @property
    def counted(self) -> int:
        """The failed tries that count towards the back-off."""
        return self.count - (_FREE_TRIES if self.cause == Cause.ERROR else 0)


def is_invalid(backoffs: Iterable[Backoff]) -> bool:
    """Whether GKE has called a set's spec invalid, so that nothing is created or updated in it."""
    return any(backoff.cause == Cause.INVALID for backoff in backoffs)


def against_update(backoffs: Mapping[str, Backoff], pool: str) -> Backoff | None:
    """The back-off that keeps a pool from being updated, out of its set's."""
    invalid = (backoff for backoff in backoffs.values() if backoff.cause == Cause.INVALID)
    return backoffs.get(update_entry(pool)) or backoffs.get(UPDATE_ENTRY) or next(invalid, None)


def update_entry(pool: str) -> str:
    return f"update/{pool}"


def delete_entry(pool: str) -> str:
    return f"delete/{pool}"


def evict_entry(pool: str) -> str:
    return f"evict/{pool}"


def taint_entry(pool: str) -> str:
    return f"taint/{pool}"


@dataclass(frozen=True, kw_only=True)
class Notes(Stored):
    """What rounds remember between them, apart from what each pool's Lease has."""

    KIND: ClassVar[str] = "notes"
    NEWEST_FORMAT: ClassVar[int] = 1

    failures: tuple[Backoff, ...] = ()
    forgiven: tuple[str, ...] = ()
    """Pools that had failed before the last `up`. They start no back-off, so `up` tries again."""
    short_lived: Mapping[str, tuple[str, float]] = field(default_factory=dict)
    """By `SET/ENTRY`: the last short-lived pool and its `ready_at`, until one has lived long."""
    others: Mapping[str, int] = field(default_factory=dict)
    """The chips that others used of each reservation, when we last began to create on it."""
    rolling: Mapping[str, int] = field(default_factory=dict)
    """How many pools each rolling set had when its roll began."""
    calm_since: float | None = 0.0
    """When the last outage was found to be over. None during one."""
    refusals: tuple[Refusal, ...] = ()
    obstacles: Mapping[str, list[dict[str, Any]]] = field(default_factory=dict)
    """For grant passes: the reasons why each set cannot grow that only GKE or Compute can tell."""
    budgets: Mapping[str, tuple[int, int, str | None]] = field(default_factory=dict)
    """For grant passes, each budget from Compute: the fleet's chips, others', and any problem."""
    pending: Mapping[str, int] = field(default_factory=dict)
    """The slices that pending pods ask of each set, for readers who may not list pods."""

    def with_failure(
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
        """Add a failed pool to an entry's back-off. Pools that fail together count as one try."""
        # A spot pool has to be made, and to live its life, before it can fail again.
        memory = 2 * SHORT_LIFE if failure.cause is Cause.SPOT_PREEMPTED else 0
        horizon = now - _LONGEST_BACKOFF * fleet.limits.retry_after - memory
        kept = {
            (backoff.set, backoff.entry): backoff
            for backoff in self.failures
            if backoff.cause == Cause.INVALID or backoff.retry_at > horizon
        }
        last = kept.get((set_name, entry))
        if last and failure.operation and failure.operation == last.operation:
            return self
        if last and (same_try or last.retry_at > now):
            pools, count = tuple(sorted({*last.pools, pool})), last.count
        else:
            pools, count = (pool,), last.count + 1 if last else 1
        kept[set_name, entry] = Backoff(
            set_name, entry, failure.cause, failure.message, pools, count, now, failure.operation
        )
        return replace(self, failures=tuple(kept.values())).restarted(fleet, set_name, entry, now)

    def restarted(self, fleet: FleetSpec, set_name: str, entry: str, now: float) -> "Notes":
        """Restart the back-off of an entry and of those that the set prefers to it.

        A pool takes longer to fail and be deleted than a back-off lasts. Without this, a set
        would return to its first entry before it had reached its last.
        """
        entries = up_to(fleet, set_name, entry)

        def restart(backoff: Backoff) -> Backoff:
            if backoff.set != set_name or backoff.entry not in entries or backoff.counted < 1:
                return backoff
            factor = min(2 ** (backoff.counted - 1), _LONGEST_BACKOFF)
            return replace(backoff, retry_at=now + factor * fleet.limits.retry_after)

        return replace(self, failures=tuple(map(restart, self.failures)))

    def in_force(
        self, set_name: str, now: float, extended: Iterable[str] = ()
    ) -> dict[str, Backoff]:
        """A set's back-offs, by entry. Those on `extended` entries cannot lapse."""
        extended = set(extended)
        return {
            backoff.entry: backoff
            for backoff in self.failures
            if backoff.set == set_name and backoff.counted > 0
            if backoff.cause == Cause.INVALID or backoff.retry_at > now or backoff.entry in extended
        }

    def only(self, set_names: Iterable[str]) -> "Notes":
        """The notes without the failures and refusals of any other set."""
        names = set(set_names)
        return replace(
            self,
            failures=tuple(backoff for backoff in self.failures if backoff.set in names),
            short_lived={k: it for k, it in self.short_lived.items() if k.split("/")[0] in names},
            refusals=tuple(refusal for refusal in self.refusals if refusal.set in names),
        )

    def bounded(self) -> "Notes":
        """Trim the notes to fit a ConfigMap: messages first, then back-offs that end soonest."""
        for length in _MESSAGE_LENGTHS:
            failures = [replace(it, message=clipped(it.message, length)) for it in self.failures]
            if sum(map(_size, failures)) <= _MOST_BYTES:
                return replace(self, failures=tuple(failures))
        failures.sort(key=lambda it: (it.cause != Cause.INVALID, -it.retry_at))
        fitting = sum(total <= _MOST_BYTES for total in accumulate(map(_size, failures)))
        return replace(self, failures=tuple(failures[:fitting]))


def _size(backoff: Backoff) -> int:
    return len(json.dumps(asdict(backoff)))


def up_to(fleet: FleetSpec, set_name: str, entry: str) -> list[str]:
    """The keys of a set's capacity entries, from its first to `entry`."""
    keys = [offer.key for offer in fleet.offers(set_name)] if set_name in fleet.sets else []
    return keys[: keys.index(entry) + 1] if entry in keys else [entry]
