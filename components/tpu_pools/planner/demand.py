"""How many pools each set should have: its policy's ask, within its pins and its bounds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tpu_pools.leasing.queue import usage
from tpu_pools.model.plan import Target
from tpu_pools.model.reasons import PolicyMissing, PolicyRaised, Reason, Scaled
from tpu_pools.model.stored.pins import Pin
from tpu_pools.model.views import DeclaredSet, FleetView, PoolView
from tpu_pools.planner.pending import Pending, pending_pods
from tpu_pools.planner.promises import Promises, promises
from tpu_pools.spec.scaling import Load, ScalingPolicy, UnloadedPolicy


@dataclass(frozen=True)
class SetDemand:
    set: DeclaredSet
    target: Target
    promises: Promises


@dataclass(frozen=True)
class FleetDemand:
    sets: Mapping[str, SetDemand]
    left_alone: Mapping[str, Reason]
    """The sets whose scaling policy gave no answer. The others carry on."""
    unplaced: Mapping[str, Reason]
    """The pending pods that count towards no set."""


def demand(fleet: FleetView) -> FleetDemand:
    pending, unplaced = pending_pods(fleet)
    sets, left_alone = {}, {}
    for name, each in fleet.declared.items():
        promised, pin = promises(each), fleet.snapshot.pins.of(name, fleet.now)
        found = _target(each, pin, pending.get(name, Pending()), promised.stranded)
        if isinstance(found, Target):
            sets[name] = SetDemand(each, found, promised)
        else:
            left_alone[name] = found
    return FleetDemand(sets, left_alone, unplaced)


def _target(each: DeclaredSet, pin: Pin, pending: Pending, stranded: int) -> Target | Reason:
    policy = each.spec.scaling
    low, high = policy.bounds

    def bounded(pools: int) -> int:
        return min(max(pools, low), high)

    loose_chips = max(0, pending.loose_chips - sum(map(_unused_chips, each.pools)))
    load = _load(each, replace(pending, loose_chips=loose_chips))
    load = replace(load, held=load.held + stranded)
    if isinstance(asked := _ask(policy, load), Reason):
        return asked
    floor = None if pin.floor is None else bounded(pin.floor)
    ceiling = None if pin.ceiling is None else bounded(pin.ceiling)
    most = high if ceiling is None else ceiling
    pools = min(max(bounded(asked), floor or 0), most)
    basis = Scaled(
        policy=policy.policy,
        min=low,
        max=high,
        load=load if policy.follows_demand else None,
        loose_chips=loose_chips,
        slice_chips=each.spec.shape.chips,
        floor=floor,
        ceiling=ceiling,
    )
    return Target(pools, low, most if policy.follows_demand else pools, basis)


def _ask(policy: ScalingPolicy, load: Load) -> int | Reason:
    if isinstance(policy, UnloadedPolicy):
        return PolicyMissing(policy.name)
    try:
        return int(policy.ask(load))
    except Exception as error:  # A user's policy can raise anything.
        return PolicyRaised(policy.policy, repr(error))


def _unused_chips(view: PoolView) -> int:
    """The chips that loose pods can still have on a pool that others like them hold."""
    running = [pod for pod in view.pods if pod.finished is None]
    exclusive = view.lease.holder or any(pod.group for pod in running)
    if not running or exclusive or not view.lease.accepts_work or view.deleting:
        return 0
    return max(0, view.chips - sum(pod.chips for pod in running))


def _load(each: DeclaredSet, pending: Pending) -> Load:
    live = [view for view in each.pools if not view.deleting]
    held = [view for view in live if view.lease.holder or view.lease.pod]
    used, others = usage(each.requests, (view.lease for view in held))
    asked = dict(used)
    for request in each.requests:
        asked[request.holder] = max(asked[request.holder], request.max)
    requested, waiting = sum(asked.values()), pending.slices(each.spec.shape.chips)

    if requested > sum(used.values()) or waiting:
        # These count towards the size, but cannot serve anyone who is waiting.
        idle = (view for view in live if not (view.lease.is_held or view.returning))
        others += sum(bool(view.cordoned or view.lease.draining) for view in idle)
    if each.spec.job:
        # Replica i can only use pool i, so the highest replica decides.
        replicas = max([pending.replicas, *((view.index or 0) + 1 for view in held)])
        waiting = max(waiting, replicas - requested - others)
    return Load(requested=requested, held=others, pending=waiting)
