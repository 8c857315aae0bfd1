"""A node pool written with pulumi-gcp, read in the terms of a set."""

import re
from collections.abc import Mapping
from typing import Any

from tpu_policies.subjects import KnownKeys, Unknown, Unreadable
from tpu_pools.spec import names
from tpu_pools.spec.capacity import CapacityType, Offer, ReservationRef
from tpu_pools.spec.catalogue import BY_MACHINE_TYPE
from tpu_pools.spec.cluster import region_of
from tpu_pools.spec.deferred import UNKNOWN
from tpu_pools.spec.shapes import Shape, ShapeError, resolve_shape

# Wider than the catalogue, so that a generation that it lacks is refused and not overlooked.
_TPU_MACHINE = re.compile(r"\s*(ct[0-9]|tpu)", re.IGNORECASE)
_CLUSTER_PATH = re.compile(r"projects/([^/]+)/(?:locations|zones)/([^/]+)/clusters/[^/]+$")
_AFFINITY = ("nodeConfig", "reservationAffinity")


class HandWrittenPool:
    """A node pool as `Pools`. It may hold many single-host slices, in several zones."""

    priority = 0
    job = spec = None

    def __init__(self, label: str, props: Mapping[str, Any], provider: Mapping[str, Any]) -> None:
        self.label = label
        self._props = props
        self._provider = provider

    def _get(self, *path: str) -> Any:
        value: Any = self._props
        for key in path:
            value = value.get(key) if isinstance(value, Mapping) else None
            if value == UNKNOWN or (isinstance(value, list) and UNKNOWN in value):
                raise Unknown(".".join(path))
        return value

    def _count(self, *path: str) -> int:
        try:
            return int(self._get(*path) or 0)
        except (TypeError, ValueError):
            raise Unreadable(f"{'.'.join(path)} is not a number; write one such as 4") from None

    def _from_cluster(self, key: str, group: int) -> str:
        """The project or location: its own key, else the cluster's path, else the provider's."""
        if own := self._props.get(key):
            return str(own)
        if (cluster := str(self._props.get("cluster", ""))) == UNKNOWN:
            return UNKNOWN
        parts = _CLUSTER_PATH.search(cluster)
        return parts[group] if parts else str(self._provider.get(key) or "")

    @property
    def node_config(self) -> Mapping[str, Any]:
        return KnownKeys(self._get("nodeConfig") or {})

    @property
    def machine_type(self) -> str:
        return str(self._get("nodeConfig", "machineType") or "")

    @property
    def is_tpu(self) -> bool:
        return bool(_TPU_MACHINE.match(self.machine_type))

    @property
    def project(self) -> str:
        return self._from_cluster("project", 1)

    @property
    def generation(self) -> str:
        listed = BY_MACHINE_TYPE.get(self.machine_type)
        return listed.name if listed else self.shape.generation

    @property
    def shape(self) -> Shape:
        topology = self._get("placementPolicy", "tpuTopology")
        try:
            return resolve_shape(None, str(topology) if topology else None, self.machine_type)
        except ShapeError as error:
            raise Unreadable(str(error)) from None

    @property
    def spot(self) -> bool:
        return self._is_on("nodeConfig", "spot") or self._is_on("nodeConfig", "preemptible")

    def _is_on(self, *path: str) -> bool:
        # The provider also reads text as a switch, in any of Go's spellings.
        return str(self._get(*path)).lower() in ("true", "t", "1")

    @property
    def kinds(self) -> list[CapacityType]:
        if self.spot:
            return ["spot"]
        if self._is_on("nodeConfig", "flexStart"):
            return ["flex-start"]
        return ["reservation" if self._affinity == "SPECIFIC_RESERVATION" else "on-demand"]

    @property
    def _affinity(self) -> str:
        return str(self._get(*_AFFINITY, "consumeReservationType") or "UNSPECIFIED")

    @property
    def takes_any_reservation(self) -> bool:
        closed = ("NO_RESERVATION", "SPECIFIC_RESERVATION")
        return not self.spot and self._affinity not in closed

    @property
    def reservations(self) -> list[ReservationRef]:
        # SPECIFIC_RESERVATION is not the only type that takes names.
        values = () if self._affinity == "NO_RESERVATION" else self._get(*_AFFINITY, "values")
        try:
            return [ReservationRef.parse(str(value), self.project) for value in values or ()]
        except ValueError as error:
            raise Unreadable(str(error)) from None

    @property
    def zones(self) -> list[str]:
        if zones := self._get("nodeLocations"):
            return list(dict.fromkeys(map(str, zones)))
        if (location := self._from_cluster("location", 2)) == UNKNOWN:
            raise Unknown("location")
        if location == region_of(location):
            raise Unreadable("it names no zone, and would get its cluster's; set nodeLocations")
        return [location]

    @property
    def nodes(self) -> int:
        """The most nodes in one zone."""
        return max(self._fixed_nodes, *self._autoscaled("Max"))

    @property
    def _fixed_nodes(self) -> int:
        return max(self._count("nodeCount"), self._count("initialNodeCount"))

    def _autoscaled(self, end: str) -> tuple[int, int]:
        """The autoscaler's `Min` or `Max` nodes: in each zone, and in total."""
        per_zone, total = f"{end.lower()}NodeCount", f"total{end}NodeCount"
        return self._count("autoscaling", per_zone), self._count("autoscaling", total)

    def _slices(self, per_zone: int, total: int) -> int:
        return -(-max(per_zone * len(self.zones), total) // self.shape.hosts)

    @property
    def bounds(self) -> tuple[int, int]:
        per_zone, total = self._autoscaled("Max")
        most = self._slices(max(per_zone, self._fixed_nodes), total)
        least = self._slices(*self._autoscaled("Min")) if per_zone or total else most
        # A multi-host pool is its topology, whatever its count says.
        return min(least, most), max(most, int(self.shape.multi_host))

    @property
    def at_rest(self) -> int:
        return self.bounds[0]

    @property
    def offers(self) -> list[Offer]:
        kind, most = self.kinds[0], -(-max(self.nodes, 1) // self.shape.hosts)
        refs: list[ReservationRef | None] = [*self.reservations] or [None]
        return [
            Offer(f"{kind}/{zone}/{ref}", kind, zone, most, ref, ref.budget(zone) if ref else None)
            for zone in self.zones
            for ref in refs
        ]

    @property
    def has_workload_policy(self) -> bool:
        try:
            return bool(self._get("placementPolicy", "policyName"))
        except Unknown:
            # The name of a policy that the same update creates is a name all the same.
            self._get("placementPolicy")
            return True

    @property
    def ici_resiliency(self) -> bool:
        return self._is_on("nodeConfig", "labels", names.ICI_RESILIENCY_LABEL)
