"""Counting what this process asks of GKE and Kubernetes."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any
from unittest import mock

import httpx2

_WARM_UP = 3.0


def _is_renewal(request: httpx2.Request) -> bool:
    """While nothing else happens, all that is written to Leases, or heard of them, is renewals."""
    is_read = request.method == "GET" and "watch" not in request.url.params
    return "/leases" in request.url.path and not is_read


class Traffic:
    """Make it before the first watch is opened. Bytes are decoded JSON."""

    def __init__(self) -> None:
        self._counts = counts = Counter[str]()
        send, chunks = httpx2.AsyncClient.send, httpx2.Response.aiter_bytes

        async def counting_send(client: Any, request: httpx2.Request, **how: Any) -> Any:
            if request.url.scheme == "https":  # The emulator of GKE speaks plain HTTP.
                watch = "watch" in request.url.params
                counts[
                    "watches" if watch else "reads" if request.method == "GET" else "writes"
                ] += 1
            return await send(client, request, **how)

        async def counting_chunks(response: Any, *size: Any) -> AsyncIterator[bytes]:
            async for chunk in chunks(response, *size):
                counts["bytes"] += len(chunk)
                counts["lease bytes"] += len(chunk) * _is_renewal(response.request)
                yield chunk

        mock.patch.object(httpx2.AsyncClient, "send", counting_send).start()
        mock.patch.object(httpx2.Response, "aiter_bytes", counting_chunks).start()

    @property
    def requests(self) -> int:
        return sum(self._counts[kind] for kind in ("watches", "reads", "writes"))

    async def a_minute(self, window: float) -> dict[str, float]:
        await asyncio.sleep(_WARM_UP)
        self._counts.clear()
        began, cpu = time.monotonic(), time.process_time()
        await asyncio.sleep(window)
        scale, counts = 60 / (time.monotonic() - began), self._counts
        return {
            "traffic": counts["bytes"] * scale / 1e6,
            "without_renewals": (counts["bytes"] - counts["lease bytes"]) * scale / 1e6,
            "cpu": (time.process_time() - cpu) * scale,
            **{kind: counts[kind] * scale for kind in ("reads", "writes")},
        }
