"""Declaring a command's options."""

from typing import Any

import typer


def option(metavar: str, help: str, *flags: str, panel: str | None = None, **more: Any) -> Any:
    """An option that takes a value. Without `flags`, it is named after its parameter."""
    return typer.Option(*flags, metavar=metavar, help=help, rich_help_panel=panel, **more)
