"""The next step for one ProvisioningRequest: a change to its ask, or a condition to set.

The relay plays the part of a job that holds a lease. It keeps nothing in memory between steps, so
any replica can carry on after any crash.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from tpu_pools.model import reasons
from tpu_pools.model.pods import Requirement, Toleration
from tpu_pools.model.provisioning import FAILED, PROVISIONED, Condition, ProvisioningRequest
from tpu_pools.model.reasons import Reason, Wording
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.base import TICK
from tpu_pools.model.stored.relayed import PodSet, Relayed
from tpu_pools.relay.holdings import Holdings
from tpu_pools.relay.placing import Placement, place
from tpu_pools.relay.state import RelayState
from tpu_pools.spec.names import SET_LABEL, fence_id
from tpu_pools.spec.values import clipped, counted


@dataclass(frozen=True, slots=True)
class RelayStep:
    """An ask to save, a condition to set on the request, or a need to read its PodTemplates."""

    ask: AskLease | None = None
    condition: Condition | None = None
    needs_templates: bool = False

    def __bool__(self) -> bool:
        return bool(self.ask or self.condition or self.needs_templates)


class RelayPlanner:
    def __init__(self, snapshot: Snapshot, words: Wording) -> None:
        assert snapshot.record
        self._snapshot, self._fleet, self._words = snapshot, snapshot.record.spec, words
        self._held = Holdings(snapshot)
        self._place = cache(lambda *request: place(self._fleet, *request))

    def of(self, state: RelayState) -> RelayStep:
        """The next step, leaving out a condition that the request already has."""
        request = state.request
        if request and not state.is_running(request.workload and request.workload.uid):
            # Kueue may keep the request of an evicted job, and would admit the job again on it.
            stale = self._waiting(reasons.WorkloadEnded()) if request.has(PROVISIONED) else None
            return replace(self._next(replace(state, request=None)), condition=stale)
        step = self._next(state)
        if request is None or not (new := step.condition):
            return replace(step, condition=None)
        if request.has(PROVISIONED) and request.fence == fence_id(state.holder):
            # Kueue would hold back a running job's new pods if this were taken back.
            return step if new.type == FAILED else replace(step, condition=None)
        is_current = request.conditions.get(new.type) == new and not new.holds
        return replace(step, condition=None) if is_current else step

    def _next(self, state: RelayState) -> RelayStep:
        ask, request = state.ask, state.request
        if ask and ask.done:
            return RelayStep()  # A grant pass removes it.
        if state.is_new and state.pod_sets is None:
            return RelayStep(needs_templates=True)
        if ask is None:
            return self._first_ask(state, request) if request else self._ask_from_holds(state)
        assert ask.relayed
        known, held_in = ask.relayed, self._held.set_of(ask.holder)
        if held_in and not self._held.of(ask.holder, ask.set):
            # The ask is from a backup, and the fences show where it has been served since.
            return self._ask_again(ask, ask.max, set=held_in, has=None)
        if request and state.is_new:
            if isinstance(state.pod_sets, Reason) and state.is_running(known.workload_uid):
                return RelayStep(condition=self._unreadable(request, state.pod_sets))
            if state.pod_sets != known.pod_sets or not state.is_running(known.workload_uid):
                return self._wind_down(ask)
        is_on_its_quota = known.workload_uid is not None and known.reserved_at == state.reserved_at
        is_wanted = request or (is_on_its_quota and _has_been_served(ask))
        if not (is_wanted and state.is_running(known.workload_uid)):
            return self._wind_down(ask)
        if request and (current := _with_request(known, request, state)) != known:
            return RelayStep(replace(ask, relayed=current))
        priority = state.workload.priority if state.workload else ask.priority
        return self._reconcile(ask, known, priority)

    def _first_ask(self, state: RelayState, request: ProvisioningRequest) -> RelayStep:
        assert state.pod_sets is not None
        if isinstance(state.pod_sets, Reason):
            return RelayStep(condition=self._unreadable(request, state.pod_sets))
        # After a restore its holds may still be there, in any of the sets that fit.
        held_in, team = self._held.set_of(state.holder), self._fleet.team_of(request.namespace)
        if isinstance(found := self._place(state.pod_sets, state.holder, team), Reason):
            return RelayStep(condition=None if held_in else self._failed(found))
        relayed = Relayed(namespace=request.namespace, pod_sets=state.pod_sets, slices=found.slices)
        relayed = _with_request(relayed, request, state)
        return RelayStep(self._ask(state, relayed, held_in or found.sets[0], request.made))

    def _ask_from_holds(self, state: RelayState) -> RelayStep:
        """After a restore, an ask for what a running job holds, if its request has gone."""
        held, workload = self._held.of(state.holder), state.workload
        if not (held and workload) or workload.has_ended:
            return RelayStep()
        set_name, hosts = held[0].set, sum(it.facts.hosts for it in held)
        terms = ((Requirement(SET_LABEL, "In", (set_name,)),),)
        pods = PodSet(count=hosts, chips=0, terms=terms, tolerations=(Toleration("", "Exists"),))
        relayed = Relayed(
            namespace=workload.namespace,
            reserved_at=state.reserved_at,
            pod_sets=(pods,),
            slices=len(held),
        )
        ask = self._ask(state, relayed, set_name, self._snapshot.now)
        return RelayStep(replace(ask, has=tuple(it.pool for it in held)))

    def _ask(self, state: RelayState, relayed: Relayed, set_name: str, since: float) -> AskLease:
        workload, job = state.workload, state.workload and state.workload.job
        if workload:
            relayed = replace(relayed, workload=workload.name, workload_uid=workload.uid)
        return AskLease(
            set=set_name,
            holder=state.holder,
            actor=f"{job.kind} {relayed.namespace}/{job.name}" if job else state.holder,
            waiter=True,
            serial=self._serial(state.holder),
            min=relayed.slices,
            max=relayed.slices,
            priority=workload.priority if workload else 0,
            team=self._fleet.team_of(relayed.namespace),
            since=since,
            renewed=self._snapshot.now,
            relayed=replace(relayed, job=job.name if job else None),
        )

    def _reconcile(self, ask: AskLease, known: Relayed, priority: int) -> RelayStep:
        """Keep the ask asking for all its slices, in a set that can serve it."""
        found: Placement | Reason = self._place(known.pod_sets, ask.holder, ask.team)
        held = [lease.pool for lease in self._held.of(ask.holder, ask.set)]
        if isinstance(found, Reason) or ask.set not in found.sets or known.slices != found.slices:
            if not held:
                return self._move(ask, known, found)
            is_used = any(self._held.has_pods(ask.holder, it, dying=False) for it in held)
            if len(held) < known.slices and not is_used:  # Its set can never make it whole again.
                return self._ask_again(ask, 0, has=()) if ask.max else RelayStep()
        if ask.reply is None:
            return RelayStep()
        kept = [pool for pool in ask.reply.slices if not self._held.is_useless(ask.holder, pool)]
        has_lost = ask.reply.losses or len(kept) < len(ask.reply.slices)
        is_declared = ask.set in self._fleet.sets
        if has_lost or ask.max != known.slices or (ask.cancelled and is_declared):
            has = tuple(kept) if _has_been_served(ask) else None
            return self._ask_again(ask, known.slices, has=has)
        if ask.is_open:
            why = "; ".join(it.message for it in ask.reply.waiting)
            slices = counted(ask.max, "slice")
            return RelayStep(
                replace(ask, priority=priority) if priority != ask.priority else None,
                _condition(PROVISIONED, "Waiting", f"waits for {slices} of set {ask.set}: {why}"),
            )
        is_up = ask.reply.served and all(map(self._held.is_whole, kept))
        provisioned = _condition(PROVISIONED, PROVISIONED, f"holds {', '.join(kept)}", True)
        return RelayStep(condition=provisioned if is_up else None)

    def _move(self, ask: AskLease, known: Relayed, found: Placement | Reason) -> RelayStep:
        if isinstance(found, Reason):
            return RelayStep(condition=self._failed(found))
        set_name = ask.set if ask.set in found.sets else found.sets[0]
        relayed = replace(known, slices=found.slices)
        return self._ask_again(ask, found.slices, set=set_name, relayed=relayed)

    def _wind_down(self, ask: AskLease) -> RelayStep:
        """Ask for no more, and release what is held once the job's pods have left."""
        held = tuple(lease.pool for lease in self._held.of(ask.holder, ask.set))
        if not any(self._held.has_pods(ask.holder, pool, dying=True) for pool in held):
            return self._ask_again(ask, 0, has=(), done=True)
        return self._ask_again(ask, len(held), has=held) if ask.max > len(held) else RelayStep()

    def _ask_again(self, ask: AskLease, slices: int, **fields: Any) -> RelayStep:
        serial = self._serial(ask.holder, ask.serial)
        ask = replace(ask, serial=serial, min=slices, max=slices, cancelled=None, **fields)
        return RelayStep(ask)

    def _serial(self, holder: str, last: float = 0.0) -> float:
        """A generation later than any that the holder's holds record, whatever the clocks say."""
        own = self._held.of(holder)
        last = max([last, *(it.use.hold.serial for it in own if it.use.hold)])
        return round(max(self._snapshot.now, last + TICK), 6)

    def _unreadable(self, request: ProvisioningRequest, why: Reason) -> Condition | None:
        """The condition for unusable templates. A missing one gets a moment to appear."""
        if request.has(PROVISIONED):
            return None
        is_early = self._snapshot.now < request.made + self._fleet.limits.retry_after
        return self._waiting(why) if why.is_brief and is_early else self._failed(why)

    def _waiting(self, why: Reason) -> Condition:
        return _condition(PROVISIONED, "Waiting", self._words(why))

    def _failed(self, why: Reason) -> Condition:
        return _condition(FAILED, why.kind.title().replace("-", ""), self._words(why), True)


def _with_request(known: Relayed, request: ProvisioningRequest, state: RelayState) -> Relayed:
    return replace(
        known, request=request.name, request_uid=request.uid, reserved_at=state.reserved_at
    )


def _has_been_served(ask: AskLease) -> bool:
    return ask.has is not None or bool(ask.reply and ask.reply.served)


def _condition(type: str, reason: str, message: str, holds: bool = False) -> Condition:
    return Condition(type, holds, reason, clipped(message, 2000))
