"""Ending a pod through the Eviction API, which heeds PodDisruptionBudgets."""

from contextlib import suppress

from tpu_pools.kube.api import Conflict, KubeApi
from tpu_pools.model.pods import Pod


async def evict(api: KubeApi, pod: Pod) -> None:
    """Raises `Throttled` if a budget forbids it. A pod that has gone, or been replaced, is done."""
    namespace, _, name = pod.name.partition("/")
    body = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"namespace": namespace, "name": name},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    }
    with suppress(Conflict):
        await api.post_once(f"/api/v1/namespaces/{namespace}/pods/{name}/eviction", body)
