"""`tpu-pools history`."""

from collections.abc import Iterable
from contextlib import nullcontext
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table
from rich.text import Text

from tpu_pools.cli.fleet_options import FleetOptions, shared_options
from tpu_pools.cli.output import AsJson, console, inert, print_json, say

if TYPE_CHECKING:
    from tpu_pools.model.stored.ledger import HistoryEvent

_SHOWN = 200
_STYLES = dict.fromkeys(("failed", "vanished", "expired", "evicted", "preempted"), "bold red") | {
    "created": "cyan",
    "ready": "green",
    "deleted": "blue",
}


@shared_options
def history(
    options: FleetOptions,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A set, a pool, a holder or a team.")
    ] = None,
    since: Annotated[str, typer.Option(metavar="TIME", help="How far back, or `ever`.")] = "24h",
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until Ctrl-C.")] = False,
    everything: Annotated[bool, typer.Option("--all", help=f"Not just the last {_SHOWN}.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what happened, when, by whom and why."""
    with (
        options.or_selected().client() as client,
        client.watch(name) if follow else nullcontext(()) as live,
    ):
        events = client.history(name, since=None if since == "ever" else since)
        if as_json:
            print_json({"events": [it._asdict() for it in events]}, indent=None if follow else 2)
        elif events:
            if hidden := 0 if everything else max(0, len(events) - _SHOWN):
                console().print(Text(f"{hidden:,} earlier events; --all shows them", "dim"))
            _show(events[hidden:])
        elif not follow:
            say("Nothing is on record for that time.")
        known = set(events)
        for event in (event for event in live if event not in known):
            if as_json:
                print_json({"events": [event._asdict()]}, indent=None)
            else:
                _show([event])


def _show(events: Iterable["HistoryEvent"]) -> None:
    rows = Table.grid(padding=(0, 1))
    rows.add_column(no_wrap=True)
    rows.add_column(no_wrap=True, width=9)
    rows.add_column(overflow="fold")
    for it in events:
        when = datetime.fromtimestamp(it.time, UTC).strftime("%m-%d %H:%M:%SZ")
        what = Text.assemble(
            (inert(it.pool or it.set or "the fleet"), "bold"),
            inert(f" for {it.holder}" if it.holder else ""),
            inert(f": {it.reason}" if it.reason else ""),
            (inert(f", by {it.actor}" if it.actor else ""), "dim"),
        )
        rows.add_row(Text(when, "dim"), Text(inert(it.kind), _STYLES.get(it.kind, "")), what)
    console().print(rows)
