"""A job's standing request for slices, and its policy's decisions."""

import asyncio
import logging

from tpu_pools.client import arguments
from tpu_pools.client.ask_handle import AskHandle
from tpu_pools.errors import CloudError, FleetError, LeaseCancelled, Unavailable
from tpu_pools.model.stored.answer import Answer
from tpu_pools.spec.scaling import Decision, Noop, Resize, ScalingPolicy

log = logging.getLogger("tpu_pools")

_FOR_AN_ANSWER = 5.0


class AsyncRequest:
    """`Request` for asyncio: demand for slices, until it is cancelled or its process dies."""

    def __init__(self, handle: AskHandle, scaling: ScalingPolicy, is_preemptible: bool) -> None:
        self.scaling, self._handle, self._is_preemptible = scaling, handle, is_preemptible
        self._clock = asyncio.get_running_loop().time
        self._decided_at: float | None = None

    async def granted(self) -> int:
        """Count the whole, ready slices that the job could have now, including those it runs on.

        Raises `LeaseCancelled` if the fleet or an operator has ended the request.
        """
        return (await self._answer()).granted

    async def decide(self, running: int = 0) -> Decision:
        """Return `Resize(slices)` if a job on `running` slices should (re)start, else `Noop()`.

        It is cheap to call in a loop. While Kubernetes is out of reach the answer is `Noop()`. A
        notice of preemption is passed on at once, as `Resize(0)` if too few slices are left.
        """
        handle, now = self._handle, self._clock()
        # The interval starts again whenever the job has started or changed size.
        if arguments.whole("running", running) != handle.ask.running or self._decided_at is None:
            self._decided_at = now
        waited = now - self._decided_at
        try:
            if running != handle.ask.running and handle.ask.is_open:
                await handle.put(running=running)
            if running and (self._is_preemptible or handle.ask.reply):
                answer = await self._answer() if self._is_preemptible else handle.ask.reply
                if answer and answer.spared is not None:
                    slices = answer.spared if answer.spared >= self.scaling.bounds[0] else 0
                    return Resize(slices) if slices < running else Noop()
            if not self.scaling.due(running, waited):
                return Noop()
            self._decided_at = now
            decision = self.scaling.decide(await self.granted(), running, waited)
        except Unavailable as error:
            log.warning("cannot see what %s is granted: %s", handle.ask.holder, error)
            return Noop()
        if isinstance(decision, Resize):
            log.info("%s: from %d to %d slices", handle.ask.holder, running, decision.slices)
        return decision

    async def cancel(self) -> None:
        """Withdraw the request. A failure only logs a warning, since the request expires anyway."""
        try:
            await self._handle.finish(has=())
        except (CloudError, FleetError) as error:
            log.warning("cannot cancel the request of %s: %s", self._handle.ask.holder, error)

    async def _answer(self) -> Answer:
        """The present answer, or an empty one if no grant pass gives any."""
        handle = self._handle
        handle.needs_passes = handle.ask.is_open
        handle.notify()
        await handle.answered(_FOR_AN_ANSWER)
        if handle.ask.cancelled:
            raise LeaseCancelled(handle.ask.cancelled)
        if handle.write_error:
            raise handle.write_error.with_traceback(None)
        return handle.ask.reply or Answer(serial=0)

    async def __aenter__(self) -> "AsyncRequest":
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.cancel()
