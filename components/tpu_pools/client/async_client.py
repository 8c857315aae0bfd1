"""`AsyncFleetClient`: a fleet's sizes and leases, from a script."""

import math
from collections.abc import Coroutine, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar

from tpu_pools.client import arguments, freezing, history, orders, sizing
from tpu_pools.client.arguments import Duration
from tpu_pools.client.ask_handle import AskHandle
from tpu_pools.client.context import ClientContext
from tpu_pools.client.deadline import AcquireDeadline
from tpu_pools.client.explaining import explain
from tpu_pools.client.history import AsyncWatch
from tpu_pools.client.lease import AsyncLease
from tpu_pools.client.request import AsyncRequest
from tpu_pools.errors import PermissionDenied, SpecError
from tpu_pools.kube.store import FleetStore, no_fleet
from tpu_pools.leasing.holds import as_a_round_would_see
from tpu_pools.leasing.transitions import Ttl
from tpu_pools.model.plan import Plan
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.model.stored.ask_lease import LIFETIME, LONGEST_DURATION, AskLease
from tpu_pools.model.stored.freeze import Freeze, Write
from tpu_pools.model.stored.ledger import HistoryEvent
from tpu_pools.model.stored.pins import Bound, Pin, Pins
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.record import Record
from tpu_pools.planner.goal import Goal
from tpu_pools.planner.pipeline import plan
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.converge import Run
from tpu_pools.provisioner.rounds import Provisioner
from tpu_pools.report.explanation import Explanation
from tpu_pools.report.history import pin_words
from tpu_pools.report.leases import LeaseStatus, lease_statuses
from tpu_pools.report.outcome import failure_of_up
from tpu_pools.report.reasons import words
from tpu_pools.report.status import FleetStatus, status_of
from tpu_pools.report.usage import KEYS, By, UsageRow
from tpu_pools.spec import names
from tpu_pools.spec.cluster import Cluster
from tpu_pools.spec.fleet import Limits
from tpu_pools.spec.scaling import Load, ScalingPolicy, parse_policy
from tpu_pools.spec.values import show

if TYPE_CHECKING:
    from google.auth.credentials import Credentials


Handle = TypeVar("Handle", AsyncLease, AsyncRequest, AsyncWatch)


class Opening(Generic[Handle]):
    """Either await this, or use it in `async with`."""

    def __init__(self, opening: Coroutine[Any, Any, Handle]) -> None:
        self._opening: Coroutine[Any, Any, Handle] = opening

    def __await__(self) -> Generator[Any, None, Handle]:
        return self._opening.__await__()

    async def __aenter__(self) -> Handle:
        self._handle: Handle = await self._opening
        return self._handle

    async def __aexit__(self, *error: object) -> None:
        await self._handle.__aexit__(*error)


