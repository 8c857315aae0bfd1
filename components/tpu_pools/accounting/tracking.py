"""One pool's events and use since the ledger was last written."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tpu_pools.accounting.observation import Observation, capacity_of
from tpu_pools.leasing.holds import expires
from tpu_pools.model.pods import Pod
from tpu_pools.model.stored import journal as kinds
from tpu_pools.model.stored.journal import JournalEntry
from tpu_pools.model.stored.ledger import UNKNOWN, HistoryEvent, PodJob, Rate, Tracked
from tpu_pools.model.stored.pool_lease import PoolLease, State
from tpu_pools.model.views import PoolView
from tpu_pools.spec.prices import chip_price

_LONGEST_LAG, _CLOCK_ERROR = 60.0, 1.0
_BY_HAND = "it was deleted outside tpu-pools"


class PoolUsage(NamedTuple):
    """A span in which a team used a slice."""

    start: float
    end: float
    team: str
    is_proven: bool = True
    """False if the end is a guess, which counts only while an autoscaler was watching."""
    chips: int | None = None
    """The chips that pods ask for. None for a lease, which has the whole slice."""


class Bill(NamedTuple):
    start: float
    end: float
    rate: Rate
    is_proven: bool


@dataclass
class PoolTracker:
    """Collects one pool's events, uses and bills, from `start` to the time of `seen`."""

    name: str
    state: Tracked
    start: float
    seen: Observation
    events: list[HistoryEvent] = field(default_factory=list)
    uses: list[PoolUsage] = field(default_factory=list)
    bills: list[Bill] = field(default_factory=list)
    job_ends: dict[str, float] = field(default_factory=dict)
    """When each job whose pods have been deleted ended."""

    def advance(self) -> "PoolTracker":
        seen, lease = self.seen, self.seen.cluster.leases.get(self.name)
        self._held_since, self._lease = self.start, lease
        for entry in lease.entries if lease else ():
            if entry.stamp > self.state.cursor:
                self._apply_entry(entry)
        if lease and not (lease.is_unreadable or lease.has_unknown_holder):
            self._reconcile_holder(lease)
        if self.state.holder:
            end = expires(seen.cluster, lease) if lease and lease.holder else seen.now
            self._add_hold(min(end, seen.now))
        self._track_pods()
        self._track_pool(lease, seen.views.get(self.name) if seen.views is not None else None)
        return self

    def _apply_entry(self, entry: JournalEntry) -> None:
        self._set(cursor=entry.stamp)
        holder, intent = self.state.holder, self.state.intent
        if entry.kind in kinds.INTENTS:
            # Whoever sends a delete again, or finishes one, is not the one who ordered it.
            again = intent and intent.kind == entry.kind == kinds.DELETING
            self._set(intent=intent._replace(time=entry.time) if intent and again else entry)
        elif entry.kind == kinds.DROPPED:
            self.uses.append(PoolUsage(self.start, entry.time, UNKNOWN))
            self._set(holder=None, team=None)
        elif entry.kind == kinds.LEASED:
            if entry.holder != holder:
                self._hand_over(entry)
        elif entry.kind not in kinds.ENDS:
            self._emit(entry)
        elif entry.holder == holder:
            self._hand_over(entry)

    def _reconcile_holder(self, lease: PoolLease) -> None:
        """Make up for entries lost with a Lease. A view that may only be stale is waited out."""
        state, now, hold = self.state, self.seen.now, lease.use.hold
        if lease.last_stamp < state.cursor and now < state.cursor + _LONGEST_LAG and lease.entries:
            return
        if state.holder and state.holder != lease.holder:
            ended = lease.use.ended if lease.use.ended > self._held_since else now
            self._hand_over(JournalEntry(0, ended, kinds.RELEASED, None, state.holder, state.team))
        if hold and self.state.holder is None:
            self._hand_over(JournalEntry(0, now, kinds.LEASED, None, hold.holder, hold.team))

    def _hand_over(self, entry: JournalEntry) -> None:
        """Apply the start or the end of a hold."""
        holder = entry.holder if entry.kind == kinds.LEASED else None
        if self.state.holder:
            self._add_hold(entry.time)
        self._held_since = entry.time
        self._set(holder=holder, team=entry.team if holder else None)
        holds = (self._lease.use.hold, self._lease.use.former) if self._lease and holder else ()
        waited = next((it.waited for it in holds if it and it.granted == entry.stamp), None)
        self._emit(entry, waited)

    def _add_hold(self, end: float) -> None:
        self.uses.append(PoolUsage(self._held_since, end, self.state.team or UNKNOWN))

    def _track_pods(self) -> None:
        """Record pods' use of the slice. Pods that take no host use no chips, and do not count."""
        seen, jobs = self.seen, defaultdict[str, list[Pod]](list)
        for pod in seen.cluster.pods_on(self.name):
            if pod.takes_a_host and self._end_of(pod) >= self.start:
                jobs[pod.job].append(pod)
                team, chips = seen.fleet.team_of(pod.namespace), self._chips_of(pod)
                self.uses.append(PoolUsage(pod.started, self._end_of(pod), team, chips=chips))
        known = {job.name: job for job in self.state.jobs}
        next_use = min((use.start for use in self.uses if use.start > self.start), default=math.inf)
        for name, job in known.items():
            early = (it for it in jobs.get(name, ()) if it.started <= self.start + _CLOCK_ERROR)
            left = sum(map(self._chips_of, early))
            if left < job.chips:  # The other pods have been deleted.
                end = min(seen.emptied.get((self.name, name), seen.now), next_use)
                self.uses.append(PoolUsage(self.start, end, job.team, False, job.chips - left))
                self.job_ends[name] = end
        if seen.cluster.sees_pods and (known or jobs):
            names = sorted(known.keys() | jobs.keys())
            running = (self._track_job(it, known.get(it), jobs.get(it, [])) for it in names)
            self._set(jobs=tuple(filter(None, running)))

    def _track_job(self, name: str, job: PodJob | None, pods: Sequence[Pod]) -> PodJob | None:
        """Emit a job's start and end, unless a lease covers it. Returns the job while it runs."""
        end = max(map(self._end_of, pods), default=self.job_ends.get(name, self.start))
        running = [it for it in pods if it.finished is None or it.finished > self.seen.now]
        if job is None:
            if self.state.holder or not (running or end > self._held_since):
                return None
            last = max(pods, key=lambda pod: pod.started)
            began = min(max(min(pod.started for pod in pods), self._held_since), end)
            job = PodJob(name, self.seen.fleet.team_of(last.namespace), 0)
            waited = last.waited if began - last.started < _LONGEST_LAG else None
            self._emit(JournalEntry(0, began, kinds.STARTED, None, name, job.team), waited)
        if running:
            return job._replace(chips=sum(map(self._chips_of, running)))
        if name:  # A ledger of format 1 does not name its jobs.
            self._emit(JournalEntry(0, end, kinds.FINISHED, None, name, job.team))
        return None

    def _end_of(self, pod: Pod) -> float:
        return min(pod.finished or math.inf, self.seen.now)

    def _chips_of(self, pod: Pod) -> int:
        """The chips that the pod asks for. A ResourceClaim counts as a whole host."""
        facts = self._lease.facts if self._lease else None
        return pod.chips or (facts and facts.hosts and facts.chips // facts.hosts) or 1

    def _track_pool(self, lease: PoolLease | None, view: PoolView | None) -> None:
        seen, state = self.seen, self.state
        if seen.pools is None:
            return self._bill_running(lease, None)
        found = seen.pools.get(self.name)
        pool = found if found and found.set_in(seen.fleet.fleet) else None
        replaced = pool and state.incarnation and pool.incarnation not in ("", state.incarnation)
        if state.incarnation is not None and (pool is None or replaced):
            parent = seen.pools.get(lease.node_pool) if lease else None
            has_left = found or (parent and not parent.set_in(seen.fleet.fleet))
            self._end(abandoned=bool(has_left) and pool is None)
        if pool is None:
            return None
        if self.state.incarnation is None:
            self._begin()
        self._set(incarnation=pool.incarnation or self.state.incarnation or "")
        if pool.status == "STOPPING":
            return self._stop_billing()
        if view is None:
            return self._bill_running(lease, None)
        if view.lease.facts.preempted:
            self._set(was_ready=False)
        elif view.lease.facts.dormant and self.state.was_ready and not view.nodes:
            self._emit(JournalEntry(0, seen.now, kinds.SCALED_DOWN))
            self._set(was_ready=False)
        elif view.ready and view.nodes and not self.state.was_ready:
            ready_at = min(max(node.since for node in view.nodes), seen.now)
            self._emit(JournalEntry(0, ready_at, "ready"))
            self._set(was_ready=True)
        return self._bill_running(view.lease, view) if view.running else self._stop_billing()

    def _begin(self) -> None:
        if (intent := self.state.intent) and intent.kind != kinds.DELETING:
            kind = "created" if intent.kind == kinds.CREATING else "adopted"
            self._emit(intent._replace(kind=kind))
            self.start = max(self.start, min(intent.time, self.seen.now))
        else:  # It was there before the ledger was.
            self._set(was_ready=True)
            self.start = self.start if self.state.rate else self.seen.now

    def _end(self, *, abandoned: bool) -> None:
        intent = self.state.intent
        if intent and intent.kind == (kinds.UPDATING if abandoned else kinds.DELETING):
            self._emit(intent._replace(kind="abandoned" if abandoned else "deleted"))
        elif self.seen.views is not None:  # A reader's list of pools may be short.
            reason = None if abandoned else _BY_HAND
            self._emit(JournalEntry(0, self.seen.now, "vanished", reason=reason))
        self._stop_billing()
        again = intent if intent and intent.kind == kinds.CREATING else None
        self.state = Tracked(self.state.set, self.state.cursor, jobs=self.state.jobs, intent=again)

    def _bill_running(self, lease: PoolLease | None, view: PoolView | None) -> None:
        """Bill the pool from when it had nodes, whether or not a round saw them arrive."""
        now, nodes = self.seen.now, self.seen.cluster.nodes_of.get(self.name, ())
        is_deleting = view is None and lease is not None and lease.phase.state == State.DELETING
        if not nodes or is_deleting:
            return self._stop_billing()
        rate = self._rate(lease, view) if lease and (view or not self.state.rate) else None
        if self.state.rate:
            self._bill(now)
        elif rate:
            began = min(max(min(node.since for node in nodes), self.start), now)
            self.bills.append(Bill(began, now, rate, is_proven=True))
        return self._set(rate=rate or self.state.rate)

    def _rate(self, lease: PoolLease, view: PoolView | None) -> Rate | None:
        """The pool's rate, by what GKE shows, or else by what was asked for."""
        fleet = self.seen.fleet
        if view and view.pool:
            shape, kind, budget = view.pool.live.shape, view.pool.live.capacity, view.budget
        else:
            offers = fleet.offers(lease.set) if lease.set in fleet.sets else ()
            if (offer := next((it for it in offers if it.key == lease.facts.entry), None)) is None:
                return None
            shape, kind, budget = fleet.sets[lease.set].shape, offer.type, offer.budget
        if shape is None:
            return None
        price = chip_price(shape, kind, lease.facts.zone, fleet.prices)
        capacity = capacity_of(budget, kind)
        return Rate(capacity, lease.facts.chips, price, budget, shape.generation)

    def _stop_billing(self) -> None:
        intent = self.state.intent
        if intent and intent.kind == kinds.DELETING:
            self._bill(intent.time)
        else:
            self._bill(self.seen.now, is_proven=False)
        self._set(rate=None)

    def _bill(self, end: float, *, is_proven: bool = True) -> None:
        if self.state.rate:
            self.bills.append(Bill(self.start, end, self.state.rate, is_proven))

    def _emit(self, entry: JournalEntry, waited: float | None = None) -> None:
        about = self.state.set, self.name, entry.holder, entry.team, entry.actor, entry.reason
        rate = self.state.rate or (self._lease and self._rate(self._lease, None))
        capacity, chips = (rate.capacity, rate.chips) if rate else (None, None)
        self.events.append(HistoryEvent(entry.time, entry.kind, *about, capacity, chips, waited))

    def _set(self, **fields: object) -> None:
        self.state = self.state._replace(**fields)  # type: ignore[arg-type]
