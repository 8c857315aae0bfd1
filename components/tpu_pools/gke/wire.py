"""The bytes on the wire to Google.

Writes go through Google's own client, so its types vet every body. Reads are plain JSON: the pool
list is unpaged and polled, the client's decoding of it costs far more than the request, and it
drops fields that it does not know. Compute needs two GETs, which is no reason for its client.
"""

import asyncio
import ssl
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, Literal, Protocol

import httpx2
import msgspec

from tpu_pools.errors import FleetError, Unavailable, needs
from tpu_pools.gke.auth import GoogleAuth
from tpu_pools.gke.errors import NoAnswer
from tpu_pools.model.steps import Call, Create, Update
from tpu_pools.spec.cluster import Cluster, is_loopback

Service = Literal["container", "compute"]
WRITERS = 32
_READ_TIMEOUT = 60.0
_CLIENT = "google.cloud.container_v1"


@dataclass(frozen=True)
class Reply:
    status: int
    body: Mapping[str, Any]

    @property
    def message(self) -> str:
        error = self.body.get("error")
        return str(error.get("message", "") if isinstance(error, dict) else error or "no message")

    @property
    def reasons(self) -> str:
        error = self.body.get("error")
        parts = (
            [*error.get("errors", ()), *error.get("details", ())] if isinstance(error, dict) else []
        )
        return " ".join(str(part.get("reason", "")) for part in parts)


class Wire(Protocol):
    """Raises `NoAnswer` when there is no reply, and returns any reply that there is."""

    async def read(self, service: Service, path: str) -> Reply:
        """GET `path`, which starts at `projects/`."""

    async def write(self, pool: str, call: Call, deadline: float) -> Reply:
        """Send one call. It must not be on its way after `deadline`, in the event loop's time."""

    def expect_writes(self) -> None:
        """A hint that it is worth getting ready."""

    async def aclose(self) -> None: ...


class _TokenRejected(Exception):
    pass


