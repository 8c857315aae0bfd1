"""Who is calling, as Kubernetes knows them."""

import socket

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


async def caller(api: KubeApi) -> str:
    return clipped(await username(api) or f"somebody on {socket.gethostname()}", 120)
