"""Kubernetes' verbs, with their errors, retries and paging."""

import asyncio
import math
import random
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any

import msgspec

from tpu_pools.errors import CloudError, PermissionDenied, Unavailable
from tpu_pools.kube.clock import ServerClock
from tpu_pools.kube.decoding import decoded
from tpu_pools.kube.transport import Reply, Transport

Json = dict[str, Any]

SHORTEST_OUTAGE = 2.0
"""The seconds that a watch may take to reconnect before the break counts as an outage."""
_PAGE = 500
_RETRY_PAUSES = (0, 0.2, 0.4)
_COUNT_LIFETIME = 60.0
_WATCH_SECONDS, _WATCH_SLACK = (15, 20), 10.0
"""The range of a watch's length, and how much later than that it counts as dead."""


class Conflict(Unavailable):
    """A compare-and-swap lost: the object has changed or gone, or its name is taken."""


class NotFound(Conflict):
    """The object, or its namespace, does not exist."""


class Throttled(Unavailable):
    """Refused before any work was done, so even a write can be repeated."""


class Expired(Unavailable):
    """The server no longer has the version that a watch or a list was to go on from."""


class _ListMeta(msgspec.Struct):
    token: str = msgspec.field(default="", name="continue")
    version: str = msgspec.field(default="", name="resourceVersion")
    remaining: int = msgspec.field(default=0, name="remainingItemCount")


class Page(msgspec.Struct):
    """One page of a list."""

    metadata: _ListMeta
    items: list[msgspec.Raw] | None = None
    """Undecoded, so that one bad object cannot spoil the page."""


class WatchEvent(msgspec.Struct):
    type: str
    object: msgspec.Raw


