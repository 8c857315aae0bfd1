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
    """The caller's Kubernetes user name, or None if that cannot be had."""
    with suppress(CloudError):
        return await _username(api)
    return None


async def _username(api: KubeApi) -> str:
    """A SelfSubjectReview, which any user may make from Kubernetes 1.28 on."""
    review = await api.write("POST", _REVIEWS, {"metadata": {}})
    return str(review["status"]["userInfo"]["username"])


async def is_allowed(api: KubeApi, **attributes: str) -> bool:
    """Whether the caller has a permission. An access review is a POST, but changes nothing."""
    review = await api.write("POST", _ACCESS, {"spec": {"resourceAttributes": attributes}})
    return bool(review["status"]["allowed"])


class Caller:
    """The caller's Kubernetes user name, fetched on each use until that has succeeded."""

    def __init__(self, api: KubeApi, command: str | None) -> None:
        self._api, self._command = api, command or this_command()
        self._name: str | None = None
        self._lock, self._tries = asyncio.Lock(), 0

    async def user(self) -> str:
        """The exact user name, which an ask must bear. Raises if Kubernetes does not say."""
        await self.name()
        self._name = self._name or await _username(self._api)
        return self._name

    async def name(self) -> str:
        """The user name for messages, or else the host's."""
        tries = self._tries
        async with self._lock:
            if self._name is None and tries == self._tries:  # Those who waited share one try.
                self._name = await username(self._api)
                self._tries += 1
        return clipped(self._name or f"somebody on {socket.gethostname()}", 120)

    async def actor(self) -> str:
        """The user and the command, for the history."""
        return f"{await self.name()} ({clipped(self._command, 40)})"
