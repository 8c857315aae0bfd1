"""What rules judge: a fleet's sets and hand-written node pools, in the same terms.

A property raises `Unknown` if a preview cannot tell its value yet. So a rule is put off only by
what it reads, and should read as little, and as late, as it can.
"""

from collections import UserDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tpu_pools.spec.body import ClusterTraits, node_pool_body, workload_policy_name
from tpu_pools.spec.capacity import CapacityType, Offer, ReservationRef
from tpu_pools.spec.deferred import UNKNOWN, has_unknowns
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.pool_set import PoolSet
from tpu_pools.spec.scaling import Elastic
from tpu_pools.spec.shapes import Shape
from tpu_pools.spec.worst_case import widest_bounds


class Unknown(Exception):
    """A value that only the update will know. The text names it."""


class Unreadable(Exception):
    """A resource that makes no sense. Every rule that needs the part refuses it."""


class Pools(Protocol):
    """Slices of one shape: a set, or a hand-written node pool."""

    @property
    def label(self) -> str:
        """The name in messages, such as `set sweeps`."""

    @property
    def project(self) -> str:
        """The project of reservations that name none. May be UNKNOWN, or empty."""

    @property
    def generation(self) -> str: ...

    @property
    def shape(self) -> Shape: ...

    @property
    def kinds(self) -> Sequence[CapacityType]:
        """Every kind of capacity that it can run on, fall-backs included."""

    @property
    def zones(self) -> Iterable[str]:
        """The distinct zones. The known ones come before any `Unknown` is raised."""

    @property
    def reservations(self) -> Sequence[ReservationRef]: ...

    @property
    def offers(self) -> Sequence[Offer]:
        """The capacity entries, in order of preference. A zone may be UNKNOWN."""

    @property
    def bounds(self) -> tuple[int, int]:
        """The fewest and the most slices."""

    @property
    def at_rest(self) -> int:
        """The slices that exist when no job wants any."""

    @property
    def priority(self) -> int: ...

    @property
    def job(self) -> str | None: ...

    @property
    def has_workload_policy(self) -> bool: ...

    @property
    def ici_resiliency(self) -> bool: ...

    @property
    def node_config(self) -> Mapping[str, Any]:
        """GKE's NodeConfig for its first entry, as in `resourceLabels` or `serviceAccount`."""

    @property
    def spec(self) -> PoolSet | None:
        """The whole set, as declared. None for a hand-written pool."""


@dataclass(frozen=True)
class Fleet:
    """The pools that one resource declares, or for a stack rule, that all of them do."""

    label: str
    members: Sequence[Pools]
    unknown: str | None = None
    """The unknown value that keeps a preview from telling whether there are more members."""
    spec: FleetSpec | None = None
    """The fleet's spec. None for hand-written pools and for a whole stack."""


def whole_stack(fleets: Sequence[Fleet]) -> Fleet:
    unknown = next((fleet.unknown for fleet in fleets if fleet.unknown), None)
    return Fleet("the stack", [pools for fleet in fleets for pools in fleet.members], unknown)


class DeclaredSet:
    """A fleet's set as `Pools`. Its `nodePool` shows only in `node_config`; pins do not show."""

    def __init__(self, fleet: FleetSpec, name: str) -> None:
        spec = fleet.sets[name]
        self._fleet, self._name, self.label = fleet, name, f"set {name}"
        self.project = fleet.cluster.project
        self.shape = spec.shape
        self.generation = spec.shape.generation
        self.offers = fleet.offers(name)
        self.kinds = list(dict.fromkeys(offer.type for offer in self.offers))
        self.reservations = list(dict.fromkeys(o.reservation for o in self.offers if o.reservation))
        self.bounds, (least, most) = widest_bounds(spec), spec.scaling.largest
        self.at_rest = most if type(spec.scaling) is Elastic else least
        self.priority = spec.priority
        self.job = spec.job.name if spec.job else None
        self.has_workload_policy = workload_policy_name(fleet, name) is not None
        self.ici_resiliency = bool(spec.ici_resiliency)

    @property
    def zones(self) -> Iterator[str]:
        zones = dict.fromkeys(offer.zone for offer in self.offers)
        for zone in sorted(zones, key=lambda zone: zone == UNKNOWN):
            yield known(zone, "cluster.location")

    @property
    def node_config(self) -> Mapping[str, Any]:
        body = node_pool_body(self._fleet, self._name, 0, self.offers[0], ClusterTraits())
        return KnownKeys(body["config"])

    @property
    def spec(self) -> PoolSet:
        if has_unknowns((spec := self._fleet.sets[self._name]).to_wire()):
            raise Unknown(f"sets.{self._name}")
        return spec


class KnownKeys(UserDict[str, Any]):
    """A mapping that raises `Unknown` for a key whose value has an unknown part."""

    def __getitem__(self, key: str) -> Any:
        if has_unknowns(value := self.data[key]):
            raise Unknown(key)
        return value


def known(value: str, name: str) -> str:
    """The value, unless it is unknown, which puts the rule off."""
    if value == UNKNOWN:
        raise Unknown(name)
    return value
