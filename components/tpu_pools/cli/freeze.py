"""`tpu-pools freeze` and `thaw`."""

from enum import StrEnum
from typing import Annotated, Any

import typer

from tpu_pools.cli.fleet_options import FleetOptions, shared_options
from tpu_pools.cli.options import option
from tpu_pools.cli.output import say

_Set = Annotated[
    str | None, typer.Argument(metavar="[SET]", help="A set. By default, the whole fleet.")
]


class Only(StrEnum):
    CREATES = "creates"
    DELETES = "deletes"


@shared_options
def freeze(
    options: FleetOptions,
    reason: Annotated[str, option("TEXT", "Why, for whoever it stops.")],
    set_name: _Set = None,
    ttl: Annotated[str | None, option("TIME", "Thaw after this long.")] = None,
    only: Annotated[Only | None, option("WHAT", "Stop only `creates`, or only `deletes`.")] = None,
) -> None:
    """Stop every process from writing to GKE, even with force.

    Returns once no earlier call can still reach GKE. Jobs can still take and renew leases.
    """
    from tpu_pools.model.reasons import Frozen
    from tpu_pools.report.reasons import words

    kind: Any = only and only.value
    with options.client() as client:
        say(f"Now {words(Frozen(client.freeze(set_name, reason=reason, ttl=ttl, only=kind)))}")


@shared_options
def thaw(options: FleetOptions, set_name: _Set = None) -> None:
    """Lift a set's freeze, or all of them."""
    from tpu_pools.model.reasons import Frozen
    from tpu_pools.report.reasons import words

    with options.client() as client:
        left = client.thaw(set_name)
    for each in left:
        say(f"Still, {words(Frozen(each))}")
    if not left:
        say("Nothing is frozen. The next round catches up.")
