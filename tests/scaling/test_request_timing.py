"""A request's renewal and its resize interval, in virtual time."""

from asyncio import sleep

import pytest

from tests.support.specs import fixed
from tests.support.stage import staged
from tpu_pools import Elastic, Noop, Resize


async def opened(stage, slices=1):
    """A job's process, and its request for 4 to 64 slices. Flex-start pools need no nodes."""
    await stage.up({"a": fixed(max(slices, 4), capacity="flex-start")})
    stage.autoscale()
    client = stage.client(process := stage.process("job"))
    return process, await client.request("a", holder="job", scaling=Elastic(4, 64))


@staged
async def test_a_request_is_renewed_every_minute_and_cancelled_once(stage):
    process, request = await opened(stage)
    await sleep(150)
    assert process.requests["PUT", "asks"] == 2
    for _ in range(2):
        await request.cancel()
    await sleep(100)
    assert (process.requests["PUT", "asks"], stage.kube.objects["asks"]) == (3, {})


@staged
async def test_a_failed_renewal_or_cancel_only_warns(stage, caplog):
    process, request = await opened(stage)
    for process.refusals in ({("PUT", "asks"): 500}, {}):
        await sleep(100)
    assert await request.granted() == 4
    process.refusals = {("PUT", "asks"): 500}
    await request.cancel()
    assert [message.partition(":")[0] for message in caplog.messages] == [
        "cannot renew the ask of job for now",
        "cannot cancel the request of job",
    ]


@staged
async def test_a_grant_is_read_from_the_answer_and_costs_no_request(stage):
    process, request = await opened(stage, 6)
    assert await request.granted() == 6
    process.requests.clear()
    await stage.client().acquire("a", holder="other")
    await sleep(0.1)
    assert (await request.granted(), process.requests) == (5, {})


@pytest.mark.parametrize(
    "script",
    [
        pytest.param([(1, 3, 0, Noop()), (1, 4, 0, Resize(4))], id="starts on its minimum"),
        pytest.param([(1, None, 0, Noop()), (30, 9, 0, Resize(9))], id="grant unknown"),
        pytest.param(
            [(0, 4, 4, Noop()), (30, 8, 4, Noop()), (30, 8, 4, Resize(8))], id="just started"
        ),
        pytest.param(
            [(0, 4, 4, Noop()), (3600, 4, 4, Noop()), (30, 9, 4, Noop()), (30, 9, 4, Resize(9))],
            id="an unchanged look costs an interval",
        ),
        pytest.param(
            [(0, 4, 4, Noop()), (60, None, 4, Noop()), (50, 9, 4, Noop()), (10, 9, 4, Resize(9))],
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
@staged
async def test_a_running_job_reconsiders_once_an_interval(stage, script):
    _, request = await opened(stage, 9)
    other = None
    for pause, ready, running, decision in script:
        await (other.release() if other else sleep(0))
        if 0 < (ready or 9) < 9:
            other = await stage.client().acquire("a", holder="other", slices=9 - ready, priority=1)
        if ready is None:
            stage.world.take_kubernetes_down(pause + 0.1)
        await sleep(pause + 0.01)
        assert await request.decide(running) == decision
        await sleep(0 if ready else 0.1)
