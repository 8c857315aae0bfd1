"""`tpu-pools status`."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console, Group, RenderableType
from rich.segment import SegmentLines
from rich.text import Text

from tpu_pools.cli.fleet_options import FleetOptions, shared_options
from tpu_pools.cli.options import option
from tpu_pools.cli.output import AsJson, complain, console, inert, print_json
from tpu_pools.errors import Unavailable

if TYPE_CHECKING:
    from tpu_pools.client.sync_client import FleetClient
    from tpu_pools.report.status import FleetStatus


@shared_options
def status(
    options: FleetOptions,
    as_json: AsJson = False,
    everything: Annotated[
        bool,
        typer.Option("--all", help="List every request, and every problem with its next step."),
    ] = False,
    watch: Annotated[
        bool,
        typer.Option("--watch", "-w", help="Refresh until Ctrl-C. JSON is then one object a line."),
    ] = False,
    interval: Annotated[str, option("TIME", "The time between refreshes.")] = "5s",
) -> None:
    """Show the sets, pools, cost and queue, and what needs attention.

    RUN, NEW and FAIL count pools that are running, being created and failed. Prices are in USD an
    hour: list prices, or the stack's `prices`. A reservation's unused chips count as idle. Each
    pool has a symbol, with a second form for ASCII terminals:

    - `●` `#` held by a lease or a pod
    - `○` `o` idle
    - `◆` `R` retained: to be deleted, but still in use
    - `◇` `D` drained
    - `+` being created, `-` being deleted
    - `!` running, but some hosts are not Ready
    - `x` failed
    - `·` `.` in the target, but missing
    """
    from rich.live import Live

    from tpu_pools.cli.status_view import StatusView
    from tpu_pools.client.arguments import duration

    pause, out = max(duration("--interval", interval), 0.1), console()
    with options.or_selected().client() as client:
        readings = _readings(client, client.status(), pause)
        if watch and out.is_terminal and not as_json:
            with Live(console=out, screen=True, auto_refresh=False) as live:
                for fleet, failure in readings:
                    note = Text(f"Every {interval}; Ctrl-C ends. {time.strftime('%X')}", "dim")
                    if failure:
                        note = Text(f"Out of date: {inert(failure)}", "bold red")
                    live.update(_fitted(out, note, StatusView(fleet, everything)), refresh=True)
        for fleet, failure in readings:
            if failure:
                complain(failure, "warning")
            elif as_json:
                print_json(fleet.to_json(), indent=None if watch else 2)
            else:
                out.print(StatusView(fleet, everything), *[""] * watch)
            if not watch:
                return


def _fitted(out: Console, *parts: RenderableType) -> RenderableType:
    """What the screen has room for, with a sign if there is more."""
    lines = out.render_lines(Group(*parts), out.options.reset_height())
    if len(lines) <= out.height:
        return SegmentLines(lines, new_lines=True)
    sign = f"{len(lines) - out.height + 1:,} more lines; enlarge the window, or drop --watch"
    return Group(SegmentLines(lines[: out.height - 1], new_lines=True), Text(sign, "reverse"))


def _readings(
    client: "FleetClient", last: "FleetStatus", pause: float
) -> Iterator[tuple["FleetStatus", str | None]]:
    """An endless series of the latest status, each with the error if it is out of date."""
    failure = None
    while True:
        yield last, failure
        time.sleep(pause)
        try:
            last, failure = client.status(), None
        except Unavailable as error:
            failure = str(error)
