"""The `tpu-pools` command."""

from tpu_pools.cli.app import main

__all__ = ["main"]
