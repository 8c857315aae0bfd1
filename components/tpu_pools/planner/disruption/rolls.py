"""Replacing pools a few at a time: repairs, rolls and moves, within one disruption budget.

A pool whose successor is ready goes at once. Any other is deleted first, so that a roll works
inside a full reservation, and counts against `maxUnavailable` until its replacement is ready.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from tpu_pools.model import reasons
from tpu_pools.model.asks import Kind
from tpu_pools.model.plan import Disposition, PoolPlan, Verdict
from tpu_pools.model.reasons import Outdated, Reason, Superseded, Unready
from tpu_pools.model.snapshot import FleetTaint
from tpu_pools.model.views import DeclaredSet, PoolView
from tpu_pools.planner.allocate import Allocation
from tpu_pools.planner.disruption.guard import is_protected
from tpu_pools.planner.disruption.proposal import Proposal
from tpu_pools.planner.grow import Growth


def propose(
    set_view: DeclaredSet,
    allocation: Allocation,
    verdicts: Mapping[str, Verdict],
    growth: Growth,
    force: Collection[str],
    now: float,
) -> Iterator[Proposal]:
    """Propose the overdue, outdated and superseded pools, of those that have no verdict yet."""
    due: dict[PoolView, Reason] = {
        view: view.overdue or Outdated(view.outdated)
        for view in set_view.pools
        if (view.overdue or view.outdated) and view.pool
        if not (view.adopting or view.name in verdicts)
    }
    for old, new in allocation.pairs[set_view.name]:
        if new.ready and old.name not in verdicts:
            due.pop(old, None)
            yield Proposal(old, Superseded(new.name), evicts=now >= set_view.drain_at(old))
    # A pool in use takes no turn until `drainAfter`. It takes no new work meanwhile.
    busy = {view for view, reason in due.items() if is_protected(view, reason, force)}
    ready = [view for view in due if view not in busy or now >= set_view.drain_at(view)]
    waits = dict(_waiting(set_view, ready, allocation, verdicts, growth)) if ready else {}
    evicted = busy.intersection(ready) - waits.keys()
    waits = {view: why for view, why in waits.items() if view not in busy}
    if not (set_view.spec.max_unavailable or set_view.spec.max_surge):
        waits |= {view: reasons.RollingOff() for view in due if not view.overdue}
    for view, reason in due.items():
        yield Proposal(view, reason, waits=waits.get(view), evicts=view in evicted)


def _waiting(
    set_view: DeclaredSet,
    idle: Sequence[PoolView],
    allocation: Allocation,
    verdicts: Mapping[str, Verdict],
    growth: Growth,
) -> Iterator[tuple[PoolView, Reason]]:
    """The pools that may not go in this round, each with the reason."""
    most, target = set_view.spec.max_unavailable, allocation.targets[set_view.name].pools
    pairs, blocked = allocation.pairs[set_view.name], set_view.blocked
    surging = {pair.old.name for pair in pairs} | {new.supersedes for new in growth.creates}
    pools = set(set_view.pools) - {pair.extra for pair in pairs}
    dispositions = {view: verdicts.get(view.name, Verdict()).disposition for view in pools}
    size, creates = (
        min(set_view.rolling_from, target),
        sum(not it.supersedes for it in growth.creates),
    )

    # Pools that earlier turns took, and that are not back. Somebody else may have their room.
    missing = max(0, size - sum(map(is_in_place, pools)))
    lost = max(0, size - len(pools) - creates)
    outdated = {view for view in idle if not view.overdue}
    down = sum(_is_down(view, dispositions[view]) for view in pools - outdated) + creates + lost
    # A blocked entry means that a replacement has failed, or would.
    is_short = (
        sum(disposition is not Disposition.DELETE for disposition in dispositions.values()) < target
    )
    is_halted = len(blocked) == len(set_view.offers) or (blocked and is_short)

    def turn(view: PoolView) -> Reason | None:
        if view.overdue:
            # It is down already, so the budget only bounds how many may never be had again.
            if missing < max(1, most) and view.lease.facts.entry not in blocked:
                return None
            return reasons.NoReplacement() if blocked else reasons.MaxUnavailable(max(1, most))
        if view.name in surging:
            return reasons.MaxUnavailable(most)
        if is_halted or (lost and down >= most):
            return reasons.NoReplacement()
        room = allocation.assignment.outcomes.get((Kind.SUCCESSOR, set_view.name, view.name))
        needs_room = view.offer is None or (room and not most)
        if needs_room and not (room and room.slices):
            return reasons.NoRoomForSuccessor()
        is_up = view.running and not _is_being_emptied(view)
        return reasons.MaxUnavailable(most) if is_up and down >= most else None

    for view in sorted(idle, key=_first_to_go):
        if why := turn(view):
            yield view, why
        else:
            missing, down = missing + 1, down + (not view.overdue)


def _first_to_go(view: PoolView) -> tuple[bool, ...]:
    """Pools that have begun to go come first, and then those that serve nobody anyway."""
    has_begun = view.returning or _is_being_emptied(view)
    return not has_begun, not view.overdue, view.in_use, view.ready


def _is_being_emptied(view: PoolView) -> bool:
    """Whether evictions have begun. It keeps its turn, or its pods would be evicted twice."""
    is_closed = any(FleetTaint.DRAINED in node.taints for node in view.nodes)
    return is_closed and bool(view.lease.phase.outdated_since) and not view.lease.orders.drained


def _is_down(view: PoolView, disposition: Disposition) -> bool:
    return view.deleting or (disposition is not Disposition.RETAIN and not view.ready)


def is_in_place(view: PoolView) -> bool:
    """Whether it is a whole pool, or one whose repair has yet to come."""
    return (view.ready or view.overdue is not None) and not view.deleting


def rolling_from(set_view: DeclaredSet, target: int, pools: Sequence[PoolPlan]) -> int:
    """The size to remember for a set, from its first replaced pool until it is whole again."""
    if set_view.rolling_from:
        size = min(set_view.rolling_from, target)
        done = len(pools) >= size and not any(p.view.outdated or p.view.overdue for p in pools)
        return 0 if done else size
    going = {type(pool.reason) for pool in pools if pool.verdict.disposition is Disposition.DELETE}
    if Unready in going:
        return min(target, sum(is_in_place(pool.view) for pool in pools))
    if Outdated not in going:
        return 0
    return min(target, sum(isinstance(pool.reason, Outdated | None) for pool in pools))
