"""What in a `FleetStatus` needs attention, in the order in which to read it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tpu_pools.model.reasons import Outdated
from tpu_pools.report.status import FleetStatus, PoolStatus, SetStatus
from tpu_pools.spec.durations import roughly

_NAMED = 3


class Trouble(NamedTuple):
    """One line under "Needs attention"."""

    subject: str
    reason: str
    next_step: str | None = None


def troubles(fleet: FleetStatus, *, name_all: bool) -> Iterator[Trouble]:
    warnings = [Trouble("warning", warning) for warning in fleet.warnings]
    # The warnings open with the freezes and the outage, which explain what follows.
    first = len(fleet.freezes) + fleet.outage
    yield from warnings[:first]
    if fleet.lacks_autoscaler:
        effect = "no pool is created, replaced or deleted until something runs rounds"
        yield Trouble("no autoscaler is alive", effect, "start `tpu-pools autoscale`")
    for each in fleet.sets.values():
        yield from _of_set(each)
    for it in fleet.unplaced:
        if it.reason not in fleet.warnings:
            subject = f"pod {_names(it.pods, name_all)}"
            yield Trouble(subject, it.reason, f"`tpu-pools why {it.pods[0]}`")
    yield from _of_pools(fleet, name_all)
    yield from warnings[first:]


def _of_set(status: SetStatus) -> Iterator[Trouble]:
    # A set that is merely growing has nothing wrong with it.
    if status.problems and (status.failed or status.running + status.creating < status.target):
        step = "`tpu-pools reconcile`, unless `autoscale` is running"
        if status.retry_in is not None:
            step = f"a round tries again in {roughly(status.retry_in)}, and `pulumi up` at once"
        subject = f"{status.name} has {status.running} of {status.target}"
        yield Trouble(subject, "; ".join(status.problems), step)


def _of_pools(fleet: FleetStatus, name_all: bool) -> Iterator[Trouble]:
    """Pools with the same trouble share a line, and the broken ones come first."""
    pools = [pool for each in fleet.sets.values() for pool in each.pools]
    alike: dict[tuple[str, str], list[PoolStatus]] = defaultdict(list)
    for pool in sorted(pools, key=lambda pool: pool.phase not in ("failed", "degraded")):
        if pool.reason and (pool.next_step or pool.wanted_back == Outdated.kind):
            alike[pool.reason, (pool.next_step or "").replace(pool.name, "POOL")].append(pool)
    for (reason, step), group in alike.items():
        subject = _names([pool.name for pool in group], name_all)
        yield Trouble(subject, reason, step if len(group) > 1 else group[0].next_step)


def _names(names: Sequence[str], name_all: bool) -> str:
    if name_all or len(names) <= _NAMED:
        return ", ".join(names)
    return f"{names[0]} and {len(names) - 1} more"
