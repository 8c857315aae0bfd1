"""A pool's use, as a state machine. Each function gives the next value of its Lease.

    free ◄──► held ──► cooling ──► free ──► returning ──► deleting
               ▲          │                     │
               └──────────┴──── a pod lands ────┘

A grant and a return both swap that Lease, so only one of them can win. The step to *deleting* is
the guard's, in `planner.disruption.guard`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tpu_pools.model.pods import Pod
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.base import TICK
from tpu_pools.model.stored.hold import Hold
from tpu_pools.model.stored.journal import EXPIRED, WRITER, JournalEntry
from tpu_pools.model.stored.pool_lease import Cooling, PoolLease, State
from tpu_pools.spec.durations import parse_go_duration
from tpu_pools.spec.pool_set import PoolSet
from tpu_pools.spec.values import clipped

CLOCK_ERROR = 1.0
"""How far two processes' readings of the API server's clock can differ."""


@dataclass(frozen=True, slots=True)
class Ttl:
    """How long a set's pools stay after a job."""

    default: float = 300.0
    most: float = 3600.0

    @classmethod
    def of(cls, spec: PoolSet | None) -> "Ttl":
        return cls(spec.ttl_after_finished, spec.max_ttl) if spec else cls()

    def bound(self, asked: float | None) -> float:
        """The TTL that applies when a job asks for this one, or for none."""
        return self.default if asked is None else min(max(asked, 0.0), self.most)


def observe(lease: PoolLease, pods: Sequence[Pod], now: float, ttl: Ttl) -> PoolLease:
    """Bring an open Lease up to date with the time and with the pods on the pool's nodes."""
    if not lease.is_open:
        return lease
    if running := [pod for pod in pods if pod.finished is None]:
        return _occupied(lease, running, ttl)
    if lease.holder:
        return lease.having(pod=None)
    lease = _cooled(lease, pods, now, ttl)
    if lease.use.cooling_until is not None and now >= lease.use.cooling_until:
        return lease.having(cooling=None, cooling_until=None)
    return lease


def grant(lease: PoolLease, ask: AskLease, now: float, *, taints: bool) -> PoolLease:
    stamp = lease.stamp(now)
    waited = None if ask.reply and ask.reply.served else round(max(0.0, now - ask.since), 1)
    hold = Hold(holder=ask.holder, team=ask.team, since=stamp, granted=stamp, taints=taints)
    return _held(lease.having(pod_ttl=None), replace(hold, is_new=True, waited=waited), ask, now)


def regain(lease: PoolLease, ask: AskLease, now: float) -> PoolLease:
    """Give an expired holder its pool back, with its age."""
    assert lease.use.former
    hold = replace(lease.use.former, granted=lease.stamp(now), is_new=False, waited=None, end=None)
    return _held(lease, hold, ask, now)


def confirm(lease: PoolLease, ask: AskLease, now: float) -> PoolLease:
    """Renew the hold. The Lease always changes, which defeats a late write that ends the hold."""
    hold = lease.use.hold
    assert hold
    is_new = hold.is_new and hold.serial == ask.serial
    granted = hold.granted or lease.stamp(now)
    return _held(lease, replace(hold, is_new=is_new, granted=granted), ask, now)


def end(
    lease: PoolLease,
    kind: str,
    at: float,
    now: float,
    ttl: Ttl,
    reason: str | None = None,
    actor: str | None = WRITER,
) -> PoolLease:
    """End the hold as of `at`, and start the TTL. Only an expired hold can be regained."""
    hold, expired = lease.use.hold, kind == EXPIRED
    if hold is None or not hold.holder:
        return lease.having(hold=None, may_return=False)
    at, why = max(at, hold.granted + TICK), reason and clipped(reason, 300)
    entry = JournalEntry(
        lease.stamp(now), at, kind, None if expired else actor, hold.holder, hold.team, why
    )
    keep = ttl.bound(hold.ttl if hold.ttl is not None else lease.use.pod_ttl)
    return lease.having(
        hold=None,
        former=replace(hold, reprieve=0.0, end=entry),
        may_return=expired,
        pod=lease.use.pod if expired else None,
        ended=at,
        cooling=Cooling.JOB if expired else Cooling.RELEASED,
        # Two processes' readings of the clock can differ by a second, and no wait must mean none.
        cooling_until=at + keep if keep else 0.0,
    )


