"""`tpu-pools usage`."""

import csv
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from tpu_pools.cli.fleet_options import FleetOptions, shared_options
from tpu_pools.cli.options import option
from tpu_pools.cli.output import AsJson, amount, console, inert, print_json, say, table
from tpu_pools.errors import SpecError

if TYPE_CHECKING:
    from tpu_pools.report.usage import UsageRow

_BAR = 16
_TYPED = r"[^a-z(].*|true|false|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*-?[0-9-]+"
_PARTS = {
    "USED": ("used_chip_hours", "█#", "green"),
    "IDLE": ("idle_chip_hours", "░.", "yellow"),
    "UNKNOWN": ("unknown_chip_hours", "??", "dim"),
}
_COLUMNS = (
    "key",
    *(it[0] for it in _PARTS.values()),
    "cost",
    "fleet",
    "since",
    "until",
    "currency",
)


class By(StrEnum):
    TEAM = "team"
    SET = "set"
    CAPACITY = "capacity"
    GENERATION = "generation"
    DAY = "day"


@shared_options
def usage(
    options: FleetOptions,
    since: Annotated[
        str | None, option("DATE", "The first day, or as in 30d. By default, the 1st.")
    ] = None,
    until: Annotated[str | None, option("DATE", "The last day. By default, today.")] = None,
    by: Annotated[
        list[By] | None,
        option("WHAT", "team (the default), set, capacity, generation or day. Repeatable."),
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show used and idle chip-hours and their cost, over whole days in UTC."""
    if as_csv and as_json:
        raise SpecError.at("--csv", "cannot go with --json; drop one")
    keys: Any = [it.value for it in dict.fromkeys(by or [By.TEAM])]
    with options.or_selected().client() as client:
        rows = client.usage(since=since, until=until, by=keys)
    if as_json:
        print_json({"rows": list(map(asdict, rows))})
    elif as_csv:
        _write_csv(rows, keys)
    elif rows:
        _show(rows, keys)
    else:
        say("No usage is on record for those days.")


def _write_csv(rows: Sequence["UsageRow"], keys: Sequence[str]) -> None:
    def cell(row: "UsageRow", column: str) -> str:
        value = getattr(row, column)
        if isinstance(value, float):
            return f"{value:.4f}"
        return str(value) if value in (row.since, row.until) else _as_text(value)

    out, columns = csv.writer(sys.stdout, lineterminator="\n"), (*_COLUMNS, *keys)
    out.writerow(columns)
    out.writerows([cell(row, column) for column in columns] for row in rows)


def _as_text(name: str) -> str:
    """The name, with an apostrophe if a spreadsheet would read it as anything but text."""
    looks_typed = re.fullmatch(_TYPED, name, re.IGNORECASE)
    return "'" * bool(looks_typed) + inert(name)


def _show(rows: Sequence["UsageRow"], keys: Sequence[str]) -> None:
    out = console()
    parts = {
        name: it
        for name, it in _PARTS.items()
        if name != "UNKNOWN" or any(getattr(row, it[0]) for row in rows)
    }
    hours = [[getattr(row, field) for field, _, _ in parts.values()] for row in rows]
    scale, plain = _BAR / len(keys) / (max(map(sum, hours)) or 1), out.options.ascii_only
    grid = table(*map(str.upper, keys), *parts, "COST", "", numbers=(*parts, "COST"))
    grid.columns[-1].no_wrap = True
    for row, own in zip(rows, hours, strict=True):
        bars = (
            (marks[plain] * round(it * scale), style)
            for it, (_, marks, style) in zip(own, parts.values(), strict=True)
        )
        names = (Text(inert(getattr(row, key))) for key in keys)
        grid.add_row(*names, *map(amount, own), f"${amount(row.cost)}", Text.assemble(*bars))
    totals = (amount(sum(column)) for column in zip(*hours, strict=True))
    cost = f"${amount(sum(row.cost for row in rows))}"
    grid.add_row("total", *[""] * (len(keys) - 1), *totals, cost, style="bold")
    period = f"{rows[0].since} to {rows[-1].until}"
    out.print(grid, Text(f"Chip-hours, {period}, at the stack's prices or list prices.", "dim"))
