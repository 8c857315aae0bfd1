"""`AsyncFleetClient`: the public calls and their reference. The modules beside it do the work."""

from collections.abc import Coroutine, Generator, Mapping, Sequence
from datetime import date
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar

from tpu_pools.client import arguments, freezing, history, inspecting, orders, sizing
from tpu_pools.client.arguments import Duration
from tpu_pools.client.asks import Asks, Terms
from tpu_pools.client.history import AsyncWatch
from tpu_pools.client.lease import AsyncLease
from tpu_pools.client.request import AsyncRequest
from tpu_pools.client.run import ClientRun
from tpu_pools.errors import SpecError
from tpu_pools.model.stored.ask_lease import LIFETIME
from tpu_pools.model.stored.freeze import Freeze
from tpu_pools.model.stored.ledger import HistoryEvent
from tpu_pools.model.stored.pins import Bound
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.rounds import Provisioner
from tpu_pools.report.explanation import Explanation
from tpu_pools.report.leases import LeaseStatus
from tpu_pools.report.status import FleetStatus
from tpu_pools.report.usage import By, UsageRow
from tpu_pools.spec import names
from tpu_pools.spec.cluster import Cluster
from tpu_pools.spec.scaling import ScalingPolicy

if TYPE_CHECKING:
    from google.auth.credentials import Credentials


Handle = TypeVar("Handle", AsyncLease, AsyncRequest, AsyncWatch)


class Opening(Generic[Handle]):
    """A lease, request or watch that is being opened: await it, or use it in `async with`."""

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
        self._asks = Asks(provisioner)

    async def status(self) -> FleetStatus:
        """Read the fleet's sets, pools, reservations and warnings. Writes nothing."""
        return await inspecting.status(self.provisioner)

    async def why(self, name: str) -> Explanation:
        """Explain the state of a pod or job (`NAMESPACE/NAME`), a holder, a pool or a set."""
        return await inspecting.why(self.provisioner, name)

    async def history(
        self, name: str | None = None, *, since: Duration | date | None = "24h"
    ) -> list[HistoryEvent]:
        """List the events of a set, pool, holder or team, or of the whole fleet, oldest first.

        `since` is how long ago (`"12h"`, `"30d"`), a date or a `datetime`; `None` gives all that is
        kept.
        """
        start = None if since is None else arguments.since("since", since)
        return await history.history(self.provisioner.cloud, name, start)

    def watch(self, name: str | None = None) -> Opening[AsyncWatch]:
        """Stream the history's events from now on. Use it in `with`, and iterate."""
        return Opening(AsyncWatch._open(self.provisioner.cloud, name))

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
        first, last = arguments.days(since, until)
        return await history.usage(self.provisioner.cloud, first, last, arguments.usage_keys(by))

    async def reconcile(self, *, wait: bool = True, timeout: Duration | None = None) -> FleetStatus:
        """Run rounds until every set is at its target, and return the fleet's status.

        A shortfall raises `NodePoolCreationError` or `NodePoolDeletionError`. With `wait=False` the
        call returns once the work is sent. `timeout` defaults to the fleet's.
        """
        return await sizing.reconcile(await self._run(wait, timeout), wait=wait)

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
        run = await self._pin(set, Bound(pools, owner=owner), ttl, reason, wait, timeout)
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
        ceiling = Bound(pools, is_ceiling=True, owner=owner)
        run = await self._pin(set, ceiling, ttl, reason, wait, timeout)
        return await sizing.shrink(run, set, pools, wait=wait)

    async def unpin(self, set: str, *, owner: str | None = None) -> None:
        """Remove one owner's pins from the set, or all of them, from the next round on."""
        arguments.owner(owner)
        await sizing.unpin(await self._run(), set, owner)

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
        lasts = freezing.checked_ttl(reason, ttl, only)
        return await freezing.freeze(await self._run(), set, reason, lasts, only)

    async def thaw(self, set: str | None = None) -> list[Freeze]:
        """Lift a set's own freezes, or all freezes, and return those that remain."""
        return await freezing.lift(self.provisioner, set)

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
        return Opening(self._asks.request(Terms(set, holder, priority, team, duration), scaling))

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
        the wait, or if a pool that was being created for it is to go and not be replaced.

        The call creates no pools: the set grows only while something runs rounds, such as
        `tpu-pools autoscale`. A caller with only the job role also needs an autoscaler to answer
        it.

        A restarted job re-attaches by passing the same set and holder, as the same Kubernetes user.
        Even after the lease has expired it gets the same pools, unless somebody else has had them
        since.
        """
        terms = Terms(set, holder, priority, team, duration)
        return Opening(self._asks.acquire(terms, slices, timeout, ttl))

    async def leases(self, set: str | None = None) -> list[LeaseStatus]:
        """List who holds which pools, in one set or in all. Reads only Kubernetes."""
        return await inspecting.leases(self.provisioner, set)

    async def release(self, set: str, *, holder: str, reason: str | None = None) -> list[str]:
        """End any holder's lease and wait, and return its pools. Its pods still hold them."""
        arguments.optional_reason(reason)
        await self.cancel(set, holder=holder)
        return await orders.release(await self._run(), set, holder, reason)

    async def cancel(self, set: str, *, holder: str) -> bool:
        """End a holder's wait or request, but not its lease, and return whether it had one.

        The holder's process need not be alive.
        """
        arguments.holder(holder)
        return await orders.cancel(await self._run(), set, holder)

    async def drain(self, pool: str, *, undo: bool = False, reason: str | None = None) -> None:
        """Close a pool to new work, or reopen it with `undo`. What runs on it stays."""
        drained = not arguments.switch("undo", undo)
        arguments.name_of("pool", pool)
        arguments.optional_reason(reason)
        kind = "drained" if drained else "undrained"
        await orders.mark(await self._run(), pool, kind, reason, drained=drained)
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
        run = await self._run(wait, timeout)
        if force:
            await orders.evict(run, pool, reason)
        else:
            await orders.mark(run, pool, "condemned", reason, condemned=True)
        return await self.reconcile(wait=wait, timeout=timeout)

    async def aclose(self) -> None:
        """Stop renewing and disconnect. Open leases and requests then expire."""
        await self._asks.aclose()
        await self.provisioner.cloud.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def _pin(
        self,
        set: str,
        bound: Bound,
        ttl: Duration | None,
        reason: str | None,
        wait: bool,
        timeout: Duration | None,
    ) -> ClientRun:
        arguments.owner(bound.owner)
        arguments.optional_reason(reason)
        lasts = arguments.optional_duration("ttl", ttl)
        await sizing.pin(run := await self._run(wait, timeout), set, bound, lasts, reason)
        return run

    async def _run(self, wait: bool = False, timeout: Duration | None = None) -> ClientRun:
        return await ClientRun.begin(self.provisioner, wait, timeout)
