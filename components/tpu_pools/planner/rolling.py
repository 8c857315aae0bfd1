"""Replacing outdated pools a few at a time: by delete, then create, and never one in use."""

from collections.abc import Sequence
from dataclasses import replace

from tpu_pools.planner.growth import Growth
from tpu_pools.planner.members import Member
from tpu_pools.planner.plan import Fate, Verdict, Why
from tpu_pools.planner.selection import Judge, LiveSet


def roll(live: LiveSet, verdicts: Sequence[Verdict], growth: Growth, judge: Judge) -> list[Verdict]:
    """Revise a set's verdicts. An outdated pool that has to wait is kept, with the reason."""
    outdated = [v for v in verdicts if v.fate is Fate.KEEP and _can_roll(v.member)]
    if not outdated:
        return list(verdicts)

    revised: dict[str, Verdict] = {}
    idle: list[Verdict] = []
    for verdict in outdated:
        reason = "; ".join(verdict.member.outdated)
        wanted = judge.want_back(verdict.member, Why.OUTDATED, reason)
        if live.spec.max_unavailable == 0:
            wanted = replace(verdict, why=Why.OUTDATED, reason=f"{reason} (maxUnavailable is 0)")
        elif wanted.fate is Fate.DELETE:
            idle.append(wanted)
        revised[verdict.member.name] = wanted

    names = {verdict.member.name for verdict in idle}
    down = sum(_is_down(v) for v in verdicts if v.member.name not in names)
    # Somebody else may have taken the room that an earlier pool left.
    missing = max(
        0, min(live.rolling_from, live.target.pools) - len(verdicts) - len(growth.creates)
    )
    allowance = live.spec.max_unavailable - down - len(growth.creates) - missing
    spare = growth.spare
    # A note means that a replacement has failed, or would.
    short = sum(v.fate is not Fate.DELETE for v in verdicts) < live.target.pools
    halted = len(live.blocked) == len(live.offers) or (live.blocked and short)
    for verdict in sorted(idle, key=lambda v: (not v.member.returning, v.member.ready)):
        member = verdict.member
        if halted or (missing and allowance <= 0):
            waits = "until a replacement can be created"
        elif member.offer is None and spare == 0:
            waits = "for room on the new capacity"
        elif member.running and allowance <= 0:
            waits = "its turn"
        else:
            allowance -= 1
            spare -= member.offer is None
            continue
        reason = f"{verdict.reason} (waits {waits})"
        revised[member.name] = replace(verdict, fate=Fate.KEEP, reason=reason, forced=False)
    return [revised.get(verdict.member.name, verdict) for verdict in verdicts]


def rolling_from(live: LiveSet, verdicts: Sequence[Verdict]) -> int:
    """The size to remember for a set, from its first rolled pool until it is whole again."""
    if live.rolling_from:
        size = min(live.rolling_from, live.target.pools)
        done = len(verdicts) >= size and not any(v.member.outdated for v in verdicts)
        return 0 if done else size
    if not any(v.why is Why.OUTDATED and v.fate is Fate.DELETE for v in verdicts):
        return 0
    return min(live.target.pools, sum(v.why in (None, Why.OUTDATED) for v in verdicts))


def _can_roll(member: Member) -> bool:
    return bool(member.outdated) and member.pool is not None and not member.adopting


def _is_down(verdict: Verdict) -> bool:
    member = verdict.member
    return member.doomed or (verdict.fate is not Fate.RETAIN and not member.ready)
