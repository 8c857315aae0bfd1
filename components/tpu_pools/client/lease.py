"""A holder's pools, renewed in the background for as long as it wants them."""

import asyncio
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tpu_pools.client import arguments
from tpu_pools.client.arguments import Duration
from tpu_pools.client.ask_handle import AskHandle
from tpu_pools.client.context import ClientContext
from tpu_pools.client.deadline import AcquireDeadline
from tpu_pools.client.node_watch import NodeWatch
from tpu_pools.errors import CloudError, FleetError, LeaseCancelled, LeaseLost, SpecError
from tpu_pools.leasing.selectors import Selectors
from tpu_pools.model import reasons
from tpu_pools.model.stored.answer import HeldSlice, Loss, LossKind
from tpu_pools.model.stored.ask_lease import LIFETIME, AskLease
from tpu_pools.model.stored.record import Record
from tpu_pools.report.explanation import Explained
from tpu_pools.report.reasons import words
from tpu_pools.spec.body import node_selector, set_taints
from tpu_pools.spec.labels import Taint
from tpu_pools.spec.names import HOLDER_LABEL, TPU_RESOURCE, by_number, fence_id
from tpu_pools.spec.pool_set import PoolSet

log = logging.getLogger("tpu_pools")

_FOR_A_FIRST_ANSWER, _FOR_A_LAST_ANSWER = 15.0, 3.0
"""Seconds. The first lets `acquire(timeout=0)` outlast the Lease of a granter that has died."""
_ENDED = Loss(LossKind.LOST, words(reasons.HoldEnded()))