def holders_pods(lease: PoolLease, pods: Sequence[Pod]) -> list[Pod]:
    """The running pods of the pool's present or last holder."""
    return [pod for pod in pods if pod.finished is None and _is_holders(lease, pod)]


def start_return(lease: PoolLease, reason: str, now: float) -> PoolLease:
    return lease.having(
        state=State.RETURNING, reason=reason, cooling=None, cooling_until=None, ended=now
    )


def undo_return(lease: PoolLease) -> PoolLease:
    return lease.having(state=State.OPEN, reason=None, tainted_at=None)


def annotated_ttl(pod: Pod) -> float | None:
    """The TTL that a pod asks for. A bad annotation counts as none; the planner warns of it."""
    try:
        return None if pod.ttl is None else parse_go_duration(pod.ttl)
    except ValueError:
        return None


def _held(lease: PoolLease, hold: Hold, ask: AskLease, now: float) -> PoolLease:
    hold = replace(
        hold,
        owner=ask.owner,
        actor=ask.actor,
        priority=ask.priority,
        ttl=ask.ttl,
        duration=ask.duration,
        serial=ask.serial,
        renewed=round(max(now, hold.renewed + TICK), 6),
        reprieve=0.0,
        inherited=False,
    )
    return lease.having(
        hold=hold, may_return=False, cooling=None, cooling_until=None, kept_for=None
    )


def _is_holders(lease: PoolLease, pod: Pod) -> bool:
    return lease.holder is not None or pod.started <= lease.use.ended


def _ttl_after(lease: PoolLease, pod: Pod, ttl: Ttl) -> float:
    hold = lease.use.hold or lease.use.former
    own = hold.ttl if hold and _is_holders(lease, pod) else None
    return ttl.bound(own if own is not None else annotated_ttl(pod))


def _occupied(lease: PoolLease, running: Sequence[Pod], ttl: Ttl) -> PoolLease:
    use, names = lease.use, {pod.name for pod in running}
    distinct = {(pod.ttl, pod.started <= use.ended): pod for pod in running}
    # Pods that are still shutting down when their holder releases do not undo the release.
    released = use.cooling == Cooling.RELEASED and all(_is_holders(lease, p) for p in running)
    return lease.having(
        pod=use.pod if use.pod in names else min(names),
        pod_ttl=max(_ttl_after(lease, pod, ttl) for pod in distinct.values()),
        cooling=Cooling.RELEASED if released else None,
        cooling_until=None,
    )


def _cooled(lease: PoolLease, pods: Sequence[Pod], now: float, ttl: Ttl) -> PoolLease:
    """Start or extend the TTL for pods that have finished or vanished."""
    use = lease.use
    finished = [(pod, pod.finished) for pod in pods if pod.finished and pod.finished > use.ended]
    if use.pod:
        is_listed = any(pod.name == use.pod for pod, _ in finished)
        at = max(at for _, at in finished) if is_listed else now
        until = at + ttl.bound(use.pod_ttl)
        return lease.having(
            pod=None, ended=at, cooling=use.cooling or Cooling.JOB, cooling_until=until
        )
    if finished:
        until = max(at + _ttl_after(lease, pod, ttl) for pod, at in finished)
        if until > now or use.cooling == Cooling.NEW:
            until = until if use.cooling == Cooling.NEW else max(until, use.cooling_until or 0)
            return lease.having(cooling=Cooling.JOB, cooling_until=until)
    return lease
