"""What each reason to give a pool back hands to the guard."""

from dataclasses import dataclass

from tpu_pools.model.plan import Disposition
from tpu_pools.model.reasons import Reason
from tpu_pools.model.views import PoolView


@dataclass(frozen=True, slots=True)
class Proposal:
    view: PoolView
    reason: Reason
    disposition: Disposition = Disposition.DELETE
    """The guard may grant less, and never more."""
    waits: Reason | None = None
    """Why it asks for nothing yet, so that the pool stays in service."""
    evicts: bool = False
    """It is the pool's turn to lose its pods, under its set's `drainAfter`."""
