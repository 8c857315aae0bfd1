"""Reading a NodePool as GKE returns it: JSON, enums by name, zero and false left out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tpu_pools.spec.capacity import CapacityType, Offer, ReservationRef
from tpu_pools.spec.catalogue import BY_MACHINE_TYPE
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.labels import GKE_EFFECTS, GKE_TAINT_KEYS, Taint
from tpu_pools.spec.shapes import Shape, resolve_shape

_EFFECTS = {gke: kubernetes for kubernetes, gke in GKE_EFFECTS.items()}


@dataclass(frozen=True)
class LivePool:
    """A pool in the terms of a set. `shape` is None unless it is one slice of a known TPU."""

    shape: Shape | None
    zones: tuple[str, ...]
    capacity: CapacityType
    reservation: ReservationRef | None
    labels: Mapping[str, str]
    taints: tuple[Taint, ...]

    def fits(self, offer: Offer) -> bool:
        """Whether the pool has the offer's zone and capacity."""
        return len(self.zones) == 1 and self.covers(offer)

    def covers(self, offer: Offer) -> bool:
        """Whether the pool has the offer's capacity, and the offer's zone among its own."""
        source = self.capacity, self.reservation
        return offer.zone in self.zones and source == (offer.type, offer.reservation)


def read_pool(body: Mapping[str, Any], project: str) -> LivePool:
    """Read any pool, ours or not, of a cluster in `project`."""
    config = body.get("config", {})
    reservation = _reservation(config.get("reservationAffinity", {}), project)
    capacity: CapacityType = "reservation" if reservation else "on-demand"
    if config.get("spot") or config.get("preemptible"):
        capacity = "spot"
    elif config.get("flexStart"):
        capacity = "flex-start"
    return LivePool(
        shape=read_shape(body),
        zones=tuple(body.get("locations", ())),
        capacity=capacity,
        reservation=reservation,
        labels=config.get("labels", {}),
        taints=tuple(
            Taint(taint["key"], taint.get("value", ""), _EFFECTS[taint["effect"]])
            for taint in config.get("taints", ())
            if taint["key"] not in GKE_TAINT_KEYS and taint.get("effect") in _EFFECTS
        ),
    )


def read_shape(body: Mapping[str, Any]) -> Shape | None:
    """The pool's shape, or None unless it is one slice of a known TPU."""
    machine_type = body.get("config", {}).get("machineType")
    if machine_type not in BY_MACHINE_TYPE:
        return None  # Before `resolve_shape` spends a millisecond on a suggestion.
    try:
        topology = body.get("placementPolicy", {}).get("tpuTopology") or None
        shape = resolve_shape(topology=topology, machine_type=machine_type)
    except ValueError:
        return None
    # A single-host pool may have many nodes, in many zones, and each is a slice of its own.
    nodes = body.get("initialNodeCount", 0)
    if (scaling := body.get("autoscaling", {})).get("enabled"):
        nodes = max(scaling.get("maxNodeCount", 0), scaling.get("totalMaxNodeCount", 0))
    return shape if nodes <= shape.hosts and len(body.get("locations", ())) <= 1 else None


def single_node_body(body: Mapping[str, Any]) -> dict[str, Any]:
    """The body of a single-host pool, as it would be if it had just one of its nodes."""
    zones = body.get("locations", [])[:1]
    return {**body, "initialNodeCount": 1, "autoscaling": {}, "locations": zones}


def _reservation(affinity: Mapping[str, Any], project: str) -> ReservationRef | None:
    if affinity.get("consumeReservationType") != "SPECIFIC_RESERVATION":
        return None
    written = next(iter(affinity.get("values", ())), "")
    try:
        return ReservationRef.parse(written, project)
    except ValueError:  # Still reserved, though on nothing that a set can name.
        return ReservationRef(project, written, names_project=False)


def budget_of(fleet: FleetSpec, live: LivePool) -> str | None:
    """The `Offer.budget` that the pool draws on, whether or not a set still offers it."""
    if live.reservation is None:
        return None
    return live.reservation.budget(live.zones[0] if live.zones else fleet.cluster.location)


def gke_taint(taint: Taint) -> dict[str, str]:
    """The taint as GKE's API spells it."""
    return {"key": taint.key, "value": taint.value, "effect": GKE_EFFECTS[taint.effect]}


def is_exposed_to_upgrades(body: Mapping[str, Any]) -> bool:
    """Whether GKE may upgrade the pool, and so restart it, at a time of its own choosing."""
    exclusion = body.get("maintenancePolicy", {}).get("exclusionUntilEndOfSupport", {})
    return bool(body.get("management", {}).get("autoUpgrade")) and not exclusion.get("enabled")
