"""`tpu-pools history`."""

from collections.abc import AsyncIterable, Container, Iterable, Sequence
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from tpu_pools.cli.fleet_options import FleetOptions, shared_options
from tpu_pools.cli.options import option
from tpu_pools.cli.output import AsJson, console, inert, print_json, say
from tpu_pools.model.stored.journal import WARNING_KINDS

if TYPE_CHECKING:
    from tpu_pools.client.arguments import Since
    from tpu_pools.client.async_client import AsyncFleetClient
    from tpu_pools.model.stored.ledger import HistoryEvent

_SHOWN = 200
_PIPED_WIDTH, _SHORTEST_REASON, _LONGEST_REASON = 400, 16, 100
_STYLES = dict.fromkeys(WARNING_KINDS, "bold red") | {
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
        str, option("TIME", "As in 12h or 30d, a date or time in UTC, or `ever`.")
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
    import asyncio

    from tpu_pools.client import arguments
    from tpu_pools.client.async_client import AsyncFleetClient

    start = None if since == "ever" else arguments.since("--since", since)
    fleet, cluster = options.or_selected().resolve()

    async def show() -> None:
        async with AsyncFleetClient(fleet, cluster=cluster) as client, AsyncExitStack() as stack:
            # The watch begins first, so that no event falls between it and the history.
            live = await stack.enter_async_context(client.watch(name)) if follow else None
            # JSON names the jobs that were running at the start, which takes the earlier events.
            events = await client.history(name, since=None if as_json else start)
            if as_json:
                print_json(await _as_data(client, events, start), indent=None if follow else 2)
            elif events:
                if hidden := 0 if everything else max(0, len(events) - _SHOWN):
                    console().print(Text(f"{hidden:,} earlier events; --all shows them", "dim"))
                _show(events[hidden:])
            elif not follow:
                say("Nothing is on record for that time.")
            if live:
                await _follow(live, {it.key for it in events}, as_json)

    asyncio.run(show())


async def _as_data(
    client: "AsyncFleetClient", events: Sequence["HistoryEvent"], since: "Since | None"
) -> dict[str, object]:
    from tpu_pools.client.history import time_of
    from tpu_pools.report.history import as_data

    now = (await client.provisioner.cloud.store()).clock.latest()
    start = time_of(since, now)
    return as_data([it for it in events if it.time >= start], events, start, now)


async def _follow(
    live: AsyncIterable["HistoryEvent"], shown: Container[object], as_json: bool
) -> None:
    async for event in live:
        if event.key in shown:
            continue
        if as_json:
            print_json({"events": [event._asdict()]}, indent=None)
        else:
            _show([event])


def _show(events: Iterable["HistoryEvent"]) -> None:
    """Print a line for each event. The reason is cut first, since GKE's can be a paragraph."""
    out = console()
    width = out.width if out.is_terminal else _PIPED_WIDTH
    for event in events:
        line = Text.assemble(
            (datetime.fromtimestamp(event.time, UTC).strftime("%m-%d %H:%M:%SZ "), "dim"),
            (f"{inert(event.kind):9} ", _STYLES.get(event.kind, "")),
            (inert(event.pool or event.set or "the fleet"), "bold"),
            inert(f" for {event.holder}" if event.holder else ""),
        )
        reason = Text(inert(f": {event.reason}" if event.reason else ""))
        actor = Text(inert(f", by {event.actor}" if event.actor else ""), "dim")
        room = max(_SHORTEST_REASON, width - line.cell_len - actor.cell_len)
        reason.truncate(min(room, _LONGEST_REASON), overflow="ellipsis")
        (line := line + reason + actor).truncate(width, overflow="ellipsis")
        out.print(line, soft_wrap=True)
