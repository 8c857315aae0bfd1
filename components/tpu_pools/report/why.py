"""Why a pod, a holder, a pool or a set is as it is."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain

from tpu_pools.granting.answers import granted
from tpu_pools.granting.waiting import WaitExplainer
from tpu_pools.model import reasons as r
from tpu_pools.model.asks import Outcome
from tpu_pools.model.plan import Disposition, Plan, PoolPlan, SetPlan
from tpu_pools.model.pods import Pod
from tpu_pools.model.reasons import Reason
from tpu_pools.model.snapshot import Snapshot, short_of_hosts
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.views import DeclaredSet
from tpu_pools.planner.pending.fit import hosts
from tpu_pools.report.explanation import Explained, Explanation
from tpu_pools.spec.names import by_number


class Explainer:
    def __init__(self, snapshot: Snapshot, plan: Plan) -> None:
        self._snapshot, self._plan = snapshot, plan

    def explain(self, name: str) -> Explanation | None:
        """The reasons of all that has this name, or None. The first kind found is the subject."""
        found = {
            "pod": [*self._pod(name)],
            "set": [*self._set(name)],
            "pool": [*self._pool(name)],
            "holder": [*self._holder(name)],
            "job": [*self._job(name)],
        }
        subject = next(filter(found.get, found), None)
        return Explanation(subject, name, [*chain(*found.values())]) if subject else None

    def pending_pods(self) -> Iterator[tuple[Pod, list[Explained]]]:
        """Each pending pod that has reasons, with them. Pods that are alike are explained once."""
        known: dict[object, list[Explained]] = {}
        for pod in self._snapshot.pods:
            if pod.node is None:
                sets = self._sets_by_pod.get(pod.name)
                kind = pod.template, self._plan.unplaced.get(pod.name), sets
                if kind not in known:
                    known[kind] = list(self._pending(pod))
                if known[kind]:
                    yield pod, known[kind]

    @cached_property
    def _sets_by_pod(self) -> dict[str, tuple[str, ...]]:
        found: dict[str, tuple[str, ...]] = {}
        for set_plan in self._plan.sets.values():
            for pod in set_plan.pods:
                found[pod] = (*found.get(pod, ()), set_plan.name)
        return found

    def _pod(self, name: str) -> Iterator[Explained]:
        for pod in (pod for pod in self._snapshot.pods if pod.name == name):
            if pod.node is None:
                yield from self._pending(pod)
            else:
                pool = next((it.name for it in self._plan.pools() if pod in it.view.pods), None)
                yield Explained.of(r.PodEnded() if pod.finished else r.Placed(pool))

    def _pending(self, pod: Pod) -> Iterator[Explained]:
        assert self._snapshot.record
        fleet, counted = self._snapshot.record.spec, self._sets_by_pod.get(pod.name, ())
        outcome = self._plan.pod_outcomes.get(pod.name)
        if unplaced := self._plan.unplaced.get(pod.name):
            yield from map(Explained.of, self._waiting.why_not(outcome) if outcome else [unplaced])
        if counted and outcome and outcome.lacking:
            yield from _about(self._plan.sets[counted[-1]], self._waiting.in_line(outcome))
        for set_plan in map(self._plan.sets.__getitem__, counted):
            has_ready_pool = any(
                pool.is_kept_for_pods and pool.view.ready for pool in set_plan.pools
            )
            if has_ready_pool and _has_its_target(set_plan):
                yield Explained.of(r.Unscheduled(pod.message), set_plan.name)
            else:
                yield from _about(set_plan, self._waiting.why_no_more(set_plan.name))
        for name in (name for name in sorted(fleet.sets) if name not in counted):
            misfits = [host.misfit(pod) for host in hosts(fleet, name).values()]
            if all(misfits) and misfits[0]:
                yield Explained.of(misfits[0], name)

    def _set(self, name: str) -> Iterator[Explained]:
        if (set_plan := self._plan.sets.get(name)) is None:
            return
        if set_plan.spec and not _has_its_target(set_plan):
            yield from _about(set_plan, self._waiting.why_no_more(set_plan.name))
        elif set_plan.skipped:
            yield Explained.of(r.SetSkipped(name, set_plan.skipped), name)
        yield Explained.of(r.Targeted(set_plan.target.pools, set_plan.target.basis), name)
        if set_plan.spec:
            yield Explained.of(self._waiting.pool_counts(name), name)
        for pool in set_plan.having(Disposition.RETAIN):
            lead = f"{pool.name} is wanted back, and kept by "
            yield Explained.of(pool.view.lease.user, name, lead)

    def _pool(self, name: str) -> Iterator[Explained]:
        if missing := self._plan.missing.get(name):
            yield Explained.of(missing)
        for set_plan in self._plan.sets.values():
            for pool in (pool for pool in set_plan.everything if pool.name == name):
                for lead, reason in self._pool_reasons(pool, set_plan):
                    yield Explained.of(reason, set_plan.name, lead)

    def _pool_reasons(self, pool: PoolPlan, set_plan: SetPlan) -> Iterator[tuple[str, Reason]]:
        view, lease = pool.view, pool.view.lease
        if set_plan.skipped:
            yield "", r.SetSkipped(set_plan.name, set_plan.skipped)
        if pool.reason:
            yield "it is wanted back: ", pool.reason
        for waits in (pool.verdict.waits, pool.obstacle, self._plan.held_back.get(pool.name)):
            if waits:
                yield "it stays for now: " if pool.reason else "", waits
        if lease.is_held or (lease.use.cooling and not view.creating):
            yield "it is kept by ", lease.user
        if lease.orders.drained:
            yield "", r.Drained()
        if view.creating:
            yield "", r.BeingCreated()
        elif view.pool and view.pool.slices is not None:
            yield "", r.HasSlices(view.pool.slices)
        elif view.running and not view.ready:
            yield "", short_of_hosts(lease, view.nodes)
        elif not (pool.reason or lease.is_held or set_plan.skipped):
            yield "", r.Idle(r.Targeted(set_plan.target.pools, set_plan.target.basis))

    def _holder(self, name: str) -> Iterator[Explained]:
        for set_plan in self._plan.sets.values():
            own = {it.name: it.view.lease for it in set_plan.pools if it.view.lease.holder == name}
            outcome = self._plan.assignment.of_job(set_plan.name, name)
            for request in (it for it in set_plan.asks if it.holder == name):
                yield from self._ask(set_plan, request, outcome) if outcome else ()
            if own:
                yield Explained.of(r.Holding(tuple(sorted(own, key=by_number))), set_plan.name)
            for pool, lease in own.items():
                if why := lease.why_no_work:
                    yield Explained.of(why, set_plan.name, f"{pool} is wanted back: ")

    def _job(self, name: str) -> Iterator[Explained]:
        """A Workload, a JobSet, a Job or a ProvisioningRequest: its ask, and then its pods."""
        asks = (it for it in self._snapshot.asks if it.relayed and name in it.relayed.names)
        for ask in asks:
            yield from self._holder(ask.holder)
        own = [pod for pod in self._snapshot.pods if name in (pod.job_set, pod.owner)]
        for pod in {pod.template: pod for pod in own if pod.node is None}.values():
            yield from self._pending(pod)
        placed = {pod.name for pod in own if pod.is_running}
        if placed:
            pools = {it.name for it in self._plan.pools() for p in it.view.pods if p.name in placed}
            yield Explained.of(r.Placed(", ".join(sorted(pools, key=by_number)) or None))

    def _ask(self, set_plan: SetPlan, request: AskLease, outcome: Outcome) -> Iterator[Explained]:
        told = request.reply.waiting if request.reply else ()
        if refused := [it for it in told if it.kind == r.FenceRefused.kind]:
            yield from (Explained.from_answer(it, set_plan.name) for it in refused)
        elif request.waiter:
            found = [*self._waiting.why(outcome)]
            if not request.reply:
                found = [r.NotAnswered(), *(it for it in found if it != r.NotAccepted())]
            yield from _about(set_plan, found)
        elif outcome.why and not outcome.is_demand:
            yield from _about(set_plan, self._waiting.why_not(outcome))
        else:
            leases = {pool.name: pool.view.lease for pool in set_plan.pools}
            slices = granted(outcome, leases, self._snapshot.nodes_of)
            yield Explained.of(r.Granted(slices, request.max), set_plan.name)
            if slices < request.max:
                yield from _about(set_plan, self._waiting.in_line(outcome))
                yield from _about(set_plan, self._waiting.why_no_more(set_plan.name))

    @cached_property
    def _waiting(self) -> WaitExplainer:
        assert self._plan.fleet
        return WaitExplainer(self._plan.fleet, self._plan.assignment, self._obstacles)

    def _obstacles(self, declared: DeclaredSet) -> list[Reason]:
        plan, set_plan = self._plan, self._plan.sets[declared.name]
        obstacles = [
            set_plan.skipped and r.SetSkipped(set_plan.name, set_plan.skipped),
            *set_plan.obstacles,
            *(plan.held_back.get(new.name) for new in set_plan.creates),
            r.AwaitingDeletes(set_plan.deferred) if set_plan.deferred else None,
            plan.outage if any(pool.view.down for pool in set_plan.pools) else None,
        ]
        return list(filter(None, obstacles))


def _has_its_target(set_plan: SetPlan) -> bool:
    return set_plan.running >= set_plan.target.pools


def _about(set_plan: SetPlan, found: Iterable[Reason]) -> Iterator[Explained]:
    return (Explained.of(reason, set_plan.name) for reason in found)