class GoogleWire:
    def __init__(self, cluster: Cluster, auth: GoogleAuth) -> None:
        self._cluster = cluster
        self._auth = auth
        self._endpoint = cluster.gke_api_endpoint or "https://container.googleapis.com"
        compute = cluster.compute_api_endpoint or "https://compute.googleapis.com"
        self._roots = {"container": f"{self._endpoint}/v1", "compute": f"{compute}/compute/v1"}
        trust_env = not is_loopback(self._endpoint)
        self._http = httpx2.AsyncClient(
            auth=auth, timeout=_READ_TIMEOUT, trust_env=trust_env, verify=_trusted(trust_env)
        )
        self._threads = ThreadPoolExecutor(WRITERS, thread_name_prefix="gke")
        self._starting = threading.Lock()
        self._per_thread = threading.local()

    async def read(self, service: Service, path: str) -> Reply:
        root = self._roots[service]
        try:
            response = await self._http.get(f"{root}/{path}")
        except httpx2.RequestError as error:
            raise NoAnswer(f"cannot reach {root}: {str(error) or type(error).__name__}") from None
        if not response.is_success:
            return _failed(response.status_code, response.content)
        try:
            return Reply(response.status_code, msgspec.json.decode(response.content, type=dict))
        except msgspec.DecodeError:
            raise NoAnswer(f"{root} did not answer in JSON") from None

    async def write(self, pool: str, call: Call, deadline: float) -> Reply:
        if isinstance(call, Update) and "maintenancePolicy" in call.change:
            return await self._put(pool, call, deadline)
        loop = asyncio.get_running_loop()
        headers = await self._auth.headers()
        reply = await loop.run_in_executor(
            self._threads, self._send, pool, call, headers, deadline, loop
        )
        if reply.status == 401 and await self._auth.headers(headers) != headers:
            raise Unavailable("the Google token had expired, and has been refreshed")
        return reply

    def expect_writes(self) -> None:
        """Google's client is slow to import, so do that while there is other waiting to do."""

        def get_ready() -> None:
            with suppress(FleetError):  # The write will say so.
                _import_client()

        if _CLIENT not in sys.modules:
            threading.Thread(target=get_ready, daemon=True).start()

    async def aclose(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        await self._http.aclose()

    async def _put(self, pool: str, call: Update, deadline: float) -> Reply:
        """Google's client has this field from 2.66, whose protobuf pulumi-policy does not allow."""
        url = f"{self._roots['container']}/{self._cluster.path}/nodePools/{pool}"
        try:
            async with asyncio.timeout_at(deadline):
                response = await self._http.put(url, json={"etag": call.etag, **call.change})
        except (httpx2.RequestError, TimeoutError) as error:
            raise NoAnswer(f"no reply from {self._endpoint} ({type(error).__name__})") from None
        return (
            Reply(200, {})
            if response.is_success
            else _failed(response.status_code, response.content)
        )

    def _send(
        self,
        pool: str,
        call: Call,
        headers: dict[str, str],
        deadline: float,
        loop: asyncio.AbstractEventLoop,
    ) -> Reply:
        _import_client()  # First, so that no two threads import its parts in different orders.
        from google.api_core.exceptions import GoogleAPICallError

        try:
            method, request = self._request(pool, call)
        except ValueError as error:
            return Reply(400, {"error": str(error)})
        # The last look at the clock, after every import and queue that could have delayed us.
        if (timeout := deadline - loop.time()) <= 0:
            raise Unavailable("the call's deadline passed before it could be sent")
        try:
            method(request, retry=None, timeout=timeout, metadata=list(headers.items()))
        except GoogleAPICallError as error:
            # The exception's own text has the URL, and so the pool's name, mixed in.
            return _failed(error.response.status_code, error.response.content)
        except _TokenRejected:
            return Reply(401, {"error": "the Google token is invalid or has expired"})
        except OSError as error:
            raise NoAnswer(f"no reply from {self._endpoint} ({type(error).__name__})") from None
        return Reply(200, {})

    def _request(self, pool: str, call: Call) -> tuple[Any, Any]:
        from google.cloud import container_v1 as v1

        # One client keeps 10 connections, and logs a warning for each one beyond.
        if not hasattr(self._per_thread, "client"):
            with self._starting:
                self._per_thread.client = _client(self._endpoint)
        client = self._per_thread.client
        name = f"{self._cluster.path}/nodePools/{pool}"
        if isinstance(call, Create):
            fields = {"parent": self._cluster.path, "nodePool": call.body}
            return client.create_node_pool, _typed(v1.CreateNodePoolRequest, fields)
        if not isinstance(call, Update):
            return client.delete_node_pool, v1.DeleteNodePoolRequest(name=name)
        if "management" in call.change:
            fields = {"name": name, **call.change}
            return client.set_node_pool_management, _typed(v1.SetNodePoolManagementRequest, fields)
        fields = {"name": name, "etag": call.etag, **{k: {k: v} for k, v in call.change.items()}}
        return client.update_node_pool, _typed(v1.UpdateNodePoolRequest, fields)


@cache
def _trusted(trust_env: bool) -> ssl.SSLContext:
    """Loading the public roots takes 50 ms, and one `up` connects twice."""
    return httpx2.create_ssl_context(trust_env=trust_env)


def _import_client() -> None:
    try:
        import_module(_CLIENT)
    except ModuleNotFoundError:
        problem = needs("google-cloud-container", "autoscaler")
        raise FleetError(f"changing pools {problem}") from None


def _client(endpoint: str) -> Any:
    """It holds no credentials: each call brings its own header."""
    from google.auth.credentials import AnonymousCredentials
    from google.cloud import container_v1

    class SignedByCaller(AnonymousCredentials):
        def refresh(self, request: object) -> None:
            """The session asks after a 401, and would then resend past the deadline."""
            raise _TokenRejected

    return container_v1.ClusterManagerClient(
        transport="rest",
        credentials=SignedByCaller(),  # type: ignore[no-untyped-call]
        client_options={"api_endpoint": endpoint},
    )


def body_problem(body: Mapping[str, Any]) -> str | None:
    """What Google's API types have against a NodePool body, if anything."""
    from google.cloud import container_v1

    try:
        _typed(container_v1.NodePool, body)
    except ValueError as error:
        return str(error)
    return None


def _failed(status: int, content: bytes) -> Reply:
    try:
        return Reply(status, msgspec.json.decode(content, type=dict))
    except msgspec.DecodeError:  # From a proxy, say.
        return Reply(status, {"error": content[:200].decode(errors="replace")})


def _typed(message: Any, fields: Mapping[str, Any]) -> Any:
    from google.protobuf import json_format

    try:
        return message.wrap(json_format.ParseDict(dict(fields), message.pb()()))
    except json_format.ParseError as error:
        raise ValueError(str(error).splitlines()[0]) from None
