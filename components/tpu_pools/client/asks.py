"""Turning a call of `acquire` or `request` into an ask."""

from dataclasses import replace
from typing import NamedTuple

from tpu_pools.client import arguments
from tpu_pools.client.arguments import Duration
from tpu_pools.client.ask_handle import AskHandle
from tpu_pools.client.context import ClientContext
from tpu_pools.client.deadline import AcquireDeadline
from tpu_pools.client.lease import AsyncLease
from tpu_pools.client.request import AsyncRequest
from tpu_pools.errors import SpecError
from tpu_pools.model.stored.ask_lease import LONGEST_DURATION, AskLease
from tpu_pools.model.stored.record import Record
from tpu_pools.provisioner.rounds import Provisioner
from tpu_pools.spec.scaling import Load, ScalingPolicy, parse_policy


class Terms(NamedTuple):
    """The arguments that both calls have, not yet checked."""

    set: str
    holder: str
    priority: int
    team: str | None
    duration: Duration | None


class Asks:
    """Opens one client's leases and requests."""

    def __init__(self, provisioner: Provisioner) -> None:
        self._provisioner = provisioner
        self._context: ClientContext | None = None

    async def request(self, terms: Terms, scaling: ScalingPolicy) -> AsyncRequest:
        policy = parse_policy(scaling)
        context, record = await self._open()
        spec, (least, most) = record.live_set(arguments.name_of("set", terms.set)), policy.bounds
        if policy.windows:
            raise SpecError.at("scaling.schedule", "is for a set, not a request; remove it")
        draft = await _draft(context, record, terms)
        arguments.within_cap("scaling.min", least, spec, draft.team, record.spec)
        wanted = policy.ask(Load(requested=most, time=context.store.clock.now()))
        arguments.within("scaling.min", least, terms.set, spec, least=0)
        handle = AskHandle(context, draft)
        await handle.put(min=least, max=min(max(wanted, least), most))
        return AsyncRequest(handle, policy, spec.preemption is not None)

    async def acquire(
        self, terms: Terms, slices: int, timeout: Duration | None, ttl: Duration | None
    ) -> AsyncLease:
        deadline = AcquireDeadline(
            arguments.name_of("set", terms.set),
            arguments.holder(terms.holder),
            arguments.whole("slices", slices),
            arguments.optional_duration("timeout", timeout),
        )
        context, record = await deadline.through_outage(self._open)
        spec = record.last_spec(terms.set) or record.live_set(terms.set)
        if terms.duration is None:
            usual = min(record.spec.limits.lease_duration, LONGEST_DURATION)
            terms = terms._replace(duration=usual)
        draft = await deadline.through_outage(lambda: _draft(context, record, terms))
        draft = replace(draft, waiter=True, ttl=arguments.optional_duration("ttl", ttl))
        lease = AsyncLease(context, spec, draft)
        await lease._attach(deadline, record)
        return lease

    async def aclose(self) -> None:
        if self._context:
            await self._context.aclose()

    async def _open(self) -> tuple[ClientContext, Record]:
        store = await self._provisioner.cloud.store()
        context = self._context = self._context or ClientContext(store, self._provisioner.granting)
        async with context.waiters_slots:
            return context, await store.record()


async def _draft(context: ClientContext, record: Record, terms: Terms) -> AskLease:
    """An ask for no slices yet."""
    store = context.store
    return AskLease(
        set=terms.set,
        team=arguments.team(terms.team, record.spec),
        holder=arguments.holder(terms.holder),
        priority=arguments.priority(terms.priority),
        duration=arguments.lifetime("duration", terms.duration),
        owner=await store.caller.user(),
        actor=await store.caller.actor(),
        since=store.clock.latest(),
        min=0,
        max=0,
    )
