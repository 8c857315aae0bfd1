"""The caches of one connection. Each is shared, and lives for as long as anyone watches it."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tpu_pools.kube.api import Json, KubeApi
from tpu_pools.kube.cache import Cache
from tpu_pools.kube.source import Item, Source, listed
from tpu_pools.model.snapshot import WatchSpan


class Caches:
    def __init__(self, api: KubeApi) -> None:
        self._api = api
        self._open: dict[Source[Any], tuple[Cache[Any], asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        api.on_write = self._note_write

    def __iter__(self) -> Iterator[Source[Any]]:
        return iter(self._open)

    def __contains__(self, source: object) -> bool:
        return source in self._open

    @contextmanager
    def watching(
        self,
        source: Source[Item],
        listener: Callable[[Item | None], None],
        only: Json | None = None,
    ) -> Iterator[Cache[Item]]:
        """Keep a source's cache open, and call `listener` on each change. `only` is `Cache`'s."""
        if source not in self._open:
            new = Cache(self._api, source, only)
            self._open[source] = new, (task := asyncio.create_task(new.run()))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        cache, task = self._open[source]
        cache.listeners.append(listener)
        try:
            yield cache
        finally:
            cache.listeners.remove(listener)
            if not cache.listeners:
                del self._open[source]
                task.cancel()

    async def read(self, source: Source[Item]) -> list[Item]:
        """A source's items: from its cache if one is open, or else by a list."""
        if source not in self._open:
            return await listed(self._api, source)
        with self.watching(source, lambda _: None) as cache:
            await cache.ready()
            return cache.items()

    async def caught_up(self, source: Source[Any], version: str) -> None:
        if source in self._open:
            await self._open[source][0].caught_up(version)

    def contact(self, source: Source[Any]) -> WatchSpan | None:
        """The `contact` of a source's cache, or None if none is open."""
        return self._open[source][0].contact if source in self._open else None

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _note_write(self, method: str, path: str, reply: bytes) -> None:
        collection, _, name = (path, "", "") if method == "POST" else path.rpartition("/")
        for source, (cache, _) in self._open.items():
            if source.path == collection:
                cache.note_write(name if method == "DELETE" else None, reply)
