"""`tpu-pools why`."""

from typing import Annotated

import typer
from rich.text import Text

from tpu_pools.cli.fleet_options import FleetOptions, shared_options
from tpu_pools.cli.output import AsJson, console, inert, print_json, table


@shared_options
def why(
    options: FleetOptions,
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME",
            help="A holder, a pool or a set; or a pod, Job, JobSet, Workload or"
            " ProvisioningRequest as NAMESPACE/NAME.",
        ),
    ],
    as_json: AsJson = False,
) -> None:
    """Explain why a job waits or a pool stays, and what to do next."""
    with options.or_selected().client() as client:
        found = client.why(name)
    if as_json:
        print_json(found.to_json())
        return
    rows = table("", "")
    rows.columns[0].no_wrap = True
    for each in found:
        where = f"set {each.set}: " if each.set and each.set != name else ""
        step = f"\nnext: {each.next_step}" if each.next_step else ""
        text = Text.assemble((inert(where), "bold"), inert(each.message), (step, "cyan"))
        rows.add_row(Text(each.kind, "dim"), text)
    console().print(Text(f"{found.subject.capitalize()} {inert(name)}", "bold"), rows)
