"""A cluster too large for the sandbox: its nodes and pods are made up as they are listed.

It runs in the process under test, so the figures include its own time and memory.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import msgspec

from benchmarks import pods
from tests.simulation.api_server import ApiServer
from tests.simulation.process import CLUSTER
from tests.support import specs
from tpu_pools import AsyncFleetClient, Fixed
from tpu_pools.client.autoscale import Autoscaler
from tpu_pools.gke import wire
from tpu_pools.kube.transport import Reply
from tpu_pools.provisioner import lifecycle
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.converge import Run
from tpu_pools.provisioner.rounds import Provisioner
from tpu_pools.spec.fleet import FleetSpec
from tpu_sandbox import GkeModel, Timings

_SET, _HOSTS, _REQUESTS = "big", 16, 5
_MADE = "2026-01-01T00:00:00Z"


class StandIn:
    """Is both the `Wire` to GKE and the `Transport` to Kubernetes."""

    def __init__(self) -> None:
        self.gke = GkeModel(time.monotonic, Timings(create=0, delete=0))
        self.gke.operation_cap = self.gke.writes_per_minute = 10_000
        self.written = asyncio.Event()
        self._kube = ApiServer(lambda: time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()))
        self._pools = 0
        self._templates: dict[str, list[bytes]] = {"nodes": [], "pods": []}

    def client(self) -> AsyncFleetClient:
        cloud = Cloud(specs.FLEET, CLUSTER, wire=self, transport=self)
        return AsyncFleetClient.over(Provisioner(cloud))

    def populate(self, pools: int) -> None:
        """Give so many pools their hosts, and each host its pods."""
        node = self.gke.nodes(specs.name(_SET, 0))[0]
        node["metadata"]["name"] = "POOL-HOST"
        node["metadata"]["labels"]["cloud.google.com/gke-nodepool"] = "POOL"
        running = [
            pods.manifest("POOL-HOST", {}, index, owner) | {"status": {"phase": "Running"}}
            for index, owner in enumerate(pods.OWNERS)
        ]
        stored = {"namespace": "default", "creationTimestamp": _MADE, "resourceVersion": "1"}
        for kind, items, size in (("nodes", [node], 10_000), ("pods", running, 9_000)):
            for item in items:
                item["metadata"] |= stored
                item["padding"] = "x" * (size - len(msgspec.json.encode(item)))
            self._templates[kind] = list(map(msgspec.json.encode, items))
        self._pools = pools

    async def read(self, request: wire.Request) -> wire.Reply:
        reply = self.gke.handle(request.method, request.target)
        return wire.Reply(reply.status, msgspec.json.decode(msgspec.json.encode(reply.body)))

    async def write(self, request: wire.Request, deadline: float) -> wire.Reply:
        reply = self.gke.handle(request.method, request.target, request.body)
        self.written.set()
        return wire.Reply(reply.status, reply.body)

    async def send(self, method: str, path: str, params: Mapping[str, str], body: Any) -> Reply:
        kind, date = path.rpartition("/")[2], math.floor(time.time())
        if kind in self._templates and " in " not in params.get("labelSelector", ""):
            return Reply(200, self._page(self._templates[kind], params), date)
        status, reply = self._kube.handle(method, path, params, body)
        return Reply(status, msgspec.json.encode(reply), date)

    @asynccontextmanager
    async def stream(self, path: str, params: Mapping[str, str]) -> AsyncIterator[Any]:
        events = self._kube.watch(self._kube.locate(path)[0], params)
        yield Reply(200, b""), (msgspec.json.encode(event) async for _, event in events)

    async def aclose(self) -> None:
        pass

    def _page(self, templates: list[bytes], params: Mapping[str, str]) -> bytes:
        total, start = self._pools * _HOSTS * len(templates), int(params.get("continue", 0))
        end, items = min(total, start + int(params["limit"])), []
        for place in range(start, end):
            host, which = divmod(place, len(templates))
            pool = specs.name(_SET, host // _HOSTS).encode()
            named = templates[which].replace(b"POOL", pool)
            items.append(msgspec.Raw(named.replace(b"HOST", b"%d" % (host % _HOSTS))))
        metadata = {"resourceVersion": "1", "continue": str(end) if end < total else ""}
        return msgspec.json.encode({"metadata": metadata, "items": items})


async def request_to_create(pools: int) -> dict[str, float]:
    cloud, running = StandIn(), pools - _REQUESTS
    sets = {_SET: specs.demand(running, pools, accelerator="v5p-128", zone="us-east5-a")}
    limits = {"operations": 10_000, "writesPerMinute": 10_000}
    spec = FleetSpec.parse(
        {"fleet": specs.FLEET, "cluster": CLUSTER, "sets": sets, "limits": limits}
    )
    await lifecycle.up(Run(cloud.client().provisioner, spec.limits, 600), spec, "token")
    cloud.populate(running)
    cloud.gke.timings = Timings(create=3600)

    calm, began = asyncio.Event(), time.monotonic()
    scaler = Autoscaler(
        cloud.client().provisioner, lambda it: None if it.plan.has_work else calm.set()
    )
    scaling = asyncio.create_task(scaler.run())
    await calm.wait()
    first, delays, client = time.monotonic() - began, [], cloud.client()
    for index in range(_REQUESTS):
        await asyncio.sleep(6 + index / _REQUESTS)
        cloud.written.clear()
        asked = time.monotonic()
        await client.request(_SET, holder=f"job-{index}", scaling=Fixed(1))
        await cloud.written.wait()
        delays.append(time.monotonic() - asked)
    scaler.stop()
    await scaling
    size = {"pools": pools, "pods": running * _HOSTS * len(pods.OWNERS)}
    return size | {"first": first, "fastest": min(delays), "slowest": max(delays)}
