"""`FleetClient`: the asynchronous client on a thread of its own, where renewals run too."""

import asyncio
import functools
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from tpu_pools.client.async_client import AsyncFleetClient
from tpu_pools.client.history import AsyncWatch
from tpu_pools.client.lease import AsyncLease
from tpu_pools.client.request import AsyncRequest
from tpu_pools.errors import FleetError
from tpu_pools.kube.transport import CLOSED, FORKED
from tpu_pools.model.stored.ledger import HistoryEvent
from tpu_pools.spec.cluster import Cluster

if TYPE_CHECKING:
    from google.auth.credentials import Credentials

Params = ParamSpec("Params")
Inner = TypeVar("Inner")
Result = TypeVar("Result")
Wrapped = TypeVar("Wrapped")


class _Loop:
    """An event loop on a thread of its own."""

    def __init__(self) -> None:
        self._loop, self._pid = asyncio.new_event_loop(), os.getpid()
        self._lock, self._closed = threading.Lock(), False
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="tpu-pools", daemon=True
        )
        self._thread.start()

    def run(self, call: Callable[[], Awaitable[Result]]) -> Result:
        """Run `call` and wait. Ctrl-C cancels it and lets it clean up, so that it leaves no ask."""
        if os.getpid() != self._pid:  # A fork copies no thread.
            raise FleetError(FORKED)
        unwound = threading.Event()

        async def guarded() -> Result:
            try:
                return await call()
            finally:
                unwound.set()

        with self._lock:
            if self._closed:
                raise FleetError(CLOSED)
            future = asyncio.run_coroutine_threadsafe(guarded(), self._loop)
        try:
            return future.result()
        except CancelledError:
            raise FleetError(CLOSED) from None
        finally:
            if not future.done() and future.cancel():
                unwound.wait(timeout=10)

    def close(self, last: Callable[[], Awaitable[None]]) -> None:
        """Cancel every call under way, and then run `last`."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True

        async def wind_down() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await last()

        asyncio.run_coroutine_threadsafe(wind_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class _Blocking(Generic[Inner]):
    def __init__(self, inner: Inner, loop: _Loop) -> None:
        self._inner, self._loop = inner, loop

    def __enter__(self) -> Self:
        return self


def _blocking(
    method: Callable[Concatenate[Inner, Params], Awaitable[Result]],
) -> Callable[Concatenate[_Blocking[Inner], Params], Result]:
    """The blocking twin of an asynchronous method, with its signature and its documentation."""

    @functools.wraps(method)
    def twin(self: _Blocking[Inner], /, *args: Params.args, **kwargs: Params.kwargs) -> Result:
        return self._loop.run(lambda: method(self._inner, *args, **kwargs))

    return twin


def _opening(
    method: Callable[Concatenate[Inner, Params], Awaitable[Result]],
    wrap: Callable[[Result, _Loop], Wrapped],
) -> Callable[Concatenate[_Blocking[Inner], Params], Wrapped]:
    """Like `_blocking`, for a method whose result needs a blocking twin of its own."""

    @functools.wraps(method)
    def twin(self: _Blocking[Inner], /, *args: Params.args, **kwargs: Params.kwargs) -> Wrapped:
        return wrap(_blocking(method)(self, *args, **kwargs), self._loop)

    twin.__signature__ = inspect.signature(method).replace(return_annotation=wrap)  # type: ignore[attr-defined]
    return twin


class Lease(_Blocking[AsyncLease]):
    """A holder's slices: renewed in the background, and released at the end of `with`."""

    set: str
    holder: str
    slices: list[str]
    pools: list[str]
    node_affinity: dict[str, Any]
    node_selector: dict[str, str]
    tolerations: list[dict[str, str]]
    lost: bool
    unconfirmed: bool
    hosts_lost: bool
    draining: bool
    preempted: bool
    reclaimed: bool
    deadline: float | None
    trouble: dict[str, str]

    wait_for_trouble = _blocking(AsyncLease.wait_for_trouble)
    resize = _blocking(AsyncLease.resize)
    release = _blocking(AsyncLease.release)
    detach = _blocking(AsyncLease.detach)
    __exit__ = _blocking(AsyncLease.__aexit__)


def _forwarded(name: str) -> property:
    """A property of `AsyncLease`, with its documentation, as one of `Lease`."""
    read = getattr(AsyncLease, name).fget
    return property(functools.wraps(read)(lambda self: read(self._inner)))


for _name in Lease.__annotations__:
    setattr(Lease, _name, _forwarded(_name))


class Request(_Blocking[AsyncRequest]):
    """A job's demand for slices. It holds none, and is cancelled at the end of `with`."""

    granted = _blocking(AsyncRequest.granted)
    decide = _blocking(AsyncRequest.decide)
    cancel = _blocking(AsyncRequest.cancel)
    __exit__ = _blocking(AsyncRequest.__aexit__)


class Watch(_Blocking[AsyncWatch]):
    """The history's events as they happen. Iterating waits for each, through outages."""

    close = _blocking(AsyncWatch.close)
    __exit__ = _blocking(AsyncWatch.__aexit__)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> HistoryEvent:
        if (event := self._loop.run(lambda: anext(self._inner, None))) is None:
            raise StopIteration
        return event


class FleetClient(_Blocking[AsyncFleetClient]):
    """Sizes and leases from a fleet that is already declared.

    It reads the declaration from the cluster, so it needs no stack, checkout or stack lock.
    `cluster` is a `Cluster`, its mapping, or `"PROJECT/LOCATION/NAME"`. `credentials` are
    `google.auth` credentials; without them it signs in from the environment. Threads may share one
    client; a forked child needs its own.

    A duration is a string in Go's format (`"1h30m"`), seconds, or a `timedelta`. A bad argument
    raises `SpecError` before anything changes.
    """

    def __init__(
        self,
        fleet: str,
        *,
        cluster: Cluster | Mapping[str, Any] | str,
        credentials: "Credentials | None" = None,
    ) -> None:
        super().__init__(AsyncFleetClient(fleet, cluster=cluster, credentials=credentials), _Loop())
        self.fleet, self.cluster = self._inner.fleet, self._inner.cluster

    status = _blocking(AsyncFleetClient.status)
    why = _blocking(AsyncFleetClient.why)
    history = _blocking(AsyncFleetClient.history)
    watch = _opening(AsyncFleetClient.watch, Watch)
    usage = _blocking(AsyncFleetClient.usage)
    reconcile = _blocking(AsyncFleetClient.reconcile)
    create_pools_to = _blocking(AsyncFleetClient.create_pools_to)
    delete_pools_above = _blocking(AsyncFleetClient.delete_pools_above)
    unpin = _blocking(AsyncFleetClient.unpin)
    request = _opening(AsyncFleetClient.request, Request)
    acquire = _opening(AsyncFleetClient.acquire, Lease)
    release = _blocking(AsyncFleetClient.release)
    cancel = _blocking(AsyncFleetClient.cancel)
    leases = _blocking(AsyncFleetClient.leases)
    freeze = _blocking(AsyncFleetClient.freeze)
    thaw = _blocking(AsyncFleetClient.thaw)
    drain = _blocking(AsyncFleetClient.drain)
    replace = _blocking(AsyncFleetClient.replace)

    def close(self) -> None:
        """Stop renewing and disconnect. Open leases and requests then expire."""
        self._loop.close(self._inner.aclose)

    def __exit__(self, *error: object) -> None:
        self.close()
