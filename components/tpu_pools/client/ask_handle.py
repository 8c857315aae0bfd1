"""One ask: written, renewed and followed, and put back if it is lost."""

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
    """Processes that use one holder's name share its ask: each goes on from the latest question."""

    def __init__(
        self, context: ClientContext, draft: AskLease, hear: Callable[[], None] = lambda: None
    ):
        self._context, self._store, self._hear = context, context.store, hear
        self._clock = asyncio.get_running_loop().time
        self.ask = draft
        """As last read or written, or as it is to be written."""
        self.is_sent = False
        self.trouble: CloudError | None = None
        """Why the last write failed, if it did."""
        self.refusal: PermissionDenied | None = None
        """Set while it may not be watched, so that an answer would be heard late."""
        self.valid_until = -math.inf
        """No round ends its holds before then, by the event loop's clock."""
        self.wants_rounds = False
        """Whether it needs them even once it has been answered."""
        self._is_in_doubt = True
        """It is new, was lost or has expired, so renewals prove nothing until it is answered."""
        self._origin: Origin | None = None
        self._is_first = True
        self._due = 0.0
        self._changes, self._news = Changes(), asyncio.Event()
        self._lock = asyncio.Lock()
        self._keeper: asyncio.Task[None] | None = None

    async def put(self, **fields: Any) -> None:
        """Ask anew. If the write fails, it is tried again for as long as the ask is renewed."""
        self._restate(**fields)
        await self.send()

    def acknowledge(self) -> None:
        """Ask anew in the background, for just what the answer lists."""
        self._restate()
        self._changes.notify()

    async def send(self) -> None:
        self._context.check_open()
        async with self._lock, nullcontext() if self.ask.kept else self._context.waiters_slots:
            try:
                await retry_on_conflict(self._write)
                if self._keeper is None and self._origin:
                    self._keeper = self._context.start(
                        self._keep(replace(self.ask, origin=self._origin))
                    )
                    self._keeper.add_done_callback(lambda _: self.tell())
            except CloudError as error:
                self.trouble = error
                raise
            finally:
                self.tell()

    async def until(self, is_met: Callable[[], object], deadline: float = math.inf) -> None:
        """Returns by `deadline` in any case."""
        while not is_met() and self._keeper and self._clock() < deadline:
            self._context.check_open()
            await until_set(self._news, min(deadline - self._clock() + TICK, _HOUR))

    async def answered(self, patience: float) -> None:
        """Wait for the answer to the present question, unless none is coming."""
        deadline = self._clock() + patience
        while self._is_unanswered() and not self._context.is_unserved and self._clock() < deadline:
            await self.until(lambda: not self._is_unanswered(), min(self._clock() + 0.25, deadline))
        await self._context.settled()

    async def finish(self, **fields: Any) -> None:
        """Stamp the ask as done, and stop. If that fails, it can be called again."""
        try:
            if not (self.ask.done and self.is_sent):
                await self.put(done=True, **fields)
                await self.answered(_FOR_A_RELEASE)
        finally:
            await self.stop()

    async def stop(self) -> None:
        """Stop renewing. The ask stays, and expires."""
        if keeper := self._keeper:
            async with self._lock:
                self._keeper = None
                keeper.cancel()
            await asyncio.gather(keeper, return_exceptions=True)
        self.tell()
        await self._context.settled()

    def tell(self) -> None:
        """Pass on whatever may have changed."""
        self._hear()
        self._news.set()
        ask, self._news = self.ask, asyncio.Event()
        is_needed = self._is_unanswered() or (ask.waiter and ask.is_open) or self.wants_rounds
        attended = ask.reply is not None and ask.reply.attended
        self._context.need(self, is_needed=bool(self._keeper and is_needed), attended=attended)

    def _is_unanswered(self) -> bool:
        if self._keeper is None or not self.is_sent:
            return False
        if self.ask.done:  # The answer to a release is the ask's removal.
            return self.ask.has == () and self._origin is not None
        return self.ask.reply is None

    def _restate(self, after: float = 0.0, **fields: Any) -> None:
        ask = self.ask
        size = ask.max if ask.is_open or not ask.waiter else 0
        has = None if ask.kept is None else tuple(ask.kept)
        same: dict[str, Any] = {"has": has, "max": size, "min": min(ask.min, size)}
        serial = round(max(self._store.clock.now(), ask.serial + TICK, after + TICK), 6)
        self.ask, self.is_sent = replace(ask, **same | fields, serial=serial), False

    async def _write(self, is_repeat: bool) -> None:
        if is_repeat:
            self._see(await self._store.reread(self.ask))
        if self.is_sent and not self._is_renewed():
            return
        ask, began = self.ask, self._clock()
        try:
            renewed = replace(
                ask, renewed=self._store.clock.now(), origin=self._origin, damage=None
            )
            saved = await self._store.save_anywhere(renewed)
        except PermissionDenied as error:
            raise PermissionDenied(f"{ask.holder} may not ask for set {ask.set}: {error}") from None
        interval = ask.duration / _RENEWALS_PER_DURATION
        self._due = began + (min(interval, _LONGEST_PAUSE) if ask.kept else interval)
        self._origin, self._is_first, self.trouble = saved.origin, False, None
        if self.ask is ask:  # Otherwise a newer question waits for its turn to be sent.
            self.is_sent = True
            self._adopt(saved)

    def _is_renewed(self) -> bool:
        return not self.ask.done and bool(self.ask.is_open or self.ask.kept or not self.ask.reply)

    def _see(self, found: AskLease | None) -> None:
        """Go on from what is stored, unless that is older than what this process knows."""
        mine, known = self.ask, self._origin
        self._origin = found.origin if found else None
        is_same = bool(known and self._origin and known.uid == self._origin.uid)
        # A namesake that has given up waiting leaves the holder's pools to this process.
        is_left = found and found.done and found.has != () and not mine.done
        if found and not (found.damage or found.is_void or is_left):
            is_later = (found.serial, found.answered_at) >= (mine.serial, mine.answered_at)
            self._is_in_doubt |= not is_same or (self.is_sent and not is_later)
            if self.is_sent and is_later and (is_same or found.serial > mine.serial):
                return self._adopt(found)
        else:
            self._is_in_doubt = True
        if self._is_renewed() or not self.is_sent:
            inherited = self._inherited(found) if found and self._is_first else {}
            self._restate(found.serial if found else 0.0, **inherited)
        return None

    def _inherited(self, found: AskLease) -> dict[str, Any]:
        """What a restarted job keeps of its ask: its place in line, and a release not yet seen."""
        kept: dict[str, Any] = {"owner": found.owner or self.ask.owner}
        if found.done:
            return kept | {"has": found.has}
        is_waiting = found.wants(self._store.clock.now())
        return kept | ({"since": found.since, "answer": found.answer} if is_waiting else {})

    def _adopt(self, found: AskLease) -> None:
        self.ask, self._is_in_doubt = found, self._is_in_doubt and found.reply is None
        if not self._is_in_doubt:
            self.valid_until = self._clock() + found.expires - self._store.clock.latest()

    async def _keep(self, written: AskLease) -> None:
        with suppress(FleetError), self._context.following(written, self._changes) as cache:
            while True:
                self.tell()
                was_live = cache.is_live
                await self._changes.wait(
                    self._due - self._clock() + TICK if self._is_renewed() else _HOUR
                )
                async with self._lock:
                    self._look(cache, was_live)
                if not self.is_sent or (self._clock() >= self._due and self._is_renewed()):
                    await self._renew()

    def _look(self, cache: Cache[LeaseItem], was_live: bool) -> None:
        """A cache may be behind, so only a write finds out that the ask has gone."""
        found, known = cache.get(name_of(self.ask)) if cache.is_live else None, self._origin
        self.refusal = cache.trouble if isinstance(cache.trouble, PermissionDenied) else None
        if isinstance(found, AskLease):
            if found.origin and (known is None or int(found.origin.version) > int(known.version)):
                self._see(found)
        elif cache.is_live and self.ask.done and self.is_sent:
            self._origin = None
        elif cache.is_live or was_live:
            self._due = self._clock()

    async def _renew(self) -> None:
        was_failing = self.trouble is not None
        try:
            async with asyncio.timeout(max(self.ask.duration / _RENEWALS_PER_DURATION, 5)):
                await self.send()
        except (CloudError, TimeoutError) as error:
            self.trouble = (
                error if isinstance(error, CloudError) else Unavailable("Kubernetes does not reply")
            )
            if not was_failing:
                log.warning("cannot renew the ask of %s for now: %s", self.ask.holder, self.trouble)
            self.tell()
            await asyncio.sleep(min(self.ask.duration / 6, 1) * random.uniform(0.5, 1))
            self._changes.notify()
