"""Giving each need the first set that can serve it."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from tpu_pools.leasing import fences
from tpu_pools.model.reasons import AimedAtLease, AimedAtPools, Fenced, NoSetFits, Reason, Refused
from tpu_pools.model.stored.refusal import Refusal
from tpu_pools.model.views import FleetView
from tpu_pools.planner.pending.caps import Caps
from tpu_pools.planner.pending.fit import hosts
from tpu_pools.planner.pending.needs import Need, needs
from tpu_pools.planner.pending.refusals import Refusals
from tpu_pools.planner.pending.room import Pending, Room
from tpu_pools.spec.names import HOLDER_LABEL, POOL_LABEL, fence_id


@dataclass(frozen=True)
class Routes:
    sets: Mapping[str, Pending] = field(default_factory=dict)
    unplaced: Mapping[str, Reason] = field(default_factory=dict)
    """The pods that count towards no set."""
    refusals: tuple[Refusal, ...] = ()
    deadlines: Sequence[float] = ()


def route(
    fleet: FleetView, slots: Mapping[str, int], promised: Mapping[str, Container[str]]
) -> Routes:
    """`slots` says how far each set's demand may rise, and `promised` which pools waiters get."""
    refusals, caps = Refusals(fleet), Caps(fleet)
    free = Counter({key: budget.free for key, budget in fleet.budgets.items()})
    rooms: dict[str, Room] = {}
    candidates: dict[object, list[str]] = {}
    unplaced: dict[str, Reason] = {}

    for whole in needs(fleet.snapshot):
        pod = whole.pod
        if (kind := (pod.chips, pod.terms, pod.tolerations)) not in candidates:
            candidates[kind] = [name for name in fleet.declared if _may_fit(fleet, name, whole)]
        need, sets = caps.take(whole, candidates[kind])
        if candidates[kind] and (over := whole.pods[len(need.pods) if sets else 0 :]):
            cap = fleet.quotas.cap_on(fleet.spec.team_of(pod.namespace), candidates[kind][0])
            unplaced |= {pod.name: cap for pod in over}
            if not sets:
                continue
        for name in sets:
            if name not in rooms:
                each = fleet.declared[name]
                rooms[name] = Room(fleet, each, slots[name], promised[name], refusals, free)
        if not _place(need, _own_first(need, [rooms[name] for name in sets])):
            why = _why_not(fleet, need, sets, refusals)
            unplaced |= {pod.name: why for pod in need.pods}

    pending = {name: room.pending() for name, room in rooms.items()}
    return Routes(pending, unplaced, refusals.to_store(), refusals.deadlines)


def _may_fit(fleet: FleetView, set_name: str, need: Need) -> bool:
    return not all(host.misfit(need.pod) for host in hosts(fleet.spec, set_name).values())


def _own_first(need: Need, rooms: list[Room]) -> list[Room]:
    """A group that has some of its slices gets the rest in the same set, if it can."""
    if not need.pools:
        return rooms
    return sorted(rooms, key=lambda room: need.pools.isdisjoint(v.name for v in room.set.pools))


def _place(need: Need, rooms: Sequence[Room]) -> bool:
    """What is at hand in any set comes first, since the scheduler would put the pods there."""
    options = [(room, entries) for room in rooms if (entries := room.entries(need))]
    if not options:
        return False
    if need.is_group:
        for buys in (False, True):
            for room, entries in options:
                has = room.at_hand(need) + (room.can_buy(need, entries) if buys else 0)
                if has >= room.wants(need):
                    room.give(need, room.wants(need), entries)
                    return True
        room, entries = next((it for it in options if it[0].can_buy(need, it[1])), options[0])
        room.give(need, room.wants(need), entries)
        return True

    left = options[0][0].wants(need)
    for buys in (False, True):
        for room, entries in options:
            if amount := min(left, room.can_buy(need, entries) if buys else room.at_hand(need)):
                room.give(need, amount, entries)
                left -= amount
    if left:  # The first set's target then says what it lacks.
        options[0][0].give(need, left, options[0][1])
    return True


def _why_not(fleet: FleetView, need: Need, sets: Sequence[str], refusals: Refusals) -> Reason:
    found = (refusals.against(need, name, key) for name in sets for key in hosts(fleet.spec, name))
    if refusal := max(filter(None, found), key=lambda it: it.at, default=None):
        return Refused(
            need.pod.name, len(need.pods), refusal, refusal.ends(fleet.spec.limits.retry_after)
        )
    pools, holders = need.pod.selected(POOL_LABEL), need.pod.selected(HOLDER_LABEL)
    leases = fleet.snapshot.leases.values() if pools or holders else ()
    aimed_at = [it for it in leases if it.pool in pools or fences.marks(it.use.hold)[0] in holders]
    for lease in aimed_at:
        if lease.holder and fences.trespassers(lease, [need.pod]):
            return Fenced(lease.pool, HOLDER_LABEL, fence_id(lease.holder))
    if pools:
        return AimedAtPools(tuple(pools))
    return AimedAtLease(holders[0], bool(aimed_at)) if holders else NoSetFits(need.pod.chips)
