"""Grant passes: ending holds, granting pools, fencing them and answering asks, in that order.

A pass needs only Kubernetes, so it never waits for GKE or the writer. It runs under the granter's
Lease, so that one process at a time counts the teams' caps. Each write is a compare-and-swap as
well, so a late one does no harm, and a grant and a return of one pool cannot both succeed.
"""

import asyncio
import logging
import math
import random
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from tpu_pools.accounting.observation import Observation
from tpu_pools.errors import CloudError, FleetError, TpuPoolsError, Unavailable
from tpu_pools.granting.answers import AskUpdate
from tpu_pools.granting.grants import Fences, Grants, grants
from tpu_pools.kube.api import Conflict
from tpu_pools.kube.nodes import fence_node, nodes_in
from tpu_pools.kube.pods import PODS, pods_on
from tpu_pools.kube.store import FleetStore
from tpu_pools.leasing.fences import foreign_pods, is_up, opened
from tpu_pools.leasing.holds import Revision, revised, revisions
from tpu_pools.model.snapshot import Node, Snapshot, nodes_by_pool, pods_by_pool
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.granter import TERM, Granter
from tpu_pools.model.stored.hold import Hold
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.ledger_writer import LedgerWriter
from tpu_pools.provisioner.observer import Observer
from tpu_pools.report.reasons import words
from tpu_pools.spec.values import clipped

log = logging.getLogger("tpu_pools")
Key = TypeVar("Key")
Result = TypeVar("Result")

_SHORTEST_PAUSE, _LONGEST_REST, _LONGEST_PAUSE = 0.005, 0.5, 60.0
_MOST_PASSES, _MOST_FAILED_PASSES = 50, 2


