"""Turning one pool's verdict into its writes.

A delete takes two rounds. The first swaps the lease to `returning` and taints the nodes. The
scheduler may still bind a pod just after that, so only a later round, whose snapshot was taken
`settle` after the last taint and shows no pod, swaps to `deleting` and sends the call.
"""

from collections.abc import Sequence
from dataclasses import replace

from tpu_pools.leasing import transitions
from tpu_pools.model import reasons
from tpu_pools.model.plan import Disposition, NewPool, Options, PoolPlan, Verdict
from tpu_pools.model.reasons import Reason, Wording
from tpu_pools.model.snapshot import FleetTaint, Node, Pool
from tpu_pools.model.steps import Create, Delete, Step, Update, Verb
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.journal import CREATING, DELETING, UPDATING
from tpu_pools.model.stored.pool_lease import Applied, Cooling, Facts, Notice, PoolLease, Use
from tpu_pools.model.views import FleetView, PoolView
from tpu_pools.planner.disruption import guard
from tpu_pools.planner.taints import patch_obstacle
from tpu_pools.planner.updates import with_declared_keys
from tpu_pools.spec.body import as_shared, node_pool_body
from tpu_pools.spec.drift import settings_fingerprint
from tpu_pools.spec.fleet import Limits
from tpu_pools.spec.names import FLEET_LABEL, POOL_LABEL

_RETURNING = frozenset({FleetTaint.RETURNING})


def settles_at(view: PoolView, limits: Limits) -> float | None:
    tainted_at = view.stored.phase.tainted_at if view.returning and view.stored else None
    return None if tainted_at is None else tainted_at + limits.settle


