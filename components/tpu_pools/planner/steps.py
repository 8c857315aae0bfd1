"""Turning verdicts into writes, within GKE's limits.

A delete takes two rounds. The first swaps the lease to `returning` and taints the nodes. The
scheduler may still bind a pod just after that, so only a later round, whose snapshot was taken
`settle` after the last taint and shows no pod, swaps to `deleting` and sends the call.
"""

from collections.abc import Iterable
from dataclasses import replace

from tpu_pools.leasing import transitions
from tpu_pools.model.snapshot import Mark, Snapshot, nodes_by_pool
from tpu_pools.model.stored.pool_lease import Cooling, PoolLease, State
from tpu_pools.planner.members import Member
from tpu_pools.planner.plan import (
    Create,
    Delete,
    Fate,
    NewPool,
    Options,
    SetPlan,
    Step,
    Update,
    Verdict,
    Why,
)
from tpu_pools.planner.updates import with_declared_keys
from tpu_pools.spec.body import node_pool_body
from tpu_pools.spec.drift import settings_fingerprint
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import FLEET_LABEL


class Steps:
    """Builds one round's steps."""

    def __init__(self, fleet: FleetSpec, snapshot: Snapshot, options: Options) -> None:
        self._fleet = fleet
        self._snapshot = snapshot
        self._options = options
        in_the_air = snapshot.writer.in_the_air(snapshot.now)
        self._unanswered = {call.pool for call in in_the_air}
        # An update and a delete never race: the update could abandon the pool, and land first.
        self._updating = {call.pool for call in in_the_air if call.updates}
        self._deleting = {call.pool for call in in_the_air if not (call.updates or call.creates)}
        self._tainted = nodes_by_pool(node for node in snapshot.nodes if node.marks)
        in_flight = sum(pool.busy for pool in snapshot.pools.values())
        self._calls_left = min(
            fleet.limits.operations - in_flight,
            snapshot.writer.writes_left(snapshot.now, fleet.limits),
        )

    def all(self, sets: Iterable[SetPlan], orphans: Iterable[PoolLease]) -> list[Step]:
        """Calls are admitted in this order: deletes, which stop the bill; minimums; the rest."""
        active = [each for each in sets if not each.frozen]
        steps = [self._tend(verdict) for each in active for verdict in each.having(Fate.DELETE)]
        creates = [
            (each.running + each.creating + n >= each.target.need, each, new)
            for each in active
            for n, new in enumerate(each.creates)
        ]
        for _, each, new in sorted(creates, key=lambda create: create[0]):
            steps.append(
                self._create(
                    each.name, new, f"the target is {each.target.pools} ({each.target.why})"
                )
            )
        steps += (self._tend(v) for each in active for v in each.pools if v.fate is not Fate.DELETE)
        reused = {step.pool for step in steps if step}
        forgotten = (lease for lease in orphans if lease.pool not in reused)
        return [*filter(None, steps), *map(self._forget, forgotten)]

    def _forget(self, lease: PoolLease) -> Step:
        """A pool can be tainted while an update that abandons it is on its way."""
        pool = self._snapshot.pools.get(lease.pool)
        abandoned = pool is not None and FLEET_LABEL not in pool.live.labels
        tainted = self._tainted[lease.pool] if abandoned else []
        return Step(pool=lease.pool, set=lease.set, nodes=tainted, forget=lease)

    def _create(self, set_name: str, new: NewPool, why: str) -> Step | None:
        """The lease goes first, so that no pool of ours ever exists without one."""
        if not self._admit():
            return None
        fleet = self._fleet
        spec = fleet.sets[set_name]
        cooling = Cooling.NEW if spec.scaling.follows_demand else None
        leftover = self._snapshot.leases.get(new.name)
        lease = PoolLease(
            pool=new.name,
            set=set_name,
            state=State.COOLING if cooling else State.FREE,
            cooling=cooling,
            zone=new.offer.zone,
            hosts=spec.shape.hosts,
            entry=new.offer.key,
            chips=spec.shape.chips,
            budget=new.offer.budget,
            settings=settings_fingerprint(fleet, set_name),
            # An earlier try may be the one that lands, with keys that the spec has since dropped.
            labels=leftover.labels if leftover else (),
            taints=leftover.taints if leftover else (),
            origin=replace(leftover.origin, raw={}) if leftover and leftover.origin else None,
        )
        body = node_pool_body(fleet, set_name, new.index, new.offer, self._snapshot.traits)
        return Step(
            pool=new.name,
            set=set_name,
            note=f"create on {new.offer.key}: {why}",
            lease=with_declared_keys(fleet, lease, new.index),
            call=Create(body, new.offer.key),
        )

    def _tend(self, verdict: Verdict) -> Step | None:
        """The writes that one existing pool needs, if any."""
        member = verdict.member
        if member.pool is None:
            return self._create_again(verdict)
        if member.lease.is_opaque and not verdict.forced:
            return None
        if verdict.fate is not Fate.DELETE:
            step = self._keep(verdict)
        elif member.pool.status == "STOPPING":
            step = self._vanishing(member)
        elif member.doomed or verdict.forced or self._has_settled(member):
            step = self._delete(verdict)
        else:
            step = self._return(verdict)
        return step if step.lease or step.nodes or step.seal or step.call else None

    def settles_at(self, member: Member) -> float | None:
        tainted_at = member.stored.tainted_at if member.returning and member.stored else None
        return None if tainted_at is None else tainted_at + self._fleet.limits.settle

    def _admit(self) -> bool:
        self._calls_left -= 1
        return self._calls_left >= 0

    def _create_again(self, verdict: Verdict) -> Step | None:
        """The name is GKE's only idempotency key, so an unanswered create is repeated as it was."""
        member = verdict.member
        if verdict.fate is not Fate.KEEP or member.index is None or member.offer is None:
            return None
        new = NewPool(member.name, member.index, member.offer)
        return self._create(member.lease.set, new, "the last try went unanswered")

    def _keep(self, verdict: Verdict) -> Step:
        member, lease, pool = verdict.member, verdict.member.lease, verdict.member.pool
        assert pool
        retained = verdict.fate is Fate.RETAIN
        # A pool that merely outlasts demand is still supply for the next job.
        draining = retained and (verdict.why is not Why.SLACK or lease.is_held)
        outdated = draining and verdict.why is Why.OUTDATED
        lease = replace(lease, draining=verdict.reason if draining else None, outdated=outdated)
        if lease.set in self._fleet.sets:
            # An update that is still under way may yet bring a key that the spec has dropped.
            at_rest = not pool.busy and pool.name not in self._unanswered
            lease = with_declared_keys(self._fleet, lease, member.index, pool if at_rest else None)
        marks = {Mark.DRAINING: draining, Mark.DRAINED: lease.drained}
        ours = verdict.fate is not Fate.ABANDON
        step = _step(member, lease, frozenset(mark for mark in marks if marks[mark] and ours))

        if member.returning:
            step = replace(step, note=f"keep after all: {_reprieve(member)}")
        elif draining and member.stored and not member.stored.draining:
            step = replace(step, note=f"retain for {lease.user}: {verdict.reason}")
        if member.adopting and not self._options.adopt:
            return Step(pool=member.name, set=lease.set)
        if verdict.update and not (pool.busy or pool.name in self._deleting) and self._admit():
            verb = "adopt" if member.adopting else "update" if ours else "abandon"
            kind = next(iter(verdict.update))  # GKE takes one kind at a time.
            call = Update({kind: verdict.update[kind]}, pool.body.get("etag", ""))
            step = _calling(step, lease, call, f"{verb}: {kind}")
        return step

    def _return(self, verdict: Verdict) -> Step:
        member, pool = verdict.member, verdict.member.pool
        assert pool
        if member.returning and member.stored:
            lease, note = replace(member.stored, failure=member.lease.failure), ""
        else:
            lease = transitions.start_return(member.lease, verdict.reason, self._snapshot.now)
            note = f"return: {verdict.reason}"
        step = _step(member, lease, frozenset({Mark.RETURNING}))
        if step.nodes or pool.busy:
            # An operation can bring nodes that this snapshot has missed.
            step = _step(member, lease := replace(lease, tainted_at=None), step.marks)
        seal = lease if lease.tainted_at is None and not pool.busy else None
        return _cancelling(replace(step, note=note, seal=seal), verdict)

    def _has_settled(self, member: Member) -> bool:
        settles_at = self.settles_at(member)
        tainted = all(Mark.RETURNING in node.marks for node in member.nodes)
        idle = member.pool is not None and not member.pool.busy
        return tainted and idle and settles_at is not None and self._snapshot.now >= settles_at

    def _delete(self, verdict: Verdict) -> Step:
        member, lease, pool = verdict.member, verdict.member.lease, verdict.member.pool
        assert pool
        reason = verdict.reason
        if verdict.forced and member.in_use:
            # Stored with the lease, which from here on names no holder.
            reason += f"; forced, evicting {lease.user}"
        note = f"delete: {reason}"
        if not member.doomed or verdict.forced:
            lease = transitions.start_delete(lease, reason, forced=verdict.forced)
        step = _step(member, lease, frozenset({Mark.RETURNING}))

        untainted = step.nodes and not lease.forced
        busy = pool.busy or pool.name in self._updating
        if busy or verdict.stuck or untainted or not self._admit():
            if member.doomed or verdict.forced:
                return _cancelling(replace(step, note="" if member.doomed else note), verdict)
            return Step(pool=member.name, set=lease.set)
        return _cancelling(_calling(step, lease, Delete(), note), verdict)

    def _vanishing(self, member: Member) -> Step:
        """Warn jobs off a pool that somebody else is deleting. If that fails, it is ours again."""
        lease = member.stored if member.returning and member.stored else member.lease
        if lease.is_open:
            lease = replace(lease, draining="it is being deleted outside tpu-pools")
        changed = lease != member.stored
        return Step(pool=member.name, set=lease.set, lease=lease if changed else None)


def _step(member: Member, lease: PoolLease, marks: frozenset[Mark]) -> Step:
    return Step(
        pool=member.name,
        set=lease.set,
        lease=lease if lease != member.stored else None,
        nodes=[node for node in member.nodes if node.marks != marks],
        marks=marks,
    )


def _calling(step: Step, lease: PoolLease, call: Update | Delete, note: str) -> Step:
    return replace(step, note=note, lease=replace(lease, awaited=True), call=call)


def _cancelling(step: Step, verdict: Verdict) -> Step:
    """A waiter loses an assigned pool only if no replacement is coming."""
    replaced = verdict.why in (Why.FAILED, Why.OUTDATED)
    if verdict.waiter is None or replaced or not verdict.member.creating:
        return step
    reason = f"pool {step.pool}, which was being created for it, is wanted back: {verdict.reason}"
    return replace(step, cancel=replace(verdict.waiter, cancelled=reason))


def _reprieve(member: Member) -> str:
    return f"{member.lease.user} is on it" if member.in_use else "it is wanted again"
