"""Which sets could ever serve a ProvisioningRequest's pods, by the fleet's spec alone."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tpu_pools.model import reasons
from tpu_pools.model.reasons import Reason
from tpu_pools.model.stored.relayed import PodSet
from tpu_pools.planner.pending.fit import hosts, unfit_for_requests
from tpu_pools.spec.capacity import Offer
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import HOLDER_LABEL, fence_id


class Placement(NamedTuple):
    """The sets that fit, in order of preference, and the slices needed."""

    sets: Sequence[str]
    slices: int


def place(
    fleet: FleetSpec, pod_sets: Sequence[PodSet], holder: str, team: str
) -> Placement | Reason:
    """Where the pods could run, or why they never can."""
    if not pod_sets:
        return reasons.BadRequest("none of its pods asks for TPUs")
    fence = HOLDER_LABEL, fence_id(holder), "NoSchedule"
    if not all(it.pod.tolerates(*fence) for it in pod_sets):
        return reasons.FenceNotTolerated(HOLDER_LABEL)
    names = sorted(fleet.sets, key=lambda name: (-fleet.sets[name].priority, name))
    found = {name: _slices(fleet, name, pod_sets, team) for name in names}
    fitting = {name: it for name, it in found.items() if isinstance(it, int)}
    if len(shapes := sorted({fleet.sets[name].shape.name for name in fitting})) > 1:
        return reasons.ShapeUnclear(tuple(shapes))
    if fitting:
        return Placement(list(fitting), max(fitting.values()))
    if len(pod_sets) > 1 and all(
        isinstance(place(fleet, [it], holder, team), Placement) for it in pod_sets
    ):
        shared = (name for name in names if _entries(fleet, name, pod_sets))
        if not any(shared):
            return reasons.MixedShapes()
    misfits = [(name, it) for name, it in found.items() if isinstance(it, Reason)]
    # The sets that came nearest are the most telling.
    misfits.sort(key=lambda it: not _entries(fleet, it[0], pod_sets))
    return reasons.NeverFits(tuple(misfits[:3]))


def _entries(fleet: FleetSpec, name: str, pod_sets: Sequence[PodSet]) -> list[Offer]:
    nodes, pods = hosts(fleet, name), [it.pod for it in pod_sets]
    return [it for it in fleet.offers(name) if not any(map(nodes[it.key].misfit, pods))]


def _slices(fleet: FleetSpec, name: str, pod_sets: Sequence[PodSet], team: str) -> int | Reason:
    """How many slices the pods would take in this set, or why they cannot run there."""
    spec, shape = fleet.sets[name], fleet.sets[name].shape
    if not (entries := _entries(fleet, name, pod_sets)):
        host = next(iter(hosts(fleet, name).values()))
        return next(filter(None, (host.misfit(it.pod) for it in pod_sets)))
    unfit = [unfit_for_requests(spec, it) for it in entries]
    if all(unfit) and unfit[0]:
        return unfit[0]
    slices = math.ceil(sum(it.count for it in pod_sets) / shape.hosts)
    most = spec.scaling.largest[1]
    if slices > most:
        return reasons.TooLarge(slices, most)
    by_zone = Counter[str]()
    for entry in (it for it, why in zip(entries, unfit, strict=True) if not why):
        budget = most if entry.chips is None else entry.chips // shape.chips
        by_zone[entry.zone] += min(budget, most if entry.max is None else entry.max)
    if slices > (best := max(by_zone.values())):
        return reasons.ZoneSplit(slices, best, by_zone.total() - best)
    cap = fleet.cap(team := fleet.team_named(team), shape.generation)
    if cap is not None and slices * shape.chips > cap:
        return reasons.OverCap(team, shape.generation, cap)
    return slices
