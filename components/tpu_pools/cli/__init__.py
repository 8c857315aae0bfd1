"""The `tpu-pools` command."""

import sys
from collections.abc import Sequence

from tpu_pools.errors import needs

__all__ = ["main"]


def main(args: Sequence[str] | None = None) -> None:
    """Run the command line, or say which package it lacks. Always raises SystemExit."""
    try:
        from tpu_pools.cli.app import main as run
    except ModuleNotFoundError as error:
        sys.exit(f"error: the command line {needs(error.name, 'cli')}")
    run(args)
