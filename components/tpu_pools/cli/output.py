"""Writing to the terminal. Holders, pods and GKE choose much of the text, so none is trusted."""

import json
import logging
import sys
from collections.abc import Collection
from typing import Annotated

import typer
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def console(*, stderr: bool = False) -> Console:
    """A console that reads no string as markup. Styles come from `Text` objects alone."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def inert(text: str) -> str:
    """The text on one line, with whatever a terminal would act on spelt out, as in `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def inert_lines(text: str) -> str:
    return "\n".join(map(inert, text.split("\n")))


def say(text: str) -> None:
    print(inert_lines(text), flush=True)


def complain(text: str, label: str = "error") -> None:
    style = {"error": "bold red", "warning": "bold yellow"}.get(label, "dim")
    line = Text.assemble((f"{label}: ", style), inert_lines(text))
    console(stderr=True).print(line, soft_wrap=True)


def print_json(value: object, *, indent: int | None = 2) -> None:
    print(json.dumps(value, indent=indent), flush=True)


def amount(number: float) -> str:
    """Dollars or hours, with decimals only below 10."""
    return f"{number:.2f}" if 0 < number < 10 else f"{number:,.0f}"


def table(*headers: str, numbers: Collection[str] = (), gap: int = 2) -> Table:
    """A table with no lines. Long cells fold, so that no name is ever cut short."""
    result = Table(box=None, padding=(0, gap, 0, 0), pad_edge=False, header_style="dim")
    for header in headers:
        justify: JustifyMethod = "right" if header in numbers else "left"
        result.add_column(header, justify=justify, no_wrap=header in numbers, overflow="fold")
    result.show_header = any(headers)
    return result


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = inert(record.getMessage()), ()
        print(inert_lines(self.format(record)), file=sys.stderr, flush=True)


def show_log(level: int, layout: str = "%(message)s") -> None:
    """Send the library's log to standard error, one line a record."""
    handler, log = _Log(), logging.getLogger("tpu_pools")
    handler.setFormatter(logging.Formatter(layout, "%Y-%m-%dT%H:%M:%S%z"))
    log.handlers = [other for other in log.handlers if not isinstance(other, _Log)] + [handler]
    log.setLevel(level)
