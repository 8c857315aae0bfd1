"""`tpu-pools history`."""

import time
from collections.abc import Iterable
from contextlib import nullcontext
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from tpu_pools.cli.fleet_options import FleetOptions, shared_options
from tpu_pools.cli.output import AsJson, console, inert, print_json, say
from tpu_pools.model.stored.journal import BAD_NEWS

if TYPE_CHECKING:
    from tpu_pools.model.stored.ledger import HistoryEvent

_SHOWN = 200
_PIPED_WIDTH, _SHORTEST_REASON, _LONGEST_REASON = 400, 16, 100
_STYLES = dict.fromkeys(BAD_NEWS, "bold red") | {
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
    since: Annotated[
        str,
        typer.Option(metavar="TIME", help="As in 12h or 30d, a date or time in UTC, or `ever`."),
    ] = "24h",
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Print new events until Ctrl-C.")
    ] = False,
    everything: Annotated[
        bool, typer.Option("--all", help=f"Show more than the last {_SHOWN} events.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show what happened, when, by whom and why."""
    from tpu_pools.client import arguments
    from tpu_pools.client.history import time_of
    from tpu_pools.report.history import as_data

    with (
        options.or_selected().client() as client,
        client.watch(name) if follow else nullcontext(()) as live,
    ):
        events = client.history(name, since=None if since == "ever" else since)
        if as_json:
            now = time.time()
            start = 0 if since == "ever" else time_of(arguments.since("--since", since), now)
            earlier = client.history(name, since=None) if start else ()
            print_json(as_data(events, earlier, start, now), indent=None if follow else 2)
        elif events:
            if hidden := 0 if everything else max(0, len(events) - _SHOWN):
                console().print(Text(f"{hidden:,} earlier events; --all shows them", "dim"))
            _show(events[hidden:])
        elif not follow:
            say("Nothing is on record for that time.")
        known = {it.key for it in events}
        for event in (event for event in live if event.key not in known):
            if as_json:
                print_json({"events": [event._asdict()]}, indent=None)
            else:
                _show([event])


def _show(events: Iterable["HistoryEvent"]) -> None:
    """A line each. The reason gives way first, since GKE's can be a paragraph."""
    out = console()
    width = out.width if out.is_terminal else _PIPED_WIDTH
    for it in events:
        line = Text.assemble(
            (datetime.fromtimestamp(it.time, UTC).strftime("%m-%d %H:%M:%SZ "), "dim"),
            (f"{inert(it.kind):9} ", _STYLES.get(it.kind, "")),
            (inert(it.pool or it.set or "the fleet"), "bold"),
            inert(f" for {it.holder}" if it.holder else ""),
        )
        reason = Text(inert(f": {it.reason}" if it.reason else ""))
        actor = Text(inert(f", by {it.actor}" if it.actor else ""), "dim")
        room = max(_SHORTEST_REASON, width - line.cell_len - actor.cell_len)
        reason.truncate(min(room, _LONGEST_REASON), overflow="ellipsis")
        (line := line + reason + actor).truncate(width, overflow="ellipsis")
        out.print(line, soft_wrap=True)
