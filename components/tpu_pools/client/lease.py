"""A holder's pools, renewed in the background for as long as it wants them."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from tpu_pools.client import arguments
from tpu_pools.client.arguments import Duration
from tpu_pools.client.claiming import Claim, Terms
from tpu_pools.client.set_reader import SetReader
from tpu_pools.errors import CloudError, LeaseLost
from tpu_pools.kube.nodes import list_nodes
from tpu_pools.kube.store import select
from tpu_pools.kube.watch import Changes, watching
from tpu_pools.leasing import transitions
from tpu_pools.leasing.availability import Availability
from tpu_pools.leasing.placement import Placement
from tpu_pools.leasing.queue import by_number
from tpu_pools.leasing.transitions import Ttl
from tpu_pools.model.snapshot import is_ready, nodes_by_pool, short_of_hosts
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.record import Record
from tpu_pools.provisioner.together import together
from tpu_pools.report.leases import why_lost
from tpu_pools.report.reasons import words
from tpu_pools.spec.body import node_selector, set_taints
from tpu_pools.spec.names import POOL_LABEL, TPU_RESOURCE
from tpu_pools.spec.pool_set import PoolSet

log = logging.getLogger("tpu_pools")

_RENEWALS_PER_DURATION = 3
_LONGEST_PAUSE = 20.0
_SHORTEST_PAUSE = 0.05


class AsyncLease:
    """Made by `AsyncFleetClient.acquire`. Any thread may read its properties."""

    def __init__(self, reader: SetReader, spec: PoolSet, terms: Terms) -> None:
        self.set, self.holder = reader.set, terms.holder
        self._reader, self._store, self._spec, self._terms = reader, reader.store, spec, terms
        self._clock = asyncio.get_running_loop().time
        # These four are replaced, never changed, so that other threads see them whole.
        self._placement = Placement(node_selector(self._store.fleet, self.set, spec.shape))
        self._held: dict[str, PoolLease] = {}
        self._lost: dict[str, str] = {}
        self._short: dict[str, str] = {}
        self._valid_until = float("inf")
        self._lock = asyncio.Lock()
        self._news = Changes()
        self._keeper: asyncio.Task[None] | None = None
        self._ended = False

    @property
    def pools(self) -> list[str]:
        return sorted(self._held, key=by_number)

    @property
    def node_affinity(self) -> dict[str, Any]:
        """For a pod's `spec.affinity.nodeAffinity`: these pools and no others."""
        return self._placement.affinity(self.pools)

    @property
    def node_selector(self) -> dict[str, str]:
        """For a pod's `spec.nodeSelector`: the set, its shape, and the pool if there is only one.

        A selector cannot name several pools, so a gang's pods need `node_affinity` too.
        """
        return self._placement.selector(self.pools)

    @property
    def tolerations(self) -> list[dict[str, str]]:
        """For a pod's `spec.tolerations`: the TPU taint and the set's own."""
        own = (
            {"key": taint.key, "operator": "Equal", "value": taint.value, "effect": taint.effect}
            for taint in set_taints(self.set, self._spec)
        )
        return [{"key": TPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}, *own]

    @property
    def lost(self) -> bool:
        """Whether a pool is no longer this holder's, or might not be, for lack of a renewal."""
        return bool(self._lost) or self._clock() >= self._valid_until

    @property
    def draining(self) -> bool:
        """Whether a pool is wanted back. It stays this holder's until it is released."""
        return any(not lease.accepts_work for lease in self._held.values())

    @property
    def preempted(self) -> bool:
        """Whether a pool has lost hosts, to spot preemption or to a repair."""
        return bool(self._short)

    @property
    def trouble(self) -> dict[str, str]:
        """Why the lease is lost, draining or preempted, by pool."""
        held = self._held
        if self._clock() >= self._valid_until:
            return dict.fromkeys(held, "the lease could not be renewed in time") | self._lost
        closed = {pool: words(why) for pool, lease in held.items() if (why := lease.why_no_work)}
        return closed | self._short | self._lost

    async def wait_for_trouble(self, timeout: Duration | None = None) -> dict[str, str]:
        """Return `trouble` as soon as there is any, or empty after `timeout`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(arguments.optional_duration("timeout", timeout)):
                while not (self.trouble or self._ended):
                    await self._news.wait(min(_LONGEST_PAUSE, self._valid_until - self._clock()))
        return self.trouble

    async def resize(self, slices: int, timeout: Duration | None = "45m") -> None:
        """Grow by a whole gang or not at all, or shrink, giving up troubled pools first."""
        seconds = arguments.optional_duration("timeout", timeout)
        if self._ended:
            raise LeaseLost(f"the lease of {self.holder} has ended; acquire a new one")
        if arguments.whole("slices", slices) > len(self._held) or slices < 1:
            await self._grow(slices, seconds, await self._reader.look())
        else:
            trouble = self.trouble
            await self._release(sorted(self.pools, key=trouble.__contains__)[slices:])
        self._lost = {}

    async def release(self) -> None:
        """Give the pools back. Their TTL starts now."""
        await self.detach()
        await self._release(self.pools)

    async def detach(self) -> None:
        """Stop renewing but do not release, so that `acquire` can re-attach until it expires."""
        self._ended = True
        self._news.notify()
        if keeper := self._keeper:
            self._keeper = None
            async with self._lock:
                keeper.cancel()
            await asyncio.gather(keeper, return_exceptions=True)

    async def __aenter__(self) -> "AsyncLease":
        return self

    async def __aexit__(self, *error: object) -> None:
        try:
            if not self._ended:
                await self.release()
        except CloudError as failure:
            log.warning(
                "cannot release the lease of %s, which will expire: %s", self.holder, failure
            )

    async def attach(self, slices: int, timeout: float | None, record: Record) -> None:
        """Take up what the holder has already, and then win the rest.

        Retained pools can be re-attached even if their set has since shrunk or been removed.
        """
        try:
            seen = await self._reader.look(record)
            mine = [lease for lease in seen.leases.values() if lease.holder == self.holder]
            self._placement = self._placement.knowing(seen.nodes, (each.pool for each in mine))
            self._hold(filter(None, await asyncio.gather(*map(self._renewed, mine))))
            if len(self._held) < slices or slices < 1:
                record.live_set(self.set)
                await self._grow(slices, timeout, await self._reader.look() if mine else seen)
        except BaseException:
            # A job may be running on re-attached pools, so a failure here does not release them.
            await self.detach()
            raise

    async def _grow(self, slices: int, timeout: float | None, seen: Availability) -> None:
        arguments.within("slices", slices, self.set, seen.spec, least=1)
        claim = Claim(self._reader, self._terms, slices, self.pools)
        won = await claim.win(timeout, seen)
        self._placement = self._placement.knowing(claim.nodes, (lease.pool for lease in won))
        async with self._lock:
            self._hold([*self._held.values(), *won])

    async def _release(self, pools: list[str]) -> None:
        ttl = Ttl.of(self._spec)

        def released(lease: PoolLease) -> PoolLease | None:
            return transitions.release(lease, self.holder, self._store.clock.now(), ttl)

        async with self._lock:
            going = [self._held[pool] for pool in pools if pool in self._held]
            self._hold(lease for lease in self._held.values() if lease.pool not in pools)
            async with together() as group:
                for lease in going:
                    group.create_task(self._store.change(lease, released))

    def _hold(self, held: Iterable[PoolLease]) -> None:
        self._held = {lease.pool: lease for lease in held}
        self._short = {pool: why for pool, why in self._short.items() if pool in self._held}
        expires = min((lease.expires for lease in self._held.values()), default=float("inf"))
        self._valid_until = self._clock() + expires - self._store.clock.latest()
        self._news.notify()
        if self._held and not (self._keeper or self._ended):
            self._keeper = asyncio.create_task(self._keep())

    async def _renewed(self, lease: PoolLease) -> PoolLease | None:
        def renew(lease: PoolLease) -> PoolLease | None:
            ours = lease.is_held_by(self.holder)
            return self._terms.applied(lease, self._store.clock.now()) if ours else None

        return await self._store.change(lease, renew)

    async def _keep(self) -> None:
        interval = min(self._terms.duration / _RENEWALS_PER_DURATION, _LONGEST_PAUSE)
        due = self._clock() + interval
        async with watching(self._store.api, *self._reader.watches(self.holder)) as changes:
            while True:
                await changes.wait(due - self._clock())
                renew = self._clock() >= due
                try:
                    async with self._lock, asyncio.timeout(max(interval, 5)):
                        await self._check(renew=renew)
                    due = self._clock() + interval if renew else due
                except (CloudError, TimeoutError) as error:
                    log.warning(
                        "cannot renew the lease of %s: %s", self.holder, str(error) or "no reply"
                    )
                    await asyncio.sleep(min(interval / 2, 1))
                await asyncio.sleep(_SHORTEST_PAUSE)

    async def _check(self, *, renew: bool) -> None:
        store = self._store
        found = (await store.leases(select(self.set, self.holder))).pools
        ours = [
            found[pool]
            for pool in self._held
            if pool in found and found[pool].holder == self.holder
        ]
        if renew:
            ours = list(filter(None, await asyncio.gather(*map(self._renewed, ours))))
        gone = self._held.keys() - {lease.pool for lease in ours}
        self._lost = self._lost | {
            pool: why_lost(await store.pool_lease(pool)) for pool in sorted(gone)
        }
        self._hold(ours)
        if ours:
            selector = f"{POOL_LABEL} in ({','.join(self._held)})"
            nodes = nodes_by_pool(await list_nodes(store.api, selector))
            self._short = {
                lease.pool: words(short_of_hosts(lease, nodes[lease.pool]))
                for lease in ours
                if not is_ready(lease, nodes[lease.pool])
            }
            self._news.notify()
