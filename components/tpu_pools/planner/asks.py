"""Sets' minimums, pins, and jobs' requests and waits, as asks. Pods' are in `pending.asks`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial

from tpu_pools.model.asks import Ask, Fit, Kind
from tpu_pools.model.grouping import group_by
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.pins import Pin
from tpu_pools.model.supply import Slice
from tpu_pools.model.views import DeclaredSet, FleetView
from tpu_pools.planner.pending.fit import variant_of, variants
from tpu_pools.planner.pending.requests import RequestFits
from tpu_pools.spec.capacity import left_over


def of_set(set_view: DeclaredSet, pin: Pin) -> Iterator[Ask]:
    """The asks that size a set: its firm minimum, its minimum, and its highest floor."""
    (low, high), owner = set_view.spec.scaling.bounds, f"set {set_view.name}"
    unreserved = (
        it for it in set_view.offers if it.budget is None and it.key not in set_view.blocked
    )
    floors = [it for it in pin.in_effect if not it.is_ceiling and it.pools > low]
    sizes = [
        # Of equal minimums, the one with the fewest fall-backs goes first.
        (Kind.FIRM_MINIMUM, left_over(low, unreserved), float(len(set_view.offers))),
        (Kind.MINIMUM, low, float(len(set_view.offers))),
    ]
    if floor := max(floors, key=lambda it: it.pools, default=None):
        sizes.append((Kind.PIN, min(floor.pools, pin.most(low, high)), floor.since))
    for kind, least, since in (it for it in sizes if it[1]):
        yield Ask(
            kind, owner, (Fit(set_view.name, only_new=True),), least, since=since, is_gang=False
        )


def of_jobs(
    fleet: FleetView, set_view: DeclaredSet, slices: Sequence[Slice], fits: RequestFits
) -> Iterator[Ask]:
    """One ask for each holder. Its request and its `acquire` count once, at the older's age."""
    if not set_view.asks:
        return
    ranked = sorted(set_view.asks, key=lambda it: (-it.priority, it.since, it.holder))
    held: dict[str | None, list[str]] = defaultdict(list)
    unleased: dict[str, list[str]] = defaultdict(list)
    for slice_ in slices:
        if (occupant := slice_.occupant) and occupant.job:
            held[occupant.job].append(slice_.name)
        elif occupant:
            unleased[occupant.team].append(slice_.name)

    anywhere, no_larger = (Fit(set_view.name),), cache(partial(_no_larger, fleet))
    for holder, both in group_by(ranked, lambda ask: ask.holder).items():
        # One try at what a request was granted, extras included, keeps that request's rank.
        first = min(both, key=lambda it: 0 if it.waiter and not it.once else _least(it))
        own, team = held.get(holder, []), fleet.spec.team_named(first.team)
        if not first.waiter:
            # Pods without a lease do not say whose they are. They are credited to a requester of
            # their team that runs on more slices than it has leased, or it would count twice.
            credit = max(0, first.running - len(own))
            own, unleased[team] = own + unleased[team][:credit], unleased[team][credit:]
        where = fits.of(first) if first.relayed else anywhere
        if not (where := tuple(it for it in where if it.set == set_view.name) if own else where):
            continue
        yield Ask(
            Kind.JOB,
            holder,
            tuple(no_larger(fit, team) for fit in where),
            least=_least(first),
            most=max(it.max for it in both),
            team=team,
            priority=both[0].priority,
            since=min(it.since for it in both),
            held=tuple(own),
            one_zone=True,
            waits=not all(it.once for it in both),
            is_running=first.relayed is not None and bool(first.has),
            home=set_view.name,
        )


def _no_larger(fleet: FleetView, fit: Fit, team: str) -> Fit:
    """For a team with a cap, the fit without any larger pools of the set's earlier shape.

    The allocator counts each slice that it hands out at the set's present size.
    """
    set_view = fleet.declared[fit.set]
    shape, pools = set_view.spec.shape, set_view.pools
    if fleet.spec.cap(team, shape.generation) is None:
        return fit
    if not (larger := {variant_of(view) for view in pools if view.chips > shape.chips}):
        return fit
    known = variants(fleet, fit.set) if fit.variants is None else fit.variants
    return fit._replace(variants=frozenset(known) - larger)


def _least(request: AskLease) -> int:
    return request.max if request.waiter else min(max(request.min, 1), request.max)
