"""The fleet of one small pool that stands in for a set."""

import re
import secrets
from math import prod

from tpu_pools.errors import SpecError
from tpu_pools.spec.body import workload_policy_name
from tpu_pools.spec.catalogue import GENERATIONS
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import default_workload_policy, namespace
from tpu_pools.spec.shapes import Shape, resolve_shape, topologies
from tpu_pools.spec.values import show, suggest

SET = "verify"
_LONGEST_STEM = 38
_NODE_SETTINGS = (
    *("labels", "taints", "resourceLabels", "serviceAccount", "oauthScopes", "diskType"),
    *("diskSizeGb", "bootDiskKmsKey", "confidentialStorage", "maxPodsPerNode", "autoRepair"),
    *("autoUpgrade", "smartRepair", "nodePool", "slicesPerPool"),
)


def trial_fleet(fleet: FleetSpec, set_name: str) -> FleetSpec:
    """A new fleet of one pool, with the set's first capacity entry and its node settings."""
    if set_name not in fleet.sets:
        raise SpecError.at("--set", f"{show(set_name)} is no set; {suggest(set_name, fleet.sets)}")
    spec, offer = fleet.sets[set_name], fleet.offers(set_name)[0]
    shape = _smallest(spec.shape, reserved=offer.reservation is not None)
    entry = {"type": offer.type, "anyReservation": offer.any_reservation}
    keys = {key: value for key, value in spec.to_wire().items() if key in _NODE_SETTINGS} | {
        "machineType": shape.machine_type,
        "topology": shape.topology,
        "workloadPolicy": _workload_policy(fleet, shape),
        "zone": offer.zone,
        "capacity": {"reservation": "own"} if offer.reservation else entry,
        "scaling": {"policy": "fixed", "size": 1},
        "ttlAfterFinished": 0,
        "leaseOnly": True,
    }
    share = {"name": str(offer.reservation), "chips": shape.chips}
    own = {"own": share} if offer.reservation else {}
    name = f"{_stem(fleet.fleet)}{secrets.token_hex(3)}"
    changes = {"fleet": name, "sets": {SET: keys}, "reservations": own, "wait": True}
    return FleetSpec.parse(fleet.to_wire() | changes | {"provisioningRequests": False})


def _smallest(like: Shape, *, reserved: bool) -> Shape:
    """The smallest shape that can stand in for `like`.

    GKE makes multi-host slices differently, and a reservation of VMs is for one machine type.
    """
    generation = GENERATIONS[like.generation]
    if like.multi_host:
        sides = next(it for it in topologies(generation) if prod(it) > like.chips_per_host)
        return resolve_shape(topology="x".join(map(str, sides)), machine_type=like.machine_type)
    machines = generation.machine_types
    return like if reserved else resolve_shape(machine_type=machines[min(machines)])


def _workload_policy(fleet: FleetSpec, shape: Shape) -> str | None:
    """The policy of a set of this shape, or else the one that such a set would have."""
    if not shape.needs_workload_policy:
        return None
    own = (
        workload_policy_name(fleet, name) for name, it in fleet.sets.items() if it.shape == shape
    )
    return next(own, default_workload_policy(fleet.fleet, shape.topology))


def with_keys(trial: FleetSpec, **keys: object) -> FleetSpec:
    """The trial fleet, with these keys of its set changed."""
    wire = trial.to_wire()
    return FleetSpec.parse(wire | {"sets": {SET: wire["sets"][SET] | keys}})


def trial_in(fleet: str, name: str) -> str | None:
    """The trial fleet that a namespace belongs to, if it is one of this fleet's."""
    match = re.fullmatch(namespace(f"({_stem(fleet)}[0-9a-f]{{6}})"), name)
    return match[1] if match else None


def _stem(fleet: str) -> str:
    return f"{fleet[:_LONGEST_STEM]}-verify-"
