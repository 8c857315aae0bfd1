"""Pools that have been short of hosts for too long. They go a few at a time, as in a roll.

No back-off is noted, and a replacement waits for the old pool's chips. So it is tried on the same
reservation before any fall-back.
"""

from collections.abc import Collection, Iterator, Mapping

from tpu_pools.model import reasons
from tpu_pools.model.plan import Verdict
from tpu_pools.model.reasons import Reason
from tpu_pools.model.views import PoolView
from tpu_pools.planner.allocate import SetAllocation
from tpu_pools.planner.disruption.guard import is_protected
from tpu_pools.planner.disruption.proposal import Proposal


def propose(
    allocated: SetAllocation, verdicts: Mapping[str, Verdict], force: Collection[str]
) -> Iterator[Proposal]:
    each = allocated.set
    overdue = {
        view: view.overdue
        for view in each.pools
        if view.overdue and not view.adopting and view.name not in verdicts
    }
    most = max(1, each.spec.max_unavailable)
    size = min(each.rolling_from, allocated.target.pools)
    allowance = most - max(0, size - sum(map(is_in_place, each.pools)))
    waits: Reason = reasons.NoReplacement() if each.blocked else reasons.MaxUnavailable(most)

    for view in sorted(overdue, key=lambda view: not view.returning):
        if is_protected(view, overdue[view], force):
            yield Proposal(view, overdue[view])
        elif allowance <= 0 or (view.offer and view.offer.key in each.blocked):
            yield Proposal(view, overdue[view], waits=waits)
        else:
            allowance -= 1
            yield Proposal(view, overdue[view])


def is_in_place(view: PoolView) -> bool:
    """Whether it is a whole pool, or one whose turn has yet to come."""
    return (view.ready or view.overdue is not None) and not view.deleting
