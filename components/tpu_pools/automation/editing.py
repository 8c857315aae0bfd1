"""The program of an inline stack: the fleet as last declared, with one edit."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tpu_pools.errors import FleetError
from tpu_pools.kube.store import no_fleet
from tpu_pools.model.stored.record import Record
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.resources.props import Props
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.pool_set import PoolSet


@dataclass(frozen=True)
class Edit:
    """Sets to add or replace, and one to remove."""

    put: Mapping[str, PoolSet] = field(default_factory=dict)
    remove: str | None = None


def edited(last: Props, settings: FleetSpec, edit: Edit) -> FleetSpec:
    """The last declared fleet, with a script's settings and edit.

    What the script leaves out stays as it was, since other scripts' sets may depend on it.
    """
    given = settings.to_wire()
    sets = {name: each for name, each in last.get("sets", {}).items() if name != edit.remove}
    wire = last | given | {"sets": sets | dict(edit.put)}
    if aliases := last.get("reservations", {}) | given.get("reservations", {}):
        wire["reservations"] = aliases
    return FleetSpec.parse(wire)


def next_fleet(
    settings: FleetSpec,
    edit: Edit,
    *,
    in_state: Callable[[], Props | None],
    take_over: bool,
    warn: Callable[[str], None],
) -> FleetSpec:
    """The fleet to declare. Call it with the stack locked. Raises if the cluster is unreadable."""
    # Pulumi's event loop is running on this thread.
    with ThreadPoolExecutor(1) as thread:
        record, unrecorded = thread.submit(asyncio.run, _read_record(settings)).result()
    last = record.spec.to_wire() if record else in_state()
    if last is None and edit.remove:
        raise no_fleet(settings.fleet)
    spec = edited(last or {}, settings, edit)

    # Declaring a fleet deletes the pools of every set that it lacks.
    unknown = unrecorded - {*spec.sets, edit.remove}
    if unknown and not take_over:
        raise FleetError(
            f"the record of fleet {spec.fleet} is gone, and this stack does not know the sets "
            f"{', '.join(sorted(unknown))}, which have pools. Restore it with the stack that "
            "declared them, or pass take_over=True to have them deleted."
        )
    if record and record.closing:
        warn(f"fleet {spec.fleet} was being destroyed; the sets that it had stay removed")
    elif last and edit.remove and edit.remove not in last.get("sets", {}):
        warn(f"fleet {spec.fleet} declares no set {edit.remove}, so there was none to remove")
    return spec


async def _read_record(settings: FleetSpec) -> tuple[Record | None, set[str]]:
    """The record; or, if there is none, the names of the sets that have pools."""
    async with Cloud(settings.fleet, settings.cluster) as cloud:
        if record := await cloud.record():
            return record, set()
        pools = await cloud.gke.pools(lambda _: False)
        return None, {name for pool in pools.values() if (name := pool.set_in(settings.fleet))}
