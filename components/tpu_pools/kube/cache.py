"""One list, kept current by a watch.

A cache can be behind the cluster without knowing it. What cannot be undone must therefore rest on a
compare-and-swap, or on a fresh read. A cache that has lost its watch raises instead of answering.
"""

import asyncio
import math
import random
from collections.abc import Callable
from typing import Generic

import msgspec

from tpu_pools.errors import CloudError, FleetError, PermissionDenied, Unavailable
from tpu_pools.kube.api import SHORTEST_OUTAGE, Expired, Json, KubeApi, NotFound
from tpu_pools.kube.changes import Changes
from tpu_pools.kube.source import Item, Source
from tpu_pools.kube.transport import CLOSED
from tpu_pools.model.snapshot import WatchSpan

_HEAD_START = 0.1
"""A reader that is done within this time opens no watch."""
_STEADY = 10.0
"""A watch that has lasted this long starts the back-off afresh."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 20.0
_TRANSIENT_REFUSALS = 5
"""A server that is starting answers 403 until it has read its roles."""


class Cache(Generic[Item]):
    def __init__(self, api: KubeApi, source: Source[Item], only: Json | None = None) -> None:
        """`only` is the one object that the source selects, as just written. It saves the list."""
        self._api, self._source = api, source
        self.listeners: list[Callable[[Item | None], None]] = []
        """Each is called with the old and the new item, or with None if anything may differ."""
        self._items: dict[str, Item] = {}
        self._versions: dict[str, int] = {}
        """Resource versions, also of objects that we removed, until the watch gets that far."""
        self._position = 0
        self._tried = asyncio.Event()
        self.error: Exception | None = None
        self._span: WatchSpan | None = None
        self._lost_at = math.inf
        self._refusals = math.inf
        """How many permission errors there have been since a watch was last accepted."""
        self._writes_during_list: list[tuple[str | None, bytes]] | None = None
        """Our writes while a list is under way, which the list may or may not show."""
        self._moved = Changes()
        if only:
            (key, version, _), item = source.read(only)
            self._position = self._versions[key] = int(version)
            self._put(key, item)
            self._go_live()

    @property
    def is_live(self) -> bool:
        return self._tried.is_set() and self.error is None

    @property
    def contact(self) -> WatchSpan | None:
        """Since when the cache has been in touch with the server. None until it is filled.

        Failing HTTP requests count as a break too: without etcd, they fail while watches go on.
        """
        if self._span is None:
            return None
        ended = self._api.outage_ended if self.is_live else self._api.clock.latest()
        return WatchSpan(ended, after_outage=True) if ended > self._span.since else self._span

    async def ready(self) -> None:
        """Wait for the first list. Raises if that failed, or if the watch is lost."""
        await self._tried.wait()
        if self.error:
            raise self.error.with_traceback(None)

    async def caught_up(self, version: str) -> None:
        """Returns once the watch has shown every change up to that version."""
        while self._position < int(version):
            await self.ready()
            await self._moved.wait(1)

    def items(self) -> list[Item]:
        return list(self._items.values())

    def get(self, key: str) -> Item | None:
        return self._items.get(key)

    def note_write(self, deleted: str | None, reply: bytes) -> None:
        """Apply one of this process's own writes at once, without waiting for the watch."""
        if self._writes_during_list is not None:
            self._writes_during_list.append((deleted, reply))
        if deleted:
            self._put(deleted, None)
            return
        (key, version, labels), item = self._source.decode(reply)
        selected = self._source.selects(key, labels)
        known = self._versions.get(key, 0)
        if (selected or known) and int(version) > max(self._position, known):
            self._versions[key] = int(version)
            self._put(key, item if selected else None)

    async def run(self) -> None:
        """List, then watch until cancelled, with a jittered back-off after errors.

        It lists again only if the server cannot resume the watch, as with a 410.
        """
        try:
            await self._list_and_watch()
        finally:
            self._fail(FleetError(CLOSED))

    async def _list_and_watch(self) -> None:
        clock, failures, must_list = asyncio.get_running_loop().time, 0, not self._position
        while True:
            began = clock()
            try:
                if must_list:
                    await self._list()
                    must_list = False
                    await asyncio.sleep(_HEAD_START)
                began = clock()
                await self._watch()
                if clock() - began < _STEADY:
                    raise Unavailable("the server ended it")
                failures = 0
                continue
            except Exception as error:  # Whatever it is, `ready` raises it to the readers.
                self._fail(error)
                self._lost_at = min(self._lost_at, clock())
                steady = not must_list and clock() - began >= _STEADY
                must_list |= isinstance(error, Expired) or not isinstance(error, CloudError)
            failures = 1 if steady else failures + 1
            longest = min(_FIRST_PAUSE * 2 ** min(failures - 1, 10), _LONGEST_PAUSE)
            await asyncio.sleep(random.uniform(longest / 4, longest))

    async def _list(self) -> None:
        source, items, versions = self._source, {}, {}
        written: list[tuple[str | None, bytes]] = []
        self._writes_during_list = written
        try:
            async for page in self._api.pages(source.path, **source.selectors):
                position = page.metadata.version
                for (key, version, _), item in map(source.decode, page.items or ()):
                    if item is not None:
                        items[key], versions[key] = item, int(version)
        finally:
            self._writes_during_list = None
        self._items, self._versions, self._position = items, versions, int(position)
        for write in written:
            self.note_write(*write)
        self._go_live()

    async def _watch(self) -> None:
        source = self._source
        async with self._api.watch(str(self._position), source.path, **source.selectors) as events:
            self._refusals = 0
            if self.error:
                self._go_live()
            async for event in events:
                self._moved.notify()
                if event.type == "BOOKMARK":
                    mark = msgspec.json.decode(event.object, type=Json)
                    self._position = int(mark["metadata"]["resourceVersion"])
                    continue
                (key, version, _), item = source.decode(event.object)
                self._position = int(version)
                if self._position <= self._versions.get(key, 0) and event.type != "DELETED":
                    continue
                if event.type != "DELETED" and item is not None:
                    self._versions[key] = self._position
                    self._put(key, item)
                elif self._position >= self._versions.get(key, 0):
                    self._versions.pop(key, None)
                    self._put(key, None)

    def _put(self, key: str, new: Item | None) -> None:
        old, significant = self._items.get(key), self._source.significant
        if new is None:
            self._items.pop(key, None)
        else:
            self._items[key] = new
        if old is None or new is None or significant(old) != significant(new):
            for item in (old, new):
                if item is not None:
                    self._notify(item)

    def _go_live(self) -> None:
        was_cut_off = asyncio.get_running_loop().time() - self._lost_at > SHORTEST_OUTAGE
        if was_cut_off or self._span is None:
            self._span = WatchSpan(self._api.clock.latest(), was_cut_off)
        self.error, self._lost_at = None, math.inf
        self._tried.set()
        self._notify(None)

    def _fail(self, error: Exception) -> None:
        self._refusals += isinstance(error, PermissionDenied)
        is_transient = self._refusals <= _TRANSIENT_REFUSALS and not isinstance(error, NotFound)
        if is_transient and isinstance(error, CloudError):
            kind = self._source.path.rpartition("/")[2]
            error = Unavailable(f"the cache of {kind} has lost its watch: {error}")
        was_live, self.error = self.is_live, error
        self._tried.set()
        if was_live or isinstance(error, PermissionDenied):
            self._notify(None)

    def _notify(self, item: Item | None) -> None:
        for listener in self.listeners:
            listener(item)
