"""One holder's time on one pool."""

from dataclasses import dataclass

from tpu_pools.model.stored.journal import JournalEntry
from tpu_pools.spec.names import DEFAULT_TEAM


@dataclass(frozen=True, slots=True, kw_only=True)
class Hold:
    """It lasts as long as its holder's ask does. The fence on each node keeps a copy."""

    holder: str
    """Empty if the pool was found with no stored state, so that anyone may be on it."""
    owner: str | None = None
    """The Kubernetes user who asked. No other user's ask counts for this hold."""
    actor: str | None = None
    team: str = DEFAULT_TEAM
    priority: int = 0
    ttl: float | None = None
    duration: float = 0.0
    since: float = 0.0
    """Its age, which a holder that comes back after an expiry keeps."""
    granted: float = 0.0
    """The stamp of its grant."""
    waited: float | None = None
    """How long its ask had stood by then."""
    serial: float = 0.0
    """The question that it last answered."""
    is_new: bool = False
    """Whether it was granted for that very question."""
    renewed: float = 0.0
    """When a round last confirmed it."""
    reprieve: float = 0.0
    """It is overdue or has no ask, and lasts until then all the same."""
    taints: bool = True
    """Whether its fence has the taint as well as the label."""
    inherited: bool = False
    """Its job renews the pool's Lease itself, in format 1. It has no ask and no fence."""
    end: JournalEntry | None = None
