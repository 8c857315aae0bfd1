"""Pools that will never serve their set again."""

from collections.abc import Iterator

from tpu_pools.model.reasons import CreateUnanswered, Deleting, Failed, ReplaceOrdered, Unusable
from tpu_pools.model.views import DeclaredSet, PoolView
from tpu_pools.planner.disruption.proposal import Proposal


def propose(set_view: DeclaredSet) -> Iterator[Proposal]:
    for view in set_view.changed:
        if reason := fault(set_view, view):
            yield Proposal(view, reason)


def fault(set_view: DeclaredSet, view: PoolView) -> Unusable | None:
    if view.adopting:
        return None
    if view.failure:
        return Failed(view.lease.facts.failure or str(view.failure))
    if view.deleting:
        return Deleting(None)
    if view.lease.orders.condemned:
        return ReplaceOrdered()
    if not view.status and (view.outdated or view.lease.facts.entry in set_view.blocked):
        return CreateUnanswered()
    return None
