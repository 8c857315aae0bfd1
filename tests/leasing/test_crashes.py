"""Holders and providers that are killed, stalled or wrong about the time."""

import asyncio
import json
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from functools import partial

import pytest

from tests.support.acting import DEADLINE, declare, holders, states
from tests.support.project import ROOT
from tests.support.specs import fixed, name
from tests.support.virtual import virtual
from tests.support.waiting import eventually, in_background, sleep
from tpu_pools.errors import LeaseTimeout, Unavailable

POOL = name("a", 0)
# The writes that return a pool of two hosts, in two turns with the writer Lease.
STEPS = [
    *("take", "swap to returning", "taint one", "taint the other", "stamp", "let go"),
    *("take again", "swap to deleting", "send the delete", "let go again"),
]
LIMITS = {"requestTimeout": 30}
OUTAGE = 4 * 30 + 2  # Long enough for a writer's Lease to run out.


@contextmanager
def job(fleet, holder, seconds_off):
    """Yields the pools that it leased, and then ends it with SIGKILL."""
    arguments = [json.dumps(fleet.sandbox.cluster), holder, str(seconds_off)]
    command = [sys.executable, "-m", "tests.support.skewed_job", *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        try:
            yield json.loads(process.stdout.readline())
        finally:
            process.kill()


def test_a_killed_holder_frees_its_pool_on_time_whatever_the_clients_clocks_say(fleet, tap):
    fleet.up({"a": fixed(2)})
    with job(fleet, "slow", -600) as slow, job(fleet, "fast", 600) as fast:
        assert (slow, fast) == ([POOL], [name("a", 1)])
    fleet.up({"a": fixed(0)})
    assert holders(fleet) == {POOL: "slow", name("a", 1): "fast"}
    tap.skip(302)
    fleet.round()  # It cannot know of an outage, so it gives both one more duration.
    tap.skip(302)
    fleet.up()
    assert fleet.pools() == set()


class Doomed:
    """A provider that freezes just before one of its writes.

    No timeout withdraws that write: unless the provider is killed, it goes out on waking.
    """

    def __init__(self, fleet, step):
        self.is_frozen, self._thaw, self._killed = False, asyncio.Event(), False
        self._writes_left = STEPS.index(step)
        process = fleet.sandbox.process("provider")
        send, read, write = process.send, process.read, process.write

        def kube(method, path, *rest):
            keeps_history = path.endswith(("/ledger", "/events", "reviews"))
            return self._pass(method != "GET" and not keeps_history, send, method, path, *rest)

        process.send = kube
        process.read = partial(self._pass, False, read)
        process.write = partial(self._pass, True, write)
        self._ended = in_background(asyncio.run, self._run(process.provisioner))

    def end(self, *, killed):
        """Let it wake and finish its round, or never be heard from again."""
        self._killed = killed
        self._thaw.set()
        self._ended.result(DEADLINE)

    async def _pass(self, is_write, forward, *request):
        async def on_waking():
            await self._thaw.wait()
            if self._killed:
                raise Unavailable("killed")
            return await forward(*request)

        self._writes_left -= is_write
        self.is_frozen = self._writes_left < 0
        return await (asyncio.shield(on_waking()) if self.is_frozen else forward(*request))

    async def _run(self, provisioner):
        while not self.is_frozen:
            with suppress(Unavailable):
                await provisioner.round()
            await asyncio.sleep(0.05)
        await self._thaw.wait()
        await asyncio.sleep(1)


@pytest.mark.parametrize("step", STEPS[1:])
@pytest.mark.parametrize("fate", ["killed", "stalled"])
@virtual
def test_a_provider_stopped_in_mid_return_harms_no_job_and_leaves_nothing_stuck(fleet, fate, step):
    client = fleet.client()
    fleet.up({"a": fixed(1)})
    declare(fleet, {"a": fixed(0)}, limits=LIMITS)
    provider = Doomed(fleet, step)
    eventually(lambda: provider.is_frozen)
    past_undoing = states(fleet) == {POOL: "deleting"}
    assert past_undoing == (STEPS.index(step) > STEPS.index("swap to deleting"))

    sleep(OUTAGE)
    fleet.up({"a": fixed(1)})
    lease = client.acquire("a", holder="job", timeout=0, duration="1h")
    assert fleet.sent("DELETE") == [POOL] * past_undoing
    fleet.sandbox.gke.clear_log()

    provider.end(killed=fate == "killed")
    client.reconcile()
    assert fleet.sandbox.gke.writes() == []
    assert holders(fleet) == dict.fromkeys(fleet.pools("RUNNING"), "job")
    assert (len(lease.pools), lease.lost, fleet.marks()) == (1, False, set())


def test_a_pool_whose_delete_is_on_its_way_is_neither_leased_nor_reprieved(fleet, tap):
    gke, client, arrive = fleet.sandbox.gke, fleet.client(), threading.Event()
    fleet.up({"a": fixed(1)})
    gke.before_request = lambda request: request.method == "DELETE" and arrive.wait(DEADLINE)
    declare(fleet, {"a": fixed(0)}, limits=LIMITS)
    shrink = in_background(client.reconcile)
    eventually(lambda: states(fleet) == {POOL: "deleting"})

    tap.skip(OUTAGE)
    declare(fleet, {"a": fixed(1)}, limits=LIMITS)
    assert fleet.pools("RUNNING") == {POOL}
    with pytest.raises(LeaseTimeout):
        client.acquire("a", holder="job", timeout=0)
    arrive.set()
    assert shrink.result(DEADLINE).sets["a"].ready == 1
    assert fleet.sent("DELETE") == [POOL]
