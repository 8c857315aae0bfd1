"""The pods on the nodes that a job has asked about.

A job has no use for the cluster's other pods, so it lists none of them. It reads a node's pods
once, and again only when the watch has shown a change there.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tpu_pools.kube.api import KubeApi
from tpu_pools.kube.caches import Caches
from tpu_pools.kube.pods import PODS, pods_on
from tpu_pools.model.pods import Pod
from tpu_pools.model.snapshot import Node

_CHANGES = replace(PODS, changes_only=True)


class PlacedPods:
    def __init__(self, api: KubeApi, caches: Caches) -> None:
        self._api, self._caches = api, caches
        self._known: dict[str, list[Pod]] = {}
        self._asked: set[str] = set()
        self._reading = asyncio.Lock()

    @contextmanager
    def following(self, wake: Callable[[], None]) -> Iterator[None]:
        def hear(pod: Pod | None) -> None:
            if pod is None:
                self._known.clear()
            elif pod.node in self._asked:
                self._known.pop(pod.node, None)
            else:
                return
            wake()

        if _CHANGES not in self._caches:
            self._asked.clear()
        with self._caches.following(_CHANGES, hear):
            yield

    async def on(self, nodes: Sequence[Node]) -> list[Pod]:
        """Only while it is followed."""
        async with self._reading:
            with self._caches.following(_CHANGES, lambda _: None) as changes:
                await changes.ready()
            unknown = [node for node in nodes if node.name not in self._known]
            # Entered before the read, so that a change meanwhile takes them out again.
            found = {node.name: self._known.setdefault(node.name, []) for node in nodes}
            self._asked.update(found)
            try:
                for pod in await pods_on(self._api, unknown):
                    found[pod.node or ""].append(pod)
            except BaseException:
                self._known.clear()
                raise
        return [pod for pods in found.values() for pod in pods]
