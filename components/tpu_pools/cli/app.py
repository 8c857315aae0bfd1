"""The commands, and how an error becomes one message and an exit status.

Every command's module is imported for `--help`, so each imports what is slow inside its functions.
"""

from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

from tpu_pools.cli.output import complain
from tpu_pools.errors import SpecError, TpuPoolsError
from tpu_sandbox.errors import SandboxError

FAILED, BAD_INPUT = 1, 2

app = typer.Typer(
    help="Fleets of GKE TPU node pools: declared with Pulumi, sized by demand, leased to jobs.",
    epilog="Exit status: 0 done, 1 failed, 2 bad input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tpu-pools {metadata.version('tpu-pools')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(args: Sequence[str] | None = None) -> None:
    """Always ends in SystemExit."""
    try:
        app(args=args, prog_name="tpu-pools")
    except (TpuPoolsError, SandboxError) as error:
        complain(str(error))
        raise SystemExit(BAD_INPUT if isinstance(error, SpecError) else FAILED) from None
