"""The autoscaler. Any number can serve one fleet, since each round stands alone."""

import asyncio
import logging
from collections.abc import Callable

from tpu_pools.client.heartbeat import HeartbeatSender
from tpu_pools.errors import TpuPoolsError
from tpu_pools.planner.goal import Goal
from tpu_pools.provisioner.pacing import Pacer
from tpu_pools.provisioner.rounds import Provisioner, Round
from tpu_pools.report.log import target_line
from tpu_pools.report.phrases import growth_obstacles
from tpu_pools.report.reasons import words
from tpu_pools.spec.fleet import Limits
from tpu_pools.together import together, until_set

log = logging.getLogger("tpu_pools")

RESYNC = 60.0
"""GKE has no watch, so a pool that breaks while all is quiet is found within this time."""


class Autoscaler:
    """Runs rounds until stopped. `on_round` or `on_error` is called after each, for metrics."""

    def __init__(
        self,
        provisioner: Provisioner,
        on_round: Callable[[Round], None] = lambda _: None,
        on_error: Callable[[Exception], None] = lambda _: None,
    ) -> None:
        self._provisioner = provisioner
        self._on_round, self._on_error = on_round, on_error
        self._stopping = asyncio.Event()
        self._changes = provisioner.informers.changes
        self._limits = Limits()
        self._logged: set[str] = set()

    def stop(self) -> None:
        """End after the present round, so that the writer Lease is released."""
        self._stopping.set()
        self._changes.notify()
        self._provisioner.granting.wake()
        self._provisioner.informers.for_requests.notify()

    async def run(self) -> None:
        """Grants run beside the rounds, so that they wait neither for GKE nor for `limits.poll`."""
        provisioner, is_stopping = self._provisioner, self._stopping.is_set
        async with together() as group:
            group.create_task(provisioner.granting.run(is_stopping, as_autoscaler=True))
            group.create_task(provisioner.relaying.run(is_stopping))
            await self._rounds()

    async def _rounds(self) -> None:
        pacer, heartbeat = Pacer(), HeartbeatSender(self._provisioner)
        clock = asyncio.get_running_loop().time
        with self._provisioner.informers.running():
            while not self._stopping.is_set():
                began = clock()
                this = await self._round()
                troubled = this is None or not this.complete
                busy = this is None or troubled or bool(Goal(adopts=False).remaining(this.plan))
                if not busy or (this and this.sent):
                    pacer.progressed()
                wait = pacer.pause(self._limits, troubled=troubled) if busy else RESYNC
                if this and this.snapshot.record and not this.snapshot.record.closing:
                    wait = min(wait, await heartbeat.beat(this.plan.now) - this.plan.now)
                if this and this.plan.wake_at is not None:
                    wait = min(wait, this.plan.wake_at - this.plan.now)
                # Our own writes count as changes, so after trouble the whole pause is kept.
                poll = self._limits.poll
                rest = wait if troubled else min(wait, max(poll - (clock() - began), poll / 4))
                await until_set(self._stopping, rest)
                if not self._stopping.is_set():
                    await self._changes.wait(wait - rest)
        await heartbeat.stop()

    async def _round(self) -> Round | None:
        try:
            this = await self._provisioner.round()
        except Exception as error:  # Whatever it is, the fleet is better off with another try.
            self._on_error(error)
            if isinstance(error, TpuPoolsError):
                self._log_new({f"the round failed: {error}": logging.ERROR})
            else:
                log.exception("the round failed")
            return None
        self._limits = this.limits
        self._on_round(this)
        self._log_new(_log_lines(this, self._provisioner.cloud.fleet))
        return this

    def _log_new(self, lines: dict[str, int]) -> None:
        """Log the lines that the last round did not have."""
        for line, level in lines.items():
            if line not in self._logged:
                log.log(level, "%s", line)
        self._logged = set(lines)


def _log_lines(this: Round, fleet: str) -> dict[str, int]:
    if this.snapshot.record is None:
        return {f"waiting for `pulumi up` to declare fleet {fleet}": logging.INFO}
    lines = dict.fromkeys(map(words, this.plan.warnings), logging.WARNING)
    for name, set_plan in this.plan.sets.items():
        lines[f"{name}: {target_line(set_plan)}"] = logging.INFO
        lines |= {f"{name}: {why}": logging.WARNING for why in growth_obstacles(set_plan)}
    if this.transient_error:
        lines[f"will try again: {this.transient_error}"] = logging.INFO
    return lines
