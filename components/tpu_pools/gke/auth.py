"""Google credentials: found at call time, refreshed, and never stored."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import httpx2

from tpu_pools.errors import PermissionDenied, Unavailable
from tpu_pools.gke.sign_in import TOKEN_VARIABLE, SignIn
from tpu_pools.spec.cluster import Cluster, is_loopback

if TYPE_CHECKING:
    from google.auth.credentials import Credentials


def on_loopback(cluster: Cluster) -> bool:
    endpoints = filter(None, (cluster.gke_api_endpoint, cluster.compute_api_endpoint))
    return any(map(is_loopback, endpoints))


def stack_credentials(config: Mapping[str, str], cluster: Cluster) -> "Credentials | None":
    """The credentials for a stack's `gcp:` keys, or None to use the environment."""
    if not config:
        return None
    with _as_our_errors():
        return SignIn.read(config).credentials(loopback=on_loopback(cluster))


class GoogleAuth(httpx2.Auth):
    """Signs requests to GKE, Compute and the cluster's Kubernetes API with one token."""

    def __init__(self, credentials: "Credentials | None" = None, *, loopback: bool) -> None:
        self._credentials = credentials
        self._explicit = credentials is not None
        self._loopback = loopback
        self._lock = asyncio.Lock()

    async def headers(self, rejected: dict[str, str] | None = None) -> dict[str, str]:
        """Headers for one request. Pass the ones that met a 401 to get a new token."""
        if not self._explicit and (given := SignIn.read({})).token and not given.account:
            return {"authorization": f"Bearer {given.token}"}
        async with self._lock:
            known = self._credentials
            if known is None or not known.valid or _signed(known) == rejected:
                known = self._credentials = await asyncio.to_thread(self._refreshed)
            return _signed(known)

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        headers = await self.headers()
        request.headers.update(headers)
        response = yield request
        if response.status_code == 401 and (fresh := await self.headers(headers)) != headers:
            request.headers.update(fresh)
            yield request

    def _refreshed(self) -> "Credentials":
        from google.auth.transport.requests import Request

        with _as_our_errors():
            credentials = self._credentials or SignIn.read({}).credentials(loopback=self._loopback)
        with _as_our_errors(credentials):
            credentials.refresh(Request())  # type: ignore[no-untyped-call]
        return credentials


@contextmanager
def _as_our_errors(credentials: "Credentials | None" = None) -> Iterator[None]:
    from google.auth import exceptions, impersonated_credentials

    try:
        yield
    except exceptions.GoogleAuthError as error:
        if error.retryable or isinstance(error, exceptions.TransportError):
            raise Unavailable(f"cannot refresh the Google token: {error}") from None
        fix = f"Run `gcloud auth application-default login`, or set {TOKEN_VARIABLE}"
        if isinstance(credentials, impersonated_credentials.Credentials):
            account = credentials.service_account_email
            fix += f", as someone with roles/iam.serviceAccountTokenCreator on {account}"
        raise PermissionDenied(f"no usable Google credentials ({error}). {fix}.") from None


def _signed(credentials: "Credentials") -> dict[str, str]:
    headers: dict[str, str] = {}
    credentials.apply(headers)  # type: ignore[no-untyped-call]
    return headers
