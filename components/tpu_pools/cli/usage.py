"""`tpu-pools usage`."""

import csv
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, astuple, fields
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from tpu_pools.cli.fleet_options import FleetOptions, shared_options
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


class By(StrEnum):
    TEAM = "team"
    SET = "set"
    CAPACITY = "capacity"


@shared_options
def usage(
    options: FleetOptions,
    since: Annotated[
        str | None, typer.Option(metavar="DATE", help="The first day, if not the month's.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="DATE", help="The last day, if not today.")
    ] = None,
    by: Annotated[By, typer.Option(metavar="WHAT", help="team, set or capacity.")] = By.TEAM,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show used and idle chip-hours, and their cost. Days are in UTC."""
    if as_csv and as_json:
        raise SpecError.at("--csv", "cannot go with --json; drop one")
    grouping: Any = by.value
    with options.or_selected().client() as client:
        rows = client.usage(since=since, until=until, by=grouping)
    if as_json:
        print_json({"rows": list(map(asdict, rows))})
    elif as_csv:
        _write_csv(rows)
    elif rows:
        _show(rows, by)
    else:
        say("No usage is on record for those days.")


def _write_csv(rows: Sequence["UsageRow"]) -> None:
    from tpu_pools.report.usage import UsageRow

    out = csv.writer(sys.stdout, lineterminator="\n")
    out.writerow(field.name for field in fields(UsageRow))
    out.writerows((_as_text(row.key), *(f"{it:.4f}" for it in astuple(row)[1:])) for row in rows)


def _as_text(name: str) -> str:
    """A spreadsheet would take some names for a formula, a number, a date or a truth value."""
    looks_typed = re.fullmatch(_TYPED, name, re.IGNORECASE)
    return "'" * bool(looks_typed) + inert(name)


def _show(rows: Sequence["UsageRow"], by: By) -> None:
    out = console()
    parts = {
        name: it
        for name, it in _PARTS.items()
        if name != "UNKNOWN" or any(getattr(row, it[0]) for row in rows)
    }
    hours = [[getattr(row, field) for field, _, _ in parts.values()] for row in rows]
    scale, plain = _BAR / (max(map(sum, hours)) or 1), out.options.ascii_only
    grid = table(by.name, *parts, "COST", "", numbers=(*parts, "COST"))
    grid.columns[-1].no_wrap = True
    for row, own in zip(rows, hours, strict=True):
        bars = (
            (marks[plain] * round(it * scale), style)
            for it, (_, marks, style) in zip(own, parts.values(), strict=True)
        )
        grid.add_row(
            Text(inert(row.key)), *map(amount, own), f"${amount(row.cost)}", Text.assemble(*bars)
        )
    totals = (amount(sum(column)) for column in zip(*hours, strict=True))
    grid.add_row("total", *totals, f"${amount(sum(row.cost for row in rows))}", style="bold")
    out.print(grid, Text("Chip-hours, at list prices unless the stack gives its own.", "dim"))
