"""Running one Pulumi command: waiting for the stack's lock, and turning failure into our errors."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any

import grpc  # type: ignore[import-untyped]
import pulumi
from pulumi import automation as auto
from pulumi.runtime.settings import get_engine

from tpu_pools.automation import pid_files
from tpu_pools.automation.locks import LockWait, backend_directory, locks_in
from tpu_pools.automation.results import Event
from tpu_pools.automation.transcript import Transcript
from tpu_pools.errors import StackError, TpuPoolsError
from tpu_pools.resources import side_channel

log = logging.getLogger("tpu_pools")


class _Command(auto.PulumiCommand):
    """The Pulumi CLI. On a file backend, `up` and `destroy` hold a pid file while they run."""

    def run(self, args: list[str], *rest: Any, **named: Any) -> auto.CommandResult:
        try:
            if args[0] in ("up", "destroy") and (backend := self._backend(*rest[:2])):
                return self._run_with_pid_file(backend, args, *rest, **named)
            return super().run(args, *rest, **named)
        except auto.CommandError:
            # A command that never got the lock leaves its event log open-ended, and the SDK would
            # wait five seconds for the last event.
            if (
                "--event-log" in args
                and (path := Path(args[args.index("--event-log") + 1])).exists()
            ):
                with path.open("a") as events:
                    events.write('{"cancelEvent": {}}\n')
            raise

    def _backend(self, cwd: str, env: Mapping[str, str]) -> Path | None:
        url = json.loads(super().run(["whoami", "--json"], cwd, env).stdout).get("url", "")
        directory = backend_directory(url)
        return directory and Path(cwd) / directory

    def _run_with_pid_file(
        self, backend: Path, args: list[str], *rest: Any, **named: Any
    ) -> auto.CommandResult:
        # Through a shell, since the SDK would put a command's own folder first on PATH.
        shell = copy(self)
        shell.command = "sh"
        words = pid_files.with_pid_file(backend, [self.command, "--non-interactive", *args])
        try:
            return auto.PulumiCommand.run(shell, ["-c", 'exec "$@"', "sh", *words], *rest, **named)
        finally:
            pid_files.sweep(backend)


class _Workspace(auto.LocalWorkspace):
    def select_stack(self, stack_name: str) -> None:
        """Do nothing: each command names its stack, and the user's selection must not change."""

    def stack_outputs(self, stack_name: str) -> auto.OutputMap:
        """Nothing, since after unlocking they may be another run's. The events carry ours."""
        return {}


def in_process(program: Callable[[Transcript], None], transcript: Transcript) -> Callable[[], None]:
    """`program` in the form that the SDK runs, in this process."""

    def run() -> None:
        _ignore_log_failures()
        try:
            program(transcript)
        except TpuPoolsError as error:
            transcript.raised = error
            raise pulumi.RunError(str(error)) from None

    return run


def _ignore_log_failures() -> None:
    """Let this program's log calls fail quietly.

    After a resource has failed, the SDK logs to an engine that has gone. That raises in the middle
    of its clean-up, and leaves a half-run program for Python to complain of at exit.
    """
    engine: Any = get_engine()
    send = engine.Log

    def try_to_send(request: object) -> None:
        with suppress(grpc.RpcError):
            send(request)

    engine.Log = try_to_send


class Engine:
    """Runs a stack's Pulumi commands. It keeps no state between them, so threads can share it."""

    def __init__(
        self, stack: str, lock_timeout: float, on_event: Callable[[Event], None] | None
    ) -> None:
        self.stack = stack
        self._lock_timeout, self._on_event = lock_timeout, on_event
        try:
            self._command = _Command()
        except (OSError, subprocess.CalledProcessError, auto.InvalidVersionError) as error:
            raise StackError(
                f"cannot run `pulumi`: {error}. Put the Pulumi CLI, 3.125 or later, on PATH."
            ) from None

    def run(
        self,
        command: str,
        work_dir: Path,
        call: Callable[[auto.Stack, Transcript], object],
        env: Mapping[str, str] | None = None,
        *,
        quiet: bool = False,
    ) -> Transcript:
        """Run `call`, and again each time that it fails on the stack's lock."""
        # The provider and the policy pack are processes of their own, and must find this package.
        python = {"PULUMI_PYTHON_CMD": os.environ.get("PULUMI_PYTHON_CMD") or sys.executable}
        workspace = _Workspace(
            str(work_dir),
            env_vars={**python, side_channel.VARIABLE: "1", **(env or {})},
            pulumi_command=self._command,
        )
        queue = LockWait(self.stack, self._lock_timeout, self._notify)
        while True:
            transcript = Transcript((lambda _: None) if quiet else self._notify)
            try:
                call(auto.Stack.select(self.stack, workspace), transcript)
            except auto.CommandError as error:
                stderr = str(error).rpartition("\n stderr: ")[2]
            else:
                if refusal := transcript.refusal():
                    raise refusal
                return transcript
            if (locks := locks_in(stderr)) is None:
                raise transcript.error(command, stderr)
            queue.wait(locks)

    def resources(
        self, work_dir: Path, *, create: bool = False, secrets_provider: str | None = None
    ) -> list[dict[str, Any]]:
        """The resources in the stack's state. `secrets_provider` is for a stack that is new."""
        found: list[dict[str, Any]] = []

        def export(stack: auto.Stack, _: Transcript) -> None:
            try:
                found.extend((stack.export_stack().deployment or {}).get("resources") or ())
            except auto.StackNotFoundError:
                if not create:
                    raise StackError(
                        f"there is no stack {self.stack}; check the name and the backend, "
                        f"or run `pulumi stack init {self.stack}`"
                    ) from None
                stack.workspace.secrets_provider = secrets_provider
                try:
                    stack.workspace.create_stack(self.stack)
                except auto.StackAlreadyExistsError:
                    log.debug("another process has just created stack %s", self.stack)

        self.run("stack", work_dir, export)
        return found

    def _notify(self, event: Event) -> None:
        log.log(logging.INFO if event.kind == "progress" else logging.WARNING, "%s", event.message)
        try:
            if self._on_event:
                self._on_event(event)
        except Exception:  # It would end the thread that reads events, and lose the result.
            log.exception("on_event failed")
