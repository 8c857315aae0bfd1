"""The product's real code on the simulation's cloud and virtual time, for a scripted scene."""

import asyncio
import functools
import inspect
import json
import random

from tests.simulation.history import abandon
from tests.simulation.process import CLUSTER, Process
from tests.simulation.referee import holder_of, state_of
from tests.simulation.scenario import Weather
from tests.simulation.virtual_time import VirtualLoop
from tests.simulation.world import World
from tests.support import specs
from tests.support.fleet import flattened
from tpu_pools import AsyncFleetClient
from tpu_pools.client.autoscale import Autoscaler
from tpu_pools.model.plan import Options
from tpu_pools.provisioner import lifecycle
from tpu_pools.provisioner.converge import Run
from tpu_pools.provisioner.preview import preview
from tpu_pools.spec.fleet import FleetSpec

TOKEN = "the-stack"


def staged(scene):
    """Makes a test of `async def scene(stage, ...)`. The referee must find no violation either."""

    async def play(**arguments):
        stage = Stage()
        async with asyncio.timeout(10**8):
            await scene(stage, **arguments)
        assert not stage.world.violations, stage.world.violations

    @functools.wraps(scene)
    def test(**arguments):
        random.seed(0)
        loop = VirtualLoop()
        try:
            loop.run_until_complete(play(**arguments))
        finally:
            abandon(loop)

    _, *others = inspect.signature(scene).parameters.values()
    test.__signature__ = inspect.Signature(others)
    return test


async def until(condition):
    for _ in range(10_000):
        if condition():
            return
        await asyncio.sleep(0.1)
    raise AssertionError("it had not happened after 1,000 s of virtual time")


class Stage:
    """Its limits are the defaults. A create takes 6 s, and a delete 3."""

    def __init__(self):
        self.world, self.weather = World(0), Weather(latency=0.002)
        self.world.sharing.is_on = False
        self.gke, self.kube = self.world.gke, self.world.kube
        self._dice, self._processes = random.Random(0), 0

    def process(self, role):
        """One in the role `job` has only that role's rights."""
        self._processes += 1
        name = f"{role}{self._processes}"
        return Process(name, self.world, self.weather, self._dice, is_job=role == "job")

    def client(self, process=None):
        return AsyncFleetClient.over((process or self.process("script")).provisioner)

    def autoscale(self, process=None, **listeners):
        autoscaler = Autoscaler((process or self.process("autoscaler")).provisioner, **listeners)
        self._autoscaling = asyncio.create_task(autoscaler.run())
        return autoscaler

    def parse(self, sets, **keys):
        config = {"fleet": specs.FLEET, "cluster": CLUSTER, "sets": sets, "timeout": 900}
        return FleetSpec.parse(config | keys)

    def run(self, force=()):
        process = self.process("pulumi")
        process.may_force(force)
        options = Options(force=frozenset(force), adopt=True)
        return Run(process.provisioner, self.spec.limits, self.spec.timeout, options)

    async def up(self, sets=None, force=(), **keys):
        """Returns its warnings."""
        if sets is not None:
            self.spec = self.parse(sets, **keys)
        return (await lifecycle.up(self.run(force), self.spec, TOKEN))[1]

    async def preview(self, sets=None, **keys):
        spec = self.spec if sets is None else self.parse(sets, **keys)
        cloud = self.process("pulumi").provisioner.cloud
        return await preview(cloud, spec, TOKEN, Options(adopt=True), take_over=False)

    async def destroy(self, force=()):
        await lifecycle.redeclare_lost_sets(self.run(), self.spec, TOKEN)
        await lifecycle.destroy(self.run(force), TOKEN)

    async def warnings(self):
        return "\n".join((await self.client().status()).warnings)

    def pools(self):
        return set(self.world.ours())

    def sent(self, method=None):
        """The pools named by accepted GKE writes, in order."""
        writes = self.gke.writes()
        return [it.pool for it in writes if method in (None, it.method) and it.status == 200]

    def stored(self, name):
        if item := self.kube.objects["configmaps"].get(name):
            return json.loads(item["data"]["state.json"])
        item = self.kube.objects["leases"].get(name) or self.kube.objects["asks"][name]
        return flattened(item) if name.startswith("pool-") else state_of(item)

    def holders(self):
        leases = self.kube.objects["leases"].items()
        found = {name[5:]: holder_of(it) for name, it in leases if name.startswith("pool-")}
        return {pool: holder for pool, holder in found.items() if holder}

    def ask_of(self, holder):
        """The name of its one ask."""
        [name] = [name for name, it in self.kube.objects["asks"].items() if holder_of(it) == holder]
        return name

    def fences(self, pool):
        return set(map(self.world.fence_on, self.world.nodes_of(pool)))

    def overwrite(self, name, document):
        """Put JSON, or any text, in place of a stored document."""
        text = document if isinstance(document, str) else json.dumps(document)
        kind = "asks" if name in self.kube.objects["asks"] else "leases"
        if item := self.kube.objects[kind].get(name):
            notes = item["metadata"]["annotations"] | {"tpu-pools/state": text}
            self.kube.put(kind, item | {"metadata": item["metadata"] | {"annotations": notes}})
        else:
            metadata = {"name": name, "labels": {"tpu-pools/kind": name}}
            self.kube.put("configmaps", {"metadata": metadata, "data": {"state.json": text}})

    def submit(self, name, chips=4, namespace="default", **spec):
        """A pending pod. Nothing here schedules it."""
        metadata = {
            "name": name,
            "namespace": namespace,
            "creationTimestamp": self.world.timestamp(),
        }
        container = {"resources": {"limits": {"google.com/tpu": str(chips)}}}
        base = {"containers": [container], "tolerations": [{"operator": "Exists"}]}
        return self.kube.put("pods", {"metadata": metadata, "spec": base | spec})

    def run_pod(self, name, pool, namespace="default", **spec):
        self.world.sync()
        pod = self.submit(name, namespace=namespace, nodeName=self.world.nodes_of(pool)[0], **spec)
        self.kube.put("pods", pod | {"status": {"phase": "Running"}})
