"""From a snapshot to a plan.

1. Join pools, leases, nodes and pods (`members`), and note new failures (`noticing`).
2. Ask each set's policy for a target (`targets`).
3. Spread the targets over capacity entries and reservations (`placement`).
4. Judge each pool (`selection`), name the new ones (`growth`) and roll outdated ones (`rolling`).
5. Turn that into writes (`steps`).
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from tpu_pools.leasing.transitions import annotated_ttl
from tpu_pools.model.pods import Pending, pending_by_set
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.model.stored.backoff import against_update
from tpu_pools.model.stored.record import Record
from tpu_pools.model.stored.request import Request
from tpu_pools.planner.budgets import budgets
from tpu_pools.planner.growth import Growth, Room
from tpu_pools.planner.members import Member, members_by_set
from tpu_pools.planner.noticing import in_the_way, with_failed_calls, with_failures, with_others_use
from tpu_pools.planner.placement import Claim, Placement, place
from tpu_pools.planner.plan import Fate, Options, Plan, SetPlan, Verdict
from tpu_pools.planner.rolling import roll, rolling_from
from tpu_pools.planner.selection import Judge, LiveSet, Selection, removed_verdicts
from tpu_pools.planner.steps import Steps
from tpu_pools.planner.targets import PolicyFailure, Target, target
from tpu_pools.planner.updates import abandoning_changes, needed_changes, would_evict
from tpu_pools.planner.waiting import promises
from tpu_pools.spec.capacity import Offer


def plan(snapshot: Snapshot, options: Options | None = None) -> Plan:
    if snapshot.record is None:
        return Plan(now=snapshot.now)
    return _Planner(snapshot, snapshot.record, options or Options()).plan()


class _Planner:
    def __init__(self, snapshot: Snapshot, record: Record, options: Options) -> None:
        self.snapshot, self.record, self.options = snapshot, record, options
        self.fleet, self.now = record.spec, snapshot.now
        self.steps = Steps(self.fleet, snapshot, options)
        self.by_set = members_by_set(snapshot, record)
        self.members = {member.name: member for group in self.by_set.values() for member in group}
        self.orphans = [
            lease for name, lease in snapshot.leases.items() if name not in self.members
        ]
        self.budgets = budgets(self.fleet, snapshot, self.members.values())
        tended = (m for m in self.members.values() if options.adopt or not m.adopting)
        notes = with_failed_calls(snapshot.notes, self.fleet, tended, self.now)
        self.notes = with_failures(notes, self.fleet, self.members.values(), self.orphans, self.now)
        as_of = options.notes_as_of or self.now
        self.in_force = {
            name: in_the_way(self.notes, self.fleet, name, self.by_set.get(name, ()), as_of)
            for name in (*self.fleet.sets, *self.by_set)
        }
        self.judge = Judge(record.closing, options.force, self.in_force)
        self.rolling: dict[str, int] = {}
        self.warnings = list(_bad_annotations(self.members.values()))
        self.requests: dict[str, list[Request]] = defaultdict(list)
        for request in snapshot.requests:
            if request.is_live(self.now):
                self.requests[request.set].append(request)

    def plan(self) -> Plan:
        snapshot = self.snapshot
        sets = self._sets()
        steps = self.steps.all(sets.values(), self.orphans)
        notes = replace(with_others_use(self.notes, self.budgets, steps), rolling=self.rolling)
        pins = {name: pin for name, pin in snapshot.pins.sets.items() if name in self.fleet.sets}
        remaining = {*self.by_set, *(lease.set for lease in self.orphans)}
        removed = {name: spec for name, spec in self.record.removed.items() if name in remaining}
        return Plan(
            now=self.now,
            sets=sets,
            budgets=self.budgets,
            warnings=self.warnings,
            wake_at=min((at for at in self._deadlines() if at and at > self.now), default=None),
            settling=any(step.seal for step in steps) or any(map(self._settling, sets.values())),
            record=replace(self.record, removed=removed)
            if removed != self.record.removed
            else None,
            notes=notes if notes != snapshot.notes else None,
            pins=replace(snapshot.pins, sets=pins) if pins != snapshot.pins.sets else None,
            cancelled=[
                replace(request, cancelled=f"set {name} was removed from the fleet")
                for name, requests in self.requests.items()
                for request in requests
                if name not in self.fleet.sets
            ],
            expired=[request for request in snapshot.requests if self.now >= request.expires],
            steps=steps,
        )

    def _sets(self) -> dict[str, SetPlan]:
        fleet = self.fleet
        order = sorted(fleet.sets, key=lambda name: (-fleet.sets[name].priority, name))
        pending = pending_by_set(fleet, self.snapshot.pods, {n: self._next_offer(n) for n in order})
        selections: dict[str, Selection] = {}
        plans: dict[str, SetPlan] = {}
        for name in order:
            try:
                live = self._live_set(name, pending.get(name) or Pending())
            except PolicyFailure as failure:
                plans[name] = self._frozen(name, str(failure))
            else:
                selections[name] = Selection(live, self.judge)

        claims = [selection.claim() for selection in selections.values()]
        placements = place(claims, self._chips_to_share(claims, frozen=plans.keys()))
        crowded = self._crowded(claims, placements)
        plans |= {n: self._removed(n, crowded) for n in self.by_set if n not in fleet.sets}
        verdicts = {name: each.verdicts(placements[name]) for name, each in selections.items()}
        everyone = chain(*verdicts.values(), *(each.pools for each in plans.values()))
        room = Room(fleet.fleet, self.snapshot, self.budgets, list(everyone))
        for name, selection in selections.items():
            pools = room.without_stale_repeats(selection.live, verdicts[name])
            growth = room.grow(selection.live, placements[name], pools)
            plans[name] = self._declared(selection.live, pools, growth)
        return plans

    def _next_offer(self, name: str) -> Offer:
        offers = self.fleet.offers(name)
        return next((offer for offer in offers if offer.key not in self.in_force[name]), offers[0])

    def _live_set(self, name: str, pending: Pending) -> LiveSet:
        spec, offers = self.fleet.sets[name], self.fleet.offers(name)
        members, requests = self.by_set.get(name, []), self.requests.get(name, [])
        pin = self.snapshot.pins.of(name, self.now)
        promised = promises(members, requests, spec.scaling.bounds[1])
        problems = {o.key: self.budgets[o.budget].problem for o in offers if o.budget}
        return LiveSet(
            name=name,
            spec=spec,
            offers=offers,
            members=members,
            requests=requests,
            target=target(spec, pin, members, requests, pending, promised.stranded),
            notes=self.in_force[name],
            unusable={key: problem for key, problem in problems.items() if problem},
            promises=promised,
            rolling_from=self.notes.rolling.get(name, 0),
        )

    def _declared(self, live: LiveSet, verdicts: list[Verdict], growth: Growth) -> SetPlan:
        pools = roll(live, verdicts, growth, self.judge)
        if size := rolling_from(live, pools):
            self.rolling[live.name] = size
        return SetPlan(
            name=live.name,
            spec=live.spec,
            target=live.target,
            pools=[self._with_update(verdict) for verdict in pools],
            requests=live.requests,
            creates=growth.creates,
            deferred=growth.deferred,
            notes=list(live.notes.values()),
            obstacles=growth.obstacles,
        )

    def _removed(self, name: str, crowded: set[str]) -> SetPlan:
        notes, last = list(self.in_force[name].values()), self.record.removed.get(name)
        pools = [
            self._changing(verdict, abandoning_changes(verdict.member.pool))
            if verdict.fate is Fate.ABANDON and verdict.member.pool
            else verdict
            for verdict in removed_verdicts(self.by_set[name], last, self.judge, crowded)
        ]
        return SetPlan(name=name, pools=pools, notes=notes)

    def _frozen(self, name: str, why: str) -> SetPlan:
        pools = [Verdict(member) for member in self.by_set.get(name, ())]
        spec = self.fleet.sets[name]
        self.warnings.append(f"set {name} is left alone: {why}")
        unknown = Target(len(pools), spec.scaling.bounds[0], len(pools), why)
        return SetPlan(name=name, spec=spec, target=unknown, pools=pools, frozen=why)

    def _chips_to_share(self, claims: Iterable[Claim], frozen: Collection[str]) -> dict[str, int]:
        """Each budget, less the pools that make no claim on it and yet cannot be deleted."""
        claiming = {member.name for claim in claims for member in claim.members}
        chips = {key: budget.chips for key, budget in self.budgets.items()}
        for member in self.members.values():
            stuck = member.in_use or member.lease.set in frozen
            if stuck and member.name not in claiming and member.budget in chips:
                chips[member.budget] -= member.chips
        return chips

    def _crowded(self, claims: Iterable[Claim], placements: Mapping[str, Placement]) -> set[str]:
        """The budgets that have less room left than the new pools placed on them need."""
        room = {key: budget.chips - budget.used for key, budget in self.budgets.items()}
        wanted = [
            (offer.budget, claim.chips) for claim in claims for offer in placements[claim.set].new
        ]
        for key, chips in wanted:
            if key:
                room[key] -= chips
        return {key for key, _ in wanted if key and room[key] < 0}

    def _with_update(self, verdict: Verdict) -> Verdict:
        member, pool = verdict.member, verdict.member.pool
        if pool is None or verdict.fate is Fate.DELETE or not (pool.running or member.adopting):
            return verdict
        changes = needed_changes(self.fleet, member.lease, member.index, pool)
        if member.in_use and would_evict(pool, changes):
            del changes["taints"]
            self.warnings.append(
                f"{member.name} gets its new taints once it is free: a NoExecute taint would "
                f"evict {member.lease.user}"
            )
        return self._changing(verdict, changes) if changes else verdict

    def _changing(self, verdict: Verdict, changes: Mapping[str, Any]) -> Verdict:
        member = verdict.member
        if note := against_update(self.in_force[member.lease.set], member.name):
            return replace(verdict, stuck=note.message)
        return replace(verdict, update=changes)

    def _settling(self, set_plan: SetPlan) -> bool:
        times = (self.steps.settles_at(verdict.member) for verdict in set_plan.having(Fate.DELETE))
        return any(at is not None and at > self.now for at in times)

    def _deadlines(self) -> Iterator[float | None]:
        snapshot = self.snapshot
        for member in self.members.values():
            lease, spec = member.lease, self.fleet.sets.get(member.lease.set)
            yield from (lease.cooling_until, lease.grace_until, self.steps.settles_at(member))
            if lease.holder:
                yield lease.expires
            if spec and lease.unready_since is not None:
                yield lease.unready_since + spec.replace_unready_after
        yield from (request.expires for request in snapshot.requests)
        yield from (note.retry_at for note in self.notes.failures)
        yield from (until for pin in snapshot.pins.sets.values() for _, until in pin.floors)
        yield from (call.until for call in snapshot.writer.unanswered)


def _bad_annotations(members: Iterable[Member]) -> Iterator[str]:
    for member in members:
        bad = (pod for pod in member.pods if pod.ttl is not None and annotated_ttl(pod) is None)
        if pod := next(bad, None):
            yield (
                f"pod {pod.name} has the TTL annotation {pod.ttl!r}, which is not a duration "
                f"such as '10m'; the TTL of set {member.lease.set} applies"
            )
