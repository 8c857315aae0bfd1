"""`tpu-pools lease run`, `list` and `release`."""

import os
import shutil
import socket
from collections import defaultdict
from collections.abc import Iterator
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer
from rich.text import Text

from tpu_pools.cli.fleet_options import FleetOptions, shared_options
from tpu_pools.cli.operate import SetName, Why
from tpu_pools.cli.options import option
from tpu_pools.cli.output import AsJson, console, inert, print_json, say, table
from tpu_pools.errors import LeaseError, SpecError
from tpu_pools.spec.durations import roughly

if TYPE_CHECKING:
    from tpu_pools.report.leases import LeaseStatus
    from tpu_pools.report.status import FleetStatus

app = typer.Typer(help="Hold pools for a command, and see or end leases.", no_args_is_help=True)


class OnLost(StrEnum):
    STOP = "stop"
    SIGNAL = "signal"
    CONTINUE = "continue"


class _Row(NamedTuple):
    """A holder or a waiter in `lease list`, with the fields of its JSON."""

    set: str
    holder: str
    state: str
    slices: int
    pools: list[str]
    priority: int | None
    age: float | None


@app.command()
@shared_options
def run(
    options: FleetOptions,
    set_name: SetName,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What to run.")],
    slices: Annotated[int, option("N", "How many slices, all in one zone.")] = 1,
    holder: Annotated[
        str | None,
        option("NAME", "The job's name; a rerun gets the same lease. By default, HOST:PID."),
    ] = None,
    priority: Annotated[int, option("N", "Higher is served first.")] = 0,
    team: Annotated[str | None, option("NAME", "The team whose quota it uses.")] = None,
    timeout: Annotated[str, option("TIME", "How long to wait for the slices, or `never`.")] = "45m",
    ttl: Annotated[
        str | None, option("TIME", "How long the pools stay afterwards. By default, the set's TTL.")
    ] = None,
    duration: Annotated[
        str | None,
        option(
            "TIME", "How long the lease outlives a killed `lease run`: 2s to 168h. By default, 60s."
        ),
    ] = None,
    on_lost: Annotated[
        OnLost,
        option(
            "WHAT",
            "If the lease or a host is lost: `stop` the command and exit 1, `signal` it"
            " with SIGUSR1, or `continue`.",
        ),
    ] = OnLost.STOP,
    grace: Annotated[str, option("TIME", "From SIGTERM to SIGKILL, for `stop`.")] = "30s",
) -> None:
    """Hold slices while a command runs, and exit with its status.

    This creates no pools; `autoscale` does. The command gets these variables:

    - `TPU_POOLS_SET`, `TPU_POOLS_HOLDER`: the set and the holder.
    - `TPU_POOLS_POOLS`, `TPU_POOLS_SLICES`: their names at the start, comma-separated.
    - `TPU_POOLS_TOLERATIONS`, `TPU_POOLS_NODE_SELECTOR`, `TPU_POOLS_NODE_AFFINITY`: JSON for a
      pod's spec. Pods need the tolerations, and the selector or the affinity. A gang on flex-start
      needs the affinity.
    - `TPU_POOLS_TROUBLE_FILE`: a JSON file of what is wrong with each pool, kept current.

    SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2 and SIGWINCH are passed to its process group,
    and Ctrl-Z is ignored. Signal N gives status 128 + N. The command cannot open `/dev/tty`. If
    `lease run` gets SIGKILL, the command runs on while the lease expires.
    """
    import asyncio

    from tpu_pools.cli.leased_command import LeasedCommand
    from tpu_pools.client import arguments
    from tpu_pools.client.async_client import AsyncFleetClient

    if shutil.which(command[0]) is None:
        raise SpecError.at("COMMAND", f"{command[0]!r} is not a program; check its name and PATH")
    leased = LeasedCommand(
        command,
        tell=on_lost is OnLost.SIGNAL,
        stop_within=arguments.duration("--grace", grace) if on_lost is OnLost.STOP else None,
    )
    fleet, cluster = options.resolve()

    async def hold() -> int:
        async with AsyncFleetClient(fleet, cluster=cluster) as client:
            opening = client.acquire(
                set_name,
                holder=f"{socket.gethostname()}:{os.getpid()}" if holder is None else holder,
                slices=slices,
                priority=priority,
                team=team,
                timeout=None if timeout == "never" else timeout,
                ttl=ttl,
                duration=duration,
            )
            return await leased.run(opening)

    raise typer.Exit(asyncio.run(hold()))


@app.command("list")
@shared_options
def list_leases(options: FleetOptions, as_json: AsJson = False) -> None:
    """Show who holds which pools, and who waits."""
    with options.or_selected().client() as client:
        leases = list(_leases(client.status(), client.leases()))
    if as_json:
        print_json([lease._asdict() for lease in leases])
    elif not leases:
        say("Nobody holds or waits for a pool.")
    else:
        numbers = ("SLICES", "PRIORITY", "AGE")
        rows = table("SET", "HOLDER", "STATE", *numbers, "POOLS", numbers=numbers)
        for lease in leases:
            priority = "" if lease.priority is None else str(lease.priority)
            held_for = "" if lease.age is None else roughly(lease.age)
            cells = lease.set, lease.holder, lease.state, str(lease.slices), priority, held_for
            rows.add_row(*(Text(inert(cell)) for cell in cells), "\n".join(lease.pools))
        console().print(rows)


@app.command()
@shared_options
def release(
    options: FleetOptions,
    set_name: SetName,
    holder: Annotated[str, typer.Argument(metavar="HOLDER", help="As `lease list` shows it.")],
    reason: Why = None,
) -> None:
    """End a holder's lease, wait or request.

    The holder's pods, if any, still hold their pools.
    """
    from tpu_pools.client import arguments

    with options.client() as client:
        arguments.optional_reason(reason)
        waited = client.cancel(set_name, holder=holder)
        pools = client.release(set_name, holder=holder, reason=reason)
    if not (pools or waited):
        fix = "`tpu-pools lease list` shows the holders; a pod holds its pool until it ends"
        raise LeaseError(f"{holder!r} has no lease in set {set_name!r}; {fix}")
    if waited:
        say(f"Ended the wait of {holder}.")
    if pools:
        say(f"Released {', '.join(pools)}.")


def _leases(fleet: "FleetStatus", holders: list["LeaseStatus"]) -> Iterator[_Row]:
    terms = {(lease.set, lease.holder): (lease.priority, lease.age) for lease in holders}
    for name, status in fleet.sets.items():
        held: dict[tuple[str, str], list[str]] = defaultdict(list)
        for pool in status.pools:
            if pool.holder and pool.lease == "held":
                state = "draining" if pool.retained or pool.drained else "held"
                held[pool.holder, state].append(pool.node_pool)
        for (holder, state), pools in held.items():
            priority, seconds = terms.get((name, holder), (None, None))
            yield _Row(name, holder, state, len(pools), [*dict.fromkeys(pools)], priority, seconds)
        for ask in status.requests:
            if ask.waiting:
                yield _Row(name, ask.holder, "waiting", ask.max, [], ask.priority, ask.age)
