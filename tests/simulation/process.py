"""One simulated process: the product's real code, on a network that does its worst.

The process can crash or stall at any request or reply. A request that has been sent arrives within
its deadline or never.
"""

import asyncio
import math
from collections import Counter
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

import msgspec

from tests.simulation.referee import EPOCH, Sender
from tests.simulation.virtual_time import now
from tests.support.specs import FLEET
from tpu_pools.errors import Unavailable
from tpu_pools.gke import wire
from tpu_pools.gke.errors import NoAnswer
from tpu_pools.kube import transport
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.rounds import Provisioner
from tpu_pools.spec.cluster import Cluster

CLUSTER = Cluster("acme-ml", "us-east5", "training")


class Process:
    """Is both the `Wire` to GKE and the `Transport` to Kubernetes."""

    def __init__(self, name, world, weather, dice, is_job=False):
        self.name, self._world, self._weather, self._dice = name, world, weather, dice
        self.crashed = asyncio.Event()
        self.stalled_until = 0.0
        self.requests = Counter()
        """Those sent to Kubernetes, by verb and kind."""
        self.refusals = {}
        """Statuses to answer with, by verb and kind."""
        self._delays = Counter()
        self.role = "admin"
        """What it may read of Google's."""
        self._sender = Sender(name, started=now(), is_job=is_job)
        self.provisioner = Provisioner(
            Cloud(FLEET, CLUSTER, wire=self, transport=self, command=name), name
        )
        granting = self.provisioner.granting
        granting._grants = self._noting_the_time(granting._grants)

    def _noting_the_time(self, decide):
        def noted(snapshot, *rest):
            weather = self._weather
            behind = snapshot.now - EPOCH - weather.lag - weather.latency
            self._sender = replace(self._sender, sure_of=behind)
            return decide(snapshot, *rest)

        return noted

    def limit_connections(self, count, latency):
        """As the real transport does, so that requests queue."""
        slots, send = asyncio.Semaphore(count), self.send

        async def queued(*request):
            async with slots:
                await asyncio.sleep(latency)
                return await send(*request)

        self.send = queued

    def delay_watches(self, kind, seconds):
        """Keep its watches of one kind of object that far behind, from now on."""
        self._delays[kind] = seconds

    def may_force(self, names):
        self._sender = replace(self._sender, forces=frozenset(names))

    async def read(self, request):
        await self._hazards()
        await self._travel()
        reply = self._world.gke.handle(request.method, request.target, None, self.role)
        body = self._as_listed(reply.body) if request.path.endswith("/nodePools") else reply.body
        await self._hazards()
        return wire.Reply(reply.status, body)

    def _as_listed(self, body):
        """A list of pools can be stale, short or empty."""
        if "error" in body:
            return body
        dice, world, pools = self._dice, self._world, body.get("nodePools", [])
        world.lists.append(pools)
        if self._chance("stale"):
            pools = dice.choice(world.lists)
        elif self._chance("short"):
            share = dice.choice([0, 0.7])
            pools = [pool for pool in pools if dice.random() < share]
        world.tally["bad lists"] += pools is not world.lists[-1]
        # Caches are read just after this, and may be behind.
        behind = now() - self._weather.lag - self._weather.latency
        pools = [pool for pool in pools if pool["name"] not in world.unlisted]
        listed = {pool["name"]: pool["status"] for pool in pools}
        self._sender = replace(self._sender, listed=listed, all_seen=behind)
        return {"nodePools": pools}

    async def write(self, sent, deadline):
        await self._hazards()
        if now() >= deadline:
            raise Unavailable("the deadline passed")
        request = self._sender, sent.method, sent.target, sent.body
        delay = min(self._latency(), deadline - now())
        if self._chance("late"):
            self._later(self._dice.uniform(0, deadline - now()), self._world.call_gke, *request)
            await asyncio.sleep(delay)
            raise NoAnswer("the connection broke")
        reply = await self._later(delay, self._world.call_gke, *request)
        await self._hazards()
        if reply.status == 0:
            raise NoAnswer("the connection broke")
        return wire.Reply(reply.status, reply.body)

    async def send(self, method, path, params, body):
        await self._hazards()
        world = self._world
        if self._sender.stalled_until != self.stalled_until:
            self._sender = replace(self._sender, stalled_until=self.stalled_until)
        request = self._sender, method, path, params, body
        kind, name = world.kube.locate(path)
        self.requests[asked := ("LIST" if method == "GET" and not name else method, kind)] += 1
        if asked in self.refusals:
            return transport.Reply(self.refusals[asked], b"{}", retry_after=1)
        if now() < max(world.kube_down_until, world.etcd_down_until):
            await self._travel()
            raise Unavailable("Kubernetes is down")
        if method != "GET" and self._chance("late", 0.1):
            self._later(self._dice.expovariate(0.5), world.call_kubernetes, *request)
            raise Unavailable("the connection broke")
        await self._travel()
        status, reply = world.call_kubernetes(*request)
        answer = transport.Reply(status, msgspec.json.encode(reply), math.floor(EPOCH + now()))
        if method == "GET" and params.get("limit") != "1":  # That is only the start of a watch.
            if path.endswith("/nodes"):
                self._sender = replace(self._sender, nodes_seen=now())
            elif path.endswith("/configmaps") and "record" in params["labelSelector"]:
                self._sender = replace(self._sender, record_seen=now())
        if method != "GET":
            await self._travel()
        await self._hazards()
        return answer

    @asynccontextmanager
    async def stream(self, path, params):
        await self._hazards()
        await self._travel()
        self.requests[asked := ("WATCH", self._world.kube.locate(path)[0])] += 1
        if now() < self._world.kube_down_until:
            raise Unavailable("Kubernetes is down")
        status = self.refusals.get(asked, 200)
        if self._sender.is_job and not self._world.kube.allows_a_job("GET", path):
            status = 403
        async with aclosing(self._lines(path, params)) as lines:
            yield transport.Reply(status, b"{}", math.floor(EPOCH + now())), lines

    async def _lines(self, path, params):
        """A watch can lag, and can break at any event."""
        world, kind = self._world, self._world.kube.locate(path)[0]
        async with aclosing(world.kube.watch(kind, params)) as events:
            lag = self._dice.random() if self._weather.lag else 0
            async for at, event in events:
                due = at + max(lag * self._weather.lag, self._weather.latency, self._delays[kind])
                if due > now():
                    await asyncio.sleep(due - now())
                if now() < self.stalled_until:
                    await asyncio.sleep(self.stalled_until - now())
                if self.crashed.is_set():
                    await world.never.wait()
                if now() < world.kube_down_until or self._chance("dropped"):
                    world.tally["dropped watches"] += 1
                    raise Unavailable("the connection broke")
                world.tally["expired watches"] += event["type"] == "ERROR"
                yield msgspec.json.encode(event)

    async def aclose(self):
        pass

    async def _hazards(self):
        if self._chance("crash") and not self.crashed.is_set():
            self._world.log(f"{self.name} crashes")
            self._world.tally["crashes"] += 1
            self.crashed.set()
        elif self._chance("stall"):
            self.stalled_until = now() + self._dice.choice([1, 3, 8, 30]) * self._dice.random()
            self._world.log(f"{self.name} stalls until {self.stalled_until:.3f}")
            self._world.tally["stalls"] += 1
        if self.stalled_until and now() < self.stalled_until:
            await asyncio.sleep(self.stalled_until - now())
        if self.crashed.is_set():
            await self._world.never.wait()

    def _chance(self, fault, scale=1):
        rate = getattr(self._weather, fault)
        return rate and self._dice.random() < rate * scale

    def _latency(self):
        return self._dice.expovariate(1 / self._weather.latency)

    def _travel(self):
        return asyncio.sleep(self._latency())

    @staticmethod
    def _later(delay, function, *arguments):
        """Call it then, even if nobody waits for the result any more."""
        loop = asyncio.get_running_loop()
        result = loop.create_future()

        def arrive():
            value = function(*arguments)
            if not result.done():
                result.set_result(value)

        loop.call_later(delay, arrive)
        return result
