"""`AsyncFleetClient`: a fleet's sizes and leases, from a script."""

import logging
from collections.abc import Callable, Coroutine, Generator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from tpu_pools.client import arguments, sizing
from tpu_pools.client.arguments import Duration
from tpu_pools.client.claiming import Terms
from tpu_pools.client.lease import AsyncLease
from tpu_pools.client.renewed_request import RenewedRequest
from tpu_pools.client.request import AsyncRequest
from tpu_pools.client.set_reader import SetReader
from tpu_pools.errors import FleetError, SpecError
from tpu_pools.kube.store import FleetStore, no_fleet
from tpu_pools.leasing import transitions
from tpu_pools.leasing.queue import by_number
from tpu_pools.leasing.transitions import Ttl
from tpu_pools.model.stored.pins import Pin
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.record import Record
from tpu_pools.model.stored.request import LIFETIME, SliceRequest
from tpu_pools.planner.disruption import guard
from tpu_pools.planner.goal import Goal
from tpu_pools.planner.pipeline import plan
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.converge import Run
from tpu_pools.provisioner.rounds import Provisioner
from tpu_pools.report.outcome import failure_of_up
from tpu_pools.report.reasons import words
from tpu_pools.report.status import FleetStatus, status_of
from tpu_pools.spec import names
from tpu_pools.spec.cluster import Cluster
from tpu_pools.spec.scaling import Load, ScalingPolicy, parse_policy

if TYPE_CHECKING:
    from google.auth.credentials import Credentials

log = logging.getLogger("tpu_pools")

