"""Why a pod, a holder, a pool or a set is as it is."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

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
        """If a holder has the name of a pod, a set or a pool, it comes after those."""
        ways = {"pod": self._pod, "set": self._set, "pool": self._pool, "holder": self._holder}
        ways["job"] = self._job
        found = {subject: list(way(name)) for subject, way in ways.items()}
        subject = next(filter(found.get, ways), None)
        return (
            Explanation(subject, name, [it for each in found.values() for it in each])
            if subject
            else None
        )

    def pending_pods(self) -> Iterator[tuple[Pod, list[Explained]]]:
        """Pods that are alike are explained once."""
        known: dict[object, list[Explained]] = {}
        for pod in self._snapshot.pods:
            if pod.node is None:
                kind = pod.template, self._plan.unplaced.get(pod.name), self._sets_of.get(pod.name)
                if kind not in known:
                    known[kind] = list(self._pending(pod))
                if known[kind]:
                    yield pod, known[kind]

    @cached_property
    def _sets_of(self) -> dict[str, tuple[str, ...]]:
        found: dict[str, tuple[str, ...]] = {}
        for each in self._plan.sets.values():
            for pod in each.pods:
                found[pod] = (*found.get(pod, ()), each.name)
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
        fleet, counted = self._snapshot.record.spec, self._sets_of.get(pod.name, ())
        outcome = self._plan.pod_outcomes.get(pod.name)
        if unplaced := self._plan.unplaced.get(pod.name):
            yield from map(Explained.of, self._waiting.why_not(outcome) if outcome else [unplaced])
        if counted and outcome and outcome.lacking:
            yield from _in(self._plan.sets[counted[-1]], self._waiting.in_line(outcome))
        for each in map(self._plan.sets.__getitem__, counted):
            if any(pool.awaited and pool.view.ready for pool in each.pools) and _has_its_target(
                each
            ):
                yield Explained.of(r.Unscheduled(pod.message), each.name)
            else:
                yield from _in(each, self._why_short(each))
        for name in (name for name in sorted(fleet.sets) if name not in counted):
            misfits = [host.misfit(pod) for host in hosts(fleet, name).values()]
            if all(misfits) and misfits[0]:
                yield Explained.of(misfits[0], name)

    def _set(self, name: str) -> Iterator[Explained]:
        if (each := self._plan.sets.get(name)) is None:
            return
        if each.spec and not _has_its_target(each):
            yield from _in(each, self._why_short(each))
        elif each.left_alone:
            yield Explained.of(r.LeftAlone(name, each.left_alone), name)
        yield Explained.of(r.Targeted(each.target.pools, each.target.basis), name)
        if each.spec:
            yield Explained.of(self._waiting.standing(name), name)
        for pool in each.having(Disposition.RETAIN):
            yield Explained.of(
                pool.view.lease.user, name, f"{pool.name} is wanted back, and kept by "
            )

    def _pool(self, name: str) -> Iterator[Explained]:
        if missing := self._plan.missing.get(name):
            yield Explained.of(missing)
        for each in self._plan.sets.values():
            for pool in (pool for pool in each.everything if pool.name == name):
                yield from (Explained.of(it, each.name, lead) for lead, it in self._of(pool, each))

    def _of(self, pool: PoolPlan, each: SetPlan) -> Iterator[tuple[str, Reason]]:
        view, lease = pool.view, pool.view.lease
        if each.left_alone:
            yield "", r.LeftAlone(each.name, each.left_alone)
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
        elif not (pool.reason or lease.is_held or each.left_alone):
            yield "", r.Idle(r.Targeted(each.target.pools, each.target.basis))

    def _holder(self, name: str) -> Iterator[Explained]:
        for each in self._plan.sets.values():
            own = {it.name: it.view.lease for it in each.pools if it.view.lease.holder == name}
            outcome = self._plan.assignment.of_job(each.name, name)
            for request in (it for it in each.requests if it.holder == name):
                yield from self._ask(each, request, outcome) if outcome else ()
            if own:
                yield Explained.of(r.Holding(tuple(sorted(own, key=by_number))), each.name)
            for pool, lease in own.items():
                if why := lease.why_no_work:
                    yield Explained.of(why, each.name, f"{pool} is wanted back: ")

    def _job(self, name: str) -> Iterator[Explained]:
        """A Workload, a JobSet, a Job or a ProvisioningRequest: its ask, and then its pods."""
        asks = (it for it in self._snapshot.requests if it.relayed and name in it.relayed.names)
        for ask in asks:
            yield from self._holder(ask.holder)
        own = [pod for pod in self._snapshot.pods if name in (pod.job_set, pod.owner)]
        for pod in {pod.template: pod for pod in own if pod.node is None}.values():
            yield from self._pending(pod)
        placed = {pod.name for pod in own if pod.is_running}
        pools = (
            it.name for it in self._plan.pools() if any(p.name in placed for p in it.view.pods)
        )
        if placed:
            yield Explained.of(r.Placed(", ".join(sorted(pools, key=by_number)) or None))

    def _ask(self, each: SetPlan, request: AskLease, outcome: Outcome) -> Iterator[Explained]:
        told = request.reply.waiting if request.reply else ()
        if refused := [it for it in told if it.kind == r.FenceRefused.kind]:
            yield from (Explained.told(it, each.name) for it in refused)
        elif request.waiter:
            found = self._waiting.why(outcome)
            yield from _in(each, [] if request.reply else [r.NotAnswered()])
            yield from _in(each, (it for it in found if request.reply or it != r.NotAccepted()))
        elif outcome.why and not outcome.is_demand:
            yield from _in(each, self._waiting.why_not(outcome))
        else:
            leases = {pool.name: pool.view.lease for pool in each.pools}
            slices = granted(outcome, leases, self._snapshot.nodes_of)
            yield Explained.of(r.Granted(slices, request.max), each.name)
            if slices < request.max:
                yield from _in(each, [*self._waiting.in_line(outcome), *self._why_short(each)])

    def _why_short(self, each: SetPlan) -> Sequence[Reason]:
        return self._waiting.why_no_more(each.name)

    @cached_property
    def _waiting(self) -> WaitExplainer:
        assert self._plan.fleet
        return WaitExplainer(self._plan.fleet, self._plan.assignment, self._obstacles)

    def _obstacles(self, declared: DeclaredSet) -> list[Reason]:
        plan, each = self._plan, self._plan.sets[declared.name]
        obstacles = [
            each.left_alone and r.LeftAlone(each.name, each.left_alone),
            *each.obstacles,
            *(plan.held_back.get(new.name) for new in each.creates),
            r.AwaitingDeletes(each.deferred) if each.deferred else None,
            plan.outage if any(pool.view.down for pool in each.pools) else None,
        ]
        return list(filter(None, obstacles))


def _has_its_target(each: SetPlan) -> bool:
    return each.running >= each.target.pools


def _in(each: SetPlan, found: Iterable[Reason]) -> Iterator[Explained]:
    return (Explained.of(reason, each.name) for reason in found)
