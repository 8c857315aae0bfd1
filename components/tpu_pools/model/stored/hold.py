"""One holder's time on one pool."""

from dataclasses import dataclass

from tpu_pools.model.stored.journal import JournalEntry
from tpu_pools.spec.names import DEFAULT_TEAM


@dataclass(frozen=True, slots=True, kw_only=True)
class Hold:
    """A hold lasts as long as its holder's ask. The fence on each node keeps a copy of it."""

    holder: str
    """The holder's name. Empty if the pool was found without a Lease, so anyone may be on it."""
    owner: str | None = None
    """The Kubernetes user who asked. No other user's ask counts for this hold."""
    actor: str | None = None
    team: str = DEFAULT_TEAM
    priority: int = 0
    ttl: float | None = None
    duration: float = 0.0
    since: float = 0.0
    """The start of its age for preemption. A holder that returns after an expiry keeps this."""
    granted: float = 0.0
    """The `JournalEntry.stamp` of its grant."""
    waited: float | None = None
    """The seconds for which its ask had waited by the grant."""
    serial: float = 0.0
    """The generation of the ask that it last served."""
    is_new: bool = False
    """Whether the pool was granted for that very generation."""
    renewed: float = 0.0
    """When a round last confirmed it."""
    reprieve: float = 0.0
    """The end of the extension that it gets while its ask is overdue or missing. 0 for none."""
    taints: bool = True
    """Whether its fence has the taint as well as the label."""
    inherited: bool = False
    """Whether an earlier release's job renews the pool's Lease itself, with no ask or fence."""
    end: JournalEntry | None = None
