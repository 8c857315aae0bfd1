"""The second half of a grant pass: who gets which pools, and their fences.

A pool enters an answer only after its Lease is swapped in the same pass, and it is fenced.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from tpu_pools.granting.answers import Answers, AskUpdate
from tpu_pools.granting.view import view_of
from tpu_pools.leasing import fences, holds, recovery, transitions
from tpu_pools.leasing.transitions import Ttl
from tpu_pools.model import reasons
from tpu_pools.model.asks import Assignment
from tpu_pools.model.quotas import Quotas
from tpu_pools.model.reasons import Wording
from tpu_pools.model.snapshot import Node, Snapshot, is_ready, nodes_by_pool
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.base import TICK
from tpu_pools.model.stored.hold import Hold
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.views import FleetView
from tpu_pools.planner.allocate import allocate
from tpu_pools.spec.names import POOL_LABEL, by_number

_RECHECK = 2.0
_MOST_ROUTINE_REPLIES = 64
"""A pass's limit on answers that grant nothing, so that a crowd cannot delay the next grant."""

Fences = Mapping[str, tuple[Sequence[Node], Hold | None]]
"""By pool: some of its nodes, and the fence that it should have."""


@dataclass(frozen=True, kw_only=True)
class Grants:
    """A pass's writes, in their order."""

    leases: Sequence[PoolLease] = ()
    fences: Fences = field(default_factory=dict)
    cached_fences: Fences = field(default_factory=dict)
    """The nodes that enter an answer with no patch, since the cache shows them as fenced."""
    replies: Sequence[AskUpdate] = ()
    wake_at: float | None = None
    """When the passing of time alone could next call for a pass."""

    @property
    def has_work(self) -> bool:
        return bool(self.leases or self.fences or self.replies)


def grants(
    stored: Snapshot, revised: Snapshot, words: Wording, refused: Mapping[str, str] = {}
) -> Grants:
    """Plan a pass. `revised` is `stored` without its ended holds; `refused` has failed fences."""
    leases = (*stored.leases.values(), *revised.leases.values())
    has_jobs = stored.asks or any(it.use.hold for it in leases) or stored.fenced
    if not (stored.record and has_jobs):
        return Grants()
    return _Pass(stored, revised, words, refused).grants()


