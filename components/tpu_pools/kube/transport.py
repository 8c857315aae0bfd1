"""The bytes on the wire to Kubernetes.

lightkube reads kubeconfigs and runs their credential plugins. Its client is not used: we need each
reply's `Date` header, deletes with preconditions, and pod lists decoded down to a few fields.
"""

import asyncio
import base64
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote, urlencode

import httpx2

from tpu_pools.errors import FleetError, PermissionDenied, SpecError, Unavailable
from tpu_pools.spec.cluster import is_loopback
from tpu_pools.spec.input_size import check_yaml, read_limited

_TIMEOUT = 30.0
_CONCURRENCY = 12
CLOSED = "this FleetClient is closed; make a new one"
FORKED = "this FleetClient belongs to the parent process; make a new one after a fork"


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    body: bytes
    date: float | None = None
    retry_after: float = 0.0


Stream = tuple[Reply, AsyncIterator[bytes]]
"""A watch's reply, which has a body only if it is an error, and its lines."""


class Transport(Protocol):
    """Raises `Unavailable` when there is no reply, and returns any reply that there is."""

    async def send(
        self, method: str, path: str, params: Mapping[str, str], body: bytes | None
    ) -> Reply:
        """Send one HTTP request. A PATCH is a JSON merge patch."""

    def stream(self, path: str, params: Mapping[str, str]) -> AbstractAsyncContextManager[Stream]:
        """Open a watch."""

    async def aclose(self) -> None: ...


class HttpTransport:
    def __init__(self, url: str, ca: str | None, **settings: Any) -> None:
        self.url, self.ca = url.rstrip("/"), ca
        settings |= {
            "timeout": _TIMEOUT,
            "trust_env": not is_loopback(url),
            "limits": httpx2.Limits(max_connections=None, max_keepalive_connections=_CONCURRENCY),
        }
        self._http = httpx2.AsyncClient(**settings)
        self._slots, self._pid = asyncio.Semaphore(_CONCURRENCY), os.getpid()

    @classmethod
    def to(cls, url: str, ca: str | None, auth: httpx2.Auth) -> "HttpTransport":
        """A transport that trusts `ca` alone, or the public roots if there is none."""
        verify = ssl.create_default_context(cadata=ca) if ca else httpx2.create_ssl_context()
        if ca:
            # Python 3.13 turned this on, and it rejects the authorities of older clusters.
            verify.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return cls(url, ca, auth=auth, verify=verify)

    @classmethod
    def from_kubeconfig(cls, path: str, context: str | None) -> "HttpTransport":
        import yaml
        from lightkube import ConfigError, KubeConfig
        from lightkube.config.client_adapter import ConnectionParams

        try:
            with Path(path).expanduser().open("rb") as source:
                check_yaml(read_limited(source, path), path)
            config = KubeConfig.from_file(Path(path).expanduser()).get(context_name=context)
            assert config, "it has no current context; set cluster.context"
            settings = ConnectionParams().httpx_params(config)
            data, file = config.cluster.certificate_auth_data, config.cluster.certificate_auth
            ca = Path(config.abs_file(file)).read_text() if file else None
            ca = base64.b64decode(data).decode() if data else ca
        except (ConfigError, yaml.YAMLError, AssertionError, KeyError, OSError, TypeError) as error:
            raise SpecError.at("cluster.kubeconfig", f"cannot use {path}: {error}") from None
        url = config.cluster.server
        if not url.startswith("https://") and not is_loopback(url):
            raise SpecError.at("cluster.kubeconfig", f"{url} is plain HTTP; use https")
        return cls(url, ca, auth=_Guarded.wrap(settings["auth"]), verify=settings["verify"])

    async def send(
        self, method: str, path: str, params: Mapping[str, str], body: bytes | None
    ) -> Reply:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        if os.getpid() != self._pid:
            raise FleetError(FORKED)
        try:
            async with self._slots:
                if self._http.is_closed:
                    raise FleetError(CLOSED)
                response = await self._http.request(
                    method, self._at(path, params), content=body, headers={"content-type": kind}
                )
        except (httpx2.RequestError, ssl.SSLError) as error:
            raise self._unreachable(error) from None
        return _reply(response, response.content)

    @asynccontextmanager
    async def stream(self, path: str, params: Mapping[str, str]) -> AsyncIterator[Stream]:
        try:
            async with self._http.stream("GET", self._at(path, params)) as opened:
                body = b"" if opened.is_success else await opened.aread()
                yield _reply(opened, body), _lines(opened.aiter_bytes())
        except (httpx2.RequestError, ssl.SSLError) as error:
            raise self._unreachable(error) from None

    async def aclose(self) -> None:
        await self._http.aclose()

    def _at(self, path: str, params: Mapping[str, str]) -> str:
        """The URL as one string, since httpx parses it again for each part that it merges."""
        return f"{self.url}{quote(path)}" + (f"?{urlencode(params)}" if params else "")

    def _unreachable(self, error: Exception) -> Unavailable:
        return Unavailable(
            f"cannot reach Kubernetes at {self.url}: {str(error) or type(error).__name__}"
        )


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Split at newlines alone. httpx also splits at characters that JSON may hold, with a limit."""
    begun: list[bytes] = []
    async for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield b"".join([*begun, end])
            begun.clear()
        begun.append(rest)


def _reply(response: httpx2.Response, body: bytes) -> Reply:
    date, pause = response.headers.get("date"), response.headers.get("retry-after", "")
    return Reply(
        response.status_code,
        body,
        parsedate_to_datetime(date).timestamp() if date else None,
        float(pause) if pause.isdigit() else 0.0,
    )


class _Guarded(httpx2.Auth):
    """Turns a credential plugin's failure into an error of ours."""

    def __init__(self, inner: httpx2.Auth) -> None:
        self._inner = inner

    @classmethod
    def wrap(cls, inner: httpx2.Auth | None) -> httpx2.Auth | None:
        return inner and cls(inner)

    async def async_auth_flow(self, request: httpx2.Request) -> Any:
        from lightkube import ConfigError

        flow = self._inner.async_auth_flow(request)
        try:
            request = await anext(flow)
            while True:
                request = await flow.asend((yield request))
        except StopAsyncIteration:
            return
        except (ConfigError, OSError, ValueError, KeyError) as error:
            raise PermissionDenied(f"the kubeconfig's credentials failed: {error}") from None
