"""When a batch is done, and whether it succeeded."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tpu_pools.errors import NodePoolCreationError, NodePoolDeletionError, NodePoolError
from tpu_pools.model.stored.backoff import stops
from tpu_pools.planner.plan import Fate, Plan, SetPlan, Verdict, Why
from tpu_pools.spec.durations import format_duration
from tpu_pools.spec.values import counted


@dataclass
class Batch:
    """The work that a run set out to do. Demand that comes or goes meanwhile does not add to it."""

    adopts: bool = True
    goals: dict[str, int] = field(default_factory=dict)
    slack: set[str] | None = None
    """Pools that lacked demand from the start."""

    def remaining(self, plan: Plan, sets: Iterable[str] | None = None) -> dict[str, str]:
        """What is still under way, by pool or set."""
        if self.slack is None:
            self.slack = {v.member.name for v in plan.verdicts() if v.why is Why.SLACK}
        found: dict[str, str] = {}
        sent = {step.pool for step in plan.steps if step.call}
        for name in plan.sets.keys() if sets is None else plan.sets.keys() & set(sets):
            each = plan.sets[name]
            goal = min(self.goals.get(name, each.target.pools), each.target.pools)
            self.goals[name] = max(goal, each.target.need)
            found.update(self._growing(each, sent))
            found.update(_holding_up_a_roll(each))
            for verdict in each.pools:
                own = verdict.why is not Why.SLACK or verdict.member.name in self.slack
                own = own and (self.adopts or not verdict.member.adopting)
                if own and (doing := _under_way(verdict)):
                    found[verdict.member.name] = doing
        return found

    def _growing(self, each: SetPlan, sent: set[str]) -> Iterator[tuple[str, str]]:
        kept = sum(v.member.running for v in each.pools if v.why not in (Why.SURPLUS, Why.FAILED))
        if min(kept, each.running) >= self.goals[each.name]:
            return
        for verdict in each.having(Fate.KEEP):
            if verdict.member.creating:
                yield verdict.member.name, "still being created"
        for new in each.creates:
            limited = "waiting for limits.operations or limits.writesPerMinute to allow it"
            yield new.name, "not yet accepted by GKE" if new.name in sent else limited
        if each.deferred:
            yield each.name, f"{each.deferred} more wait for deletes to make room"


def _holding_up_a_roll(each: SetPlan) -> Iterator[tuple[str, str]]:
    """A replacement runs before its nodes are Ready. `replaceUnreadyAfter` bounds the wait."""
    kept = each.having(Fate.KEEP)
    if each.spec and each.spec.max_unavailable and any(v.why is Why.OUTDATED for v in kept):
        for verdict in kept:
            if verdict.why is None and not verdict.member.ready:
                yield verdict.member.name, "not Ready yet, and outdated pools wait for it"


def _under_way(verdict: Verdict) -> str | None:
    member = verdict.member
    if verdict.fate is Fate.DELETE:
        return None if verdict.stuck else "still being deleted"
    if verdict.in_grace:
        return "found without a lease, so held for one lease duration"
    if verdict.stuck:
        return None
    updating = member.pool is not None and member.pool.status == "RECONCILING" and not member.ready
    if verdict.update or verdict.fate is Fate.ABANDON or updating:
        return "still being updated"
    return None


def holding(verdict: Verdict, now: float) -> str:
    """Who retains a pool, in words."""
    lease = verdict.member.lease
    if lease.is_held:
        return f"held by {lease.user}"
    if lease.cooling_until:
        return f"cooling for {format_duration(max(1, round(lease.cooling_until - now)))} more"
    return "cooling" if lease.cooling else "idle"


def _kept_for(verdict: Verdict) -> str:
    lease = verdict.member.lease
    return f"held by {lease.user}" if lease.is_held else "it is cooling"


def shortfall(each: SetPlan) -> dict[str, str]:
    """Why a set has fewer pools running than its target, by pool or set."""
    causes = {pool: str(note) for note in each.notes for pool in note.pools}
    for verdict in each.having(Fate.RETAIN):
        if verdict.why is Why.FAILED:
            causes[verdict.member.name] = f"{verdict.reason}; {_kept_for(verdict)}"
    if others := [*each.obstacles, *filter(None, [each.frozen])]:
        causes[each.name] = "; ".join(others)
    return causes


def leftovers(each: SetPlan, now: float) -> dict[str, str]:
    """The pools that a set should be rid of and is not, with what is in the way."""
    found = {v.member.name: holding(v, now) for v in each.having(Fate.RETAIN)}
    found |= {v.member.name: v.stuck or "still being deleted" for v in each.having(Fate.DELETE)}
    for verdict in each.having(Fate.ABANDON):
        stuck = verdict.stuck and f"GKE could not drop the fleet's labels: {verdict.stuck}"
        found[verdict.member.name] = stuck or "still being abandoned"
    return found


def failure_of_up(plan: Plan, remaining: dict[str, str], *, waited: bool) -> NodePoolError | None:
    """An `up` needs every minimum running, every spec accepted and every idle surplus gone."""
    late = ". The time ran out; run it again to carry on" if remaining and waited else ""
    short: list[str] = []
    causes: dict[str, str] = {}
    for each in plan.sets.values():
        invalid = each.spec and stops(each.notes)
        if invalid or (waited and each.running < each.target.need):
            short.append(f"set {each.name} has {each.running} of {each.target.pools} pools running")
            names = {
                each.name,
                *(v.member.name for v in each.pools),
                *(n.name for n in each.creates),
            }
            causes |= {name: remaining[name] for name in sorted(names & remaining.keys())}
            causes |= shortfall(each)
            if not names & causes.keys() and not each.notes:
                causes[each.name] = "see `tpu-pools status`"
    if short:
        return NodePoolCreationError(f"{'; '.join(short)}{late}:", causes)

    for each in plan.sets.values() if waited else ():
        left = leftovers(each, plan.now)
        for verdict in (*each.having(Fate.DELETE), *each.having(Fate.ABANDON)):
            name = verdict.member.name
            if name in remaining or verdict.fate is Fate.ABANDON or verdict.stuck:
                causes[name] = left[name]
    return NodePoolDeletionError(f"some pools are not gone{late}:", causes) if causes else None


def warnings_of_up(plan: Plan) -> Iterator[str]:
    yield from plan.warnings
    for each in plan.sets.values():
        if each.running < each.target.pools and (causes := shortfall(each)):
            reasons = "; ".join(dict.fromkeys(causes.values()))
            yield f"set {each.name} has {each.running} of {each.target.pools} pools: {reasons}"
        if stale := [v for v in each.pools if v.stuck and v.fate is not Fate.DELETE]:
            first = f"{stale[0].member.name}: {stale[0].stuck}"
            yield f"set {each.name} has {counted(len(stale))} not updated in place; {first}"
        for verdict in each.pools:
            name = verdict.member.name
            if verdict.fate is Fate.RETAIN and verdict.why is not Why.SLACK:
                yield f"{name} is retained, {holding(verdict, plan.now)}: {verdict.reason}"
            elif verdict.fate is Fate.KEEP and verdict.why is Why.OUTDATED:
                yield f"{name} is outdated: {verdict.reason}"
