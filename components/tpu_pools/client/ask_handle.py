"""One ask: written, renewed and watched, and written again if it is lost."""

import asyncio
import logging
import math
import random
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from tpu_pools.client.context import ClientContext
from tpu_pools.errors import CloudError, FleetError, PermissionDenied, Unavailable
from tpu_pools.kube.cache import Cache
from tpu_pools.kube.changes import Changes
from tpu_pools.kube.formats import name_of
from tpu_pools.kube.retry_on_conflict import retry_on_conflict
from tpu_pools.kube.store import LeaseItem
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.base import TICK, Origin
from tpu_pools.together import until_set

log = logging.getLogger("tpu_pools")

_RENEWALS_PER_DURATION, _LONGEST_PAUSE = 3, 20.0
_HOUR = 3600.0
_FOR_A_RELEASE = 3.0
"""How long a release waits for a round to carry it out. One that comes later still does."""


class AskHandle:
    """A process's copy of its ask.

    Each change but a renewal is a new generation (the stored `serial`), and an answer counts only
    for its own. Processes that use one holder's name share the ask, and each goes on from the
    latest generation. A renewal is a compare-and-swap, so it needs no watch, and it cannot succeed
    along with an expiry.
    """

    def __init__(
        self, context: ClientContext, draft: AskLease, on_change: Callable[[], None] = lambda: None
    ):
        self._context, self._store, self._on_change = context, context.store, on_change
        self._clock = asyncio.get_running_loop().time
        self.ask = draft
        """The ask as last read or written, or as it is about to be written."""
        self.is_sent = False
        self.write_error: CloudError | None = None
        """Why the last write failed, if it did."""
        self.watch_denied: PermissionDenied | None = None
        """The error while the caller may not watch its ask, and so would miss the answer."""
        self.valid_until = -math.inf
        """The event loop's time before which no round will end the ask's holds."""
        self.needs_passes = False
        """Whether grant passes are needed even once the ask has been answered."""
        self._is_unconfirmed = True
        """Whether the ask is new, lost or expired: until an answer, renewals prove nothing."""
        self._origin: Origin | None = None
        self._is_first_write = True
        self._renew_at = 0.0
        self._changes, self._notified = Changes(), asyncio.Event()
        self._lock = asyncio.Lock()
        self._renewer: asyncio.Task[None] | None = None

    async def put(self, **fields: Any) -> None:
        """Write a new generation. A failed write is retried for as long as the ask is renewed."""
        self._new_generation(**fields)
        await self.send()

    def acknowledge(self) -> None:
        """Write a new generation in the background, which keeps just what the answer lists."""
        self._new_generation()
        self._changes.notify()

    async def send(self) -> None:
        """Write or renew the ask, and start renewing it in the background."""
        self._context.check_open()
        async with self._lock, nullcontext() if self.ask.kept else self._context.waiters_slots:
            try:
                await retry_on_conflict(self._write)
                if self._renewer is None and self._origin:
                    self._renewer = self._context.start(
                        self._watch_and_renew(replace(self.ask, origin=self._origin))
                    )
                    self._renewer.add_done_callback(lambda _: self.notify())
            except CloudError as error:
                self.write_error = error
                raise
            finally:
                self.notify()

    async def until(self, is_met: Callable[[], object], deadline: float = math.inf) -> None:
        """Wait until `is_met()`, until `deadline`, or until renewals stop."""
        while not is_met() and self._renewer and self._clock() < deadline:
            self._context.check_open()
            await until_set(self._notified, min(deadline - self._clock() + TICK, _HOUR))

    async def answered(self, timeout: float) -> None:
        """Wait up to `timeout` for this generation's answer, unless nobody could give one."""
        deadline, granter = self._clock() + timeout, self._context.granter
        while self._is_unanswered() and not granter.is_unserved and self._clock() < deadline:
            await self.until(lambda: not self._is_unanswered(), min(self._clock() + 0.25, deadline))
        await granter.settled()

    async def finish(self, **fields: Any) -> None:
        """Mark the ask as done, and stop renewing. After a failure it can be called again."""
        try:
            if not (self.ask.done and self.is_sent):
                await self.put(done=True, **fields)
                await self.answered(_FOR_A_RELEASE)
        finally:
            await self.stop()

    async def stop(self) -> None:
        """Stop renewing. The ask stays, and expires."""
        if renewer := self._renewer:
            async with self._lock:
                self._renewer = None
                renewer.cancel()
            await asyncio.gather(renewer, return_exceptions=True)
        self.notify()
        await self._context.granter.settled()

    def notify(self) -> None:
        """Notify the owner, any waiting call and the fallback granter of a possible change."""
        self._on_change()
        self._notified.set()
        ask, self._notified = self.ask, asyncio.Event()
        is_needed = self._is_unanswered() or (ask.waiter and ask.is_open) or self.needs_passes
        if self._renewer and is_needed and not self._context.is_closed:
            self._context.granter.need(self, attended=bool(ask.reply and ask.reply.attended))
        else:
            self._context.granter.forget(self)

    def _is_unanswered(self) -> bool:
        if self._renewer is None or not self.is_sent:
            return False
        if self.ask.done:  # The answer to a release is the ask's removal.
            return self.ask.has == () and self._origin is not None
        return self.ask.reply is None

    def _new_generation(self, after: float = 0.0, **fields: Any) -> None:
        ask = self.ask
        size = ask.max if ask.is_open or not ask.waiter else 0
        has = None if ask.kept is None else tuple(ask.kept)
        same: dict[str, Any] = {"has": has, "max": size, "min": min(ask.min, size)}
        serial = round(max(self._store.clock.now(), ask.serial + TICK, after + TICK), 6)
        self.ask, self.is_sent = replace(ask, **same | fields, serial=serial), False

    async def _write(self, is_repeat: bool) -> None:
        if is_repeat:
            self._merge(await self._store.reread(self.ask))
        if self.is_sent and not self._needs_renewal():
            return
        ask, began = self.ask, self._clock()
        try:
            renewed = replace(
                ask, renewed=self._store.clock.now(), origin=self._origin, damage=None
            )
            saved = await self._store.save_with_namespace(renewed)
        except PermissionDenied as error:
            raise PermissionDenied(f"{ask.holder} may not ask for set {ask.set}: {error}") from None
        interval = ask.duration / _RENEWALS_PER_DURATION
        self._renew_at = began + (min(interval, _LONGEST_PAUSE) if ask.kept else interval)
        self._origin, self._is_first_write, self.write_error = saved.origin, False, None
        if self.ask is ask:  # Otherwise a newer generation is waiting to be sent.
            self.is_sent = True
            self._accept(saved)

    def _needs_renewal(self) -> bool:
        return not self.ask.done and bool(self.ask.is_open or self.ask.kept or not self.ask.reply)

    def _merge(self, found: AskLease | None) -> None:
        """Take the stored ask if it is no older than this copy, or else prepare to overwrite it."""
        mine, known = self.ask, self._origin
        self._origin = found.origin if found else None
        is_same = bool(known and self._origin and known.uid == self._origin.uid)
        # Another process of this holder has stopped waiting, and left the pools to this one.
        is_given_up = found and found.done and found.has != () and not mine.done
        if found and not (found.damage or found.is_void or is_given_up):
            is_later = (found.serial, found.answered_at) >= (mine.serial, mine.answered_at)
            self._is_unconfirmed |= not is_same or (self.is_sent and not is_later)
            if self.is_sent and is_later and (is_same or found.serial > mine.serial):
                return self._accept(found)
        else:
            self._is_unconfirmed = True
        if self._needs_renewal() or not self.is_sent:
            inherited = self._inherited(found) if found and self._is_first_write else {}
            self._new_generation(found.serial if found else 0.0, **inherited)
        return None

    def _inherited(self, found: AskLease) -> dict[str, Any]:
        """What a restarted job keeps of its ask: its place in line, and a release not yet seen."""
        kept: dict[str, Any] = {"owner": found.owner or self.ask.owner}
        if found.done:
            return kept | {"has": found.has}
        is_waiting = found.wants(self._store.clock.now())
        return kept | ({"since": found.since, "answer": found.answer} if is_waiting else {})

    def _accept(self, found: AskLease) -> None:
        self.ask, self._is_unconfirmed = found, self._is_unconfirmed and found.reply is None
        if not self._is_unconfirmed:
            self.valid_until = self._clock() + found.expires - self._store.clock.latest()

    async def _watch_and_renew(self, written: AskLease) -> None:
        with suppress(FleetError), self._context.watching(written, self._changes) as cache:
            while True:
                self.notify()
                was_live = cache.is_live
                await self._changes.wait(
                    self._renew_at - self._clock() + TICK if self._needs_renewal() else _HOUR
                )
                async with self._lock:
                    self._read_cache(cache, was_live)
                if not self.is_sent or (self._clock() >= self._renew_at and self._needs_renewal()):
                    await self._renew()

    def _read_cache(self, cache: Cache[LeaseItem], was_live: bool) -> None:
        """Check the cache. It may lag, so a missing ask only brings the next renewal forward."""
        found, known = cache.get(name_of(self.ask)) if cache.is_live else None, self._origin
        self.watch_denied = cache.error if isinstance(cache.error, PermissionDenied) else None
        if isinstance(found, AskLease):
            if found.origin and (known is None or int(found.origin.version) > int(known.version)):
                self._merge(found)
        elif cache.is_live and self.ask.done and self.is_sent:
            self._origin = None
        elif cache.is_live or was_live:
            self._renew_at = self._clock()

    async def _renew(self) -> None:
        was_failing = self.write_error is not None
        try:
            async with asyncio.timeout(max(self.ask.duration / _RENEWALS_PER_DURATION, 5)):
                await self.send()
        except (CloudError, TimeoutError) as error:
            self.write_error = (
                error if isinstance(error, CloudError) else Unavailable("Kubernetes does not reply")
            )
            if not was_failing:
                log.warning(
                    "cannot renew the ask of %s for now: %s", self.ask.holder, self.write_error
                )
            self.notify()
            await asyncio.sleep(min(self.ask.duration / 6, 1) * random.uniform(0.5, 1))
            self._changes.notify()
