"""Google credentials: found at call time, refreshed, and never stored."""

import asyncio
import os
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING

import httpx2

from tpu_pools.errors import PermissionDenied, Unavailable

if TYPE_CHECKING:
    from google.auth.credentials import Credentials

TOKEN_VARIABLE = "GOOGLE_OAUTH_ACCESS_TOKEN"
_SCOPES = (
    "https://www.googleapis.com/auth/cloud-platform",
    # Without it Kubernetes knows a service account by number, and RBAC bindings do not match.
    "https://www.googleapis.com/auth/userinfo.email",
)


class GoogleAuth(httpx2.Auth):
    """Signs requests to GKE, Compute and the cluster's Kubernetes API with one token."""

    def __init__(self, credentials: "Credentials | None" = None, *, loopback: bool) -> None:
        self._credentials = credentials
        self._explicit = credentials is not None
        self._loopback = loopback
        self._lock = asyncio.Lock()

    async def headers(self, rejected: dict[str, str] | None = None) -> dict[str, str]:
        """Headers for one request. Pass the ones that met a 401 to get a new token."""
        if not self._explicit and (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
            return {"authorization": f"Bearer {token}"}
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
        if self._credentials is None and self._loopback:
            raise PermissionDenied(
                f"an endpoint on loopback never gets your default credentials; set {TOKEN_VARIABLE}"
            )
        import google.auth
        from google.auth import exceptions
        from google.auth.transport.requests import Request

        try:
            credentials = self._credentials or google.auth.default(scopes=_SCOPES)[0]
            credentials.refresh(Request())  # type: ignore[no-untyped-call]
        except exceptions.GoogleAuthError as error:
            if error.retryable or isinstance(error, exceptions.TransportError):
                raise Unavailable(f"cannot refresh the Google token: {error}") from None
            raise PermissionDenied(
                f"no usable Google credentials ({error}). Run `gcloud auth application-default "
                f"login`, or set {TOKEN_VARIABLE}."
            ) from None
        return credentials


def _signed(credentials: "Credentials") -> dict[str, str]:
    headers: dict[str, str] = {}
    credentials.apply(headers)  # type: ignore[no-untyped-call]
    return headers