class AsyncLease:
    """`Lease` for asyncio: a holder's slices. Any thread may read its properties."""

    def __init__(self, context: ClientContext, spec: PoolSet, draft: AskLease) -> None:
        self._store, self._spec, self._duration = context.store, spec, draft.duration
        self._clock = asyncio.get_running_loop().time
        self._handle = AskHandle(context, draft, self._on_answer)
        self._nodes = NodeWatch(context, draft.set, self._on_nodes)
        # These are replaced, never changed, so that other threads see them whole.
        self._slices: Mapping[str, HeldSlice] = {}
        self._lost: Mapping[str, Loss] = {}
        self._unreleased: dict[str, str | None] = {}
        """Slices whose release has failed, each with its shared pool."""
        self._has_ended = False

    @property
    def set(self) -> str:
        """The set that the slices belong to."""
        return self._handle.ask.set

    @property
    def holder(self) -> str:
        """The name under which the lease was acquired."""
        return self._handle.ask.holder

    @property
    def slices(self) -> list[str]:
        """The names of the slices held: their pools', or in shared pools their nodes'."""
        return sorted(self._slices, key=by_number)

    @property
    def pools(self) -> list[str]:
        """The names of the GKE pools that the slices are in."""
        return sorted({it.parent or name for name, it in self._slices.items()}, key=by_number)

    @property
    def node_affinity(self) -> dict[str, Any]:
        """For a pod's `spec.affinity.nodeAffinity`: the lease's slices and no others."""
        return self._selectors().affinity()

    @property
    def node_selector(self) -> dict[str, str]:
        """For a pod's `spec.nodeSelector`: the set, its accelerator and topology, and the fence.

        On flex-start it names the pool instead of the fence, so a lease of several pools needs
        `node_affinity`.
        """
        return self._selectors().selector()

    @property
    def tolerations(self) -> list[dict[str, str]]:
        """For a pod's `spec.tolerations`. Without them the job's pods cannot pass the fence.

        They cover the TPU taint, the set's own taints and the holder's fence.
        """
        taints = (*set_taints(self.set, self._spec), Taint(HOLDER_LABEL, fence_id(self.holder)))
        own = (
            {"key": taint.key, "operator": "Equal", "value": taint.value, "effect": taint.effect}
            for taint in taints
        )
        return [{"key": TPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}, *own]

    @property
    def lost(self) -> bool:
        """Whether a round has answered that a pool is no longer this holder's. Stop using it."""
        return bool(self._lost)

    @property
    def unconfirmed(self) -> bool:
        """Whether renewals fail, as in an outage. That is no `trouble`: the job should run on."""
        is_stale = self._handle.write_error is not None or self._clock() >= self._handle.valid_until
        return bool(self._slices) and is_stale

    @property
    def hosts_lost(self) -> bool:
        """Whether a host has gone, with its pods, since its pool was granted, even if it is back.

        It is never true on flex-start, whose hosts come and go with the pods.
        """
        return bool(self._nodes.lost)

    @property
    def draining(self) -> bool:
        """Whether a pool is drained or marked for deletion. It stays until it is released."""
        return any(held.draining for held in self._slices.values())

    @property
    def preempted(self) -> bool:
        """Whether Google has taken some of a pool's hosts, or has the pool under maintenance."""
        return bool(self._nodes.short)

    @property
    def reclaimed(self) -> bool:
        """Whether more urgent work is preempting a pool, or has taken it."""
        return self.deadline is not None or any(
            it.way == LossKind.RECLAIMED for it in self._lost.values()
        )

    @property
    def deadline(self) -> float | None:
        """When preemption takes the first pool, in seconds since 1970; `None` without a notice."""
        return min(filter(None, (held.deadline for held in self._slices.values())), default=None)

    @property
    def trouble(self) -> dict[str, str]:
        """By slice, why it is lost, draining, preempted or reclaimed, or has a foreign pod."""
        answered = {pool: held.trouble for pool, held in self._slices.items() if held.trouble}
        return answered | self._nodes.short | {pool: it.why for pool, it in self._lost.items()}

    async def wait_for_trouble(self, timeout: Duration | None = None) -> dict[str, str]:
        """Return `trouble` as soon as there is any, or empty after `timeout`."""
        seconds = arguments.optional_duration("timeout", timeout)
        deadline = math.inf if seconds is None else self._clock() + seconds
        await self._handle.until(lambda: self.trouble, deadline)
        return self.trouble

    async def resize(self, slices: int, timeout: Duration | None = "45m") -> None:
        """Grow by all the missing slices or none, or shrink, troubled slices first and then empty.

        A slice that is lost during the wait is made up for, or else stays in `trouble`. `timeout`
        and the errors are as for `acquire`. A lease that has ended raises `LeaseLost`.
        """
        seconds = arguments.optional_duration("timeout", timeout)
        if self._has_ended:
            raise LeaseLost(f"the lease of {self.holder} has ended; acquire a new one")
        if arguments.whole("slices", slices) > len(self._slices) or slices < 1:
            deadline = AcquireDeadline(self.set, self.holder, slices, seconds)
            self._check_size(slices, await deadline.through_outage(self._store.record))
            try:
                await self._grow(deadline, since=self._store.clock.latest())
            except BaseException:
                await asyncio.shield(self._stop_waiting())
                raise
        elif slices < len(self._slices):
            await self._handle.put()  # A new answer says which pools have pods.
            await self._handle.answered(_FOR_A_LAST_ANSWER)
            await self._release_slices(sorted(self.slices, key=self._shrink_order)[slices:])
        if len(self._slices) >= slices:
            self._lost = {}

    async def release(self, pools: str | Iterable[str] | None = None) -> None:
        """Give back the named slices or pools, or all of them, and start their TTL.

        With no argument it ends the lease. If it fails, call it again.
        """
        if pools is None:
            self._has_ended = True
            self._set_slices({})
            return await self._handle.finish(has=())
        parents = {name: it.parent for name, it in self._slices.items()} | self._unreleased
        known = dict.fromkeys(filter(None, (*parents, *parents.values(), *self._lost)))
        named = arguments.among("pools", pools, list(known))
        chosen = [it for it in (*parents, *self._lost) if it in named or parents.get(it) in named]
        self._lost = {pool: why for pool, why in self._lost.items() if pool not in chosen}
        return await self._release_slices(chosen)

    async def detach(self) -> None:
        """Stop renewing without releasing, so that `acquire` can re-attach after a restart."""
        self._has_ended = True
        self._nodes.stop()
        await self._handle.stop()

    async def __aenter__(self) -> "AsyncLease":
        return self

    async def __aexit__(self, *error: object) -> None:
        try:
            if not self._has_ended or self._handle.ask.done:
                await self.release()
        except (CloudError, FleetError) as failure:
            log.warning(
                "cannot release the lease of %s, which will expire: %s", self.holder, failure
            )

    async def _attach(self, deadline: AcquireDeadline, record: Record) -> None:
        """Take up the slices that the holder already has, and wait for the rest.

        Retained pools can be re-attached even if their set has since shrunk or been removed.
        """
        try:
            self._check_size(deadline.slices, record)
        except SpecError:
            pools = (await self._store.leases(self.set)).pools.values()
            own = sum(self.holder in (it.holder, it.expired_holder) for it in pools)
            if not 0 < deadline.slices <= own:
                raise
        try:
            # A short duration while waiting, so that a dead job is not granted pools for long.
            await self._grow(deadline, duration=min(self._duration, LIFETIME))
            if self._handle.ask.duration != self._duration:
                await deadline.through_outage(lambda: self._handle.put(duration=self._duration))
                await self._handle.answered(_FOR_A_LAST_ANSWER)
        except BaseException:
            await asyncio.shield(self._abort())
            raise

    def _check_size(self, slices: int, record: Record) -> None:
        spec = record.live_set(self.set)
        arguments.within("slices", slices, self.set, spec, least=1)
        arguments.within_cap("slices", slices, spec, self._handle.ask.team, record.spec)

    async def _grow(self, deadline: AcquireDeadline, **terms: Any) -> None:
        """Ask for `deadline.slices` in all, and wait until they are held."""
        handle, slices, once = self._handle, deadline.slices, deadline.timeout == 0
        terms |= {"min": slices, "max": slices, "once": once, "done": False, "cancelled": None}

        def is_closed() -> bool:
            """Whether the wait is over, perhaps because a process of the same holder ended it."""
            ask = handle.ask
            is_over = not ask.is_open or ask.max < slices
            is_final = ask.reply is not None or ask.done or bool(ask.cancelled)
            return handle.is_sent and is_over and is_final

        while True:
            await deadline.through_outage(lambda: handle.put(**terms))
            await handle.until(lambda: is_closed() or handle.watch_denied, deadline.at)
            if handle.watch_denied:
                raise handle.watch_denied
            await handle.answered(_FOR_A_FIRST_ANSWER if once else _FOR_A_LAST_ANSWER)
            if len(self._slices) >= slices and handle.ask.reply:
                return
            if handle.ask.cancelled:
                raise LeaseCancelled(handle.ask.cancelled)
            if self._has_ended:
                raise LeaseLost(f"the lease of {self.holder} has ended; acquire a new one")
            if self._clock() >= deadline.at:
                raise deadline.exhausted(self._why_waiting())

    def _why_waiting(self) -> list[Explained]:
        reply, trouble = self._handle.ask.reply, self._handle.write_error
        if trouble or reply is None:
            why = reasons.Unreachable(str(trouble)) if trouble else reasons.NotAnswered()
            return [Explained.of(why, self.set)]
        return [Explained.from_answer(told, self.set) for told in reply.waiting]

    async def _stop_waiting(self) -> None:
        """Ask for no more slices. If the write fails, the next renewal makes it."""
        if self._handle.ask.is_open and not self._has_ended:
            with suppress(CloudError, FleetError):
                await self._handle.put(min=0, max=0)

    async def _abort(self) -> None:
        """End a failed `acquire`. Re-attached pools may have a job, so they are left to expire."""
        ask, self._has_ended = self._handle.ask, True
        self._nodes.stop()
        old = tuple(pool for pool, held in self._slices.items() if not held.is_new)
        try:
            await self._handle.finish(
                has=old if ask.reply else ask.has, duration=self._duration if old else ask.duration
            )
        except (CloudError, FleetError) as error:
            log.debug("cannot withdraw the ask of %s, which will expire: %s", self.holder, error)

    async def _release_slices(self, pools: Sequence[str]) -> None:
        self._unreleased |= {it: self._slices[it].parent for it in pools if it in self._slices}
        self._set_slices({pool: held for pool, held in self._slices.items() if pool not in pools})
        await self._handle.put(has=tuple(self._slices))
        self._unreleased.clear()
        await (self.detach() if self._has_ended else self._handle.answered(_FOR_A_LAST_ANSWER))

    def _shrink_order(self, pool: str) -> tuple[bool, ...]:
        """The sort key that puts the slices to keep first."""
        held = self._slices[pool]
        is_troubled = bool(held.trouble or pool in self._nodes.short)
        return bool(held.deadline), is_troubled, not held.has_pods

    def _selectors(self) -> Selectors:
        declared = node_selector(self._store.fleet, self.set, self._spec.shape)
        ordered = dict(sorted(self._slices.items(), key=lambda item: by_number(item[0])))
        return Selectors(declared, fence_id(self.holder), ordered)

    def _on_answer(self) -> None:
        ask = self._handle.ask
        if self._has_ended or not (ask.reply or (ask.done and ask.has == ())):
            return
        slices, losses = (ask.reply.slices, ask.reply.losses) if ask.reply else ({}, {})
        gone = {pool: losses.get(pool, _ENDED) for pool in self._slices if pool not in slices}
        for pool, loss in gone.items():
            log.info("%s no longer has %s: %s", self.holder, pool, loss.why)
        noticed = (pool for pool, loss in gone.items() if self._slices[pool].deadline)
        gone |= {pool: gone[pool]._replace(way=LossKind.RECLAIMED) for pool in noticed}
        lost = {pool: loss for pool, loss in gone.items() if loss.way != LossKind.SWAPPED}
        self._lost = {**self._lost, **lost}
        self._set_slices(slices)
        if ask.reply and ask.reply.swapped:
            self._handle.acknowledge()

    def _set_slices(self, slices: Mapping[str, HeldSlice]) -> None:
        self._slices = slices
        self._nodes.watch(slices)

    def _on_nodes(self) -> None:
        self._handle.needs_passes = self._nodes.are_unfenced
        self._handle.notify()
