"""`tpu-pools verify`."""

import os
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from tpu_pools.cli.fleet_options import FleetOptions, shared_options
from tpu_pools.cli.options import option
from tpu_pools.cli.output import AsJson, complain, console, inert, print_json, table
from tpu_pools.cli.signals import ending_signals
from tpu_pools.errors import SpecError, TpuPoolsError
from tpu_pools.verify.assumptions import Findings

if TYPE_CHECKING:
    from tpu_pools.spec.fleet import FleetSpec

_STYLES = {"held": "green", "broken": "bold red", "not tried": "dim"}


@shared_options
def verify(
    options: FleetOptions,
    set_name: Annotated[str, option("NAME", "The set that the pool should resemble.", "--set")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    record: Annotated[
        Path | None, option("FILE", "Save GKE's replies, without tokens or project names.")
    ] = None,
    image: Annotated[
        str, option("NAME", "The pod's image. It only has to keep running.")
    ] = "registry.k8s.io/pause:3.10",
    as_json: AsJson = False,
) -> None:
    """Test what tpu-pools assumes of GKE, on your cluster. Costs money.

    States the price and asks first. Then creates the smallest slice like the set's, on its first
    capacity entry, in a temporary fleet. Leases it, runs a pod, changes a label and a taint, and
    deletes it. Exits 1 if an assumption is broken or the trial ends early.

    Cleans up after a failure or Ctrl-C, but leaves the pool running if somebody else's pod lands
    on it. Each run removes what earlier runs left, so do not run two at once. Needs the
    provisioner's role, and the right to create and delete namespaces and a pod.
    """
    import asyncio

    from tpu_pools.gke.auth import stack_credentials
    from tpu_pools.verify.lifecycle import prepared_trial
    from tpu_pools.verify.trial_fleet import trial_fleet

    fleet, _ = options.load()
    spec = trial_fleet(fleet, set_name)
    if record and (record.is_dir() or not os.access(record.parent, os.W_OK)):
        raise SpecError.at(
            "--record", f"{record} cannot be written; name a file in a folder that exists"
        )
    google = options.google_keys()
    note = partial(complain, label="note")
    note(_cost(spec))
    if not (yes or _agrees()):
        raise TpuPoolsError("nothing was created; answer yes, or pass --yes")

    async def run() -> Findings:
        async with prepared_trial(fleet.fleet, spec, credentials, image, record, note) as trial:
            steps, loop = asyncio.create_task(trial.run()), asyncio.get_running_loop()
            # A second signal finds nothing to cancel, so the clean-up goes on.
            for number in ending_signals():
                loop.add_signal_handler(number, lambda: steps.cancelling() or steps.cancel())
            await steps
        return trial.findings

    credentials = stack_credentials(google, spec.cluster)
    found = asyncio.run(run())
    if as_json:
        result = {"ok": found.ok, "stopped": found.stopped, "seconds": found.seconds}
        print_json(result | {"assumptions": list(map(asdict, found.outcomes()))})
    else:
        _show(found)
    if found.stopped:
        complain(f"the trial ended early: {found.stopped}")
    raise typer.Exit(0 if found.ok else 1)


def _cost(spec: "FleetSpec") -> str:
    from tpu_pools.spec.prices import price_per_hour

    [(name, pool_set)] = spec.sets.items()
    shape, offer = pool_set.shape, spec.offers(name)[0]
    price = price_per_hour(shape, offer.type, offer.zone, spec.prices)
    cost = "has no list price" if price is None else f"costs ${price:,.2f} an hour"
    return (
        f"this creates one {shape.name} pool on {offer.key}, in a fleet of its own, and deletes "
        f"it again. The pool {cost}."
    )


def _agrees() -> bool:
    print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _show(found: Findings) -> None:
    rows = table("", "")
    rows.columns[0].no_wrap = True
    for outcome in found.outcomes():
        evidence = f"\n{inert(outcome.detail)}" if outcome.detail else ""
        claim = Text.assemble(outcome.claim, (evidence, "bold"))
        rows.add_row(Text(outcome.status, _STYLES[outcome.status]), claim)
    console().print(rows)
    if found.seconds:
        console().print("\n" + ", ".join(f"{step} {it} s" for step, it in found.seconds.items()))