class GrantController:
    def __init__(
        self,
        cloud: Cloud,
        observer: Observer,
        recorder: Callable[[], Awaitable[LedgerWriter]],
        name: str,
    ) -> None:
        self._cloud, self._observer, self._recorder, self._name = cloud, observer, recorder, name
        self._lock = asyncio.Lock()
        self._term = Granter()
        self._loops, self._is_autoscaler = 0, False
        self._wake_at = math.inf
        self._errors: list[TpuPoolsError] = []
        """The errors of the last pass."""
        self._refused: dict[str, str] = {}
        """Why pools could not be fenced."""

    async def run(self, until: Callable[[], bool], *, as_autoscaler: bool = False) -> None:
        """Run a pass after each change. An autoscaler keeps the granter Lease between passes."""
        informers, clock = self._observer.informers, asyncio.get_running_loop().time
        self._loops, self._is_autoscaler = self._loops + 1, self._is_autoscaler or as_autoscaler
        failures, logged = 0, set[str]()
        try:
            with informers.running():
                while not until():
                    began = clock()
                    pause = await self._pass_and_pause()
                    messages = {str(it) for it in self._errors if not isinstance(it, Conflict)}
                    for line in sorted(messages - logged)[:1]:
                        log.warning("cannot grant for now: %s", line)
                    failures, logged = min(failures + 1, 8) if self._errors else 0, messages
                    if not until():
                        # Changes come in bursts, so the process is left time for its other work.
                        spent = min(clock() - began, _LONGEST_REST)
                        rest = max(_SHORTEST_PAUSE * 2**failures, spent if pause else spent / 8)
                        await asyncio.sleep(rest * random.uniform(0.5, 1))
                        await informers.for_grants.wait(pause)
        finally:
            self._loops -= 1
            if as_autoscaler:
                async with self._lock:
                    self._is_autoscaler = False
                    await self._release_term()

    def wake(self) -> None:
        self._observer.informers.for_grants.notify()

    async def reconcile(self, snapshot: Snapshot | None = None) -> bool:
        """Run passes until none has work, unless an autoscaler does. False if none was needed."""
        due = revisions(snapshot) if self._is_autoscaler and snapshot else ()
        if any(not it.lease.use.hold for it in due):
            # The round would create pools for waiters whom an ended hold is about to serve.
            with suppress(Unavailable):
                await self._pass(None)
            return True
        passes = failed_passes = 0
        with suppress(Unavailable):
            while (
                not self._is_autoscaler
                and passes < _MOST_PASSES
                and failed_passes < _MOST_FAILED_PASSES
            ):
                try:
                    if not await self._pass(None if passes or self._loops else snapshot):
                        break
                    failed_passes += bool(self._errors)
                except Conflict:  # Another process is in a pass, or died in one.
                    await asyncio.sleep(min(_SHORTEST_PAUSE * 2**passes, TERM / 20))
                passes += 1
        return passes > 0

    async def _pass_and_pause(self) -> float:
        """Run a pass, and return the seconds until the next if nothing changes."""
        try:
            if await self._pass(None):
                return 0
        except (CloudError, FleetError) as error:
            self._errors = [error]
            return 0
        now = (await self._cloud.store()).clock.now()
        return min(self._wake_at - now + _SHORTEST_PAUSE, _LONGEST_PAUSE)

    async def _pass(self, snapshot: Snapshot | None) -> bool:
        """Run one pass. False if there was nothing to write, or if another process grants."""
        store = await self._cloud.store()
        async with self._lock:
            snapshot, self._errors = snapshot or await self._observer.of_kubernetes(), []
            term = snapshot.granter
            is_taken = term.holder != self._name and snapshot.now < term.free_at
            if is_taken and (term.is_autoscaler or self._loops):
                self._wake_at = term.free_at
                return False
            endings = list(revisions(snapshot))
            planned = None if endings else self._grants(snapshot, snapshot)
            if planned and not planned.has_work:
                return False
            if is_taken:
                raise Conflict(f"{term.holder} is granting")
            try:
                # A release that seemed to fail may have landed, whatever the cache still says.
                self._term = term if self._term.holder else replace(term, holder=None)
                await self._keep_term(store)
                if term.holder not in (None, self._name):
                    # The last granter never released it, and the cache may lack its last grants.
                    assert self._term.origin
                    await store.caches.caught_up(store.lease_source, self._term.origin.version)
                    snapshot, planned = await self._observer.of_kubernetes(), None
                    endings = list(revisions(snapshot))
                planned = planned or self._grants(
                    snapshot, await self._end_holds(store, snapshot, endings)
                )
                await self._carry_out(store, snapshot, planned)
            finally:
                await asyncio.shield(self._release_term())
            return True

    def _grants(self, stored: Snapshot, after: Snapshot) -> Grants:
        planned = grants(stored, after, words, self._refused)
        self._wake_at = planned.wake_at or math.inf
        return planned

    async def _end_holds(
        self, store: FleetStore, seen: Snapshot, endings: Sequence[Revision]
    ) -> Snapshot:
        """Confirm the ends of holds, and return the snapshot with those that stand.

        An expired ask is swapped first, so that an expiry and a renewal cannot both succeed.
        """

        async def check(key: tuple[str, str]) -> None:
            blank = AskLease(set=key[0], holder=key[1], waiter=True, serial=1, min=0, max=0)
            found, known = await store.reread(blank), seen.asks_by_key.get(blank.key)
            if found and not found.damage and found.origin != (known and known.origin):
                raise Conflict(f"{key[1]} has asked again")

        swaps = {it.swap.key: it.swap for it in endings if it.swap}
        swapped = await self._successes({key: store.save(ask) for key, ask in swaps.items()})
        unasked = {(it.lease.set, it.unasked) for it in endings if it.unasked}
        checked = await self._successes({key: check(key) for key in sorted(unasked)})
        # A cache can still show the nodes of a pool that has gone with its Lease.
        unleased = (it.lease.node_pool for it in endings if not it.lease.origin)
        fresh = nodes_by_pool(await nodes_in(store.api, unleased))
        confirmed = (
            it
            for it in endings
            if (it.swap is None or it.swap.key in swapped)
            and (it.unasked is None or (it.lease.set, it.unasked) in checked)
            and (it.lease.origin or fresh[it.lease.pool] == seen.nodes_of[it.lease.pool])
        )
        asks = [swapped.get(it.key, it) if it.serial else it for it in seen.asks]
        return revised(replace(seen, asks=asks), confirmed)

    async def _carry_out(self, store: FleetStore, seen: Snapshot, planned: Grants) -> None:
        """Write the Leases, the fences, the answers and then the ledger.

        An answer is held back if a pool that it names was not saved, or not fenced in time.
        """
        await self._keep_term(store)
        saved = await self._successes({lease.pool: store.save(lease) for lease in planned.leases})
        failed = {lease.pool for lease in planned.leases} - saved.keys()
        fences = {pool: it for pool, it in planned.fences.items() if pool not in failed}
        fenced = await self._successes({p: self._fence(store, p, *it) for p, it in fences.items()})
        unfenced = fences.keys() - fenced.keys()
        unfenced |= await self._with_lost_fences(store, planned.cached_fences)
        unfenced |= await self._with_foreign_pods(store, seen, saved.values())
        await self._keep_term(store)
        replies = (it for it in planned.replies if failed.isdisjoint(it.pools))
        replies = (it for it in replies if it.removes or unfenced.isdisjoint(it.pools))
        await self._successes({place: self._answer(store, it) for place, it in enumerate(replies)})
        _log(seen.leases, saved.values())
        if saved:
            await self._record(replace(seen, leases={**seen.leases, **saved}), store)

    async def _with_lost_fences(self, store: FleetStore, cached: Fences) -> set[str]:
        """The pools that a fresh read shows with an unfenced node, as after a repair.

        Patching every node would show that too, but in a large slice some patch would conflict.
        """
        fresh = await nodes_in(store.api, (nodes[0].node_pool for nodes, _ in cached.values()))
        own = (node for node in fresh if node.pool in cached and node.fleet == store.fleet)
        lost = {node.pool for node in own if not is_up(node, cached[node.pool][1])}
        self._errors += (Conflict(f"the nodes of {pool} have changed") for pool in lost)
        return lost

    async def _with_foreign_pods(
        self, store: FleetStore, seen: Snapshot, saved: Iterable[PoolLease]
    ) -> set[str]:
        """The newly granted pools that a foreign pod reached before the fence.

        An autoscaler trusts its cache, since it stays to swap any that it misses. Others read
        afresh.
        """
        new = {it.pool: it.use.hold.holder for it in saved if it.use.hold and it.use.hold.is_new}
        if not (nodes := [node for pool in new for node in seen.nodes_of.get(pool, ())]):
            return set()
        reading = store.caches.read(PODS) if self._is_autoscaler else pods_on(store.api, nodes)
        pods = pods_by_pool(await reading, nodes)
        return {pool for pool, holder in new.items() if foreign_pods(holder, pods[pool])}

    async def _fence(
        self, store: FleetStore, pool: str, nodes: Iterable[Node], fence: Hold | None
    ) -> None:
        patches = (fence_node(store.api, opened(node, fence), fence) for node in nodes)
        for error in filter(None, await asyncio.gather(*patches, return_exceptions=True)):
            if isinstance(error, CloudError) and not isinstance(error, Unavailable):
                self._refused[pool] = clipped(str(error), 300)
            raise error
        self._refused.pop(pool, None)

    async def _answer(self, store: FleetStore, reply: AskUpdate) -> None:
        if reply.removes:
            return await store.remove(reply.ask)
        assert reply.ask.answer
        answer = replace(reply.ask.answer, attended=self._is_autoscaler)
        await store.save(replace(reply.ask, answer=answer))
        return None

    async def _record(self, after: Snapshot, store: FleetStore) -> None:
        """Update the ledger before the next pass, since a Lease keeps only its last two holds."""
        recorder = await self._recorder()
        if unrecorded := await recorder.pending(Observation.of(after)):
            await recorder.record(unrecorded, lambda: store.clock.latest() < self._term.free_at)
            if not self._is_autoscaler:  # An autoscaler's next round posts them.
                await recorder.events.post()

    async def _successes(self, writes: Mapping[Key, Awaitable[Result]]) -> dict[Key, Result]:
        """Run the writes and return those that succeed. One's error stops no other."""
        done: dict[Key, Result] = {}
        outcomes = await asyncio.gather(*writes.values(), return_exceptions=True)
        for key, outcome in zip(writes, outcomes, strict=True):
            if isinstance(outcome, CloudError):
                self._errors.append(outcome)
            elif isinstance(outcome, BaseException):
                raise outcome
            else:
                done[key] = outcome
        return done

    async def _keep_term(self, store: FleetStore) -> None:
        """Take the Lease, or renew it if it is half over. Raises `Conflict` if another has it."""
        term, now = self._term, store.clock.latest()
        if term.holder != self._name or now > term.renewed + TERM / 2:
            self._term, new = Granter(), Granter(holder=self._name, renewed=now, origin=term.origin)
            self._term = await store.save(replace(new, is_autoscaler=self._is_autoscaler))

    async def _release_term(self) -> None:
        if self._term.holder == self._name and not self._is_autoscaler:
            term, self._term = self._term, Granter()
            with suppress(CloudError, FleetError):  # It lapses by itself.
                await (await self._cloud.store()).save(replace(term, holder=None))


def _log(before: Mapping[str, PoolLease], saved: Iterable[PoolLease]) -> None:
    for lease in saved:
        known = before[lease.pool].last_stamp if lease.pool in before else 0.0
        for entry in (it for it in lease.entries if it.stamp > known and it.holder):
            log.info("%s: %s, holder %s", lease.pool, entry.kind, entry.holder)
