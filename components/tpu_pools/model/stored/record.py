"""The fleet as last declared."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from tpu_pools.errors import FleetError, SpecError
from tpu_pools.model.stored.base import Stored
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.pool_set import PoolSet


@dataclass(frozen=True, kw_only=True)
class Record(Stored):
    KIND: ClassVar[str] = "record"
    NEWEST_FORMAT: ClassVar[int] = 2

    token: str
    """The token of the stack that owns the fleet."""
    spec: FleetSpec
    removed: Mapping[str, PoolSet] = field(default_factory=dict)
    """Sets that are no longer declared, with their last spec, until their last pool has gone."""
    closing: bool = False
    """Whether the whole fleet is being destroyed."""
    unknown_keys: tuple[str, ...] = ()
    """The keys that only a later release knows. Jobs can ignore them, and rounds cannot."""

    def says(self, spec: FleetSpec) -> bool:
        """Whether declaring `spec` would leave the record as it is."""
        return not (self.closing or self.damage) and self.spec.to_wire() == spec.to_wire()

    def live_set(self, name: str) -> PoolSet:
        """The spec of a set that takes new work. Raises for any other set."""
        if self.closing or name in self.removed:
            destroyed = f"fleet {self.spec.fleet} is being destroyed"
            what = destroyed if self.closing else "it was removed"
            raise SpecError.at("set", f"{name!r} takes no new work: {what}")
        if name not in self.spec.sets:
            if self.damage:
                raise FleetError(self.damage)
            known = ", ".join(sorted(self.spec.sets)) or "none"
            raise SpecError.at(
                "set", f"fleet {self.spec.fleet} has no set {name!r}; it has {known}"
            )
        return self.spec.sets[name]

    def abandons(self, set_name: str) -> bool:
        """Whether the set has been removed, and its pools are to stay."""
        return set_name in self.removed and self.removed[set_name].deletion_policy == "abandon"

    def knows(self, set_name: str) -> bool:
        return set_name in self.spec.sets or set_name in self.removed

    def last_spec(self, name: str) -> PoolSet | None:
        return self.spec.sets.get(name) or self.removed.get(name)
