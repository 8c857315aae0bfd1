"""The second half of a grant pass: who gets which pools, their fences, and each ask's answer.

A pool enters an answer only after a swap of its Lease in the same pass, and once it is fenced.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

from tpu_pools.granting import answers
from tpu_pools.granting.view import view_of
from tpu_pools.granting.waiting import Waiting
from tpu_pools.leasing import fences, holds, recovery, transitions
from tpu_pools.leasing.transitions import Ttl
from tpu_pools.model import reasons
from tpu_pools.model.asks import Assignment, Outcome
from tpu_pools.model.quotas import Quotas
from tpu_pools.model.reasons import Reason, Wording
from tpu_pools.model.snapshot import Node, Snapshot, is_ready, nodes_by_pool
from tpu_pools.model.stored.answer import Answer, Loss, Told, Way
from tpu_pools.model.stored.base import TICK
from tpu_pools.model.stored.hold import Hold
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.request import SliceRequest
from tpu_pools.model.views import DeclaredSet, FleetView
from tpu_pools.planner.allocate import allocate
from tpu_pools.planner.bounds import limits_on
from tpu_pools.spec.names import POOL_LABEL, by_number

_RECHECK = 2.0
_MOST_COURTESIES = 64
"""Writes that give nobody a pool. A crowd's first answers must not hold up the next grant."""


@dataclass(frozen=True, slots=True)
class Reply:
    """A write of an ask, once the writes of these pools have succeeded."""

    ask: SliceRequest
    pools: Sequence[str] = ()
    removes: bool = False


@dataclass(frozen=True, kw_only=True)
class Grants:
    """A pass's writes, in their order."""

    leases: Sequence[PoolLease] = ()
    fences: Mapping[str, tuple[Sequence[Node], Hold | None]] = field(default_factory=dict)
    replies: Sequence[Reply] = ()
    wake_at: float | None = None
    """When the passing of time alone could next call for a pass."""

    @property
    def has_work(self) -> bool:
        return bool(self.leases or self.fences or self.replies)


def grants(
    stored: Snapshot, revised: Snapshot, words: Wording, refused: Mapping[str, str] = {}
) -> Grants:
    """`revised` lacks the holds that have ended. `refused` has the pools that took no fence."""
    leases = (*stored.leases.values(), *revised.leases.values())
    has_jobs = stored.requests or any(it.use.hold for it in leases) or stored.fenced
    return (
        _Pass(stored, revised, words, refused).grants() if stored.record and has_jobs else Grants()
    )