class Steps:
    """Builds steps from one view of the fleet. Building one changes nothing."""

    def __init__(self, fleet: FleetView, words: Wording, options: Options) -> None:
        self._fleet, self._words, self._adopts = fleet, words, options.adopt
        unanswered = fleet.snapshot.writer.unanswered_at(fleet.now)
        self._unanswered = {call.pool for call in unanswered}
        # An update and a delete never race: the update could abandon the pool, and land first.
        self._updating = {call.pool for call in unanswered if call.updates}
        self._updating |= {it.name for it in fleet.shared() if _is_being_updated(it)}
        self._shared = {it.name: it for it in fleet.shared()}
        self._deleting = {call.pool for call in unanswered if not (call.updates or call.creates)}
        self._marked = [it for it in fleet.snapshot.nodes if it.taints or it.fence]
        pending = fleet.snapshot.pending.values()
        self._aimed_at = {pool for pod in pending for pool in pod.selected(POOL_LABEL)}

    def is_due(self, plan: PoolPlan | NewPool) -> bool:
        """Whether the pool has a call that only the limits could hold back."""
        if isinstance(plan, NewPool):
            return not plan.parent or self._group_for(plan) is not None
        view, pool = plan.view, plan.view.pool
        if pool is None:
            again = _repeated_create(view) if plan.disposition is Disposition.KEEP else None
            return again is not None and self.is_due(again)
        if pool.busy or self._is_untouchable(plan):
            return False
        if plan.disposition is not Disposition.DELETE:
            return bool(plan.update.changes) and pool.name not in self._deleting
        if view.stopping or plan.obstacle or pool.node_pool in self._updating:
            return False
        if plan.verdict.forced or view.lease.orders.forced:
            return True
        tainted = all(node.taints == _RETURNING for node in view.nodes)
        return tainted and (view.deleting or self._has_settled(view))

    def reconcile(self, plan: PoolPlan, *, with_call: bool) -> Step:
        """The writes for a pool that exists, or may. `with_call` admits its call to GKE."""
        step = self._reconcile(plan, with_call)
        if step.nodes and (nodes := self._patchable(plan.view, step)) != step.nodes:
            return replace(step, nodes=nodes, start_settling=None)
        return step

    def _patchable(self, view: PoolView, step: Step) -> Sequence[Node]:
        nodes = [it for it in step.nodes if not patch_obstacle(self._fleet, view, it, step.taints)]
        # An update that is under way may be the one that abandons the pool.
        if _is_being_updated(view) or view.lease.node_pool in self._updating:
            return [node for node in nodes if step.taints < node.taints]
        return nodes

    def _reconcile(self, plan: PoolPlan, with_call: bool) -> Step:
        view, pool = plan.view, plan.view.pool
        if pool is None and with_call and (again := _repeated_create(view)):
            return self.create(view.lease.set, again, reasons.Repeated())
        if pool is None or self._is_untouchable(plan):
            return Step(pool=view.name, set=view.lease.set)
        if plan.disposition is not Disposition.DELETE:
            return self._keep(plan, pool, with_call)
        if view.stopping:
            return self._mark_deleted_by_hand(view)
        if view.deleting or plan.verdict.forced or self._has_settled(view):
            return self._delete(plan, with_call)
        return self._return(plan, pool)

    def create(self, set_name: str, new: NewPool, reason: Reason) -> Step:
        """The step for a new pool. Its Lease goes first, so no pool of ours is ever without one."""
        fleet = self._fleet.spec
        spec = fleet.sets[set_name]
        leftover, why = self._fleet.snapshot.leases.get(new.name), self._words(reason)
        group, cools = self._group_for(new), spec.scaling.follows_demand and not new.is_shared
        lease = PoolLease(
            pool=new.name,
            set=set_name,
            parent=new.parent,
            is_shared=new.is_shared,
            use=Use(cooling=Cooling.NEW if cools else None),
            facts=Facts(
                incarnation=group and group.rpartition("/")[2],
                zone=new.offer.zone,
                hosts=spec.shape.hosts,
                entry=new.offer.key,
                chips=0 if new.is_shared else spec.shape.chips,
                waiting_since=self._fleet.now,
            ),
            # An earlier try may be the one that lands, with keys that the spec has since dropped.
            applied=replace(
                leftover.applied if leftover else Applied(),
                budget=new.offer.budget,
                supersedes=new.supersedes,
                settings=settings_fingerprint(fleet, set_name),
            ),
            origin=replace(leftover.origin, raw={}) if leftover and leftover.origin else None,
        ).calling(CREATING, max(self._fleet.now, leftover.last_stamp if leftover else 0), why)
        call = Create({}, new.offer.key, group)
        if new.index is not None:
            traits = self._fleet.snapshot.traits
            body = node_pool_body(fleet, set_name, new.index, new.offer, traits)
            call = Create(as_shared(body) if new.is_shared else body, new.offer.key)
        return Step(
            pool=new.name,
            set=set_name,
            verb=Verb.CREATE,
            reason=reason,
            lease=with_declared_keys(fleet, lease, new.index),
            call=call,
        )

    def forget(self, lease: PoolLease) -> Step:
        """Delete an orphan Lease. An abandoned pool may have been tainted meanwhile: undo that."""
        pool = self._fleet.snapshot.pools.get(lease.node_pool)
        abandoned = pool is not None and FLEET_LABEL not in pool.live.labels
        tainted = self._marked_in(lease) if abandoned else ()
        return Step(pool=lease.pool, set=lease.set, nodes=tainted, unfences=True, forget=lease)

    def _marked_in(self, lease: PoolLease) -> list[Node]:
        return [it for it in self._marked if lease.pool in (it.node_pool, it.name)]

    def _group_for(self, new: NewPool) -> str | None:
        """The instance group for a shared pool's new slice. None while the pool can take none."""
        view = self._shared.get(new.parent or "")
        if not (view and view.pool and view.running) or view.name in self._updating:
            return None
        # Lost Leases may have listed a create that is yet to land. A pool's would be refused as a
        # duplicate, but slices' names are never used again.
        if self._fleet.recovering or view.lease.has_unknown_holder:
            return None
        is_closed = view.adopting or view.deleting or view.lease.is_unreadable or view.pool.unread
        return None if is_closed else view.pool.group_in(new.offer.zone)

    def _is_untouchable(self, plan: PoolPlan) -> bool:
        view = plan.view
        unreadable = view.lease.is_unreadable and not plan.verdict.forced
        is_unlisted = bool(view.pool and view.pool.unread)
        return unreadable or is_unlisted or (view.adopting and not self._adopts)

    def _keep(self, plan: PoolPlan, pool: Pool, with_call: bool) -> Step:
        view, lease, ours = plan.view, plan.view.lease, plan.disposition is not Disposition.ABANDON
        # A pool that merely outlasts demand is still supply for the next job.
        supply = plan.reason and plan.reason.follows_demand and not lease.is_held
        draining = plan.reason if plan.disposition is Disposition.RETAIN and not supply else None
        why = draining and self._words(draining)
        outdated = draining is not None and draining.can_wait
        lease = lease.having(draining=why or None, outdated=outdated)
        lease = lease.having(supersedes=plan.supersedes or lease.applied.supersedes)
        if lease.applied.supersedes and lease.applied.supersedes not in self._fleet.snapshot.pools:
            lease = lease.having(supersedes=None)
        lease = self._with_notice(lease, plan.verdict)
        kept_for = plan.kept_for if view.running and not lease.is_held else None
        if kept_for != lease.use.kept_for:
            until = self._fleet.now if lease.use.kept_for else lease.use.kept_until
            lease = lease.having(kept_for=kept_for, kept_until=until)
        lease = self._with_declared(self._with_node_wait(lease, plan), view, pool)
        if pool.parent:
            lease = self._with_ownership_change(lease, view, ours)
        closed = lease.orders.drained or plan.verdict.evicts
        taints = {
            FleetTaint.DRAINING: draining,
            FleetTaint.DRAINED: closed,
            FleetTaint.CLOSED: plan.is_closed,
        }
        step = _step(view, lease, frozenset(taint for taint in taints if taints[taint] and ours))
        if plan.verdict.evicts:
            step = self._with_evictions(step, plan, lease)

        if with_call:
            verb = Verb.ADOPT if view.adopting else Verb.UPDATE if ours else Verb.ABANDON
            kind, value = next(iter(plan.update.changes.items()))  # GKE takes one kind at a time.
            call = Update({kind: value}, pool.body.get("etag", ""))
            if not ours:
                step = replace(step, nodes=self._marked_in(lease), unfences=True)
            lease = lease.calling(UPDATING, self._fleet.now).having(awaited=True)
            return replace(step, verb=verb, lease=lease, call=call)
        if view.returning:
            return replace(step, verb=Verb.KEEP, reason=lease.user if view.in_use else None)
        noticed = lease.phase.notice and view.stored and not view.stored.phase.notice
        if draining and view.stored and (noticed or not view.stored.phase.draining):
            return replace(step, verb=Verb.RETAIN, reason=draining)
        return step

    def _with_node_wait(self, lease: PoolLease, plan: PoolPlan) -> PoolLease:
        """Keep the clock of `maxWait`. On flex-start it runs only while pods wait for the pool."""
        view, is_flex_start = plan.view, lease.facts.dormant
        is_wanted = (
            not is_flex_start
            or plan.is_kept_for_pods
            or view.failure
            or view.name in self._aimed_at
        )
        since = lease.facts.waiting_since or self._fleet.now
        lease = lease.having(waiting_since=since if is_wanted and view.awaits_nodes else None)
        if plan.is_kept_for_pods and is_flex_start and lease.use.cooling in (None, Cooling.NEW):
            # Its nodes can take hours to come. It starts to cool when the pods stop waiting.
            return lease.having(cooling=Cooling.NEW, cooling_until=None)
        return lease

    def _with_declared(self, lease: PoolLease, view: PoolView, pool: Pool) -> PoolLease:
        """Keep the clock of `drainAfter`, and the keys of the set's labels and taints."""
        if (spec := self._fleet.spec.sets.get(lease.set)) is None:
            return lease
        since = lease.phase.outdated_since or self._fleet.now
        lease = lease.having(outdated_since=since if view.outdated and spec.drain_after else None)
        # An update that is still under way may yet bring a key that the spec has dropped.
        is_quiet = not pool.busy and pool.name not in self._unanswered
        return with_declared_keys(self._fleet.spec, lease, view.index, pool if is_quiet else None)

    def _with_ownership_change(self, lease: PoolLease, view: PoolView, is_ours: bool) -> PoolLease:
        """Record a slice that came or went with its pool, or was added by hand: no call does."""
        why = None if is_ours else self._words(reasons.Abandoned())
        last = lease.phase.call
        is_unrecorded = view.stored is None if is_ours else not last or last.reason != why
        return lease.calling(UPDATING, self._fleet.now, why) if is_unrecorded else lease

    def _with_notice(self, lease: PoolLease, verdict: Verdict) -> PoolLease:
        reason = verdict.reason
        is_retained = verdict.disposition is Disposition.RETAIN
        if not (is_retained and isinstance(reason, reasons.Reclaimed)):
            return lease.having(notice=None)
        served = lease.phase.notice is not None and lease.phase.notice.served and not lease.holder
        notice = Notice(claimant=reason.claimant, deadline=reason.deadline, served=served)
        lease = lease.having(notice=notice)
        if not verdict.evicts:
            return lease
        ttl = transitions.Ttl.of(self._fleet.spec.sets[lease.set])
        return guard.preempt(lease, verdict, self._fleet.now, ttl)

    def _with_evictions(self, step: Step, plan: PoolPlan, lease: PoolLease) -> Step:
        view, pods = plan.view, plan.view.pods
        if notice := lease.phase.notice:
            pods = transitions.holders_pods(view.lease if view.lease.holder else lease, pods)
            step = replace(step, claimant=self._claimant(notice))
        live = [] if plan.verdict.obstacle else [pod for pod in pods if pod.is_live]
        return replace(step, evict=live)

    def _claimant(self, notice: Notice) -> AskLease | None:
        asks = (it for each in self._fleet.declared.values() for it in each.asks if it.serial)
        return next((it for it in asks if it.holder == notice.claimant), None)

    def _return(self, plan: PoolPlan, pool: Pool) -> Step:
        view = plan.view
        assert plan.reason
        if view.returning and view.stored:
            seen, verb = view.lease.facts, None
            facts = ("failure", "preempted", "incarnation")
            lease = view.stored.having(**{fact: getattr(seen, fact) for fact in facts})
        else:
            why, verb = self._words(plan.reason), Verb.RETURN
            lease = transitions.start_return(view.lease, why, self._fleet.now)
        # An operation can bring nodes that this snapshot has missed.
        if pool.busy or any(node.taints != _RETURNING for node in view.nodes):
            lease = lease.having(tainted_at=None)
        return replace(
            _step(view, lease, _RETURNING),
            verb=verb,
            reason=plan.reason,
            cancel=self._cancellation(plan),
            start_settling=lease if lease.phase.tainted_at is None and not pool.busy else None,
        )

    def _has_settled(self, view: PoolView) -> bool:
        due = settles_at(view, self._fleet.spec.limits)
        tainted = all(FleetTaint.RETURNING in node.taints for node in view.nodes)
        idle = view.pool is not None and not view.pool.busy
        return tainted and idle and due is not None and self._fleet.now >= due

    def _delete(self, plan: PoolPlan, with_call: bool) -> Step:
        view, lease, verdict, reason = plan.view, plan.view.lease, plan.verdict, plan.reason
        assert reason
        if not (with_call or view.deleting or verdict.forced):
            return Step(pool=view.name, set=lease.set)  # It can still be undone while it waits.
        if verdict.forced and view.in_use:
            reason = reasons.Evicting(reason, lease.user)
        if verdict.forced or not view.deleting:
            lease = guard.start_delete(lease, verdict, self._words(reason), self._fleet.now)
        elif with_call:
            lease = lease.calling(DELETING, self._fleet.now, lease.phase.reason)
        cancel = self._cancellation(plan)
        step = replace(_step(view, lease, _RETURNING), reason=reason, cancel=cancel)
        if with_call:
            return replace(
                step,
                verb=Verb.DELETE,
                confirm=view.pool,
                lease=lease.having(awaited=True),
                call=Delete(view.pool.groups[0] if view.pool and view.pool.parent else None),
            )
        return step if view.deleting else replace(step, verb=Verb.DELETE)

    def _mark_deleted_by_hand(self, view: PoolView) -> Step:
        """Warn jobs off a pool that somebody else is deleting. If that fails, it is ours again."""
        lease = view.stored if view.returning and view.stored else view.lease
        if lease.is_open:
            lease = lease.having(draining=self._words(reasons.DeletedByHand()))
        return Step(pool=view.name, set=lease.set, lease=lease if lease != view.stored else None)

    def _cancellation(self, plan: PoolPlan) -> AskLease | None:
        """The waiter's ask, cancelled, if the pool promised to it goes and is not replaced."""
        if not (plan.waiter and plan.reason and plan.view.creating) or plan.reason.is_replaced:
            return None
        why = self._words(reasons.PromiseWithdrawn(plan.name, plan.reason))
        return replace(plan.waiter, cancelled=why)


def _repeated_create(view: PoolView) -> NewPool | None:
    """An unanswered create, to send again as it was: the name is the only idempotency key."""
    lease = view.lease
    if view.offer is None or (view.index is None and not lease.parent):
        return None
    supersedes = lease.applied.supersedes
    return NewPool(view.name, view.index, view.offer, supersedes, lease.parent, view.is_shared)


def _is_being_updated(view: PoolView) -> bool:
    return view.lease.phase.awaited and view.status == "RECONCILING"


def _step(view: PoolView, lease: PoolLease, taints: frozenset[FleetTaint]) -> Step:
    return Step(
        pool=view.name,
        set=lease.set,
        lease=lease if lease != view.stored else None,
        nodes=[node for node in view.nodes if node.taints != taints],
        taints=taints,
    )