class _Pass:
    def __init__(
        self, stored: Snapshot, snapshot: Snapshot, words: Wording, refused: Mapping[str, str]
    ) -> None:
        assert snapshot.record
        self._stored, self._snapshot, self._record = stored, snapshot, snapshot.record
        self._words, self._refused, self._now = words, refused, snapshot.now
        self._leases, fleet = dict(snapshot.leases), self._record.spec.fleet
        self._nodes = nodes_by_pool(node for node in snapshot.nodes if node.fleet == fleet)
        """Only the fleet's own nodes are ever fenced. A pool that is being adopted has none yet."""
        self._changed = {p for p, it in self._leases.items() if it is not stored.leases.get(p)}
        self._recovering = recovery.recovering_until(
            self._leases.values(), self._record.spec.limits, self._now
        )
        self._own = holds.by_holder(self._leases.values())
        self._asks = _in_order_of_arrival(
            list(filter(self._is_answerable, snapshot.asks_by_key.values()))
        )
        self._swapped = {
            pool: why
            for ask in self._asks
            for pool, why in (ask.reply.swapped.items() if ask.reply else ())
            if pool in self._leases
            and (self._leases[pool].set, self._leases[pool].holder, True) == ask.key
        }
        """The pools that their holders lose to a foreign pod, with the reason."""
        self._assignment, self._due = Assignment(), list[float]()
        self._fleet: FleetView | None = None
        self._aside: dict[str, str] = {}
        """By pool, the waiter for whom it is set aside."""

    def grants(self) -> Grants:
        for pool, lease in self._leases.items() if self._asks else ():
            ttl, pods = Ttl.of(self._record.last_spec(lease.set)), self._snapshot.pods_on(pool)
            self._leases[pool] = transitions.observe(lease, pods, self._now, ttl)
        self._regain_expired()
        occupied = list(self._taken_by_foreign_pods())
        if occupied or any(ask.is_open for ask in self._asks):
            allocation = allocate(self._view())
            self._assignment, self._due = allocation.assignment, allocation.deadlines
            self._serve()
        if occupied and not self._recovering:
            self._swap(occupied)
        self._own = holds.by_holder(self._leases.values())
        answers = Answers(
            self._snapshot,
            dict(self._leases),
            self._nodes,
            self._view,
            self._assignment,
            self._words,
            swapped=self._swapped,
            refused=self._refused,
        )
        found = [*filter(None, map(answers.reply, self._asks)), *self._removals()]
        told = {pool: it.ask for it in found if not it.removes for pool in it.pools}
        for pool, ask in told.items():
            self._put(transitions.confirm(self._leases[pool], ask, self._now))
        urgent = [it for it in found if it.pools]
        due, cached = self._fences({pool for it in urgent for pool in it.pools})
        return Grants(
            leases=[self._leases[pool] for pool in sorted(self._changed)],
            fences=due,
            cached_fences={pool: it for pool, it in cached.items() if pool in told},
            replies=[*urgent, *islice((it for it in found if not it.pools), _MOST_ROUTINE_REPLIES)],
            wake_at=min((at for at in self._deadlines() if at and at > self._now), default=None),
        )

    def _is_answerable(self, ask: AskLease) -> bool:
        """Whether the ask is live, and controls every hold in its holder's name."""
        own = self._own.get((ask.set, ask.holder), ()) if ask.waiter else ()
        controls_holds = all(holds.controls(ask, it.use.hold) for it in own if it.use.hold)
        return controls_holds and not (ask.done or ask.is_void) and ask.is_live(self._now)

    def _put(self, lease: PoolLease) -> None:
        self._leases[lease.pool] = lease
        self._changed.add(lease.pool)
        self._fleet = None

    def _view(self) -> FleetView:
        """The fleet as this pass has left it so far."""
        if self._fleet is None:
            asks = (*self._asks, *(it for it in self._snapshot.asks if not it.serial))
            self._fleet = view_of(self._snapshot, self._leases.values(), self._nodes, asks)
        return self._fleet

    def _regain_expired(self) -> None:
        expired = defaultdict(list)
        for lease in self._leases.values():
            if (holder := lease.expired_holder) and lease.is_open and not lease.use.hold:
                expired[lease.set, holder, True].append(lease)
        for ask in (it for it in self._asks if it.key in expired and not it.reply):
            for lease in self._regainable(ask, expired[ask.key]):
                regained = self._leases[lease.pool] = transitions.regain(lease, ask, self._now)
                quotas = Quotas(self._record, list(self._leases.values()))
                if lease.use.pod or quotas.is_within_cap(regained):
                    self._put(regained)
                else:
                    self._leases[lease.pool] = lease

    def _regainable(self, ask: AskLease, expired: Sequence[PoolLease]) -> list[PoolLease]:
        """The expired pools to give back: those with its pods, and empty ones if they suffice."""

        def is_regainable(lease: PoolLease) -> bool:
            pods, former = self._snapshot.pods_on(lease.pool), lease.use.former
            undisturbed = not lease.use.pod or bool(transitions.holders_pods(lease, pods))
            return undisturbed and former is not None and former.owner in (None, ask.owner)

        own = sorted(
            filter(is_regainable, expired), key=lambda it: (not it.use.pod, by_number(it.pool))
        )
        if ask.has is not None:
            return [lease for lease in own if lease.pool in ask.has]
        busy = [lease for lease in own if lease.use.pod]
        empty = [
            lease
            for lease in own
            if lease.is_takeable and lease.facts.zone == own[0].facts.zone
            if is_ready(lease, self._nodes[lease.pool])
        ]
        short = max(0, ask.max - len(busy) - len(self._own.get((ask.set, ask.holder), ())))
        return busy + (empty[:short] if len(empty) >= short else [])

    def _serve(self) -> None:
        """Grant each gang that is ready, and note what is set aside for the others."""
        for ask in (it for it in self._asks if it.waiter and it.is_open):
            outcome = self._assignment.of_job(ask.set, ask.holder)
            if outcome is None or outcome.set != ask.set:  # Its answer moves it there first.
                continue
            short = ask.max - sum(bool(self._leases[it].holder) for it in outcome.ask.held)
            ready = [
                it.name for it in (*outcome.slices, *outcome.extras) if it.ready and not it.occupant
            ]
            if outcome.is_ready and len(ready) >= short and not self._recovering:
                for pool in ready[: max(0, short)]:
                    self._grant(pool, ask)
            elif not (ask.once or self._record.spec.sets[ask.set].job):
                self._aside |= {it.name: ask.holder for it in outcome.slices}

    def _swap(self, occupied: Sequence[tuple[AskLease, PoolLease]]) -> None:
        """Exchange each pool for a free one of its zone and size that no ask needs."""
        taken = {it.name for outcome in self._assignment.outcomes.values() for it in outcome.slices}
        taken |= {*self._assignment.given_up, *self._refused}
        free = defaultdict(list)
        for view in sorted(self._view().pools(), key=lambda it: by_number(it.name)):
            if view.is_available and view.name not in taken:
                free[view.lease.set, view.lease.facts.zone, view.chips].append(view.name)
        for ask, lease in occupied:
            if near := free[lease.set, lease.facts.zone, lease.facts.chips]:
                self._grant(near.pop(0), ask)
                pod = self._snapshot.pods_on(lease.pool)[0].name
                self._swapped[lease.pool] = self._words(reasons.ForeignPod(pod))

    def _grant(self, pool: str, ask: AskLease) -> None:
        taints = self._record.spec.sets[ask.set].job is None
        self._put(transitions.grant(self._leases[pool], ask, self._now, taints=taints))

    def _taken_by_foreign_pods(self) -> Iterator[tuple[AskLease, PoolLease]]:
        """The leased pools that have only foreign pods, and that no pending pod names."""
        snapshot, named = self._snapshot, None
        for lease in (it for it in self._leases.values() if it.holder and it.use.pod):
            pods = [pod for pod in snapshot.pods_on(lease.pool) if pod.finished is None]
            if lease.pool in self._swapped or fences.foreign_pods_on(lease, pods) != pods:
                continue
            if named is None:
                named = {p for it in snapshot.pods if not it.node for p in it.selected(POOL_LABEL)}
            ask = holds.ask_of(snapshot, lease)
            if not (ask and ask.reply and self._is_answerable(ask)) or ask.is_open:
                continue
            if lease.node_pool not in named and ask.set in self._record.spec.sets:
                yield ask, lease

    def _removals(self) -> Iterator[AskUpdate]:
        """Removals of finished and expired asks. After an outage, jobs get time to renew."""
        contact, before = self._snapshot.watched, holds.by_holder(self._stored.leases.values())
        for ask in self._snapshot.asks:
            is_spared = contact.after_outage and self._now < contact.since + ask.duration
            if not ask.done and (ask.is_live(self._now) or is_spared):
                continue
            if not (ask.waiter and self._own.get((ask.set, ask.holder))):
                ended = before.get((ask.set, ask.holder), ()) if ask.waiter else ()
                yield AskUpdate(ask, [lease.pool for lease in ended], removes=True)

    def _fences(self, entering: set[str]) -> tuple[Fences, Fences]:
        """The nodes that need a patch, and those that have their fence already."""
        due, cached = {}, {}
        snapshot, record = self._snapshot, self._record
        for pool, lease in self._leases.items():
            has_user = lease.holder or lease.use.pod or pool in self._aside
            if not (has_user or pool in snapshot.fenced):
                continue
            if lease.is_unreadable or record.abandons(lease.set):
                continue  # The round that abandons it lifts its fence.
            fence = fences.wanted(lease, snapshot.pods_on(pool), self._aside.get(pool))
            # In a recovery, the swap of each node proves that it has no newer fence.
            swaps_all = self._recovering and pool in entering
            stale, up = list[Node](), list[Node]()
            for node in self._nodes[pool]:
                (up if fences.is_up(node, fence) and not swaps_all else stale).append(node)
            if stale:
                due[pool] = stale, fence
            if up:
                cached[pool] = up, fence
        return due, cached

    def _deadlines(self) -> Iterator[float | None]:
        yield self._recovering
        yield from self._due
        yield from (backoff.retry_at for backoff in self._snapshot.notes.failures)
        for lease in self._leases.values():
            if hold := lease.use.hold:
                yield hold.reprieve
                if hold.inherited or not holds.ask_of(self._snapshot, lease):
                    yield hold.renewed + hold.duration
        for ask in self._snapshot.asks:
            # A renewal wakes nobody, so an ask that is overdue is looked at again soon.
            yield ask.expires if ask.expires > self._now else self._now + _RECHECK
        for name in {ask.set for ask in self._asks} & self._record.spec.sets.keys():
            yield self._record.spec.sets[name].scaling.next_change(self._now)


def _in_order_of_arrival(asks: Sequence[AskLease]) -> list[AskLease]:
    """The asks, with new ones moved to the back, since jobs' clocks differ by up to a second."""
    known = [ask for ask in asks if ask.answer]
    last = max((ask.since for ask in known), default=0.0)
    new = (ask for ask in asks if not ask.answer)
    for ask in sorted(new, key=lambda it: int(it.origin.version) if it.origin else 0):
        last = max(last + TICK, ask.since)
        known.append(replace(ask, since=round(last, 6)))
    return known
