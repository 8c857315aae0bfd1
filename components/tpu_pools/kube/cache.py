"""One list, kept current by a watch.

A cache can be behind the cluster without knowing it. What cannot be undone must therefore rest on a
compare-and-swap, or on a fresh read.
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
_PASSING_REFUSALS = 5
"""A server that is starting answers 403 until it has read its roles."""


class Cache(Generic[Item]):
    def __init__(self, api: KubeApi, source: Source[Item], only: Json | None = None) -> None:
        """`only` is the one object that the source selects, as just written. It saves the list."""
        self._api, self._source = api, source
        self.listeners: list[Callable[[Item | None], None]] = []
        """Each hears of the old and the new item, or of None if anything may have changed."""
        self._items: dict[str, Item] = {}
        self._versions: dict[str, int] = {}
        """Also of objects that we have removed, until the watch has come to that."""
        self._position = 0
        self._tried = asyncio.Event()
        self.trouble: Exception | None = None
        self._contact: WatchSpan | None = None
        self._lost_at = math.inf
        self._refusals = math.inf
        """Since a watch was last accepted."""
        self._written: list[tuple[str | None, bytes]] | None = None
        """The writes that were made during a list, which may or may not show them."""
        self._moved = Changes()
        if only:
            (key, version, _), item = source.read(only)
            self._position = self._versions[key] = int(version)
            self._put(key, item)
            self._go_live()

    @property
    def is_live(self) -> bool:
        return self._tried.is_set() and self.trouble is None

    @property
    def contact(self) -> WatchSpan | None:
        """None until it has been filled. Without etcd, requests fail while watches go on."""
        if self._contact is None:
            return None
        ended = self._api.outage_ended if self.is_live else self._api.clock.latest()
        return WatchSpan(ended, after_outage=True) if ended > self._contact.since else self._contact

    async def ready(self) -> None:
        """Raises if it has not been filled, or has lost its watch."""
        await self._tried.wait()
        if self.trouble:
            raise self.trouble.with_traceback(None)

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
        """A process sees its own writes at once, without waiting for the watch."""
        if self._written is not None:
            self._written.append((deleted, reply))
        if deleted:
            self._put(deleted, None)
            return
        (key, version, labels), item = self._source.decode(reply)
        selected = self._source.selects(key, labels)
        known = self._versions.get(key, 0)
        if (selected or known) and int(version) > max(self._position, known):
            self._versions[key] = int(version)
            self._put(key, item if selected else None)

    async def follow(self) -> None:
        """For ever. After trouble it lists again only if the server cannot go on from before."""
        try:
            await self._follow()
        finally:
            self._lose(FleetError(CLOSED))

    async def _follow(self) -> None:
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
            except Exception as error:  # Whatever it is, the readers are the ones to hear of it.
                self._lose(error)
                self._lost_at = min(self._lost_at, clock())
                steady = not must_list and clock() - began >= _STEADY
                must_list |= isinstance(error, Expired) or not isinstance(error, CloudError)
            failures = 1 if steady else failures + 1
            longest = min(_FIRST_PAUSE * 2 ** min(failures - 1, 10), _LONGEST_PAUSE)
            await asyncio.sleep(random.uniform(longest / 4, longest))

    async def _list(self) -> None:
        source, items, versions = self._source, {}, {}
        written: list[tuple[str | None, bytes]] = []
        self._written = written
        try:
            async for page in self._api.pages(source.path, **source.selectors):
                position = page.metadata.version
                for (key, version, _), item in map(source.decode, page.items or ()):
                    if item is not None:
                        items[key], versions[key] = item, int(version)
        finally:
            self._written = None
        self._items, self._versions, self._position = items, versions, int(position)
        for write in written:
            self.note_write(*write)
        self._go_live()

    async def _watch(self) -> None:
        source = self._source
        async with self._api.watch(str(self._position), source.path, **source.selectors) as events:
            self._refusals = 0
            if self.trouble:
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
        old, gist = self._items.get(key), self._source.gist
        if new is None:
            self._items.pop(key, None)
        else:
            self._items[key] = new
        if old is None or new is None or gist(old) != gist(new):
            for item in (old, new):
                if item is not None:
                    self._tell(item)

    def _go_live(self) -> None:
        was_cut_off = asyncio.get_running_loop().time() - self._lost_at > SHORTEST_OUTAGE
        if was_cut_off or self._contact is None:
            self._contact = WatchSpan(self._api.clock.latest(), was_cut_off)
        self.trouble, self._lost_at = None, math.inf
        self._tried.set()
        self._tell(None)

    def _lose(self, error: Exception) -> None:
        self._refusals += isinstance(error, PermissionDenied)
        is_passing = self._refusals <= _PASSING_REFUSALS and not isinstance(error, NotFound)
        if is_passing and isinstance(error, CloudError):
            kind = self._source.path.rpartition("/")[2]
            error = Unavailable(f"the cache of {kind} has lost its watch: {error}")
        was_live, self.trouble = self.is_live, error
        self._tried.set()
        if was_live or isinstance(error, PermissionDenied):
            self._tell(None)

    def _tell(self, item: Item | None) -> None:
        for listener in self.listeners:
            listener(item)
