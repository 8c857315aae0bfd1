"""The commands that run rounds: `reconcile`, `pin`, `unpin`, `drain` and `replace`."""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tpu_pools.cli.fleet_options import FleetOptions, shared_options
from tpu_pools.cli.options import option
from tpu_pools.cli.output import AsJson, print_json, say, show_log
from tpu_pools.errors import SpecError

if TYPE_CHECKING:
    from tpu_pools.client.sync_client import FleetClient
    from tpu_pools.report.status import SetStatus

SetName = Annotated[str, typer.Argument(metavar="SET", help="The set's name.")]
_Pool = Annotated[str, typer.Argument(metavar="POOL", help="The pool's name.")]
Why = Annotated[str | None, option("TEXT", "Why, for the history.")]
_Owner = Annotated[
    str | None, option("NAME", "Whose pin it is, so that `unpin` can spare the rest.")
]
_Wait = Annotated[bool, typer.Option(help="Wait for GKE, or return once the calls are sent.")]
_Timeout = Annotated[
    str | None, option("TIME", "How long to wait. By default, the fleet's timeout.")
]


@shared_options
def reconcile(
    options: FleetOptions, wait: _Wait = True, timeout: _Timeout = None, as_json: AsJson = False
) -> None:
    """Bring every set to its target now, within the declared bounds."""
    with _logging_client(options) as client:
        fleet = client.reconcile(wait=wait, timeout=timeout)
    if as_json:
        print_json(fleet.to_json())
    else:
        _summarise(fleet.sets.values())


@shared_options
def pin(
    options: FleetOptions,
    ctx: typer.Context,
    set_name: SetName,
    least: Annotated[int | None, option("N", "Raise the floor to N pools.", "--min")] = None,
    most: Annotated[int | None, option("N", "Lower the ceiling to N pools.", "--max")] = None,
    ttl: Annotated[
        str, option("TIME", "How long it lasts, or `never`. The default is only for a floor.")
    ] = "1h",
    wait: _Wait = True,
    timeout: _Timeout = None,
    owner: _Owner = None,
    reason: Why = None,
) -> None:
    """Keep a set above a floor or below a ceiling, within its bounds.

    Held pools stay, whatever the ceiling. To lower a floor or raise a ceiling, `unpin` first.
    """
    if least is None and most is None:
        raise SpecError.at("", "nothing to pin; give --min N, --max N or both")
    if least is not None and most is not None and least > most:
        raise SpecError.at("--min", f"{least} is above --max {most}; lower it")
    with _logging_client(options) as client:
        # The client checks each call by itself, and a bad ceiling must not leave a floor behind.
        if (status := client.status().sets.get(set_name)) and not status.removed:
            _check_bounds("--min", least, status)
            _check_bounds("--max", most, status)
        floor_ttl, source = None if ttl == "never" else ttl, ctx.get_parameter_source("ttl")
        ceiling_ttl = floor_ttl if source and source.name == "COMMANDLINE" else None
        terms: dict[str, Any] = {"timeout": timeout, "owner": owner, "reason": reason}
        if least is not None:
            client.create_pools_to(
                set_name, least, wait=wait and most is None, ttl=floor_ttl, **terms
            )
        if most is not None:
            client.delete_pools_above(set_name, most, wait=wait, ttl=ceiling_ttl, **terms)
            if least is not None and wait:
                client.create_pools_to(set_name, least, ttl=floor_ttl, **terms)
        _summarise([client.status().sets[set_name]])


@shared_options
def unpin(options: FleetOptions, set_name: SetName, owner: _Owner = None) -> None:
    """Remove a set's pins, or one owner's, from the next round on."""
    with _logging_client(options) as client:
        client.unpin(set_name, owner=owner)
        _summarise([client.status().sets[set_name]])


@shared_options
def drain(
    options: FleetOptions,
    pool: _Pool,
    undo: Annotated[bool, typer.Option("--undo", help="Open the pool again.")] = False,
    reason: Why = None,
) -> None:
    """Close a pool to new work. What runs there stays."""
    with _logging_client(options) as client:
        client.drain(pool, undo=undo, reason=reason)
    say(f"{pool} takes work again." if undo else f"{pool} takes no new work.")


@shared_options
def replace(
    options: FleetOptions,
    pool: _Pool,
    force: Annotated[
        bool, typer.Option("--force", help="Evict its job, and do not wait for it to end.")
    ] = False,
    wait: _Wait = True,
    timeout: _Timeout = None,
    reason: Why = None,
) -> None:
    """Delete a pool once it is free, so that its set gets a new one."""
    with _logging_client(options) as client:
        fleet = client.replace(pool, force=force, wait=wait, timeout=timeout, reason=reason)
    _summarise(fleet.sets.values())
    for old in (it for status in fleet.sets.values() for it in status.pools):
        if old.retained and pool in (old.name, old.node_pool):
            say(f"{pool} is not replaced yet: {old.reason}\nNext: {old.next_step}")


def _check_bounds(flag: str, pools: int | None, status: "SetStatus") -> None:
    if pools is not None and not status.min <= pools <= status.max:
        bounds = f"the bounds of set {status.name}, {status.min} to {status.max}"
        raise SpecError.at(flag, f"{pools} is outside {bounds}; only Pulumi moves them")


def _logging_client(options: FleetOptions) -> "FleetClient":
    show_log(logging.INFO)
    return options.client()


def _summarise(sets: Iterable["SetStatus"]) -> None:
    for each in sets:
        counts = {
            "creating": each.creating,
            "failed": each.failed,
            "retained": sum(pool.retained for pool in each.pools),
        }
        rest = "".join(f", {number} {state}" for state, number in counts.items() if number)
        say(f"{each.name}: {each.running} running{rest}; the target is {each.target} ({each.why})")
        for problem in each.problems if each.running + each.creating < each.target else ():
            say(f"  {problem}")
