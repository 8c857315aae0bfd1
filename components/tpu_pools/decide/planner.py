"""From a snapshot to a plan.

1. Join pools, leases, nodes and pods (`members`), and note new failures (`notes`).
2. Ask each set's policy for a target (`targets`).
3. Spread the targets over capacity entries and reservations (`placement`).
4. Judge each pool (`selection`), name the new ones (`growth`) and roll outdated ones (`rolling`).
5. Turn that into writes (`steps`).
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from tpu_pools.decide.budgets import budgets
from tpu_pools.decide.growth import Room
from tpu_pools.decide.leases import annotated_ttl
from tpu_pools.decide.members import Member, members_by_set
from tpu_pools.decide.notes import Notes, delete_entry, up_to
from tpu_pools.decide.placement import Claim, place
from tpu_pools.decide.plan import Create, Fate, Options, Plan, SetPlan, Step, Verdict
from tpu_pools.decide.pods import Pending, pending_by_set
from tpu_pools.decide.queue import Request
from tpu_pools.decide.record import Record
from tpu_pools.decide.rolling import roll
from tpu_pools.decide.selection import Judge, LiveSet, Selection, removed_verdicts
from tpu_pools.decide.snapshot import Snapshot
from tpu_pools.decide.steps import Steps
from tpu_pools.decide.targets import PolicyFailure, Target, target
from tpu_pools.decide.updates import abandoning_changes, needed_changes, would_evict


def plan(snapshot: Snapshot, options: Options | None = None) -> Plan:
    if snapshot.record is None:
        return Plan(now=snapshot.now)
    return _Planner(snapshot, snapshot.record, options or Options()).plan()


class _Planner:
    def __init__(self, snapshot: Snapshot, record: Record, options: Options) -> None:
        self.snapshot, self.record, self.options = snapshot, record, options
        self.fleet, self.now = record.spec, snapshot.now
        self.judge = Judge.of(record, options)
        self.steps = Steps(self.fleet, snapshot, options)
        self.by_set = members_by_set(snapshot, record)
        self.members = {member.name: member for group in self.by_set.values() for member in group}
        self.orphans = [
            lease for name, lease in snapshot.leases.items() if name not in self.members
        ]
        self.budgets = budgets(self.fleet, snapshot, self.members.values())
        self.notes = self._notes()
        self.warnings = list(_bad_annotations(self.members.values()))
        self.requests: dict[str, list[Request]] = defaultdict(list)
        for request in snapshot.requests:
            if request.is_live(self.now):
                self.requests[request.set].append(request)

    def plan(self) -> Plan:
        snapshot = self.snapshot
        sets = self._sets()
        steps = list(self._steps(sets))
        notes = self._with_others_use(steps)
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

    def _notes(self) -> Notes:
        notes, fleet = self.snapshot.notes, self.fleet
        forgiven, waves = [], set()
        for member in self.members.values():
            if member.stored and member.stored.failure:
                waves.add((member.lease.set, member.lease.entry))
        for member in self.members.values():
            if not member.failure or member.doomed or (member.stored and member.stored.failure):
                continue
            if member.name in notes.forgiven:
                forgiven.append(member.name)
            elif member.offer and not member.adopting:
                wave = (member.lease.set, member.offer.key)
                notes = notes.noted(
                    fleet, *wave, member.name, member.failure, self.now, same_try=wave in waves
                )
                waves.add(wave)
        noted = {pool for note in notes.failures for pool in note.pools}
        for lease in self.orphans:
            if lease.failure and lease.pool in noted:
                notes = notes.rearmed(fleet, lease.set, lease.entry, self.now)
        return replace(notes.only({*fleet.sets, *self.by_set}), forgiven=tuple(forgiven))

    def _live_set(self, name: str, pending: Pending) -> LiveSet:
        spec, offers = self.fleet.sets[name], self.fleet.offers(name)
        members, requests = self.by_set.get(name, []), self.requests.get(name, [])
        pin = self.snapshot.pins.of(name, self.now)
        # A back-off does not run out while the set is still working down its list.
        pinned: set[str] = set()
        for member in members:
            if member.lease.failure and (member.doomed or not member.in_use):
                pinned.update(up_to(self.fleet, name, member.lease.entry))
            elif member.creating:
                pinned.update(up_to(self.fleet, name, member.lease.entry)[:-1])
        problems = {
            offer.key: self.budgets[offer.budget].problem for offer in offers if offer.budget
        }
        return LiveSet(
            name=name,
            spec=spec,
            offers=offers,
            members=members,
            requests=requests,
            target=target(spec, pin, members, requests, pending),
            notes=self.notes.in_force(name, self.options.notes_as_of or self.now, pinned),
            unusable={key: problem for key, problem in problems.items() if problem},
        )

    def _sets(self) -> dict[str, SetPlan]:
        fleet, judge = self.fleet, self.judge
        pending = pending_by_set(fleet, self.snapshot.pods)
        selections: dict[str, Selection] = {}
        plans = {name: self._removed(name) for name in self.by_set if name not in fleet.sets}
        for name in sorted(fleet.sets, key=lambda name: (-fleet.sets[name].priority, name)):
            try:
                live = self._live_set(name, pending.get(name) or Pending())
            except PolicyFailure as failure:
                plans[name] = self._frozen(name, str(failure))
            else:
                selections[name] = Selection(live, judge)

        claims = [selection.claim() for selection in selections.values()]
        placements = place(claims, self._chips_to_share(claims, plans))
        verdicts = {name: each.verdicts(placements[name]) for name, each in selections.items()}
        everyone = [
            v for group in (*verdicts.values(), *(p.pools for p in plans.values())) for v in group
        ]
        room = Room(fleet.fleet, self.snapshot, self.budgets, everyone)
        for name, selection in selections.items():
            live = selection.live
            growth = room.grow(live, placements[name], verdicts[name])
            pools = roll(live, verdicts[name], growth, judge)
            plans[name] = SetPlan(
                name=name,
                spec=live.spec,
                target=live.target,
                pools=pools if live.stopped else [self._with_update(v) for v in pools],
                requests=live.requests,
                creates=growth.creates,
                deferred=growth.deferred,
                notes=list(live.notes.values()),
                obstacles=growth.obstacles,
            )
        return plans

    def _removed(self, name: str) -> SetPlan:
        verdicts = removed_verdicts(self.by_set[name], self.record.removed.get(name), self.judge)
        pools = [
            replace(v, update=abandoning_changes(v.member.pool))
            if v.fate is Fate.ABANDON and v.member.pool
            else v
            for v in verdicts
        ]
        notes = self.notes.in_force(name, self.options.notes_as_of or self.now)
        return SetPlan(name=name, pools=pools, notes=list(notes.values()))

    def _frozen(self, name: str, why: str) -> SetPlan:
        pools = [Verdict(member) for member in self.by_set.get(name, ())]
        spec = self.fleet.sets[name]
        self.warnings.append(f"set {name} is left alone: {why}")
        unknown = Target(len(pools), spec.scaling.bounds[0], len(pools), why)
        return SetPlan(name=name, spec=spec, target=unknown, pools=pools, frozen=why)

    def _chips_to_share(
        self, claims: Iterable[Claim], others: Mapping[str, SetPlan]
    ) -> dict[str, int]:
        """Each budget, less the pools that make no claim on it and yet cannot be deleted."""
        claiming = {member.name for claim in claims for member in claim.members}
        frozen = {name for name, set_plan in others.items() if set_plan.frozen}
        chips = {key: budget.chips for key, budget in self.budgets.items()}
        for member in self.members.values():
            stuck = member.in_use or member.lease.set in frozen
            if stuck and member.name not in claiming and member.budget in chips:
                chips[member.budget] -= member.chips
        return chips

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
        return replace(verdict, update=changes) if changes else verdict

    def _steps(self, sets: Mapping[str, SetPlan]) -> Iterator[Step]:
        """Deletes first, since they stop the bill and free room; then minimums; then the rest."""
        active = [set_plan for set_plan in sets.values() if not set_plan.frozen]
        steps: list[Step | None] = []
        for set_plan in active:
            refused = {note.entry for note in set_plan.notes}
            for verdict in set_plan.having(Fate.DELETE):
                backing_off = delete_entry(verdict.member.name) in refused
                steps.append(self.steps.tend(verdict, backing_off=backing_off))
        creates = [
            (set_plan.running + set_plan.creating + n >= set_plan.target.need, set_plan, new)
            for set_plan in active
            for n, new in enumerate(set_plan.creates)
        ]
        for _, set_plan, new in sorted(creates, key=lambda create: create[0]):
            why = f"the target is {set_plan.target.pools} ({set_plan.target.why})"
            steps.append(self.steps.create(set_plan.name, new, why))
        for set_plan in active:
            steps += (self.steps.tend(v) for v in set_plan.pools if v.fate is not Fate.DELETE)

        yield from filter(None, steps)
        reused = {step.pool for step in steps if step}
        for lease in self.orphans:
            if lease.pool not in reused:
                yield Step(pool=lease.pool, set=lease.set, forget=lease)

    def _with_others_use(self, steps: Iterable[Step]) -> Notes:
        drawn = {s.lease.budget for s in steps if isinstance(s.call, Create) and s.lease}
        others = {key: chips for key, chips in self.notes.others.items() if key in self.budgets}
        others |= {key: self.budgets[key].others or 0 for key in drawn if key}
        return replace(self.notes, others={key: chips for key, chips in others.items() if chips})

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