class AsyncFleetClient:
    """`FleetClient` for asyncio: the same calls as coroutines, with `aclose` for `close`.

    Use `acquire`, `request` and `watch` with `await`, or in `async with`.
    """

    def __init__(
        self,
        fleet: str,
        *,
        cluster: Cluster | Mapping[str, Any] | str,
        credentials: "Credentials | None" = None,
    ) -> None:
        try:
            fleet = names.fleet_name(fleet)
        except ValueError as error:
            raise SpecError.at("fleet", str(error)) from None
        self._connect(Provisioner(Cloud(fleet, Cluster.parse(cluster), credentials)))

    @classmethod
    def over(cls, provisioner: Provisioner) -> Self:
        """Make a client on existing connections, such as a simulation's."""
        client = cls.__new__(cls)
        client._connect(provisioner)
        return client

    def _connect(self, provisioner: Provisioner) -> None:
        self.provisioner = provisioner
        self.fleet, self.cluster = provisioner.cloud.fleet, provisioner.cloud.cluster
        self._context: ClientContext | None = None

    async def status(self) -> FleetStatus:
        """Read the fleet's sets, pools, reservations and warnings. Writes nothing."""
        snapshot, planned = await self._look()
        pools = (pool.view.pool for pool in planned.pools() if pool.view.pool)
        dates = await self.provisioner.cloud.gke.end_of_support(
            pools, extended=snapshot.traits.extended_support
        )
        return status_of(replace(snapshot, end_of_support=dates), planned)

    async def why(self, name: str) -> Explanation:
        """Explain the state of a pod or job (`NAMESPACE/NAME`), a holder, a pool or a set."""
        if not isinstance(name, str) or not name:
            raise SpecError.at("name", f"{show(name)} is not a name; give one as text")
        return await explain(await self.provisioner.cloud.store(), *await self._look(), name)

    async def history(
        self, name: str | None = None, *, since: Duration | date | None = "24h"
    ) -> list[HistoryEvent]:
        """List the events of a set, pool, holder or team, or of the whole fleet, oldest first.

        `since` is how long ago (`"12h"`, `"30d"`), a date or a `datetime`; `None` gives all that is
        kept.
        """
        name = name if name is None else arguments.name_of("name", name)
        start = None if since is None else arguments.since("since", since)
        return await history.history(self.provisioner.cloud, name, start)

    def watch(self, name: str | None = None) -> Opening[AsyncWatch]:
        """Stream the history's events from now on. Use it in `with`, and iterate."""

        async def begin() -> AsyncWatch:
            chosen = name if name is None else arguments.name_of("name", name)
            return await AsyncWatch(*await self._open(), chosen).open()

        return Opening(begin())

    async def usage(
        self,
        *,
        since: date | str | None = None,
        until: date | str | None = None,
        by: By | Sequence[By] = "team",
    ) -> list[UsageRow]:
        """Sum chip-hours and cost by one key or a list of keys, for this month by default.

        `since` and `until` are days in UTC, both included. `since` may also be days ago, as in
        `"30d"`.
        """
        first, last = (
            arguments.days_ago(since) or arguments.day("since", since),
            arguments.day("until", until),
        )
        if isinstance(first, date) and last and first > last:
            raise SpecError.at("since", f"{first} is after until, {last}; swap them")
        keys: Any = list(by) if isinstance(by, list | tuple) else [by]
        if not keys or any(key not in KEYS for key in keys):
            raise SpecError.at("by", f"{show(by)} cannot be used; give any of {', '.join(KEYS)}")
        return await history.usage(self.provisioner.cloud, first, last, [*dict.fromkeys(keys)])

    async def reconcile(self, *, wait: bool = True, timeout: Duration | None = None) -> FleetStatus:
        """Run rounds until every set is at its target, and return the fleet's status.

        A shortfall raises `NodePoolCreationError` or `NodePoolDeletionError`. With `wait=False` the
        call returns once the work is sent. `timeout` defaults to the fleet's.
        """
        _, record = await self._open_patiently(arguments.switch("wait", wait), timeout)
        run = self._run(record, timeout)
        if not wait:
            last = await run.send()
        else:
            ending = await run.until(Goal(adopts=False))
            last = ending.last
            if error := failure_of_up(last.plan, ending.remaining, waited=True):
                raise error
        if last.snapshot.record is None:
            raise no_fleet(self.fleet)
        return status_of(last.snapshot, last.plan)

    async def create_pools_to(
        self,
        set: str,
        pools: int,
        *,
        wait: bool = True,
        timeout: Duration | None = None,
        ttl: Duration | None = "1h",
        owner: str | None = None,
        reason: str | None = None,
    ) -> int:
        """Pin the set to at least `pools` for `ttl`, run rounds, and return how many pools run.

        `pools` must be within the set's bounds, and `ttl=None` lasts until `unpin`. `owner` names
        the pin for `unpin`, and `reason` goes in the history. A shortfall raises
        `NodePoolCreationError`. `wait` and `timeout` are as for `reconcile`.
        """
        run = await self._pin(set, Bound(pools, owner=owner), ttl, wait, timeout, reason)
        return await sizing.grow(run, set, pools, wait=wait)

    async def delete_pools_above(
        self,
        set: str,
        pools: int,
        *,
        wait: bool = True,
        timeout: Duration | None = None,
        ttl: Duration | None = None,
        owner: str | None = None,
        reason: str | None = None,
    ) -> int:
        """Pin the set to at most `pools`, run rounds, and return how many more than that remain.

        The pin lasts for `ttl`, or else until `unpin`. The call waits for a cooling pool but not
        for a held one: it raises `NodePoolDeletionError`, which names the holder. The other
        arguments are as for `create_pools_to`.
        """
        run = await self._pin(set, Bound(pools, None, True, owner), ttl, wait, timeout, reason)
        return await sizing.shrink(run, set, pools, wait=wait)

    async def unpin(self, set: str, *, owner: str | None = None) -> None:
        """Remove one owner's pins from the set, or all of them, from the next round on."""
        arguments.owner(owner)
        store, record = await self._open()
        record.live_set(arguments.name_of("set", set))
        run = self._run(record, None)
        if await sizing.change_pin(
            run, store, set, lambda it: it.without(owner) if owner else Pin()
        ):
            await self._note("unpinned", set, owner and f"those of {owner}")

    async def freeze(
        self,
        set: str | None = None,
        *,
        reason: str,
        ttl: Duration | None = None,
        only: Literal["creates", "deletes"] | None = None,
    ) -> Freeze:
        """Stop all writes to GKE, or `only` creates or deletes, for a set or the whole fleet.

        The freeze binds every process, and lasts for `ttl` or until `thaw`. Leases go on. The call
        returns once nothing that was sent earlier can still reach GKE.
        """
        arguments.reason(reason)
        if only not in (None, Write.CREATES, Write.DELETES):
            raise SpecError.at("only", f"{show(only)} cannot be used; give creates or deletes")
        if (lasts := arguments.optional_duration("ttl", ttl)) == 0:
            raise SpecError.at("ttl", "0 is no time at all; give one such as 2h, or leave it out")
        store, record = await self._open()
        arguments.known_set(set, record, optional=True)
        by, now = await store.caller.name(), store.clock.latest()
        until = None if lasts is None else now + lasts
        new = Freeze(set=set, only=only, reason=reason, by=by, since=now, until=until)
        await freezing.freeze(self._run(record, None), new)
        await self._note("frozen", set, reason)
        return new

    async def thaw(self, set: str | None = None) -> list[Freeze]:
        """Lift a set's own freezes, or all freezes, and return those that remain."""
        store = await self.provisioner.cloud.store()
        before = (await store.writer()).freezes
        if set is None or all(it.set != set for it in before):
            arguments.known_set(set, await store.record(), optional=True)
        left = await freezing.thaw(Run(self.provisioner, Limits(), math.inf), set)
        if len(left) < len(before):
            await self._note("thawed", set, None)
        return left

    def request(
        self,
        set: str,
        *,
        holder: str,
        scaling: ScalingPolicy,
        priority: int = 0,
        team: str | None = None,
        duration: Duration = LIFETIME,
    ) -> Opening[AsyncRequest]:
        """Ask for slices as demand, without holding any, until the request is cancelled.

        `scaling` says how many slices the job could use. The request is renewed in the background,
        and outlives its last renewal by `duration`. The other arguments, and the need for an
        autoscaler, are as for `acquire`.
        """

        async def send() -> AsyncRequest:
            policy = parse_policy(scaling)
            context, record = await self._open_to_ask()
            store = context.store
            spec, (least, most) = record.live_set(arguments.name_of("set", set)), policy.bounds
            if policy.windows:
                raise SpecError.at("scaling.schedule", "is for a set, not a request; remove it")
            known = arguments.team(team, record.spec)
            arguments.within_cap("scaling.min", least, spec, known, record.spec)
            draft = await self._draft(store, set, holder, priority, known, duration)
            wanted = policy.ask(Load(requested=most, time=store.clock.now()))
            arguments.within("scaling.min", least, set, spec, least=0)
            asking = AskHandle(context, draft)
            await asking.put(min=least, max=min(max(wanted, least), most))
            return AsyncRequest(asking, policy, spec.preemption is not None)

        return Opening(send())

    def acquire(
        self,
        set: str,
        *,
        holder: str,
        slices: int = 1,
        priority: int = 0,
        team: str | None = None,
        timeout: Duration | None = "45m",
        ttl: Duration | None = None,
        duration: Duration | None = None,
    ) -> Opening[AsyncLease]:
        """Lease `slices` ready slices in one zone, all or none, or re-attach to the holder's lease.

        - `holder` is the job's name. The set and the holder together identify the lease.
        - `slices` may not exceed the set's maximum, or the team's.
        - `priority` is the place in the line: higher is served first, then older.
        - `team` is whose quota the lease uses.
        - `timeout` is when to raise `LeaseTimeout`. `0` tries once, and `None` waits for ever.
        - `ttl` is how long the pools stay after the lease ends. The default is the set's
          `ttlAfterFinished`.
        - `duration` is how long the lease outlives its last renewal, from `2s` to `168h`. The
          default is `limits.leaseDuration`.

        A waiter holds no pool, so gangs cannot deadlock. It waits through an outage of Kubernetes,
        within `timeout`. `LeaseCancelled` is raised if the set is removed, if an operator cancels
        the wait, or if a pool that was being created for it is marked for deletion.

        The call creates no pools: the set grows only while something runs rounds, such as
        `tpu-pools autoscale`. A caller with only the job role also needs an autoscaler to answer
        it.

        A restarted job re-attaches by passing the same set and holder, as the same Kubernetes user.
        Even after the lease has expired it gets the same pools, unless somebody else has had them
        since.
        """

        async def win() -> AsyncLease:
            patience = AcquireDeadline(
                arguments.name_of("set", set),
                arguments.holder(holder),
                arguments.whole("slices", slices),
                arguments.optional_duration("timeout", timeout),
            )
            context, record = await patience.through_outage(self._open_to_ask)
            spec = record.last_spec(set) or record.live_set(set)
            usual = min(record.spec.limits.lease_duration, LONGEST_DURATION)
            lasts = usual if duration is None else duration
            known = arguments.team(team, record.spec)
            draft = await patience.through_outage(
                lambda: self._draft(context.store, set, holder, priority, known, lasts)
            )
            draft = replace(draft, waiter=True, ttl=arguments.optional_duration("ttl", ttl))
            lease = AsyncLease(context, spec, draft)
            await lease.attach(patience, record)
            return lease

        return Opening(win())

    async def leases(self, set: str | None = None) -> list[LeaseStatus]:
        """List who holds which pools, in one set or in all. Reads only Kubernetes."""
        seen = await self.provisioner.observer.of_kubernetes(with_pods=False)
        if seen.record is None:
            raise no_fleet(self.fleet)
        arguments.known_set(set, seen.record, optional=True)
        return [it for it in lease_statuses(as_a_round_would_see(seen)) if set in (None, it.set)]

    async def release(self, set: str, *, holder: str, reason: str | None = None) -> list[str]:
        """End any holder's lease and wait, and return its pools. Its pods still hold them."""
        arguments.optional_reason(reason)
        await self.cancel(set, holder=holder)
        store, record = await self._open()
        pools = await orders.release(store, set, holder, Ttl.of(record.last_spec(set)), reason)
        with suppress(PermissionDenied):  # Then an autoscaler lifts the fences.
            await self.provisioner.granting.tend()
        return pools

    async def cancel(self, set: str, *, holder: str) -> bool:
        """End a holder's wait or request, but not its lease, and return whether it had one.

        The holder's process need not be alive.
        """
        arguments.holder(holder)
        store, record = await self._open()
        arguments.known_set(set, record)
        return await self._run(record, None).patiently(lambda: orders.end_wait(store, set, holder))

    async def drain(self, pool: str, *, undo: bool = False, reason: str | None = None) -> None:
        """Close a pool to new work, or reopen it with `undo`. What runs on it stays."""
        drained = not arguments.switch("undo", undo)
        arguments.name_of("pool", pool)
        arguments.optional_reason(reason)
        store, _ = await self._open()
        for lease in await orders.mark(store, pool, drained=drained):
            await self._note("drained" if drained else "undrained", lease.set, reason, lease)
        await self.reconcile(wait=False)

    async def replace(
        self,
        pool: str,
        *,
        force: bool = False,
        wait: bool = True,
        timeout: Duration | None = None,
        reason: str | None = None,
    ) -> FleetStatus:
        """Delete a pool once it is free, or at once with `force`, so that its set gets a new one.

        `force` evicts the pool's job. `wait`, `timeout` and the result are as for `reconcile`.
        """
        arguments.switch("force", force)
        arguments.name_of("pool", pool)
        arguments.optional_reason(reason)
        store, _ = await self._open_patiently(arguments.switch("wait", wait), timeout)
        if force:
            await orders.evict(self.provisioner.cloud, pool, reason)
        for lease in () if force else await orders.mark(store, pool, condemned=True):
            await self._note("condemned", lease.set, reason, lease)
        return await self.reconcile(wait=wait, timeout=timeout)

    async def aclose(self) -> None:
        """Stop renewing and disconnect. Open leases and requests then expire."""
        if self._context:
            await self._context.aclose()
        await self.provisioner.cloud.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def _open(self) -> tuple[FleetStore, Record]:
        store = await self.provisioner.cloud.store()
        return store, await store.record()

    async def _open_patiently(
        self, wait: bool, timeout: Duration | None
    ) -> tuple[FleetStore, Record]:
        """A call that waits for rounds outlasts an outage at its start, as it would later."""
        seconds = math.inf if timeout is None else arguments.duration("timeout", timeout)
        return await Run(self.provisioner, Limits(), seconds if wait else 0).patiently(self._open)

    async def _look(self) -> tuple[Snapshot, Plan]:
        snapshot = as_a_round_would_see(await self.provisioner.observer.snapshot(only_reads=True))
        if snapshot.record is None:
            raise no_fleet(self.fleet)
        return snapshot, plan(snapshot, words)

    async def _note(
        self, kind: str, set: str | None, reason: str | None, lease: PoolLease | None = None
    ) -> None:
        await (await self.provisioner.recorder()).note(kind, set, reason, lease)

    async def _open_to_ask(self) -> tuple[ClientContext, Record]:
        store = await self.provisioner.cloud.store()
        context = self._context = self._context or ClientContext(store, self.provisioner.granting)
        async with context.waiters_slots:
            return context, await store.record()

    async def _draft(
        self,
        store: FleetStore,
        set: str,
        holder: str,
        priority: int,
        team: str | None,
        lasts: Duration,
    ) -> AskLease:
        return AskLease(
            set=set,
            holder=arguments.holder(holder),
            priority=arguments.priority(priority),
            duration=arguments.lifetime("duration", lasts),
            team=team or names.DEFAULT_TEAM,
            owner=await store.caller.user(),
            actor=await store.caller.actor(),
            since=store.clock.latest(),
            min=0,
            max=0,
        )

    def _run(self, record: Record, timeout: Duration | None) -> Run:
        seconds = record.spec.timeout if timeout is None else arguments.duration("timeout", timeout)
        return Run(self.provisioner, record.spec.limits, seconds)

    async def _pin(
        self,
        set: str,
        bound: Bound,
        ttl: Duration | None,
        wait: bool,
        timeout: Duration | None,
        reason: str | None,
    ) -> Run:
        arguments.owner(bound.owner)
        arguments.optional_reason(reason)
        store, record = await self._open_patiently(arguments.switch("wait", wait), timeout)
        arguments.within("pools", bound.pools, set, record.live_set(arguments.name_of("set", set)))
        lasts, run = arguments.optional_duration("ttl", ttl), self._run(record, timeout)
        now = store.clock.latest()
        bound = replace(bound, since=now, until=None if lasts is None else now + lasts)
        before = (await store.documents(Pins)).pins.of(set, store.clock.now())
        await sizing.change_pin(run, store, set, lambda pin: pin.plus(bound))
        # A script that renews its pin every minute makes no history.
        if all(replace(old, until=bound.until) != bound for old in before.in_effect):
            await self._note("pinned", set, pin_words(bound, reason))
        return run
