"""A command that runs while a lease is held."""

import asyncio
import json
import os
import signal
import tempfile
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from pathlib import Path

from tpu_pools.cli.output import complain
from tpu_pools.client.lease import AsyncLease
from tpu_pools.errors import LeaseLost, TpuPoolsError

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)
_POLL = 0.1
_QUIET_WAIT = 3.0
_BY_SIGNAL = 128


class LeasedCommand:
    """The child process of `lease run`.

    It gets a session of its own, so a signal reaches all its processes, and only once.

    If the lease or a host is lost, `tell` sends it SIGUSR1, and `stop_within` sends SIGTERM and,
    so many seconds later, SIGKILL. A notice of preemption brings that first signal at once.
    """

    def __init__(self, command: Sequence[str], *, tell: bool, stop_within: float | None) -> None:
        self._command, self._tell, self._stop_within = command, tell, stop_within
        self._process: asyncio.subprocess.Process | None = None
        self._early_signal: int | None = None

    async def run(self, opening: Awaitable[AsyncLease]) -> int:
        """Wait for the lease, run the command, and return its exit status as a shell would."""
        self._acquiring = asyncio.ensure_future(opening)
        loop = asyncio.get_running_loop()
        # Suspended, this process would stop renewing while the command ran on.
        loop.add_signal_handler(signal.SIGTSTP, lambda: None)
        for number in _FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                loop.add_signal_handler(number, self._on_signal, number)

        if not (await asyncio.wait([self._acquiring], timeout=_QUIET_WAIT))[0]:
            complain("waiting for the slices; `tpu-pools status` shows the queue", "note")
            await asyncio.wait([self._acquiring])
        if not self._acquiring.cancelled():
            async with self._acquiring.result() as lease:
                if self._early_signal is None:
                    with tempfile.TemporaryDirectory(prefix="tpu-pools-") as directory:
                        return await self._supervise(lease, Path(directory, "trouble.json"))
        return _BY_SIGNAL + (self._early_signal or 0)

    def _on_signal(self, number: int) -> None:
        if self._process:
            self._send(number)
        elif number in _ENDING and self._early_signal is None:
            self._early_signal = number
            self._acquiring.cancel()

    def _send(self, number: int) -> bool:
        """Signal the command's process group, and return whether any process was left in it."""
        assert self._process
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)
            return True
        return False

    async def _supervise(self, lease: AsyncLease, trouble_file: Path) -> int:
        _publish({}, trouble_file)
        try:
            self._process = process = await asyncio.create_subprocess_exec(
                *self._command, env=_environment(lease, trouble_file), start_new_session=True
            )
        except OSError as error:
            raise TpuPoolsError(f"cannot run {self._command[0]}: {error.strerror}") from None
        if self._early_signal:
            self._send(self._early_signal)

        exited, published = asyncio.ensure_future(process.wait()), dict[str, str]()
        was_ending = was_short = False
        while not (await asyncio.wait([exited], timeout=_POLL))[0]:
            lost, trouble = lease.lost or lease.hosts_lost, lease.trouble
            if trouble != published:
                _publish(trouble, trouble_file)
                for pool, why in sorted(trouble.items() - published.items()):
                    complain(f"{pool}: {why}", "warning")
            if lost and self._stop_within is not None:
                why = "the lease was lost" if lease.lost else "Google took hosts of the lease"
                await self._stop(self._stop_within)
                await exited
                raise LeaseLost(f"{why}, so {self._command[0]} was stopped")
            ending, short = lease.lost or lease.reclaimed, lease.hosts_lost
            has_begun = (ending and not was_ending) or (short and not was_short)
            if has_begun and (self._tell or self._stop_within is not None):
                self._send(signal.SIGUSR1 if self._tell else signal.SIGTERM)
            published, was_ending, was_short = trouble, ending, short
        status = exited.result()
        return status if status >= 0 else _BY_SIGNAL - status

    async def _stop(self, grace: float) -> None:
        clock = asyncio.get_running_loop().time
        deadline = clock() + grace
        self._send(signal.SIGTERM)
        while self._send(0) and clock() < deadline:  # noqa: ASYNC110 (grandchildren have no event)
            await asyncio.sleep(_POLL)
        self._send(signal.SIGKILL)


def _environment(lease: AsyncLease, trouble_file: Path) -> dict[str, str]:
    return dict(os.environ) | {
        "TPU_POOLS_SET": lease.set,
        "TPU_POOLS_HOLDER": lease.holder,
        "TPU_POOLS_POOLS": ",".join(lease.pools),
        "TPU_POOLS_SLICES": ",".join(lease.slices),
        "TPU_POOLS_NODE_AFFINITY": json.dumps(lease.node_affinity),
        "TPU_POOLS_NODE_SELECTOR": json.dumps(lease.node_selector),
        "TPU_POOLS_TOLERATIONS": json.dumps(lease.tolerations),
        "TPU_POOLS_TROUBLE_FILE": str(trouble_file),
    }


def _publish(trouble: dict[str, str], path: Path) -> None:
    """Replace the trouble file atomically. A full disk must not end the command."""
    with suppress(OSError):
        draft = path.with_suffix(".new")
        draft.write_text(json.dumps(trouble))
        draft.replace(path)