Handle = TypeVar("Handle", AsyncLease, AsyncRequest)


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
    """Works from the record in the cluster, so it needs no stack, no checkout and no stack lock."""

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
        """A client on connections that exist already, such as a simulation's."""
        client = cls.__new__(cls)
        client._connect(provisioner)
        return client

    def _connect(self, provisioner: Provisioner) -> None:
        self.provisioner = provisioner
        self.fleet, self.cluster = provisioner.cloud.fleet, provisioner.cloud.cluster

    async def status(self) -> FleetStatus:
        """The fleet as it is, and what a round would make of it. It only reads."""
        snapshot = await self.provisioner.snapshot()
        if snapshot.record is None:
            raise no_fleet(self.fleet)
        return status_of(snapshot, plan(snapshot, words))

    async def reconcile(self, *, wait: bool = True, timeout: Duration | None = None) -> FleetStatus:
        """Run rounds: until the batch is done, or with `wait=False` until it has been sent."""
        _, record = await self._open()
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
    ) -> int:
        """Raise the set's pinned floor for `ttl`, and return how many pools are running."""
        store, record = await self._open()
        arguments.within("pools", pools, set, record.live_set(set))
        lasts, run = arguments.optional_duration("ttl", ttl), self._run(record, timeout)
        until = None if lasts is None else store.clock.latest() + lasts
        await sizing.change_pin(run, store, set, lambda pin: pin.raised_to(pools, until))
        return await sizing.grow(run, set, pools, wait=wait)

    async def delete_pools_above(
        self, set: str, pools: int, *, wait: bool = True, timeout: Duration | None = None
    ) -> int:
        """Lower the set's pinned ceiling, and return how many pools beyond it still exist."""
        store, record = await self._open()
        arguments.within("pools", pools, set, record.live_set(set))
        run = self._run(record, timeout)
        await sizing.change_pin(run, store, set, lambda pin: pin.lowered_to(pools))
        return await sizing.shrink(run, set, pools, wait=wait)

    async def unpin(self, set: str) -> None:
        """Hand the set back to its scaling policy, from the next round on."""
        store, record = await self._open()
        record.live_set(set)
        await sizing.change_pin(self._run(record, None), store, set, lambda _: Pin())

    def request(
        self,
        set: str,
        *,
        holder: str,
        scaling: ScalingPolicy,
        priority: int = 0,
        duration: Duration = LIFETIME,
    ) -> Opening[AsyncRequest]:
        """Ask for slices until cancelled, or until `duration` after this process has died."""

        async def send() -> AsyncRequest:
            policy = parse_policy(scaling)
            store, record = await self._open()
            spec, (least, most) = record.live_set(set), policy.bounds
            request = SliceRequest(
                set=set,
                holder=arguments.holder(holder),
                min=arguments.within("scaling.min", least, set, spec, least=0),
                max=min(max(policy.ask(Load(requested=most)), least), most),
                priority=arguments.whole("priority", priority),
                since=store.clock.latest(),
                duration=arguments.lifetime("duration", duration),
            )
            sent = RenewedRequest(store, request)
            await sent.open()
            return AsyncRequest(SetReader(store, set), sent, policy)

        return Opening(send())

    def acquire(
        self,
        set: str,
        *,
        holder: str,
        slices: int = 1,
        priority: int = 0,
        timeout: Duration | None = "45m",
        ttl: Duration | None = None,
        duration: Duration | None = None,
    ) -> Opening[AsyncLease]:
        """Lease `slices` ready pools in one zone, all or none, or re-attach to the holder's own.

        The pools stay for `ttl` after the lease ends, and the lease outlives its last renewal by
        `duration`. Raises `LeaseTimeout` or `LeaseCancelled`.
        """

        async def win() -> AsyncLease:
            store, record = await self._open()
            spec = record.last_spec(set) or record.live_set(set)
            lasts = record.spec.limits.lease_duration if duration is None else duration
            terms = Terms(
                holder=arguments.holder(holder),
                priority=arguments.whole("priority", priority),
                duration=arguments.lifetime("duration", lasts),
                ttl=arguments.optional_duration("ttl", ttl),
            )
            wait = arguments.optional_duration("timeout", timeout)
            lease = AsyncLease(SetReader(store, set), spec, terms)
            await lease.attach(arguments.whole("slices", slices), wait, record)
            return lease

        return Opening(win())

    async def release(self, set: str, *, holder: str) -> list[str]:
        """End a holder's lease from outside, and return its pools. Its pods go on holding them."""
        store, record = await self._open()
        ttl = Ttl.of(record.last_spec(set) or record.live_set(set))

        def released(lease: PoolLease) -> PoolLease | None:
            return transitions.release(lease, holder, store.clock.now(), ttl)

        found = (await store.leases()).pools
        pools = sorted((pool for pool in found if found[pool].set == set), key=by_number)
        return [pool for pool in pools if await store.change(found[pool], released)]

    async def drain(self, pool: str, *, undo: bool = False) -> None:
        """Let no new work land on a pool. Whatever is on it stays."""
        await self._mark(pool, lambda lease: replace(lease, drained=not undo))
        await self.reconcile(wait=False)

    async def replace(
        self, pool: str, *, force: bool = False, wait: bool = True, timeout: Duration | None = None
    ) -> FleetStatus:
        """Delete a pool once it is free, so that its set gets a new one. `force` evicts its job."""

        def condemn(lease: PoolLease) -> PoolLease:
            if not force:
                return replace(lease, condemned=True)
            if lease.is_held:
                log.warning("%s: forced, evicting %s", pool, words(lease.user))
            return guard.force_replacement(lease, words)

        arguments.optional_duration("timeout", timeout)
        await self._mark(pool, condemn)
        return await self.reconcile(wait=wait, timeout=timeout)

    async def aclose(self) -> None:
        await self.provisioner.cloud.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def _open(self) -> tuple[FleetStore, Record]:
        store = await self.provisioner.cloud.store()
        return store, await store.record()

    def _run(self, record: Record, timeout: Duration | None) -> Run:
        seconds = record.spec.timeout if timeout is None else arguments.duration("timeout", timeout)
        return Run(self.provisioner, record.spec.limits, seconds)

    async def _mark(self, pool: str, edit: Callable[[PoolLease], PoolLease]) -> None:
        store, _ = await self._open()
        lease = (await store.leases()).pools.get(pool)
        if lease and lease.is_unreadable:
            raise FleetError(f"{pool} has {words(lease.user)}; upgrade tpu-pools")
        if lease is None or await store.change(lease, edit) is None:
            fix = "`tpu-pools status --json` lists its pools"
            raise SpecError.at("pool", f"fleet {self.fleet} has no pool {pool!r}; {fix}")
