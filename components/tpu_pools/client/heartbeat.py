"""Sending an autoscaler's heartbeat."""

import logging
from dataclasses import replace

from tpu_pools.errors import CloudError, FleetError
from tpu_pools.kube.api import Conflict
from tpu_pools.model.stored.heartbeat import INTERVAL, Heartbeat
from tpu_pools.provisioner.rounds import Provisioner

log = logging.getLogger("tpu_pools")


class HeartbeatSender:
    def __init__(self, provisioner: Provisioner) -> None:
        self._provisioner = provisioner
        self._last: Heartbeat | None = None

    async def beat(self, now: float) -> float:
        """Renew the heartbeat if it is due, and return when the next renewal is."""
        last = self._last
        if last is None or not last.is_live(now):  # A new one, so that the break shows.
            await self._save(Heartbeat(holder=self._provisioner.name, since=now, renewed=now))
        elif now >= last.renewed + INTERVAL - 1:
            await self._save(replace(last, renewed=now))
        return self._last.renewed + INTERVAL if self._last else now + INTERVAL

    async def stop(self) -> None:
        """Let the heartbeat expire now. It stays until a round has recorded the time it covers."""
        if self._last:
            now = (await self._provisioner.cloud.store()).clock.now()
            await self._save(replace(self._last, renewed=now - 1, duration=1))

    async def _save(self, heartbeat: Heartbeat) -> None:
        self._last = None
        try:
            self._last = await (await self._provisioner.cloud.store()).save(heartbeat)
        except Conflict:
            log.debug("the heartbeat was removed; the next is a new one")
        except (CloudError, FleetError) as error:
            log.warning("cannot send the heartbeat: %s", error)
