"""What status, previews and outcomes all say of a pool or a set."""

from tpu_pools.model.plan import Disposition, PoolPlan, SetPlan
from tpu_pools.model.reasons import BackingOff
from tpu_pools.report.reasons import words
from tpu_pools.spec.durations import format_duration


def wanted_back(pool: PoolPlan) -> str:
    """Why, and what it waits for."""
    why = words(pool.reason) if pool.reason else ""
    return f"{why} ({words(pool.verdict.waits)})" if pool.verdict.waits else why


def holding(pool: PoolPlan, now: float) -> str:
    """Who retains a pool."""
    lease = pool.view.lease
    if lease.is_held:
        return f"held by {words(lease.user)}"
    if lease.use.cooling_until:
        return f"cooling for {format_duration(max(1, round(lease.use.cooling_until - now)))} more"
    return "cooling" if lease.use.cooling else "idle"


def in_the_way(each: SetPlan) -> list[str]:
    """What keeps a set from growing."""
    return [words(reason) for reason in (*map(BackingOff, each.backoffs), *each.obstacles)]


def shortfall(each: SetPlan) -> dict[str, str]:
    """Why a set has fewer pools running than its target, by pool or set."""
    causes = {pool: words(BackingOff(it)) for it in each.backoffs for pool in it.pools}
    for pool in each.having(Disposition.RETAIN):
        if pool.reason and not pool.reason.still_counts:
            lease = pool.view.lease
            kept = f"held by {words(lease.user)}" if lease.is_held else "it is cooling"
            causes[pool.name] = f"{words(pool.reason)}; {kept}"
    if others := [*each.obstacles, *filter(None, [each.left_alone])]:
        causes[each.name] = "; ".join(map(words, others))
    return causes
