"""Renewal, the grant cache and the resize interval, in virtual time."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import looptime
import pytest
from tpu_pools.client.renewed_request import RenewedRequest

from tpu_pools import AsyncRequest, Elastic, Noop, Resize, Unavailable
from tpu_pools.model.stored.request import SliceRequest


class Cluster:
    """Stands for a job's store and its view of the set."""

    def __init__(self):
        self.clock = SimpleNamespace(now=lambda: asyncio.get_running_loop().time())
        self.ready, self.down = 0, False
        self.stored, self.renewals, self.cancels = None, [], 0

    async def save(self, request):
        self._reach()
        self.stored = request
        self.renewals.append(request.renewed)
        return request

    async def reread(self, request):
        self._reach()
        return self.stored

    async def remove(self, request):
        self._reach()
        self.stored, self.cancels = None, self.cancels + 1

    def following_all(self):
        return nullcontext()

    def follow_pods(self):
        pass

    async def look(self):
        self._reach()
        ready, spec = self.ready, SimpleNamespace(preemption=None)
        return SimpleNamespace(spec=spec, leases={}, current=None, granted=lambda _: ready)

    async def with_pods(self, seen, pools):
        return seen

    def _reach(self):
        if self.down:
            raise Unavailable("no reply")


@pytest.fixture
def run():
    """Calls `job(cluster, request)`, with a request for 4 to 64 slices sent at time 0."""

    async def main(job):
        cluster = Cluster()
        asking = RenewedRequest(cluster, SliceRequest(set="a", holder="job", min=4, max=64))
        await asking.open()
        async with AsyncRequest(cluster, asking, Elastic(4, 64)) as request:
            await job(cluster, request)
        return cluster

    loop = looptime.new_event_loop(start=0)
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        yield lambda job: runner.run(main(job))


def test_a_request_is_renewed_every_20_seconds_and_cancelled_once(run):
    async def job(cluster, request):
        await asyncio.sleep(50)
        assert cluster.stored.expires == 40 + 180
        await request.cancel()
        await asyncio.sleep(100)

    cluster = run(job)
    assert (cluster.renewals, cluster.cancels) == ([0, 20, 40], 1)


def test_a_failed_renewal_or_cancel_only_warns(run, caplog):
    async def job(cluster, request):
        for cluster.down in (True, False):
            await asyncio.sleep(25)
        cluster.down = True

    assert run(job).renewals == [0, 40]
    assert caplog.messages == [
        "cannot renew the request of job: no reply",
        "cannot cancel the request of job: no reply",
    ]


def test_a_grant_is_cached_for_a_second(run):
    async def job(cluster, request):
        seen = []
        for cluster.ready in (4, 5, 6):
            seen.append(await request.granted())
            await asyncio.sleep(0.5)
        assert seen == [4, 4, 6]

    run(job)


@pytest.mark.parametrize(
    "script",
    [
        pytest.param([(1, 3, 0, Noop()), (1, 4, 0, Resize(4))], id="starts on its minimum"),
        pytest.param([(1, None, 0, Noop()), (1, 64, 0, Resize(64))], id="grant unknown"),
        pytest.param(
            [(0, 4, 4, Noop()), (30, 63, 4, Noop()), (30, 63, 4, Resize(63))], id="just started"
        ),
        pytest.param(
            [(0, 4, 4, Noop()), (3600, 4, 4, Noop()), (30, 64, 4, Noop()), (30, 64, 4, Resize(64))],
            id="an unchanged look costs an interval",
        ),
        pytest.param(
            [(0, 4, 4, Noop()), (60, None, 4, Noop()), (59, 9, 4, Noop()), (1, 9, 4, Resize(9))],
            id="so does a failed one",
        ),
        pytest.param(
            [(0, 8, 8, Noop()), (60, 5, 8, Resize(5)), (50, 5, 5, Noop()), (50, 8, 5, Noop())],
            id="shrinks, and the interval starts again",
        ),
        pytest.param(
            [(0, 8, 8, Noop()), (1, 5, 0, Resize(5))], id="a stopped job restarts at once"
        ),
    ],
)
def test_a_running_job_reconsiders_once_an_interval(run, script):
    async def job(cluster, request):
        for pause, ready, running, decision in script:
            await asyncio.sleep(pause)
            cluster.ready, cluster.down = ready, ready is None
            assert await request.decide(running) == decision

    run(job)
