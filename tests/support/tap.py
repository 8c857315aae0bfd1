"""A tap on the wire between this process's clients and the API server."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

import pytest

from tests.simulation.process import Process
from tpu_pools.kube.transport import HttpTransport, Reply


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    params: Mapping[str, str]
    body: bytes | None

    @property
    def pool(self):
        """The pool whose Lease this call replaces, if it does."""
        return self.path.partition("/leases/pool-")[2] if self.method == "PUT" else ""

    @property
    def asker(self):
        """The holder whose ask this call writes, if it does."""
        is_write = "/tpu-asks-" in self.path and self.method in ("POST", "PUT")
        return json.loads(self.body)["spec"]["holderIdentity"] if is_write else None

    @property
    def holder(self):
        return json.loads(self.body)["spec"].get("holderIdentity") if self.pool else None


class Tap:
    """Set `intercept` to `async def (call, forward)`, which returns the reply."""

    def __init__(self):
        self.calls, self.watches = [], []
        self.intercept = None
        self._ahead = 0

    def skip(self, seconds):
        """Move the real API server's time on, as its clients see it. Pods keep their times."""
        self._ahead += seconds

    def once_before(self, matches, action):
        """Run `action` just before the first call that `matches`."""

        async def intercept(call, forward):
            if self.intercept is intercept and matches(call):
                self.intercept = None
                await asyncio.to_thread(action)
            return await forward()

        self.intercept = intercept

    def refuse(self, matches, status):
        async def intercept(call, forward):
            return refusal(status) if matches(call) else await forward()

        self.intercept = intercept

    def around(self, real_send):
        async def send(transport, method, path, params, body):
            async def forward(params=params):
                reply = await real_send(transport, method, path, params, body)
                return replace(reply, date=reply.date + self._ahead)

            self.calls.append(call := Call(method, path, params, body))
            return await (self.intercept(call, forward) if self.intercept else forward())

        return send

    def around_streams(self, real_stream):
        @asynccontextmanager
        async def stream(transport, path, params):
            self.watches.append(Call("GET", path, params, None))
            async with real_stream(transport, path, params) as (reply, lines):
                yield replace(reply, date=reply.date + self._ahead), lines

        return stream


def refusal(status, retry_after=0):
    return Reply(status, b'{"message": "refused by the test"}', retry_after=retry_after)


@pytest.fixture
def tap(monkeypatch):
    tap = Tap()
    for transport in (HttpTransport, Process):
        monkeypatch.setattr(transport, "send", tap.around(transport.send))
        monkeypatch.setattr(transport, "stream", tap.around_streams(transport.stream))
    return tap
