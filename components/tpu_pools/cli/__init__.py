"""The `tpu-pools` command."""

import sys
from collections.abc import Sequence

__all__ = ["main"]


def main(args: Sequence[str] | None = None) -> None:
    """Always ends in SystemExit."""
    try:
        from tpu_pools.cli.app import main as run
    except ModuleNotFoundError as error:
        fix = "install tpu-pools-light with its extra [cli], or tpu-pools in full"
        sys.exit(f"error: the command line needs {error.name}, which is missing; {fix}")
    run(args)
