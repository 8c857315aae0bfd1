"""Writing to the terminal. Holders, pods and GKE choose much of the text, so none is trusted."""

import json
from typing import Annotated

import typer
from rich.console import Console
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
    style = "bold red" if label == "error" else "bold yellow"
    line = Text.assemble((f"{label}: ", style), inert_lines(text))
    console(stderr=True).print(line, soft_wrap=True)


def print_json(value: object, *, indent: int | None = 2) -> None:
    print(json.dumps(value, indent=indent), flush=True)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
