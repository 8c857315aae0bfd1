"""Kubernetes' verbs, with their errors, retries and paging."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec
import tenacity

from tpu_pools.errors import CloudError, PermissionDenied, Unavailable
from tpu_pools.kube.clock import ServerClock
from tpu_pools.kube.transport import Reply, Transport

Json = dict[str, Any]
Item = TypeVar("Item")

_PAGE = 500


class Conflict(Unavailable):
    """A compare-and-swap lost: the object has changed or gone, or its name is taken."""


class NotFound(Conflict):
    """The object, or its namespace, does not exist."""


class _Throttled(Unavailable):
    """Refused before any work was done, so even a write can be repeated."""


class _ListMeta(msgspec.Struct, rename={"token": "continue", "version": "resourceVersion"}):
    token: str = ""
    version: str = ""


class _Page(msgspec.Struct, Generic[Item]):
    metadata: _ListMeta
    items: list[Item] | None = None


class KubeApi:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.clock = ServerClock()

    async def get(self, path: str) -> Json | None:
        try:
            return msgspec.json.decode(await self._call("GET", path), type=Json)
        except NotFound:
            return None

    async def pages(
        self, path: str, item: type[Item], **selectors: str
    ) -> AsyncIterator[list[Item]]:
        """One consistent list. Naming no resource version keeps it away from stale caches.

        A page can be empty with more to come. If the token expires, `Unavailable` is raised.
        """
        params = {"limit": str(_PAGE), **selectors}
        while True:
            body = await self._call("GET", path, params)
            page = msgspec.json.decode(body, type=_Page[item])  # type: ignore[valid-type]
            yield page.items or []
            if not page.metadata.token:
                return
            params = params | {"continue": page.metadata.token}

    async def items(self, path: str, **selectors: str) -> list[Json]:
        return [item async for page in self.pages(path, Json, **selectors) for item in page]

    async def version(self, path: str, **selectors: str) -> str:
        """Where a watch of a collection should start."""
        body = await self._call("GET", path, {"limit": "1", **selectors})
        return msgspec.json.decode(body, type=_Page[msgspec.Raw]).metadata.version

    async def write(self, method: str, path: str, body: Mapping[str, Any]) -> Json:
        return msgspec.json.decode(await self._call(method, path, body=body), type=Json)

    async def _call(
        self,
        method: str,
        path: str,
        params: Mapping[str, str] | None = None,
        body: Mapping[str, Any] | None = None,
    ) -> bytes:
        content = None if body is None else msgspec.json.encode(body)
        once = partial(self._once, method, path, params or {}, content)
        try:
            return await once()
        except Unavailable as error:
            # Setting up retries costs as much as a small request does, so it waits for a failure.
            if not _is_repeatable(method, error):
                raise
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(partial(_is_repeatable, method)),
            wait=tenacity.wait_random_exponential(multiplier=0.2, max=2),
            stop=tenacity.stop_after_attempt(3),
            sleep=asyncio.sleep,
            reraise=True,
        )
        return await retrying(once)

    async def _once(
        self, method: str, path: str, params: Mapping[str, str], content: bytes | None
    ) -> bytes:
        loop = asyncio.get_running_loop()
        sent = loop.time()
        reply = await self.transport.send(method, path, params, content)
        if reply.date is not None:
            self.clock.observe(reply.date, sent, loop.time())
        if reply.status < 300:
            return reply.body
        await asyncio.sleep(min(reply.retry_after, 10))
        raise _error(reply, method, path)


def _is_repeatable(method: str, error: BaseException) -> bool:
    passing = Unavailable if method == "GET" else _Throttled
    return isinstance(error, passing) and not isinstance(error, Conflict)


def _error(reply: Reply, method: str, path: str) -> CloudError:
    try:
        message = msgspec.json.decode(reply.body, type=Json).get("message")
    except msgspec.DecodeError:
        message = reply.body[:200].decode(errors="replace")
    text = f"Kubernetes answered {reply.status} to {method} {path}: {message}"
    if reply.status in (401, 403):
        return PermissionDenied(text)
    kinds = {404: NotFound, 409: Conflict, 408: Unavailable, 410: Unavailable, 429: _Throttled}
    return kinds.get(reply.status, Unavailable if reply.status >= 500 else CloudError)(text)
