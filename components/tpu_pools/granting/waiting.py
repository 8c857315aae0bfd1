"""Why an ask has no pools yet, and why its set does not grow."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property

from tpu_pools.model import reasons
from tpu_pools.model.asks import Assignment, Outcome, Status
from tpu_pools.model.reasons import Reason
from tpu_pools.model.snapshot import short_of_hosts
from tpu_pools.model.stored.freeze import Write
from tpu_pools.model.stored.heartbeat import is_autoscaled
from tpu_pools.model.views import DeclaredSet, FleetView, PoolView
from tpu_pools.planner.disruption.reclaimed import stuck

_NAMED = 5


class WaitExplainer:
    """Finds the reasons for a wait. `obstacles` gives what keeps a set from growing."""

    def __init__(
        self,
        fleet: FleetView,
        assignment: Assignment,
        obstacles: Callable[[DeclaredSet], Sequence[Reason]],
    ) -> None:
        self._fleet, self._assignment, self._obstacles = fleet, assignment, obstacles
        self.pool_counts, self.why_no_more = cache(self._pool_counts), cache(self._why_no_more)

    def why(self, outcome: Outcome, *, briefly: bool = False) -> Iterator[Reason]:
        """All the reasons. With `briefly`, asks far back get only their place, to save writes."""
        name, place = outcome.set, outcome.place
        if briefly and place and place >= _NAMED:
            yield self._behind(outcome, place)
            return
        if self._fleet.recovering:
            yield self._fleet.recovering
        elif outcome.is_ready:
            yield reasons.PoolsFree()
        elif outcome.why and not outcome.is_demand:
            yield from self.why_not(outcome)
        else:
            yield from self.in_line(outcome)
            can_be_created = outcome.status is Status.WHOLE
            found = self.why_no_more(name)
            yield from (it for it in found if can_be_created or it != reasons.NotAccepted())
        yield self.pool_counts(name)

    def why_not(self, outcome: Outcome) -> Iterator[Reason]:
        """Why the ask does not count as demand."""
        if isinstance(outcome.why, reasons.TooLarge):
            yield from self._pinned(outcome.ask.set)
        yield from self._notices(outcome)
        yield from filter(None, [outcome.why])

    def in_line(self, outcome: Outcome) -> Iterator[Reason]:
        """Which rules of the line hold the ask back."""
        ask, spec = outcome.ask, self._fleet.spec
        yield from self._notices(outcome)
        if outcome.place:
            yield self._behind(outcome, outcome.place)
        if outcome.status is Status.WAITING:
            generation = spec.sets[ask.set].shape.generation
            if outcome.borrows and any(spec.guarantee(it, generation) for it in spec.teams):
                yield reasons.Borrowing(ask.team, generation, spec.guarantee(ask.team, generation))
            if ask.is_gang and (slices := len(outcome.slices) + outcome.lacking) > 1:
                yield reasons.BoughtWhole(slices)
        yield from filter(None, [outcome.why])

    def _behind(self, outcome: Outcome, place: int) -> Reason:
        return reasons.BehindInLine(place + 1, tuple(outcome.line[: min(place, _NAMED)]))

    def _notices(self, outcome: Outcome) -> Iterator[Reason]:
        views = self._under_notice.get(outcome.ask.owner, ())
        for view in views:
            yield from filter(None, [stuck(view, self._fleet.spec.limits, self._fleet.now)])
        notices = (it.lease.phase.notice for it in views if it.name in self._assignment.victims)
        if deadlines := [notice.deadline for notice in notices if notice]:
            yield reasons.Reclaiming(len(deadlines), max(deadlines))

    @cached_property
    def _under_notice(self) -> dict[str, list[PoolView]]:
        """The pools that are being preempted, by claimant."""
        found = defaultdict(list)
        for view in self._fleet.pools():
            if notice := view.lease.phase.notice:
                found[notice.claimant].append(view)
        return found

    def _why_no_more(self, set_name: str) -> list[Reason]:
        """Why the set has no more pools available."""
        fleet, declared = self._fleet, self._fleet.declared[set_name]
        idle = [view for view in declared.pools if not view.lease.is_held]
        coming = [view for view in idle if _is_coming(view)]
        closed = Counter(filter(None, (_why_closed(it) for it in idle if not _is_coming(it))))
        # A back-off that has lapsed still explains the next try, and the pool that it left.
        retrying = {it.lease.facts.entry for it in idle if it.lease.facts.failure or _is_coming(it)}
        backoffs = fleet.notes.in_force(set_name, fleet.now, retrying) | dict(declared.backoffs)
        frozen = filter(None, [fleet.frozen(set_name, Write.CREATES)])
        blocks = [*frozen, *map(reasons.BackingOff, backoffs.values()), *self._obstacles(declared)]
        blocks = [it for it in blocks if not isinstance(it, reasons.SetFull)]
        found = [*blocks, *(reasons.PoolsClosed(count, why) for why, count in closed.items())]

        (low, high), pin = declared.spec.scaling.bounds, fleet.snapshot.pins.of(set_name, fleet.now)
        if coming:
            found.append(reasons.BeingCreated())
        elif len(declared.pools) >= pin.most(low, high) < high:
            found += self._pinned(set_name)
        elif len(declared.pools) >= high:
            found.append(reasons.SetFull(high))
        elif not blocks:
            has_autoscaler = is_autoscaled(fleet.snapshot.heartbeats, fleet.now)
            found.append(reasons.NotAccepted() if has_autoscaler else reasons.NoAutoscaler())
        return list(dict.fromkeys(found))

    def _pinned(self, set_name: str) -> Iterator[Reason]:
        fleet = self._fleet
        low, high = fleet.declared[set_name].spec.scaling.bounds
        if (pin := fleet.snapshot.pins.of(set_name, fleet.now)).most(low, high) < high:
            owners = (it.owner for it in pin.in_effect if it.is_ceiling and it.owner)
            yield reasons.Pinned(pin.most(low, high), tuple(dict.fromkeys(owners)))

    def _pool_counts(self, set_name: str) -> Reason:
        views = sorted(self._fleet.declared[set_name].pools, key=lambda view: view.name)
        return reasons.PoolCounts(tuple(Counter(map(_state, views)).items()))


def _state(view: PoolView) -> str:
    lease = view.lease
    if lease.is_held:
        return "held"
    if view.returning or not lease.is_open:
        return "being returned"
    if not lease.accepts_work:
        return "drained" if lease.orders.drained else "draining"
    return "free" if view.is_available else "not ready"


def _is_coming(view: PoolView) -> bool:
    lease = view.lease
    sound = lease.is_open and lease.accepts_work and lease.facts.unready_since is None
    return sound and not (view.returning or view.nodes or lease.facts.dormant)


def _why_closed(view: PoolView) -> Reason | None:
    lease = view.stored if view.returning and view.stored else view.lease
    if not lease.is_open:
        return reasons.Deleting(lease.phase.reason)
    if lease.why_no_work or view.cordoned:
        return lease.why_no_work or reasons.Drained()
    return None if view.is_available else short_of_hosts(lease, view.nodes)
