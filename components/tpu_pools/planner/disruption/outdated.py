"""Pools whose settings have changed. They are rolled a few at a time: deleted, then created."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from tpu_pools.model import reasons
from tpu_pools.model.plan import Fate, PoolPlan, Verdict
from tpu_pools.model.reasons import Outdated, Reason
from tpu_pools.model.views import DeclaredSet, PoolView
from tpu_pools.planner.allocate import SetAllocation
from tpu_pools.planner.disruption.guard import is_protected
from tpu_pools.planner.disruption.proposal import Proposal
from tpu_pools.planner.disruption.unready import is_in_place
from tpu_pools.planner.grow import Growth


def propose(
    each: SetAllocation, verdicts: Mapping[str, Verdict], growth: Growth, force: Collection[str]
) -> Iterator[Proposal]:
    outdated = {
        view: Outdated(view.outdated)
        for view in each.set.pools
        if view.outdated and view.pool and view.name not in verdicts
        if not (view.adopting or view.overdue)
    }
    if each.set.spec.max_unavailable == 0:
        waiting: Mapping[PoolView, Reason] = dict.fromkeys(outdated, reasons.RollingOff())
    else:
        # A pool in use takes no turn. It drains meanwhile.
        idle = [view for view, reason in outdated.items() if not is_protected(view, reason, force)]
        waiting = dict(_waiting(each, idle, verdicts, growth)) if idle else {}
    for view, reason in outdated.items():
        yield Proposal(view, reason, waits=waiting.get(view))


def _waiting(
    allocated: SetAllocation,
    idle: Sequence[PoolView],
    verdicts: Mapping[str, Verdict],
    growth: Growth,
) -> Iterator[tuple[PoolView, Reason]]:
    """The idle outdated pools that may not go in this round."""
    each, target = allocated.set, allocated.target.pools
    fates = {view: verdicts.get(view.name, Verdict()).fate for view in each.pools}
    # Pools that the roll has taken and that are not coming back yet: somebody else may have
    # taken the room that they left.
    lost = max(0, min(each.rolling_from, target) - len(each.pools) - len(growth.creates))
    down = sum(_is_down(view, fates[view]) for view in fates.keys() - set(idle))
    unavailable = down + len(growth.creates) + lost
    allowance = each.spec.max_unavailable - unavailable
    # A pool on a dropped entry frees no room on the new ones, so its replacement needs its own.
    room_on_new_entries = growth.spare
    # A blocked entry means that a replacement has failed, or would.
    short = sum(fate is not Fate.DELETE for fate in fates.values()) < target
    halted = len(each.blocked) == len(each.offers) or (each.blocked and short)

    # Those already being returned go first, and then those that serve nobody anyway.
    for view in sorted(idle, key=lambda view: (not view.returning, view.ready)):
        if halted or (lost and allowance <= 0):
            yield view, reasons.NoReplacement()
        elif view.offer is None and room_on_new_entries == 0:
            yield view, reasons.NoRoomOnNewCapacity()
        elif view.running and allowance <= 0:
            yield view, reasons.MaxUnavailable(each.spec.max_unavailable)
        else:
            allowance -= 1
            if view.offer is None:
                room_on_new_entries -= 1


def _is_down(view: PoolView, fate: Fate) -> bool:
    return view.deleting or (fate is not Fate.RETAIN and not view.ready)


def rolling_from(each: DeclaredSet, target: int, pools: Sequence[PoolPlan]) -> int:
    """The size to remember for a set, from its first rolled pool until it is whole again."""
    if each.rolling_from:
        size = min(each.rolling_from, target)
        done = len(pools) >= size and not any(p.view.outdated or p.view.overdue for p in pools)
        return 0 if done else size
    going = {type(pool.reason) for pool in pools if pool.fate is Fate.DELETE}
    if reasons.Unready in going:
        return min(target, sum(is_in_place(pool.view) for pool in pools))
    if Outdated not in going:
        return 0
    return min(target, sum(isinstance(pool.reason, Outdated | None) for pool in pools))
