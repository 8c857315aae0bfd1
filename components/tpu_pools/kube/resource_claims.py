"""Finding out whether a pending pod's resource claims are for TPUs, where it does not say so."""

from collections.abc import Sequence

import msgspec

from tpu_pools.kube.api import KubeApi
from tpu_pools.model.pods import Pod, selects_a_slice
from tpu_pools.spec.names import ACCELERATOR_LABEL, DEVICE_CLASS


class ResourceClaims:
    """The spec of a claim or a template never changes, so each is read once."""

    def __init__(self, api: KubeApi) -> None:
        self._api = api
        self._known: dict[str, bool] = {}

    async def without_other_devices(self, pods: Sequence[Pod]) -> Sequence[Pod]:
        """The pods, less pending ones whose only sign of TPUs is a claim for something else."""
        unsure = {pod.name: pod.claims for pod in pods if pod.claims and _is_unsure(pod)}
        paths = {path for claims in unsure.values() for path in claims}
        self._known = {path: self._known[path] for path in paths & self._known.keys()}
        for path in sorted(paths - self._known.keys()):
            await self._read(path)
        others = {name for name, claims in unsure.items() if not any(map(self._known.get, claims))}
        return [pod for pod in pods if pod.name not in others] if others else pods

    async def _read(self, path: str) -> None:
        if (found := await self._api.get(f"/apis/resource.k8s.io/v1/{path}")) is not None:
            wanted = f'"deviceClassName":"{DEVICE_CLASS}"'.encode()
            self._known[path] = wanted in msgspec.json.encode(found.get("spec"))


def _is_unsure(pod: Pod) -> bool:
    return not (pod.node or pod.chips or selects_a_slice(pod) or pod.selected(ACCELERATOR_LABEL))
