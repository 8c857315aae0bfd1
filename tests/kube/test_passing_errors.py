"""A connection or a call that fails once is tried again, and is not held against the next."""

from asyncio import ensure_future, sleep
from contextlib import asynccontextmanager

import pytest

from tests.support.autoscaling import Autoscaling
from tests.support.specs import demand, fixed, name, names
from tests.support.stage import staged, until
from tests.support.waiting import eventually
from tpu_pools import PermissionDenied
from tpu_pools.kube import api
from tpu_pools.kube.transport import Reply


class Network:
    """Silences a process's connections: they carry nothing more, and are never closed."""

    def __init__(self, stage, process):
        self.is_dark, self._breaks = False, 0
        self._never, self._stream = stage.world.never, process.stream
        process.stream = self._open

    def silence(self):
        self._breaks += 1

    @asynccontextmanager
    async def _open(self, path, params):
        if self.is_dark:
            await self._never.wait()
        async with self._stream(path, params) as (reply, lines):
            yield reply, self._carry(lines, self._breaks)

    async def _carry(self, lines, breaks):
        async for line in lines:
            if breaks != self._breaks:
                await self._never.wait()
            yield line


@staged
async def test_a_watch_whose_connection_has_died_is_replaced_within_half_a_minute(stage):
    await stage.up({"a": demand(0, 2)})
    process = stage.process("autoscaler")
    network = Network(stage, process)
    stage.autoscale(process)
    await sleep(1)
    process.requests.clear()
    network.silence()
    stage.submit("train")
    await sleep(31)
    assert stage.pools() == names("a", 0)
    assert process.requests["LIST", "pods"] == 0


@staged
async def test_no_round_runs_while_the_watches_are_silent(stage):
    await stage.up({"a": demand(0, 2)})
    process, rounds, errors = stage.process("autoscaler"), [], []
    network = Network(stage, process)
    stage.autoscale(process, on_round=rounds.append, on_error=errors.append)
    await sleep(1)
    network.silence()
    network.is_dark = True
    await sleep(30)
    rounds.clear()
    await sleep(600)
    assert rounds == []
    assert "has lost its watch" in str(errors[-1])
    network.is_dark = False
    await sleep(70)
    assert rounds


def test_the_real_server_ends_a_quiet_watch_in_time_and_the_next_goes_on_from_it(
    fleet, sandbox, tap, monkeypatch
):
    monkeypatch.setattr(api, "_WATCH_SECONDS", (3, 3))
    monkeypatch.setattr("tpu_pools.kube.cache._STEADY", 1)
    fleet.up({"a": fixed(1)})
    with Autoscaling(sandbox) as autoscaling:
        autoscaling.fresh_round()
        tap.calls.clear()
        tap.watches.clear()
        eventually(lambda: len(tap.watches) >= 10)
        assert autoscaling.errors == []
    assert "/api/v1/pods" not in {call.path for call in tap.calls}


@staged
async def test_a_job_that_may_not_watch_is_told_so(stage):
    await stage.up({"a": fixed(1)})
    await stage.client().acquire("a", holder="first")
    process = stage.process("holder")
    process.refusals = {("WATCH", "asks"): 403}
    with pytest.raises(PermissionDenied, match=r"403 to a watch of .*/tpu-asks-test/leases"):
        await stage.client(process).acquire("a", holder="job", timeout=70)


@staged
async def test_a_waiter_outlasts_a_few_refusals_of_its_watch_but_not_the_loss_of_the_right(stage):
    await stage.up({"a": fixed(1)})
    stage.run_pod("train", name("a", 0))
    process = stage.process("job")
    waiting = ensure_future(stage.client(process).acquire("a", holder="job"))
    await sleep(1)
    process.refusals = {("WATCH", "asks"): 403}
    await until(lambda: process.requests["WATCH", "asks"] == 4)
    process.refusals = {}
    await sleep(60)
    assert not waiting.done()
    process.refusals = {("WATCH", "asks"): 403}
    await sleep(60)
    assert isinstance(waiting.exception(), PermissionDenied)


def refuse_once(process, ending, status):
    """Answers the first call whose path has that ending."""
    send = process.send

    async def refusing(method, path, params, body):
        if not path.endswith(ending):
            return await send(method, path, params, body)
        process.send = send
        return Reply(status, b"{}")

    process.send = refusing


@staged
async def test_events_are_posted_after_one_was_forbidden(stage):
    await stage.up({"a": demand(0, 1)})
    process = stage.process("autoscaler")
    refuse_once(process, "/events", 403)
    stage.autoscale(process)
    stage.submit("first", chips=3, namespace="terminating")
    await sleep(5)
    stage.kube.notices.clear()
    stage.submit("second", chips=3)
    await sleep(5)
    assert [it["involvedObject"]["name"] for it in stage.kube.notices] == ["second"]


@staged
async def test_the_callers_name_is_asked_for_until_it_is_known(stage):
    await stage.up({"a": fixed(1)})
    process = stage.process("script")
    refuse_once(process, "/selfsubjectreviews", 503)
    client = stage.client(process)
    for undo in (False, True):
        await client.drain(name("a", 0), undo=undo)
    drains = [it.actor for it in await client.history() if "drained" in it.kind]
    assert [actor.split()[0] for actor in drains] == ["somebody", "operator"]


@staged
async def test_a_resource_claim_is_read_again_after_it_was_forbidden(stage):
    await stage.up({"a": demand(0, 1, accelerator="v6e-4")})
    stage.kube.objects["resourceclaims"] = {
        "chips": {"spec": {"deviceClassName": "tpu.google.com"}}
    }
    stage.submit("train", chips=0, resourceClaims=[{"resourceClaimName": "chips"}])
    process, rounds = stage.process("autoscaler"), []
    refuse_once(process, "/resourceclaims/chips", 403)
    stage.autoscale(process, on_round=rounds.append)
    await sleep(70)
    assert [pod.name for pod in rounds[-1].snapshot.pods] == ["default/train"]
