"""The fleet of one small pool that stands in for a set."""

import re
import secrets

from tpu_pools.errors import SpecError
from tpu_pools.spec.catalogue import GENERATIONS
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import namespace
from tpu_pools.spec.values import show, suggest

SET = "verify"
_STEM = 38
_KEPT = (
    *("labels", "taints", "resourceLabels", "serviceAccount", "oauthScopes", "diskType"),
    *("diskSizeGb", "bootDiskKmsKey", "confidentialStorage", "maxPodsPerNode", "autoRepair"),
    *("autoUpgrade", "smartRepair", "nodePool"),
)


def trial_fleet(fleet: FleetSpec, set_name: str) -> FleetSpec:
    """It has the set's first capacity entry and its node settings."""
    if set_name not in fleet.sets:
        raise SpecError.at("--set", f"{show(set_name)} is no set; {suggest(set_name, fleet.sets)}")
    spec, offer = fleet.sets[set_name], fleet.offers(set_name)[0]
    machines = GENERATIONS[spec.shape.generation].machine_types
    # A reservation of VMs is for one machine type.
    chips = spec.shape.chips_per_host if offer.reservation else min(machines)
    keys = {key: value for key, value in spec.to_wire().items() if key in _KEPT} | {
        "machineType": machines[chips],
        "zone": offer.zone,
        "capacity": {"reservation": "own"} if offer.reservation else offer.type,
        "scaling": {"policy": "fixed", "size": 1},
        "ttlAfterFinished": 0,
    }
    own = {"own": {"name": str(offer.reservation), "chips": chips}} if offer.reservation else {}
    name = f"{_stem(fleet.fleet)}{secrets.token_hex(3)}"
    changes = {"fleet": name, "sets": {SET: keys}, "reservations": own, "wait": True}
    return FleetSpec.parse(fleet.to_wire() | changes)


def with_keys(trial: FleetSpec, **keys: object) -> FleetSpec:
    wire = trial.to_wire()
    return FleetSpec.parse(wire | {"sets": {SET: wire["sets"][SET] | keys}})


def trial_in(fleet: str, name: str) -> str | None:
    """The trial fleet that a namespace belongs to, if it is one of this fleet's."""
    match = re.fullmatch(namespace(f"({_stem(fleet)}[0-9a-f]{{6}})"), name)
    return match[1] if match else None


def _stem(fleet: str) -> str:
    return f"{fleet[:_STEM]}-verify-"
