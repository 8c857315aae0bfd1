"""The fleet as last declared, and the pins that scripts have put on its sets."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tpu_pools.decide.stored import Stored
from tpu_pools.errors import SpecError
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.pool_set import PoolSet


@dataclass(frozen=True, kw_only=True)
class Record(Stored):
    token: str
    """Says which stack owns the fleet."""
    spec: FleetSpec
    removed: Mapping[str, PoolSet] = field(default_factory=dict)
    """Sets that are no longer declared, with their last spec, until their last pool has gone."""
    closing: bool = False
    """Whether the whole fleet is being destroyed."""

    def says(self, spec: FleetSpec) -> bool:
        """Whether declaring `spec` would leave the record as it is."""
        return not self.closing and self.spec.to_wire() == spec.to_wire()

    def live_set(self, name: str) -> PoolSet:
        if name not in self.spec.sets:
            known = ", ".join(sorted(self.spec.sets)) or "none"
            raise SpecError.at(
                "set", f"fleet {self.spec.fleet} has no set {name!r}; it has {known}"
            )
        return self.spec.sets[name]

    def last_spec(self, name: str) -> PoolSet | None:
        return self.spec.sets.get(name) or self.removed.get(name)


@dataclass(frozen=True, slots=True)
class Pin:
    """A script's floor and ceiling for one set. The set's bounds outrank both."""

    floor: int | None = None
    floor_until: float | None = None
    ceiling: int | None = None

    def at(self, now: float) -> "Pin":
        """The pin as it stands, without a floor that has lapsed."""
        if self.floor_until is not None and now >= self.floor_until:
            return Pin(ceiling=self.ceiling)
        return self

    def raised_to(self, pools: int, until: float | None) -> "Pin":
        if self.floor is not None and self.floor > pools:
            return self
        ceiling = None if self.ceiling is None else max(self.ceiling, pools)
        return Pin(pools, until, ceiling)

    def lowered_to(self, pools: int) -> "Pin":
        ceiling = pools if self.ceiling is None else min(self.ceiling, pools)
        floor = None if self.floor is None else min(self.floor, ceiling)
        return replace(self, floor=floor, ceiling=ceiling)


@dataclass(frozen=True, kw_only=True)
class Pins(Stored):
    sets: Mapping[str, Pin] = field(default_factory=dict)

    def of(self, set_name: str, now: float) -> Pin:
        return self.sets.get(set_name, Pin()).at(now)

    def with_pin(self, set_name: str, pin: Pin) -> "Pins":
        sets = {**self.sets, set_name: pin}
        return replace(self, sets={name: pin for name, pin in sets.items() if pin != Pin()})
