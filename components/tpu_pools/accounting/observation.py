"""The state of the fleet that the ledger is updated from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tpu_pools.model.plan import Plan
from tpu_pools.model.snapshot import Pool, Snapshot
from tpu_pools.model.stored.heartbeat import Heartbeat
from tpu_pools.model.stored.ledger import Rate
from tpu_pools.model.views import PoolView
from tpu_pools.planner.budgets import reserved
from tpu_pools.spec.fleet import FleetSpec

Span = tuple[float, float]
_UNNOTICED = 130.0
"""The longest gap between autoscalers that still counts as watched: about two heartbeats."""


@dataclass(frozen=True, kw_only=True)
class Observation:
    """What one process sees. Only a round has GKE's `pools` and the plan's `views`."""

    now: float
    fleet: FleetSpec
    cluster: Snapshot
    pools: Mapping[str, Pool] | None = None
    views: Mapping[str, PoolView] | None = None
    reserved: Sequence[Rate] | None = None
    emptied: Mapping[tuple[str, str], float] = field(default_factory=dict)
    """When each job's deleted pods were first missed, by pool and job. They leave no trace."""

    @classmethod
    def of(cls, cluster: Snapshot, plan: Plan | None = None) -> "Observation":
        assert cluster.record
        seen = cls(now=cluster.now, fleet=cluster.record.spec, cluster=cluster)
        if plan is None:
            return seen
        rates = [
            Rate(capacity_of(key), plan.budgets[key].paid, price, key, generation)
            for key, _, generation, price in reserved(seen.fleet)
        ]
        views = {pool.name: pool.view for pool in plan.pools()}
        return replace(seen, pools=cluster.pools, views=views, reserved=rates)


def capacity_of(budget: str | None, kind: str = "") -> str:
    """The capacity's name in usage: the reservation, or else the kind of capacity."""
    return f"reservation/{budget.rpartition('/')[2]}" if budget else kind


def unwatched(heartbeats: Iterable[Heartbeat], start: float, end: float) -> list[Span]:
    """The spans in which no autoscaler watched the pods."""
    watched = sorted((it.since, it.renewed) for it in heartbeats if it.since < end)
    gaps = []
    for since, until in (*watched, (end, end)):
        if since - start > _UNNOTICED:
            gaps.append((start, since))
        start = max(start, until)
    return gaps
