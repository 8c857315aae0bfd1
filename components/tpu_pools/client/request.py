"""A job's standing request for slices, and its policy's decisions."""

import asyncio
import logging
import math
from contextlib import ExitStack

from tpu_pools.client import arguments
from tpu_pools.client.renewed_request import RenewedRequest
from tpu_pools.client.set_reader import SetReader
from tpu_pools.errors import LeaseCancelled, Unavailable
from tpu_pools.spec.scaling import Decision, Noop, Resize, ScalingPolicy

log = logging.getLogger("tpu_pools")

_GRANT_LIFETIME = 1.0


class AsyncRequest:
    """Counts as demand until it is cancelled or its process dies. It holds no pool."""

    def __init__(
        self,
        reader: SetReader,
        sent: RenewedRequest,
        scaling: ScalingPolicy,
        is_preemptible: bool = False,
    ) -> None:
        self.scaling = scaling
        self._reader, self._sent = reader, sent
        self._clock = asyncio.get_running_loop().time
        self._grant = -math.inf, 0
        self._is_preemptible = is_preemptible
        self._left: int | None = None
        """While some of its pools have notice, how many have none."""
        self._looked: float | None = None
        self._following: ExitStack | None = None

    async def granted(self) -> int:
        """The whole, ready slices that this request could have now, those it is using included."""
        if self._clock() - self._grant[0] >= _GRANT_LIFETIME:
            if self._following is None and self._sent.is_open:
                self._following = ExitStack()
                self._following.enter_context(self._reader.following_all())
                self._reader.follow_pods()
            seen = await self._reader.look()
            if reason := self._sent.request.cancelled:
                raise LeaseCancelled(reason)
            unleased = (it.pool for it in map(seen.current, seen.leases.values()) if not it.holder)
            seen = await self._reader.with_pods(seen, unleased)
            own = [it for it in seen.leases.values() if it.holder == self._sent.request.holder]
            self._is_preemptible = seen.spec.preemption is not None
            left = sum(not lease.notice for lease in own)
            self._left = left if left < len(own) else None
            self._grant = self._clock(), seen.granted(self._sent.request)
        return self._grant[1]

    async def decide(self, running: int = 0) -> Decision:
        """What a job that is now on `running` slices should do. It is cheap to call in a loop.

        If Kubernetes is out of reach, the answer is `Noop`. A notice of preemption is passed on at
        once, as `Resize(0)` if too few slices are left.
        """
        now = self._clock()
        # The interval starts again whenever the job has started or changed size.
        if (
            arguments.whole("running", running) != self._sent.request.running
            or self._looked is None
        ):
            self._looked = now
        waited = now - self._looked
        try:
            if running != self._sent.request.running:
                await self._sent.send(running=running)
                self._grant = -math.inf, 0
            if running and self._is_preemptible:
                await self.granted()
                if self._left is not None:
                    slices = self._left if self._left >= self.scaling.bounds[0] else 0
                    return Resize(slices) if slices < running else Noop()
            if not self.scaling.due(running, waited):
                return Noop()
            self._looked = now
            decision = self.scaling.decide(await self.granted(), running, waited)
        except Unavailable as error:
            log.warning("cannot see what %s is granted: %s", self._sent.request.holder, error)
            return Noop()
        if isinstance(decision, Resize):
            log.info(
                "%s: from %d to %d slices", self._sent.request.holder, running, decision.slices
            )
        return decision

    async def cancel(self) -> None:
        await self._sent.close()
        if self._following:
            self._following.close()

    async def __aenter__(self) -> "AsyncRequest":
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.cancel()
