"""The demo's terminal: the commands that it runs in a scratch project, and its checks."""

import os
import shlex
import subprocess
import sys
import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from rich.text import Text

from tpu_pools.cli.output import console, inert_lines
from tpu_pools.errors import TpuPoolsError

_LONGEST_COMMAND = 300


class Terminal:
    def __init__(self, project: Path) -> None:
        self.project, self.out = project, console()
        self._steps = 0
        self._started = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def step(self, title: str) -> None:
        self._steps += 1
        self.out.print(Text(f"\n{self._steps}. {title}", "bold"))

    def show(self, text: str, style: str = "", indent: int = 3) -> None:
        for line in inert_lines(text).splitlines():
            margin = " " * (indent + len(line) - len(line.lstrip()))
            lines = textwrap.wrap(
                line.strip(), max(20, self.out.width - len(margin) - 2), break_on_hyphens=False
            )
            self.out.print(Text(margin + f"\n{margin}  ".join(lines), style))

    def check(self, holds: object, claim: str) -> None:
        if not holds:
            raise TpuPoolsError(f"the demo expected this, and it is not so: {claim}")
        self.out.print(Text.assemble(("   ok ", "bold green"), claim))

    def run(self, *words: str, shown: str | None = None, fails: bool = False) -> str:
        """Run a command to its end and return what it printed."""
        with self.running(*words, shown=shown) as process, self.out.status("", spinner="line"):
            try:
                output, _ = process.communicate(timeout=_LONGEST_COMMAND)
            except subprocess.TimeoutExpired:
                raise TpuPoolsError(f"`{shlex.join(words)}` did not end") from None
        if bool(process.returncode) != fails:
            raise TpuPoolsError(f"`{shlex.join(words)}` exited {process.returncode}:\n{output}")
        return output

    @contextmanager
    def running(self, *words: str, shown: str | None = None) -> Iterator["subprocess.Popen[str]"]:
        """Start a command. Neither it nor anything that it starts outlives the block."""
        self.show(f"$ {shown or shlex.join(words)}", "cyan")
        if words[0] == "tpu-pools":
            words = (sys.executable, "-m", "tpu_pools.cli", *words[1:])
        with subprocess.Popen(
            words,
            cwd=self.project,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                yield process
            finally:
                _end_session(process.pid)


def _end_session(leader: int) -> None:
    """Kill a whole session, since Pulumi puts each plugin in a process group of its own."""
    alive = True
    while alive:
        alive = False
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                if os.getsid(pid) == leader:
                    member = psutil.Process(pid)
                    alive |= member.status() != psutil.STATUS_ZOMBIE
                    member.kill()
        time.sleep(0.02 * alive)
