"""Label keys, and the names derived from a fleet's and a set's. Changing one orphans pools."""

import re
from functools import lru_cache
from hashlib import sha1, sha256
from typing import TYPE_CHECKING

from tpu_pools.spec.values import dns_name

if TYPE_CHECKING:
    from tpu_pools.spec.pool_set import Job

OUR_PREFIX = "tpu-pools/"
FLEET_LABEL = "tpu-pools/fleet"
SET_LABEL = "tpu-pools/set"
HOLDER_LABEL = "tpu-pools/holder"
"""The key of the fence, as a label and as a taint."""
SHARED_LABEL = "tpu-pools/shared"
"""The mark of a shared pool, with the value `MADE` or `ADOPTED`."""
MADE, ADOPTED = "made", "adopted"
AUTOSCALING_LABEL = "tpu-pools/autoscaling"
"""The autoscaling that a pool had before it was adopted."""
LEASE_ONLY_TAINT = "tpu-pools/lease-only"
FLEET_RESOURCE_LABEL = "tpu-pools-fleet"
SET_RESOURCE_LABEL = "tpu-pools-set"

TPU_RESOURCE = "google.com/tpu"
POOL_LABEL = "cloud.google.com/gke-nodepool"
ACCELERATOR_LABEL = "cloud.google.com/gke-tpu-accelerator"
TOPOLOGY_LABEL = "cloud.google.com/gke-tpu-topology"
LOCATION_HINT_LABEL = "cloud.google.com/gke-location-hint"
PLACEMENT_POLICY_LABEL = "cloud.google.com/placement-policy-name"
ICI_RESILIENCY_LABEL = "cloud.google.com/gke-tpu-ici-resiliency"
SMART_REPAIR_LABEL = "cloud.google.com/gke-tpu-auto-restart"
DEVICE_CLASS = "tpu.google.com"
DRA_LABEL = "cloud.google.com/gke-tpu-dra-driver"
DEFAULT_TEAM = "default"
ZONE_LABEL = "topology.kubernetes.io/zone"

JOB_NAME_LABEL = "pre-provisioner-id"
JOB_KEY_LABEL = "job-key"
JOB_PRIORITY_LABEL = "job-priority"

PULUMI_MODULE = "tpu-pools"
CONFIG_PREFIX = f"{PULUMI_MODULE}:"
OWNER_TYPE = f"pulumi-python:dynamic/{PULUMI_MODULE}:Owner"
BATCH_TYPE = f"pulumi-python:dynamic/{PULUMI_MODULE}:Batch"

_HASH = 6
_STEM = 27  # With the fleet's hash and a four-digit index, a pool's name has 39 characters.

fleet_name = dns_name("a fleet name", 63 - len("tpu-pools-"))
set_name = dns_name("a set name", 63)


def namespace(fleet: str) -> str:
    return f"tpu-pools-{fleet}"


def asks_namespace(fleet: str) -> str:
    """The only namespace in which jobs may write. No fleet's `namespace` can equal it."""
    return f"tpu-asks-{fleet}"


def provisioning_class(fleet: str) -> str:
    return namespace(fleet)


def relayed_holder(kind: str, namespace: str, name: str) -> str:
    """The holder's name for a Workload, or for a ProvisioningRequest that has none."""
    return f"{kind} {namespace}/{name}"


def is_relayed(holder: str) -> bool:
    """Whether `relayed_holder` could give this name, which no job may then use."""
    kind, _, name = holder.partition(" ")
    return kind in ("workload", "provisioningrequest") and split_name(name) is not None


def split_name(name: str) -> tuple[str, str] | None:
    """The parts of `NAMESPACE/NAME`, if an object could be called that."""
    parts = re.fullmatch(r"([a-z0-9-]{1,63})/([a-z0-9][a-z0-9.-]{0,252})", name)
    return (parts[1], parts[2]) if parts else None


@lru_cache(maxsize=8192)
def fence_id(holder: str) -> str:
    """The holder's name if that is a valid label value, and otherwise a hash of it."""
    if re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?", holder):
        return holder
    return sha256(holder.encode(errors="backslashreplace")).hexdigest()[:40]


@lru_cache(maxsize=1024)
def pool_prefix(fleet: str, set: str) -> str:
    return f"{_shorten(set, _STEM)}-{_hash(fleet)}-"


def pool_name(fleet: str, set: str, index: int) -> str:
    return f"{pool_prefix(fleet, set)}{index:d}"


def pool_index(fleet: str, set: str, name: str) -> int | None:
    """The index in a name that `pool_name` gave; None for any other, such as an adopted pool's."""
    digits = name.rpartition("-")[2]
    if digits.isdecimal() and name == pool_name(fleet, set, int(digits)):
        return int(digits)
    return None


def by_number(pool: str) -> tuple[int, str]:
    """A sort key that orders a set's pool names by their index."""
    return len(pool), pool


def default_workload_policy(fleet: str, topology: str) -> str:
    return f"tpu-pools-{_shorten(fleet, 40)}-{topology}"


def job_key(job: "Job", index: int) -> str:
    """What JobSet calls the key of replica `index` of the replicated job named `job`."""
    replica = f"{job.namespace}/{job.name}-job-{index:d}"
    return sha1(replica.encode(), usedforsecurity=False).hexdigest()


def _shorten(name: str, length: int) -> str:
    # Only a shortened name has the full length, so it cannot equal one that was left whole.
    return name if len(name) < length else f"{name[: length - _HASH - 1]}-{_hash(name)}"


def _hash(name: str) -> str:
    return sha256(name.encode()).hexdigest()[:_HASH]
