"""How many pools each set should have: its policy's ask, within its pins and its bounds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tpu_pools.leasing.queue import usage
from tpu_pools.model.pods import Pending
from tpu_pools.model.stored.pins import Pin
from tpu_pools.model.stored.request import Request
from tpu_pools.planner.members import Member
from tpu_pools.spec.pool_set import PoolSet
from tpu_pools.spec.scaling import Load, ScalingPolicy, UnloadedPolicy


class PolicyFailure(Exception):
    """A set's scaling policy gave no answer. The other sets carry on."""


@dataclass(frozen=True)
class Target:
    pools: int = 0
    need: int = 0
    """The part of it that is the set's minimum."""
    limit: int = 0
    """The most that demand could raise it to."""
    why: str = "the set is removed"


def target(
    spec: PoolSet,
    pin: Pin,
    members: Sequence[Member],
    requests: Sequence[Request],
    pending: Pending,
    stranded: int,
) -> Target:
    policy = spec.scaling
    low, high = policy.bounds

    def bounded(pools: int) -> int:
        return min(max(pools, low), high)

    pending = replace(pending, loose_chips=max(0, pending.loose_chips - sum(map(_room, members))))
    load = _load(spec, members, requests, pending)
    load = replace(load, held=load.held + stranded)
    pools = bounded(_ask(policy, load))
    why = f"{policy.policy} {low}" + (f"..{high}" if high != low else "")
    if policy.follows_demand:
        why += f": {_describe(load, pending, spec.shape.chips)}"
    floor = None if pin.floor is None else bounded(pin.floor)
    ceiling = None if pin.ceiling is None else bounded(pin.ceiling)
    high = high if ceiling is None else ceiling
    pools = min(max(pools, floor or 0), high)
    why += _describe_pin(floor, ceiling)
    return Target(pools, low, high if policy.follows_demand else pools, why)


def _ask(policy: ScalingPolicy, load: Load) -> int:
    if isinstance(policy, UnloadedPolicy):
        raise PolicyFailure(f"its scaling policy {policy.name!r} is not installed here")
    try:
        return int(policy.ask(load))
    except Exception as error:  # A user's policy can raise anything.
        raise PolicyFailure(f"its scaling policy {policy.policy!r} raised {error!r}") from error


def _room(member: Member) -> int:
    """The chips that loose pods can still have on a pool that others like them hold."""
    running = [pod for pod in member.pods if pod.finished is None]
    exclusive = member.lease.holder or any(pod.group for pod in running)
    if not running or exclusive or member.lease.shunned or member.doomed:
        return 0
    return max(0, member.chips - sum(pod.chips for pod in running))


def _load(
    spec: PoolSet, members: Sequence[Member], requests: Sequence[Request], pending: Pending
) -> Load:
    live = [member for member in members if not member.doomed]
    held = [member for member in live if member.lease.holder or member.lease.pod]
    used, others = usage(requests, (member.lease for member in held))
    asked = dict(used)
    for request in requests:
        asked[request.holder] = max(asked[request.holder], request.max)
    requested, waiting = sum(asked.values()), pending.slices(spec.shape.chips)

    if requested > sum(used.values()) or waiting:
        # These count towards the size, but cannot serve anyone who is waiting.
        idle = (m for m in live if not (m.lease.is_held or m.returning))
        others += sum(bool(member.closed or member.lease.draining) for member in idle)
    if spec.job:
        # Replica i can only use pool i, so the highest replica decides.
        replicas = max([pending.replicas, *((member.index or 0) + 1 for member in held)])
        waiting = max(waiting, replicas - requested - others)
    return Load(requested=requested, held=others, pending=waiting)


def _describe(load: Load, pending: Pending, chips: int) -> str:
    parts = {"requested": load.requested, "held": load.held, "pending": load.pending}
    text = " + ".join(f"{count} {name}" for name, count in parts.items() if count) or "no demand"
    if pending.loose_chips % chips:
        text += f" ({pending.loose_chips} chips, rounded up to slices of {chips})"
    return text


def _describe_pin(floor: int | None, ceiling: int | None) -> str:
    if floor is None:
        return "" if ceiling is None else f", pinned at {ceiling} or fewer"
    if ceiling is None:
        return f", pinned at {floor} or more"
    return f", pinned at {floor}" + (f" to {ceiling}" if ceiling != floor else "")
