"""Fleets of GKE TPU node pools, for Pulumi and for scheduler scripts.

Names are imported on first use: a Pulumi run is three processes, and each needs only a part.
"""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tpu_pools.client.async_client import AsyncFleetClient
    from tpu_pools.client.lease import AsyncLease
    from tpu_pools.client.request import AsyncRequest
    from tpu_pools.client.sync_client import FleetClient, Lease, Request
    from tpu_pools.errors import (
        CloudError,
        ClusterNotFound,
        FleetError,
        LeaseCancelled,
        LeaseError,
        LeaseLost,
        LeaseTimeout,
        NodePoolCreationError,
        NodePoolDeletionError,
        NodePoolError,
        PermissionDenied,
        PolicyViolation,
        SpecError,
        StackBusy,
        StackError,
        TpuPoolsError,
        Unavailable,
    )
    from tpu_pools.model.stored.freeze import Freeze
    from tpu_pools.model.stored.ledger import HistoryEvent
    from tpu_pools.report.explanation import Explanation
    from tpu_pools.report.leases import LeaseStatus
    from tpu_pools.report.status import FleetStatus, PoolStatus, SetStatus
    from tpu_pools.report.usage import UsageRow
    from tpu_pools.resources.components import TpuFleet, TpuNodePoolSet
    from tpu_pools.resources.foundation.google import (
        GkeCluster,
        NodeServiceAccount,
        WorkloadPolicies,
    )
    from tpu_pools.resources.foundation.kubernetes import (
        FleetAutoscaler,
        FleetNamespace,
        FleetRoles,
        KueueQuota,
    )
    from tpu_pools.spec.capacity import Capacity, Reservation
    from tpu_pools.spec.cluster import Cluster
    from tpu_pools.spec.fleet import Limits
    from tpu_pools.spec.pool_set import PoolSet
    from tpu_pools.spec.scaling import Demand, Elastic, Fixed, Load, Noop, Resize, ScalingPolicy
    from tpu_pools.spec.schedule import Window
    from tpu_pools.spec.sharing import Preemption, Team

__all__ = [
    "AsyncFleetClient",
    "AsyncLease",
    "AsyncRequest",
    "Capacity",
    "CloudError",
    "Cluster",
    "ClusterNotFound",
    "Demand",
    "Elastic",
    "Explanation",
    "Fixed",
    "FleetAutoscaler",
    "FleetClient",
    "FleetError",
    "FleetNamespace",
    "FleetRoles",
    "FleetStatus",
    "Freeze",
    "GkeCluster",
    "HistoryEvent",
    "KueueQuota",
    "Lease",
    "LeaseCancelled",
    "LeaseError",
    "LeaseLost",
    "LeaseStatus",
    "LeaseTimeout",
    "Limits",
    "Load",
    "NodePoolCreationError",
    "NodePoolDeletionError",
    "NodePoolError",
    "NodeServiceAccount",
    "Noop",
    "PermissionDenied",
    "PolicyViolation",
    "PoolSet",
    "PoolStatus",
    "Preemption",
    "Request",
    "Reservation",
    "Resize",
    "ScalingPolicy",
    "SetStatus",
    "SpecError",
    "StackBusy",
    "StackError",
    "Team",
    "TpuFleet",
    "TpuNodePoolSet",
    "TpuPoolsError",
    "Unavailable",
    "UsageRow",
    "Window",
    "WorkloadPolicies",
]

_HOMES = {
    "client.async_client": ("AsyncFleetClient",),
    "client.lease": ("AsyncLease",),
    "client.request": ("AsyncRequest",),
    "client.sync_client": ("FleetClient", "Lease", "Request"),
    "model.stored.freeze": ("Freeze",),
    "model.stored.ledger": ("HistoryEvent",),
    "report.explanation": ("Explanation",),
    "report.usage": ("UsageRow",),
    "report.leases": ("LeaseStatus",),
    "report.status": ("FleetStatus", "PoolStatus", "SetStatus"),
    "resources.components": ("TpuFleet", "TpuNodePoolSet"),
    "resources.foundation.google": ("GkeCluster", "NodeServiceAccount", "WorkloadPolicies"),
    "resources.foundation.kubernetes": (
        "FleetAutoscaler",
        "FleetNamespace",
        "FleetRoles",
        "KueueQuota",
    ),
    "spec.capacity": ("Capacity", "Reservation"),
    "spec.cluster": ("Cluster",),
    "spec.fleet": ("Limits",),
    "spec.pool_set": ("PoolSet",),
    "spec.schedule": ("Window",),
    "spec.sharing": ("Preemption", "Team"),
    "spec.scaling": ("Demand", "Elastic", "Fixed", "Load", "Noop", "Resize", "ScalingPolicy"),
}

# Google's libraries announce each Python version's end of life on import, in every command.
warnings.filterwarnings("ignore", "You are using a", FutureWarning, r"google\.")


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = next((home for home, names in _HOMES.items() if name in names), "errors")
    return getattr(import_module(f"{__name__}.{home}"), name)


def __dir__() -> list[str]:
    return list(__all__)
