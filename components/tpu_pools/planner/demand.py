"""How many pools each set should have: its policy's ask, within its pins and its bounds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tpu_pools.leasing.queue import usage
from tpu_pools.model.plan import Target
from tpu_pools.model.reasons import PolicyMissing, PolicyRaised, Reason, Scaled
from tpu_pools.model.stored.pins import Pin
from tpu_pools.model.views import DeclaredSet, FleetView
from tpu_pools.planner.pending.room import Pending
from tpu_pools.planner.pending.routing import Routes, route
from tpu_pools.planner.promises import Promises, promises
from tpu_pools.spec.scaling import Load, ScalingPolicy, UnloadedPolicy


@dataclass(frozen=True)
class SetDemand:
    set: DeclaredSet
    target: Target
    promises: Promises
    pending: Pending
    floor: int
    """The part of the target that its minimum or a pin asks for."""


@dataclass(frozen=True)
class FleetDemand:
    sets: Mapping[str, SetDemand]
    left_alone: Mapping[str, Reason]
    """The sets whose scaling policy gave no answer. The others carry on."""
    routes: Routes


def demand(fleet: FleetView) -> FleetDemand:
    declared, sets, left_alone = fleet.declared, {}, {}
    pins = {name: fleet.snapshot.pins.of(name, fleet.now) for name in declared}
    promised = {name: promises(each) for name, each in declared.items()}
    uses = {name: _use(each, fleet.outage is not None) for name, each in declared.items()}
    most = {name: pins[name].most(*each.spec.scaling.bounds) for name, each in declared.items()}
    routes = route(
        fleet,
        {name: most[name] - uses[name].total for name in declared},
        {name: each.waiters for name, each in promised.items()},
    )
    noted = {} if fleet.snapshot.sees_pods else fleet.notes.pending
    for name, each in declared.items():
        pending = routes.sets.get(name) or Pending(slices=noted.get(name, 0))
        floor = min(max(each.spec.scaling.bounds[0], pins[name].floor or 0), most[name])
        # Pools that a waiter or a pod cannot use do not stand in for those that it can.
        stranded = promised[name].stranded + min(len(pending.unfit), floor)
        load = _load(each, uses[name], pending)
        load = replace(load, held=load.held + stranded, time=fleet.now)
        found = _target(each, pins[name], load, pending)
        if isinstance(found, Target):
            sets[name] = SetDemand(each, found, promised[name], pending, floor)
        else:
            left_alone[name] = found
    return FleetDemand(sets, left_alone, routes)


def _target(each: DeclaredSet, pin: Pin, load: Load, pending: Pending) -> Target | Reason:
    policy = each.spec.scaling
    low, high = policy.bounds
    most = pin.most(low, high)
    if isinstance(asked := _ask(policy, load), Reason):
        return asked
    floor = None if pin.floor is None else min(max(pin.floor, low), high)
    pools = min(max(asked, low, floor or 0), most)
    basis = Scaled(
        policy=policy.policy,
        min=low,
        max=high,
        load=replace(load, time=0.0) if policy.follows_demand else None,
        loose_chips=pending.loose_chips,
        slice_chips=each.spec.shape.chips,
        floor=floor,
        ceiling=None if pin.ceiling is None else most,
    )
    return Target(pools, low, most if policy.follows_demand else pools, basis)


def _ask(policy: ScalingPolicy, load: Load) -> int | Reason:
    if isinstance(policy, UnloadedPolicy):
        return PolicyMissing(policy.name)
    try:
        return int(policy.ask(load))
    except Exception as error:  # A user's policy can raise anything.
        return PolicyRaised(policy.policy, repr(error))


@dataclass(frozen=True)
class _Use:
    """A set's slices before pending pods are counted."""

    requested: int
    unmet: bool
    others: int
    closed: int
    """Idle pools that count towards the size, but cannot serve anyone who is waiting."""
    highest: int
    """One more than the highest index in use."""

    @property
    def total(self) -> int:
        return self.requested + self.others + self.closed


def _use(each: DeclaredSet, outage: bool) -> _Use:
    live = [view for view in each.pools if not view.deleting]
    held = [view for view in live if view.lease.holder or view.lease.use.pod]
    used, others = usage(each.requests, (view.lease for view in held))
    asked = dict(used)
    for request in each.requests:
        asked[request.holder] = max(asked[request.holder], request.max)
    idle = (view for view in live if not (view.lease.is_held or view.returning or view.failure))
    return _Use(
        requested=sum(asked.values()),
        unmet=asked != used,
        others=others,
        # In an outage a new pool would be no readier than the others.
        closed=sum(
            bool(v.cordoned or v.lease.phase.draining or (v.down and not outage)) for v in idle
        ),
        highest=max(((view.index or 0) + 1 for view in held), default=0),
    )


def _load(each: DeclaredSet, use: _Use, pending: Pending) -> Load:
    waiting = pending.slices
    others = use.others + (use.closed if use.unmet or waiting else 0)
    if each.spec.job:
        # Replica i can only use pool i, so the highest replica decides.
        waiting = max(waiting, max(pending.replicas, use.highest) - use.requested - others)
    return Load(requested=use.requested, held=others, pending=waiting)
