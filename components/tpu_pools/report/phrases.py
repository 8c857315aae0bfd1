"""Phrases about a pool or a set that status, previews and outcomes share."""

from tpu_pools.model.plan import Disposition, PoolPlan, SetPlan
from tpu_pools.model.reasons import BackingOff
from tpu_pools.report.reasons import words
from tpu_pools.spec.durations import format_duration


def delete_reason(pool: PoolPlan) -> str:
    """Why the pool is to be deleted, and what the delete waits for."""
    why = words(pool.reason) if pool.reason else ""
    return f"{why} ({words(pool.verdict.waits)})" if pool.verdict.waits else why


def holding(pool: PoolPlan, now: float) -> str:
    """What retains the pool: its holder, or its TTL."""
    lease = pool.view.lease
    if lease.is_held:
        return f"held by {words(lease.user)}"
    if lease.use.cooling_until:
        return f"cooling for {format_duration(max(1, round(lease.use.cooling_until - now)))} more"
    return "cooling" if lease.use.cooling else "idle"


def growth_obstacles(set_plan: SetPlan) -> list[str]:
    """What keeps a set from growing."""
    return [words(reason) for reason in (*map(BackingOff, set_plan.backoffs), *set_plan.obstacles)]


def shortfall(set_plan: SetPlan) -> dict[str, str]:
    """Why a set has fewer pools running than its target, by pool or set."""
    causes = {pool: words(BackingOff(it)) for it in set_plan.backoffs for pool in it.pools}
    for pool in set_plan.having(Disposition.RETAIN):
        if pool.reason and not pool.reason.still_counts:
            lease = pool.view.lease
            kept = f"held by {words(lease.user)}" if lease.is_held else "it is cooling"
            causes[pool.name] = f"{words(pool.reason)}; {kept}"
    if others := [*set_plan.obstacles, *filter(None, [set_plan.skipped])]:
        causes[set_plan.name] = "; ".join(map(words, others))
    return causes