class KubeApi:
    """One cluster's API. Every reply also sets the server's clock."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.clock = ServerClock()
        self.on_write: Callable[[str, str, bytes], None] = lambda *_: None
        """Called with the method, the path and the reply of each write that has succeeded."""
        self._counts: dict[str, tuple[int, float]] = {}
        self._back_at, self._failing_since, self._is_out = -math.inf, math.inf, False

    @property
    def outage_ended(self) -> float:
        """When the last outage of the API server ended. Now, if it has not."""
        return self.clock.latest() if self._is_out else self._back_at

    async def get(self, path: str) -> Json | None:
        try:
            return decoded(await self._call("GET", path), Json)
        except NotFound:
            return None

    async def pages(self, path: str, **selectors: str) -> AsyncIterator[Page]:
        """One consistent list. Naming no resource version keeps it away from stale caches.

        A page can be empty with more to come. If the token expires, `Unavailable` is raised.
        """
        params = {"limit": str(_PAGE), **selectors}
        while True:
            yield (page := decoded(await self._call("GET", path, params), Page))
            if not page.metadata.token:
                return
            params = params | {"continue": page.metadata.token}

    async def items(self, path: str) -> list[Json]:
        return [decoded(it, Json) async for page in self.pages(path) for it in page.items or ()]

    async def head(self, path: str) -> tuple[str, int]:
        """A collection's present version, and about how many objects it has."""
        page = decoded(await self._call("GET", path, {"limit": "1"}), Page)
        count = page.metadata.remaining + len(page.items or ())
        self._counts[path] = count, asyncio.get_running_loop().time() + _COUNT_LIFETIME
        return page.metadata.version, count

    def recent_count(self, path: str) -> int | None:
        """The count from the last `head`, if that is under a minute old."""
        count, until = self._counts.get(path, (None, 0.0))
        return count if asyncio.get_running_loop().time() < until else None

    async def not_older_than(self, version: str, path: str, **selectors: str) -> Page:
        """A list from the server's own cache. `Unavailable` if that does not catch up in time."""
        params = {"resourceVersion": version, "resourceVersionMatch": "NotOlderThan", **selectors}
        return decoded(await self._once("GET", path, params, None), Page)

    @asynccontextmanager
    async def watch(
        self, version: str, path: str, **selectors: str
    ) -> AsyncIterator[AsyncIterator[WatchEvent]]:
        """The events after `version`, until the server ends the watch.

        A dead connection looks like a quiet one, and bookmarks come only once a minute. So the
        watch is short, and one that the server has not ended on time is given up.
        """
        seconds = random.randint(*_WATCH_SECONDS)
        params = {
            "watch": "1",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
        }
        sent = asyncio.get_running_loop().time()
        try:
            async with (
                asyncio.timeout(seconds + _WATCH_SLACK),
                self.transport.stream(path, params | selectors) as (reply, lines),
            ):
                await self._accept(reply, sent, "a watch of", path)
                async with aclosing(_events(lines, path)) as events:
                    yield events
        except TimeoutError:
            raise Unavailable(f"the watch of {path} has gone silent") from None

    async def write(self, method: str, path: str, body: Mapping[str, Any]) -> Json:
        reply = await self._call(method, path, body=body)
        self.on_write(method, path, reply)
        return decoded(reply, Json)

    async def post_once(self, path: str, body: Mapping[str, Any]) -> None:
        """POST with no retry, for a verb to which 429 is an answer."""
        await self._once("POST", path, {}, msgspec.json.encode(body))

    async def _call(
        self,
        method: str,
        path: str,
        params: Mapping[str, str] | None = None,
        body: Mapping[str, Any] | None = None,
    ) -> bytes:
        content = None if body is None else msgspec.json.encode(body)
        for longest in _RETRY_PAUSES:
            try:
                return await self._once(method, path, params or {}, content)
            except Unavailable as error:
                if not _is_repeatable(method, error):
                    raise
            await asyncio.sleep(random.uniform(0, longest))
        return await self._once(method, path, params or {}, content)

    async def _once(
        self, method: str, path: str, params: Mapping[str, str], content: bytes | None
    ) -> bytes:
        clock = asyncio.get_running_loop().time
        sent = clock()
        try:
            reply = await self.transport.send(method, path, params, content)
            await self._accept(reply, sent, method, path)
        except Unavailable as error:
            if type(error) is Unavailable:  # Its subclasses are answers.
                self._failing_since = min(self._failing_since, sent)
                self._is_out |= clock() - self._failing_since > SHORTEST_OUTAGE
            raise
        self._back_at, self._failing_since, self._is_out = self.outage_ended, math.inf, False
        return reply.body

    async def _accept(self, reply: Reply, sent: float, method: str, path: str) -> None:
        if reply.date is not None:
            self.clock.observe(reply.date, sent, asyncio.get_running_loop().time())
        if reply.status >= 300:
            await asyncio.sleep(min(reply.retry_after, 10))
            raise _error(reply, method, path)


async def _events(lines: AsyncIterator[bytes], path: str) -> AsyncGenerator[WatchEvent, None]:
    async for line in lines:
        try:
            event = decoded(line, WatchEvent)
        except msgspec.DecodeError:
            raise Unavailable(f"the watch of {path} was cut off") from None
        if event.type == "ERROR":
            status = msgspec.json.decode(event.object, type=Json).get("code", 500)
            raise _error(Reply(status, bytes(event.object)), "a watch of", path)
        yield event


def _is_repeatable(method: str, error: BaseException) -> bool:
    repeatable = Unavailable if method == "GET" else Throttled
    return isinstance(error, repeatable) and not isinstance(error, Conflict)


def _error(reply: Reply, method: str, path: str) -> CloudError:
    try:
        message = msgspec.json.decode(reply.body, type=Json).get("message")
    except msgspec.DecodeError:
        message = reply.body[:200].decode(errors="replace")
    text = f"Kubernetes answered {reply.status} to {method} {path}: {message}"
    if reply.status in (401, 403):
        return PermissionDenied(text)
    kinds = {404: NotFound, 409: Conflict, 408: Unavailable, 410: Expired, 429: Throttled}
    return kinds.get(reply.status, Unavailable if reply.status >= 500 else CloudError)(text)