class _Pass:
    def __init__(
        self, stored: Snapshot, snapshot: Snapshot, words: Wording, refused: Mapping[str, str]
    ) -> None:
        assert snapshot.record
        self._stored, self._snapshot, self._record = stored, snapshot, snapshot.record
        self._words, self._refused, self._now = words, refused, snapshot.now
        self._leases, fleet = dict(snapshot.leases), self._record.spec.fleet
        self._nodes = nodes_by_pool(node for node in snapshot.nodes if node.fleet == fleet)
        """A pool that is being adopted has none yet, and no other's node is ever fenced."""
        self._changed = {p for p, it in self._leases.items() if it is not stored.leases.get(p)}
        self._recovering = recovery.recovering_until(
            self._leases.values(), self._record.spec.limits, self._now
        )
        self._own = holds.by_holder(self._leases.values())
        self._asks = _in_order_of_arrival(list(filter(self._is_heard, snapshot.asks.values())))
        self._swapped = {
            pool: why
            for ask in self._asks
            for pool, why in (ask.reply.swapped.items() if ask.reply else ())
            if pool in self._leases
            and (self._leases[pool].set, self._leases[pool].holder, True) == ask.key
        }
        """The pools that their holders lose to a stranger's pod, with the reason."""
        self._assignment, self._due = Assignment(), list[float]()
        self._aside: dict[str, str] = {}
        """By pool, the waiter for whom it is set aside."""

    def grants(self) -> Grants:
        for pool, lease in self._leases.items() if self._asks else ():
            ttl, pods = Ttl.of(self._record.last_spec(lease.set)), self._snapshot.pods_on(pool)
            self._leases[pool] = transitions.observe(lease, pods, self._now, ttl)
        self._give_back_to_the_expired()
        spoilt = list(self._spoilt())
        if spoilt or any(ask.is_open for ask in self._asks):
            allocation = allocate(self._view())
            self._assignment, self._due = allocation.assignment, allocation.deadlines
            self._serve()
        if spoilt and not self._recovering:
            self._swap(spoilt)
        self._own = holds.by_holder(self._leases.values())
        replies = map(self._reply, self._asks)
        found = [*filter(None, replies), *self._removals()]
        urgent = [it for it in found if it.pools]
        return Grants(
            leases=[self._leases[pool] for pool in sorted(self._changed)],
            fences=dict(self._fences({pool for it in urgent for pool in it.pools})),
            replies=[*urgent, *islice((it for it in found if not it.pools), _MOST_COURTESIES)],
            wake_at=min((at for at in self._deadlines() if at and at > self._now), default=None),
        )

    def _is_heard(self, ask: SliceRequest) -> bool:
        """One that has expired, or has no say over the holds in its name, gets no answer."""
        own = self._own.get((ask.set, ask.holder), ()) if ask.waiter else ()
        has_a_say = all(holds.speaks_for(ask, it.use.hold) for it in own if it.use.hold)
        return has_a_say and not (ask.done or ask.is_void) and ask.is_live(self._now)

    def _put(self, lease: PoolLease) -> None:
        self._leases[lease.pool] = lease
        self._changed.add(lease.pool)

    def _view(self) -> FleetView:
        inherited = (it for it in self._snapshot.requests if not it.serial)
        asks = (*self._asks, *inherited)
        return view_of(self._snapshot, self._leases.values(), self._nodes, asks)

    @cached_property
    def _waiting(self) -> Waiting:
        """Of the fleet as this pass's grants leave it."""
        fleet = self._view()

        def obstacles(each: DeclaredSet) -> list[Reason]:
            noted = map(reasons.noted, fleet.notes.obstacles.get(each.name, ()))
            outcomes = self._assignment.outcomes.values()
            is_short = any(it.demand and it.ask.set == each.name for it in outcomes)
            return [*filter(None, noted), *(limits_on(fleet, each) if is_short else ())]

        return Waiting(fleet, self._assignment, obstacles)

    def _give_back_to_the_expired(self) -> None:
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

    def _regainable(self, ask: SliceRequest, expired: Sequence[PoolLease]) -> list[PoolLease]:
        """A restarted job gets those that have its pods, and empty ones if they make it whole."""

        def is_its(lease: PoolLease) -> bool:
            pods, former = self._snapshot.pods_on(lease.pool), lease.use.former
            undisturbed = not lease.use.pod or bool(transitions.holders_pods(lease, pods))
            return undisturbed and former is not None and former.owner in (None, ask.owner)

        own = sorted(filter(is_its, expired), key=lambda it: (not it.use.pod, by_number(it.pool)))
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
            if (outcome := self._assignment.of_job(ask.set, ask.holder)) is None:
                continue
            short = ask.max - sum(bool(self._leases[it].holder) for it in outcome.ask.held)
            ready = [
                it.name for it in (*outcome.slices, *outcome.extras) if it.ready and not it.tenant
            ]
            if outcome.is_ready and len(ready) >= short and not self._recovering:
                for pool in ready[: max(0, short)]:
                    self._grant(pool, ask)
            elif not (ask.once or self._record.spec.sets[ask.set].job):
                self._aside |= {it.name: ask.holder for it in outcome.slices}

    def _swap(self, spoilt: Sequence[tuple[SliceRequest, PoolLease]]) -> None:
        """Each spoilt pool, for one that no ask needs."""
        taken = {it.name for each in self._assignment.outcomes.values() for it in each.slices}
        taken |= {*self._assignment.given_up, *self._refused}
        free = defaultdict(list)
        for view in sorted(self._view().pools(), key=lambda it: by_number(it.name)):
            if view.is_on_offer and view.name not in taken:
                free[view.lease.set, view.lease.facts.zone].append(view.name)
        for ask, lease in spoilt:
            if near := free[lease.set, lease.facts.zone]:
                self._grant(near.pop(0), ask)
                stranger = self._snapshot.pods_on(lease.pool)[0].name
                self._swapped[lease.pool] = self._words(reasons.Stranger(stranger))

    def _grant(self, pool: str, ask: SliceRequest) -> None:
        taints = self._record.spec.sets[ask.set].job is None
        self._put(transitions.grant(self._leases[pool], ask, self._now, taints=taints))

    def _spoilt(self) -> Iterator[tuple[SliceRequest, PoolLease]]:
        """The pools that have only strangers' pods, and that no pending pod names."""
        snapshot, named = self._snapshot, None
        for lease in (it for it in self._leases.values() if it.holder and it.use.pod):
            pods = [pod for pod in snapshot.pods_on(lease.pool) if pod.finished is None]
            if lease.pool in self._swapped or fences.trespassers(lease, pods) != pods:
                continue
            if named is None:
                named = {p for it in snapshot.pods if not it.node for p in it.selected(POOL_LABEL)}
            ask = holds.ask_of(snapshot, lease)
            is_served = ask and ask.reply and self._is_heard(ask) and not ask.is_open
            if ask and is_served and lease.pool not in named and ask.set in self._record.spec.sets:
                yield ask, lease

    def _reply(self, ask: SliceRequest) -> Reply | None:
        own = self._own.get((ask.set, ask.holder), [])
        outcome = self._assignment.of_job(ask.set, ask.holder)
        if ask.waiter and self._is_in_doubt(ask, own):
            return None
        if ask.waiter:
            answer, entering = self._to_holder(ask, own, outcome)
        else:
            spared = sum(not lease.phase.notice for lease in own)
            granted = answers.granted(outcome, self._leases, self._nodes) if outcome else 0
            answer, entering = Answer(serial=ask.serial, granted=granted), []
            answer = replace(answer, spared=spared if spared < len(own) else None)
        if ask.is_open and not answer.served and self._is_removed(ask.set):
            ask = replace(ask, cancelled=self._words(reasons.SetGone(ask.set)))
        elif not entering and ask.answer and ask.answer.is_like(answer):
            return None
        return Reply(ask.answered(answer, self._now), entering)

    def _is_in_doubt(self, ask: SliceRequest, own: Sequence[PoolLease]) -> bool:
        """Whether a pool's Lease and its nodes disagree, so that a round has to look first.

        If only the Lease has gone, the fence brings the hold back. If the nodes have, so may the
        pool, and a job that re-attaches must not be handed it.
        """
        if ask.kept is not None:
            return any(self._nodes.get(pool) for pool in ask.kept if pool not in self._leases)
        bare = (lease.facts for lease in own if not self._nodes.get(lease.pool))
        return any(it.ready_at and not it.dormant and it.unready_since is None for it in bare)

    def _to_holder(
        self, ask: SliceRequest, own: Sequence[PoolLease], outcome: Outcome | None
    ) -> tuple[Answer, list[str]]:
        told = ask.reply.slices if ask.reply else {}
        own = [lease for lease in own if lease.pool not in self._swapped]
        served = len(own) >= ask.max or bool(ask.reply and ask.reply.served)
        untold = [lease for lease in own if lease.pool not in told]
        new = [lease.pool for lease in untold if holds.is_grant_to(ask, lease)]
        refused = next((pool for pool in new if pool in self._refused), None)
        why: list[Reason] = (
            [reasons.FenceRefused(refused, self._refused[refused])] if refused else []
        )
        if why or not served:
            own, served = [it for it in own if it.pool not in new], served and not ask.is_open
        entering = [lease.pool for lease in own if lease.pool not in told]
        for pool in entering:
            self._put(transitions.confirm(self._leases[pool], ask, self._now))
        if not (served or why) and outcome and ask.is_open:
            why += self._waiting.why(outcome, briefly=True)
        lost = (
            answers.losses(ask, own, self._leases, self._words)
            if own or ask.kept or ask.reply
            else {}
        )
        lost |= {
            pool: Loss(Way.SWAPPED, self._swapped[pool]) for pool in lost.keys() & self._swapped
        }
        answer = Answer(
            serial=ask.serial,
            served=served,
            groups=answers.groups(
                self._snapshot, (self._leases[it.pool] for it in own), self._words
            ),
            losses=lost,
            waiting=self._told(ask, why),
        )
        return answer, entering

    def _told(self, ask: SliceRequest, why: Sequence[Reason]) -> tuple[Told, ...]:
        if ask.reply and [it.kind for it in ask.reply.waiting] == [it.kind for it in why]:
            return ask.reply.waiting
        return tuple(Told(it.kind, self._words(it), it.details) for it in why)

    def _is_removed(self, set_name: str) -> bool:
        """A record that is damaged, or from a backup, may only have lost the set."""
        record = self._record
        if set_name in record.spec.sets or record.damage:
            return False
        return record.knows(set_name) or all(it.set != set_name for it in self._leases.values())

    def _removals(self) -> Iterator[Reply]:
        """Asks that are done with. After an outage, their jobs get time to renew them."""
        contact, before = self._snapshot.contact, holds.by_holder(self._stored.leases.values())
        for ask in self._snapshot.requests:
            is_spared = contact.after_outage and self._now < contact.since + ask.duration
            if not ask.done and (ask.is_live(self._now) or is_spared):
                continue
            if not (ask.waiter and self._own.get((ask.set, ask.holder))):
                ended = before.get((ask.set, ask.holder), ()) if ask.waiter else ()
                yield Reply(ask, [lease.pool for lease in ended], removes=True)

    def _fences(self, entering: set[str]) -> Iterator[tuple[str, tuple[list[Node], Hold | None]]]:
        snapshot, record = self._snapshot, self._record
        for pool, lease in self._leases.items():
            if not (
                lease.holder or lease.use.pod or pool in snapshot.fenced or pool in self._aside
            ):
                continue
            last = record.removed.get(lease.set)
            if lease.is_unreadable or (last and last.deletion_policy == "abandon"):
                continue  # The round that abandons it lifts its fence.
            nodes = self._nodes[pool]
            fence = fences.wanted(lease, snapshot.pods_on(pool), self._aside.get(pool))
            # In a recovery, the swap of each node proves that it has no newer fence.
            if not (self._recovering and pool in entering):
                nodes = [node for node in nodes if not fences.is_up(node, fence)]
            if nodes:
                yield pool, (nodes, fence)

    def _deadlines(self) -> Iterator[float | None]:
        yield self._recovering
        yield from self._due
        yield from (backoff.retry_at for backoff in self._snapshot.notes.failures)
        for lease in self._leases.values():
            if hold := lease.use.hold:
                yield from (hold.reprieve, hold.renewed + hold.duration if hold.inherited else None)
                yield (
                    hold.renewed + hold.duration
                    if not holds.ask_of(self._snapshot, lease)
                    else None
                )
        for ask in self._snapshot.requests:
            # A renewal wakes nobody, so an ask that is overdue is looked at again soon.
            yield ask.expires if ask.expires > self._now else self._now + _RECHECK
        for name in {ask.set for ask in self._asks} & self._record.spec.sets.keys():
            yield self._record.spec.sets[name].scaling.next_change(self._now)


def _in_order_of_arrival(asks: Sequence[SliceRequest]) -> list[SliceRequest]:
    """Jobs' readings of the clock differ by up to a second, so a newcomer goes to the back."""
    known = [ask for ask in asks if ask.answer]
    last = max((ask.since for ask in known), default=0.0)
    new = (ask for ask in asks if not ask.answer)
    for ask in sorted(new, key=lambda it: int(it.origin.version) if it.origin else 0):
        last = max(last + TICK, ask.since)
        known.append(replace(ask, since=round(last, 6)))
    return known
