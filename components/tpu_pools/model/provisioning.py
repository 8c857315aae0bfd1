"""ProvisioningRequests and Kueue's Workloads, cut down to what decides a hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tpu_pools.spec.names import relayed_holder

ACCEPTED, PROVISIONED, FAILED = "Accepted", "Provisioned", "Failed"
HOLDER_DETAIL = "Holder"
"""The request's detail that Kueue turns into a node selector."""


class Condition(NamedTuple):
    type: str
    holds: bool
    reason: str
    message: str = ""


class Owner(NamedTuple):
    kind: str
    name: str
    uid: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ProvisioningRequest:
    namespace: str
    name: str
    uid: str
    made: float
    class_name: str
    pod_sets: tuple[tuple[str, int], ...] = ()
    """Each PodTemplate's name, with the number of its pods."""
    workload: Owner | None = None
    conditions: Mapping[str, Condition] = field(default_factory=dict)
    fence: str | None = None
    """The value of its `Holder` detail."""
    is_deleting: bool = False
    version: str = field(default="", compare=False)
    written: Sequence[Mapping[str, Any]] = field(default=(), compare=False)
    """The conditions as they are stored."""

    @property
    def holder(self) -> str:
        """The holder's name. A Workload keeps it, and so its fence, across its requests."""
        if self.workload:
            return relayed_holder("workload", self.namespace, self.workload.name)
        return relayed_holder("provisioningrequest", self.namespace, self.name)

    @property
    def is_open(self) -> bool:
        return not (self.is_deleting or self.has(FAILED))

    def has(self, condition: str) -> bool:
        return condition in self.conditions and self.conditions[condition].holds


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    namespace: str
    name: str
    uid: str
    priority: int = 0
    job: Owner | None = None
    reserved_at: str | None = None
    """When Kueue last gave it quota, if it has that now."""
    has_ended: bool = False
    """Whether it has finished, is evicted, or is being deleted."""
    state: str = field(default="", compare=False)
    """What Kueue says of it."""

    @property
    def holder(self) -> str:
        return relayed_holder("workload", self.namespace, self.name)
