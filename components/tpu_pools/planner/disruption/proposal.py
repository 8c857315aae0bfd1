"""A proposal to delete, retain or abandon a pool, for the guard to judge."""

from dataclasses import dataclass

from tpu_pools.model.plan import Disposition
from tpu_pools.model.reasons import Reason
from tpu_pools.model.views import PoolView


@dataclass(frozen=True, slots=True)
class Proposal:
    view: PoolView
    reason: Reason
    disposition: Disposition = Disposition.DELETE
    """What is proposed. The guard may allow less, and never more."""
    waits: Reason | None = None
    """Why nothing is to be done yet, so that the pool stays in service."""
    evicts: bool = False
    """Whether it is the pool's turn to lose its pods, under its set's `drainAfter`."""
