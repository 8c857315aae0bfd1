"""The commands, and how an error becomes one message and an exit status.

Every command's module is imported for `--help`, so each imports what is slow inside its functions.
"""

import logging
import sys
from collections.abc import Callable, Sequence
from contextvars import copy_context
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Annotated

import typer

from tpu_pools.cli import lease, operate
from tpu_pools.cli.autoscale import autoscale
from tpu_pools.cli.doctor import doctor
from tpu_pools.cli.freeze import freeze, thaw
from tpu_pools.cli.history import history
from tpu_pools.cli.init import init
from tpu_pools.cli.output import complain, show_log
from tpu_pools.cli.preview import preview
from tpu_pools.cli.report import report
from tpu_pools.cli.shapes import shapes
from tpu_pools.cli.simulate import simulate
from tpu_pools.cli.status import status
from tpu_pools.cli.streams import guard_streams, ignoring_output_errors
from tpu_pools.cli.usage import usage
from tpu_pools.cli.verify import verify
from tpu_pools.cli.why import why
from tpu_pools.command import running_command
from tpu_pools.errors import SpecError, TpuPoolsError, needs

FAILED, BAD_INPUT = 1, 2

app = typer.Typer(
    rich_markup_mode="markdown",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_LOCAL_CLOUD: list[Callable[..., None]] = []
_EXPECTED_ERRORS: tuple[type[Exception], ...] = (TpuPoolsError,)
if find_spec("tpu_sandbox"):
    from tpu_pools.cli.demo.command import demo
    from tpu_pools.cli.sandbox import sandbox
    from tpu_sandbox.errors import SandboxError

    _LOCAL_CLOUD += [demo, sandbox]
    _EXPECTED_ERRORS += (SandboxError,)
else:  # In the light install these two only fail, with the message for a missing package.
    _ANY_WORDS = {"allow_extra_args": True, "ignore_unknown_options": True}
    for _name in ("demo", "sandbox"):
        app.command(_name, hidden=True, context_settings=_ANY_WORDS)(
            lambda: import_module("tpu_sandbox")
        )

_COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Start": [*_LOCAL_CLOUD, init, shapes, doctor, verify],
    "Watch and size": [status, operate.reconcile, autoscale, operate.pin, operate.unpin],
    "Explain": [why, history, usage, report, preview, simulate],
    "Pools in use": [operate.drain, operate.replace],
    "In an incident": [freeze, thaw],
}
for _panel, _commands in _COMMANDS.items():
    for _command in _commands:
        app.command(rich_help_panel=_panel)(_command)
app.add_typer(lease.app, name="lease", rich_help_panel="Pools in use")

_ONLY_PRINT = (shapes, doctor, status, why, history, usage, preview, simulate, lease.list_leases)
for _each in (*app.registered_commands, *lease.app.registered_commands):
    if _each.callback and _each.callback not in _ONLY_PRINT:
        _each.callback = ignoring_output_errors()(_each.callback)


def _print_version(asked: bool) -> None:
    if asked:
        names = ("tpu-pools", "tpu-pools-light")
        found = next(each for name in names for each in metadata.distributions(name=name))
        print(f"{found.name} {found.version}")
        raise typer.Exit


@app.callback()
def _options(
    ctx: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Fleets of GKE TPU node pools: declared with Pulumi, sized by demand, leased to jobs.

    Name a fleet with `--stack`, or with `--fleet` and `--cluster`. Commands that only read fall
    back on the stack that Pulumi has selected. Write times as `90s` or `1h30m`.

    The exit status is 0 when done, 1 on failure, 2 for bad input and 3 for `--fail-on-delete`.
    """
    running_command.set(f"tpu-pools {ctx.invoked_subcommand}")


def main(args: Sequence[str] | None = None) -> None:
    """Run a command, and turn its error into one message. Always raises SystemExit."""
    guard_streams()
    show_log(logging.WARNING, "warning: %(message)s")
    try:
        copy_context().run(app, args=args, prog_name="tpu-pools")
    except ModuleNotFoundError as error:
        extra = "autoscaler" if error.name == "prometheus_client" else None
        complain(f"this command {needs(error.name, extra)}")
        sys.exit(FAILED)
    except _EXPECTED_ERRORS as error:
        complain(str(error))
        raise SystemExit(BAD_INPUT if isinstance(error, SpecError) else FAILED) from None
