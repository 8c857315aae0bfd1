"""A pool's Lease."""

from dataclasses import dataclass
from enum import StrEnum

from tpu_pools.model.stored.base import Stored


class State(StrEnum):
    FREE = "free"
    HELD = "held"
    COOLING = "cooling"
    RETURNING = "returning"
    DELETING = "deleting"


class Cooling(StrEnum):
    """Why a pool is cooling, which says what the cooling yields to."""

    JOB = "job"
    """Its job vanished or finished, and may come back. Yields to nothing."""
    RELEASED = "released"
    """Its holder said that it was done. Yields to `destroy` and to another set's need."""
    NEW = "new"
    """It was made for demand that may not have landed yet. Only outlasts a drop in demand."""


_KNOWN = frozenset(State)
_OPEN = frozenset({State.FREE, State.HELD, State.COOLING})


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolLease(Stored):
    pool: str
    set: str
    state: str = State.FREE

    # What jobs need to know of the pool, since they do not ask GKE.
    zone: str = ""
    hosts: int = 0
    entry: str = ""
    """The key of its capacity entry."""
    dormant: bool = False
    """It is a running flex-start pool, which gets its nodes only when pods ask."""

    # Who is using it.
    holder: str | None = None
    renewed: float = 0.0
    duration: float = 0.0
    claim: str | None = None
    """Which `acquire` won it, until it is renewed. Only that one may undo the win."""
    ttl: float | None = None
    """The TTL that the present or last holder asked for."""
    pod: str | None = None
    """A workload's pod that a round saw here. Deleted pods leave no other trace."""
    pod_ttl: float | None = None
    grace_until: float | None = None
    """The pool was found without a lease, so it may have a holder that we do not know of."""
    ended: float = 0.0
    """When its last job ended. Pods that finished by then have been accounted for."""
    cooling: str | None = None
    cooling_until: float | None = None

    # Why it should get no new work.
    draining: str | None = None
    outdated: bool = False
    """It is draining only in order to be rolled, which can wait."""
    drained: bool = False
    condemned: bool = False
    """An operator has asked for it to be replaced."""
    failure: str | None = None
    unready_since: float | None = None

    # How far its return has come.
    reason: str | None = None
    tainted_at: float | None = None
    forced: bool = False

    awaited: bool = False
    """An update or a delete may have been sent, and no round has seen how it ended."""

    # What was declared when it was made or last updated.
    chips: int = 0
    budget: str | None = None
    settings: str | None = None
    labels: tuple[str, ...] = ()
    taints: tuple[str, ...] = ()

    @property
    def expires(self) -> float:
        return self.renewed + self.duration

    @property
    def is_open(self) -> bool:
        """Whether jobs can still have it."""
        return self.state in _OPEN

    @property
    def is_opaque(self) -> bool:
        """Whether a later release wrote a state that this one cannot read. It counts as held."""
        return self.state not in _KNOWN

    @property
    def is_held(self) -> bool:
        return self.state == State.HELD or self.is_opaque

    @property
    def shunned(self) -> str | None:
        """Why no new work should land on the pool, if so."""
        if self.condemned:
            return "an operator asked for it to be replaced"
        return self.failure or self.draining or ("an operator drained it" if self.drained else None)

    @property
    def is_takeable(self) -> bool:
        return self.state in (State.FREE, State.COOLING) and not self.shunned

    @property
    def user(self) -> str:
        """Who or what keeps the pool, for messages."""
        if self.is_opaque:
            return f"a lease that this release cannot read ({self.state})"
        if self.holder or self.pod:
            return self.holder or f"pod {self.pod}"
        if self.grace_until is not None:
            return "a holder unknown (it was found without a lease)"
        return "the TTL of a new pool" if self.cooling == Cooling.NEW else "its last job's TTL"
