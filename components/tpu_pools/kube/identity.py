"""Who is calling, as Kubernetes knows them."""

import asyncio
import socket
from contextlib import suppress

from tpu_pools.command import this_command
from tpu_pools.errors import CloudError
from tpu_pools.kube.api import KubeApi
from tpu_pools.spec.values import clipped

_REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
_ACCESS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


async def username(api: KubeApi) -> str | None:
    with suppress(CloudError):
        return await _username(api)
    return None


async def _username(api: KubeApi) -> str:
    """Any user may ask this, from Kubernetes 1.28 on."""
    review = await api.write("POST", _REVIEWS, {"metadata": {}})
    return str(review["status"]["userInfo"]["username"])


async def is_allowed(api: KubeApi, **attributes: str) -> bool:
    """Whether the caller has a right. An access review is a question, although it is a POST."""
    review = await api.write("POST", _ACCESS, {"spec": {"resourceAttributes": attributes}})
    return bool(review["status"]["allowed"])


class Caller:
    """The caller's Kubernetes user name, fetched on each use until that has succeeded."""

    def __init__(self, api: KubeApi, command: str | None) -> None:
        self._api, self._command = api, command or this_command()
        self._name: str | None = None
        self._handle, self._tries = asyncio.Lock(), 0

    async def user(self) -> str:
        """Raises if Kubernetes does not say, since an ask has to bear the name that it knows."""
        await self.name()
        self._name = self._name or await _username(self._api)
        return self._name

    async def name(self) -> str:
        tries = self._tries
        async with self._handle:
            if self._name is None and tries == self._tries:  # Those who waited share one try.
                self._name = await username(self._api)
                self._tries += 1
        return clipped(self._name or f"somebody on {socket.gethostname()}", 120)

    async def actor(self) -> str:
        return f"{await self.name()} ({clipped(self._command, 40)})"
