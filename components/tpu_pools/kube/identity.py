"""Who is calling, as Kubernetes knows them."""

import asyncio
import socket

from tpu_pools.command import this_command
from tpu_pools.errors import CloudError
from tpu_pools.kube.api import KubeApi
from tpu_pools.spec.values import clipped

_REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


async def username(api: KubeApi) -> str | None:
    """Any user may ask this, from Kubernetes 1.28 on."""
    try:
        review = await api.write("POST", _REVIEWS, {"metadata": {}})
    except CloudError:
        return None
    return str(review["status"]["userInfo"]["username"])


class Caller:
    """It asks once."""

    def __init__(self, api: KubeApi, command: str | None) -> None:
        self._api, self._command = api, command or this_command()
        self._name: str | None = None
        self._asking = asyncio.Lock()

    async def name(self) -> str:
        async with self._asking:
            if self._name is None:
                found = await username(self._api)
                self._name = clipped(found or f"somebody on {socket.gethostname()}", 120)
            return self._name

    async def actor(self) -> str:
        return f"{await self.name()} ({clipped(self._command, 40)})"
