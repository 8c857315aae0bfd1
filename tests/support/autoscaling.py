"""An autoscaler on a thread of the test's own process."""

import asyncio
from uuid import uuid4

from tests.support import specs
from tests.support.waiting import eventually, in_background
from tpu_pools import Cluster
from tpu_pools.client.autoscale import Autoscaler
from tpu_pools.client.monitor import Monitor
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.rounds import Provisioner


class Autoscaling:
    def __init__(self, sandbox, credentials=None):
        self.rounds, self.errors = [], []
        self.skew = 0
        """The monitor's clock, which moves only when a test moves it."""
        self.monitor = Monitor(clock=lambda: self.skew)
        self._sandbox, self._credentials = sandbox, credentials
        self._autoscaler = None

    def __enter__(self):
        self._ended = in_background(asyncio.run, self._run())
        eventually(lambda: self._autoscaler)
        return self

    def __exit__(self, *error):
        self._loop.call_soon_threadsafe(self._autoscaler.stop)
        self._ended.result(60)

    def wake(self):
        """Change something that it watches and that means nothing to it."""
        record = f"/api/v1/namespaces/tpu-pools-{specs.FLEET}/configmaps/record"
        self._sandbox.kube.patch(record, {"metadata": {"annotations": {"noise": str(uuid4())}}})

    def fresh_round(self):
        """A round whose snapshot was begun after this call."""
        for _ in range(2):
            seen = len(self.rounds)
            self.wake()
            eventually(lambda seen=seen: len(self.rounds) > seen)
        return self.rounds[-1]

    async def _run(self):
        cluster = Cluster.parse(self._sandbox.cluster)
        async with Cloud(specs.FLEET, cluster, self._credentials) as cloud:
            self._loop = asyncio.get_running_loop()
            self._autoscaler = Autoscaler(Provisioner(cloud), self._on_round, self._on_error)
            await self._autoscaler.run()

    def _on_round(self, this):
        self.monitor.on_round(this)
        self.rounds.append(this)

    def _on_error(self, error):
        self.monitor.on_error(error)
        self.errors.append(error)
