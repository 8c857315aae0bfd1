"""Plays GKE's part in the cluster: registers, updates and removes each pool's Nodes."""

import logging
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from tpu_sandbox.errors import SandboxError
from tpu_sandbox.gke.settings import Quirks
from tpu_sandbox.kube import provisioning
from tpu_sandbox.kube.api import Api, KubeError, unless
from tpu_sandbox.kube.kubelet import Kubelet
from tpu_sandbox.types import Json

log = logging.getLogger(__name__)

NODES = "/api/v1/nodes"
_BATCH = 32
_SWEEP_EVERY = 0.1


class _Order(NamedTuple):
    pool: str
    nodes: list[Json]
    then: Callable[[], None]


class NodeAgent:
    """Writes Nodes only when their pool changes, so a test's edits to a Node last until then."""

    def __init__(self, api: Api, kubelet: Kubelet, quirks: Callable[[], Quirks]) -> None:
        self._quirks = quirks
        self._api = api
        self._kubelet = kubelet
        self._orders: queue.SimpleQueue[_Order | None] = queue.SimpleQueue()
        self._registered: dict[str, dict[str, Json]] = {}
        self._error: Exception | None = None
        self._stopping = self._paused = False
        self._working = threading.Lock()
        self._thread = threading.Thread(target=self._work, name="sandbox-nodes", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._orders.put(None)
        self._thread.join()

    def submit(self, pool: str, nodes: list[Json], then: Callable[[], None]) -> None:
        self._orders.put(_Order(pool, nodes, then))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Queue orders without carrying them out; `flush` does not wait for them."""
        with self._working:
            self._paused = True
            try:
                yield
            finally:
                self._paused = False
        self.flush()

    def flush(self) -> None:
        """Wait for the orders so far, and raise the error of any that failed."""
        if self._paused:
            return
        done = threading.Event()
        self.submit("", [], done.set)
        while not done.wait(1):
            if not self._thread.is_alive():
                raise SandboxError("The sandbox is not running.")
        error, self._error = self._error, None
        if error:
            raise SandboxError(f"Could not keep Nodes in step with the pools: {error}")

    def _work(self) -> None:
        with ThreadPoolExecutor(4, "sandbox-nodes") as workers:
            while not self._stopping:
                taken: list[_Order | None] = []
                with suppress(queue.Empty):
                    taken.append(self._orders.get(timeout=_SWEEP_EVERY))
                while len(taken) < _BATCH and not self._orders.empty():
                    taken.append(self._orders.get())
                orders = [order for order in taken if order]
                try:
                    with self._working:
                        self._carry_out({order.pool: order.nodes for order in orders}, workers)
                        if self._quirks().removes_user_taints:
                            self._remove_foreign_taints()
                        if self._quirks().fails_foreign_requests:
                            provisioning.fail_all(self._api)
                except KubeError as error:
                    self._error = error
                    log.error("Could not keep Nodes in step with the pools: %s", error)
                for order in orders:
                    order.then()

    def _carry_out(self, pools: dict[str, list[Json]], workers: ThreadPoolExecutor) -> None:
        calls: list[Callable[[], object]] = []
        removed: set[str] = set()
        for pool, nodes in pools.items():
            before = self._registered.pop(pool, {})
            after = {node["metadata"]["name"]: node for node in nodes}
            if after:
                self._registered[pool] = after
            removed |= before.keys() - after.keys()
            self._kubelet.expect(nodes)
            for name, node in after.items():
                if name not in before:
                    calls.append(partial(self._api.create, NODES, node))
                elif node != before[name]:
                    calls.append(partial(self._update, before[name], node))
        calls += [
            partial(unless, (404,), partial(self._api.delete, f"{NODES}/{n}")) for n in removed
        ]
        for future in [workers.submit(call) for call in calls]:
            future.result()
        if removed:
            self._kubelet.evict(removed)

    def _remove_foreign_taints(self) -> None:
        ours = {name: node for pool in self._registered.values() for name, node in pool.items()}
        for live in self._api.list(NODES):
            if node := ours.get(name := live["metadata"]["name"]):
                taints = node["spec"]["taints"]
                if len(live["spec"].get("taints", [])) > len(taints):
                    patch = {"spec": {"taints": taints}}
                    unless((404,), partial(self._api.patch, f"{NODES}/{name}", patch))

    def _update(self, before: Json, after: Json) -> None:
        """Swap the pool's labels and taints for its new ones, and leave everyone else's."""
        path = f"{NODES}/{after['metadata']['name']}"
        if after["status"] != before["status"]:
            unless((404,), partial(self._api.patch, f"{path}/status", {"status": after["status"]}))
        labels = dict.fromkeys(before["metadata"]["labels"]) | after["metadata"]["labels"]
        ours = {(t["key"], t["effect"]) for node in (before, after) for t in node["spec"]["taints"]}
        while live := unless((404,), partial(self._api.get, path)):
            theirs = [
                t for t in live["spec"].get("taints", []) if (t["key"], t["effect"]) not in ours
            ]
            patch = {
                "metadata": {
                    "resourceVersion": live["metadata"]["resourceVersion"],
                    "labels": labels,
                },
                "spec": {"taints": after["spec"]["taints"] + theirs},
            }
            if unless((404, 409), partial(self._api.patch, path, patch)):
                return
