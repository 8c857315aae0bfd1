"""The one transport to GKE and Compute, in plain JSON.

Google's clients take longer to import than a batch takes to send, decode the polled list of pools
slowly, and drop the fields that they do not know.
"""

import asyncio
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple, Protocol

import httpx2
import msgspec

from tpu_pools.errors import Unavailable
from tpu_pools.gke.auth import GoogleAuth
from tpu_pools.gke.errors import NoAnswer, error_for
from tpu_pools.spec.cluster import Cluster, is_loopback

Api = Literal["v1", "v1beta1", "compute/v1"]
"""GKE's two versions, and Compute's."""
_READ_TIMEOUT = 60.0


class Request(NamedTuple):
    method: str
    path: str
    """The resource's path, from `projects/` on."""
    body: Mapping[str, Any] | None = None
    api: Api = "v1"

    @property
    def target(self) -> str:
        return f"/{self.api}/{self.path}"


@dataclass(frozen=True)
class Reply:
    status: int
    body: Mapping[str, Any]

    @property
    def message(self) -> str:
        error = self.body.get("error")
        return str(error.get("message", "") if isinstance(error, dict) else error or "no message")

    def checked(self, doing: str) -> Mapping[str, Any]:
        """The body of a success. Raises the error for any other status."""
        if self.status < 300:
            return self.body
        error = self.body.get("error")
        error = error if isinstance(error, dict) else {}
        parts = *error.get("errors", ()), *error.get("details", ())
        reasons = " ".join(str(part.get("reason", "")) for part in parts)
        raise error_for(self.status, self.message, doing, reasons)


class Wire(Protocol):
    """Raises `NoAnswer` when there is no reply, and returns any reply that there is."""

    async def read(self, request: Request) -> Reply: ...

    async def write(self, request: Request, deadline: float) -> Reply:
        """Send a call, and give it up at `deadline`, in the event loop's time."""

    async def aclose(self) -> None: ...


class GoogleWire:
    def __init__(self, cluster: Cluster, auth: GoogleAuth) -> None:
        self._gke = cluster.gke_api_endpoint or "https://container.googleapis.com"
        self._compute = cluster.compute_api_endpoint or "https://compute.googleapis.com"
        trust_env = not is_loopback(self._gke)
        self._http = httpx2.AsyncClient(
            auth=auth, timeout=None, trust_env=trust_env, verify=_trusted(trust_env)
        )

    async def read(self, request: Request) -> Reply:
        return await self._send(request, asyncio.get_running_loop().time() + _READ_TIMEOUT)

    async def write(self, request: Request, deadline: float) -> Reply:
        if asyncio.get_running_loop().time() >= deadline:
            raise Unavailable("the call's deadline passed before it could be sent")
        return await self._send(request, deadline)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _send(self, request: Request, deadline: float) -> Reply:
        root = self._compute if request.api == "compute/v1" else self._gke
        try:
            async with asyncio.timeout_at(deadline):
                url = root + request.target
                response = await self._http.request(request.method, url, json=request.body)
        except (httpx2.RequestError, TimeoutError) as error:
            raise NoAnswer(f"cannot reach {root}: {str(error) or type(error).__name__}") from None
        try:
            return Reply(response.status_code, msgspec.json.decode(response.content, type=dict))
        except msgspec.DecodeError:  # From a proxy, say.
            if response.is_success:
                raise NoAnswer(f"{root} did not answer in JSON") from None
            return Reply(response.status_code, {"error": response.text[:200]})


@cache
def _trusted(trust_env: bool) -> ssl.SSLContext:
    """The public roots, cached: loading them takes 50 ms, and one `up` connects twice."""
    return httpx2.create_ssl_context(trust_env=trust_env)
