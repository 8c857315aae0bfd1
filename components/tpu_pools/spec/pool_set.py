"""A set: pools of one shape, with their capacity, scaling policy and node settings."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    WithJsonSchema,
    WrapValidator,
)

from tpu_pools.errors import Problem
from tpu_pools.spec.capacity import Capacity
from tpu_pools.spec.cluster import Zone
from tpu_pools.spec.deferred import Deferred
from tpu_pools.spec.fields import (
    SCALAR,
    STRING,
    Duration,
    Flag,
    PoolCount,
    PositiveDuration,
    Range,
    Text,
    deferrable,
    one_or_more,
)
from tpu_pools.spec.labels import Taint, label_value, read_labels, read_resource_labels
from tpu_pools.spec.model import Spec, is_stored, list_or_single
from tpu_pools.spec.node_pool import read_node_pool
from tpu_pools.spec.scaling import ScalingPolicy, validate_policy
from tpu_pools.spec.set_checks import set_problems
from tpu_pools.spec.shapes import Shape, read_accelerator, read_machine_type, resolve_shape
from tpu_pools.spec.sharing import Preemption
from tpu_pools.spec.values import Reader, dns_name, list_of, matching, one_of

__all__ = ["Job", "PoolSet", "Taint"]

DeletionPolicy = Literal["delete", "abandon", "prevent"]
MOST_SLICES_PER_POOL = 1000
"""GKE's limit on a pool's nodes in one zone."""

_deletion_policy = one_of("a deletion policy", get_args(DeletionPolicy))
_workload_policy = dns_name("a workload policy's name", 63)
_pool_name = dns_name("a pool name", 40)
_account = matching(r"default|[^@\s]+@[^@\s]+", "a service account", "give its email address")
_kms_key = matching(
    r"projects/[^/\s]+/locations/[^/\s]+/keyRings/[^/\s]+/cryptoKeys/[^/\s]+",
    "a KMS key",
    "write projects/PROJECT/locations/LOCATION/keyRings/RING/cryptoKeys/KEY",
)
_disk_type = matching(
    r"(pd|hyperdisk)-[a-z-]+", "a disk type", "write one such as hyperdisk-balanced", lower=True
)
_scope = matching(
    r"https://\S+",
    "an OAuth scope",
    "write its URL, as in https://www.googleapis.com/auth/cloud-platform",
)
_object_name = matching(
    r"[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?",
    "a Kubernetes name",
    "use up to 63 lower-case letters, digits and hyphens",
)

Account = Annotated[str, deferrable(_account)]
ObjectName = Annotated[str, BeforeValidator(_object_name)]
_LabelValue = Annotated[str, BeforeValidator(label_value), WithJsonSchema(SCALAR)]
_Taints = Annotated[
    tuple[Taint, ...],
    BeforeValidator(list_of(Taint.parse)),
    one_or_more({"type": ["string", "object"]}),
]
_PoolNames = Annotated[tuple[str, ...], BeforeValidator(list_of(_pool_name)), one_or_more(STRING)]
_Scopes = Annotated[tuple[str, ...], BeforeValidator(list_of(_scope)), one_or_more(STRING)]
_AS_LABELS = WithJsonSchema({"type": "object", "additionalProperties": SCALAR})


def _not_empty(entries: tuple[Capacity, ...]) -> tuple[Capacity, ...]:
    if not entries:
        raise ValueError("is empty; list on-demand, spot, flex-start or {reservation: NAME}")
    return entries


_Entries = Annotated[
    tuple[Capacity, ...], WrapValidator(list_or_single), AfterValidator(_not_empty)
]


def _as_written(read: Reader[object]) -> AfterValidator:
    """Refuses text that `read` refuses, and keeps the user's spelling of the rest."""

    def validate(value: str) -> str:
        read(value)
        return value

    return AfterValidator(validate)


def _node_pool(value: object, info: ValidationInfo) -> dict[str, Any]:
    return read_node_pool(value, is_stored(info))


def _default_unready_limit(capacities: Iterable[str]) -> float:
    """Time for GKE's repair, which starts after 10m and may drain for 1h. Spot gets no repair."""
    return 600.0 if set(capacities) == {"spot"} else 5400.0


class Job(Spec):
    """The JobSet whose replica i runs on the set's pool i."""

    namespace: ObjectName = Field(default="default", description="The JobSet's namespace.")
    name: ObjectName = Field(description="The JobSet's name.")
    priority_label: _LabelValue | None = Field(
        default=None,
        description="The value of the label `job-priority`. Unset, the set's priority.",
    )


class PoolSet(Spec):
    """Pools of one shape, sized by one scaling policy."""

    key_hints: ClassVar[Mapping[str, str]] = {
        "spot": "write capacity: spot",
        "reservation": "write capacity: {reservation: NAME}",
        **dict.fromkeys(("size", "count", "replicas"), "write scaling: {policy: fixed, size: N}"),
    }

    accelerator: Annotated[Text, _as_written(read_accelerator)] | None = Field(
        default=None,
        description="A slice, such as `v5p-128` or `v6e-4x4`, or a generation, such as `v6e`.",
    )
    topology: Text | None = Field(default=None, description="The chips' layout, such as `4x4x8`.")
    machine_type: Annotated[Text, _as_written(read_machine_type)] | None = Field(
        default=None, description="The hosts' machine type, such as `ct6e-standard-8t`."
    )
    zone: Zone | None = Field(
        default=None,
        description="A zone of the cluster's region. Optional if the capacity entry, reservation"
        " or cluster gives it.",
    )
    capacity: _Entries = Field(
        description="`on-demand`, `spot`, `flex-start`, `{reservation: NAME}`, or a list in order"
        " of preference."
    )
    scaling: Annotated[ScalingPolicy, BeforeValidator(validate_policy)] = Field(
        description="The policy that sizes the set, such as `{policy: fixed, size: 4}`."
    )
    slices_per_pool: Annotated[int, Range(1, MOST_SLICES_PER_POOL)] = Field(
        default=1, description="How many single-host slices may share one pool, up to 1,000."
    )
    priority: Annotated[int, Range(-(10**9), 10**9)] = Field(
        default=0, description="When sets share a reservation, the higher priority is served first."
    )
    preemption: Preemption | None = Field(
        default=None,
        description="Lets more urgent work end the set's leases, after a notice. Unset, off.",
    )
    return_to_preferred: Flag = Field(
        default=False,
        description="Moves pools back to a preferred capacity entry once it has room.",
    )
    ttl_after_finished: Duration = Field(
        default=300.0, description="How long a pool stays after its job ends."
    )
    max_ttl: Duration = Field(
        default_factory=lambda read: max(3600.0, read.get("ttl_after_finished", 0.0)),
        description="The longest TTL that a job may ask for. Unset, `1h`, or `ttlAfterFinished`"
        " if longer.",
    )
    lease_only: Flag = Field(
        default=False,
        description="Taints the pools, so that only pods with a lease's tolerations land.",
    )
    replace_unready_after: PositiveDuration = Field(
        default_factory=lambda read: _default_unready_limit(
            entry.type for entry in read.get("capacity", ())
        ),
        description="How long a pool may lack Ready hosts, outside GKE's repairs, before it is"
        " replaced. Unset, `10m` on spot, else `90m`. Not for flex-start.",
    )
    max_unavailable: PoolCount = Field(
        default=1,
        description="How many running pools at once are replaced by deleting first. With 0 and no"
        " `maxSurge`, none is.",
    )
    max_surge: PoolCount = Field(
        default=0, description="How many pools a roll may create first, beyond the set's maximum."
    )
    drain_after: PositiveDuration | None = Field(
        default=None,
        description="How long an outdated pool waits before it evicts pods that have no lease."
        " Unset, forever.",
    )
    deletion_policy: Annotated[DeletionPolicy, BeforeValidator(_deletion_policy)] = Field(
        default="delete",
        description="When the set is removed: `delete`, `abandon` (keep the pools, without the"
        " fleet's labels) or `prevent` (refuse).",
    )
    job: Job | None = Field(
        default=None,
        description="Binds pool i to replica i of a JobSet. Rules out `maxSurge` and"
        " `returnToPreferred`.",
    )
    adopt: _PoolNames = Field(
        default=(), description="Names of existing pools to take into the set."
    )

    labels: Annotated[dict[str, str], BeforeValidator(read_labels), _AS_LABELS] = Field(
        default_factory=dict,
        description="Node labels, under 1,024 characters with the fleet's own. `tpu-pools/` and"
        " system domains are reserved.",
    )
    taints: _Taints = Field(
        default=(),
        description="Node taints, each `key=value:Effect` or `{key, value, effect}`. GKE adds the"
        " TPU taint itself.",
    )
    resource_labels: Annotated[
        dict[str, str], BeforeValidator(read_resource_labels), _AS_LABELS
    ] = Field(
        default_factory=dict,
        description="Google Cloud labels for new pools, beside `tpu-pools-fleet` and"
        " `tpu-pools-set`.",
    )
    service_account: Account | None = Field(
        default=None, description="The nodes' service account, by email address. May be an Output."
    )
    oauth_scopes: _Scopes | None = Field(
        default=None,
        description="Scope URLs. Unset, `cloud-platform` if a service account is named, else"
        " GKE's defaults, which cannot write to Cloud Storage.",
    )
    disk_type: Annotated[str, BeforeValidator(_disk_type)] | None = Field(
        default=None, description="The boot disk's type. Unset, tpu7x gets `hyperdisk-balanced`."
    )
    disk_size_gb: Annotated[int, Range(10, 65536)] | None = Field(
        default=None, description="The boot disk's size."
    )
    boot_disk_kms_key: Annotated[str, deferrable(_kms_key)] | None = Field(
        default=None, description="The boot disk's Cloud KMS key. May be an Output."
    )
    confidential_storage: Flag | None = Field(
        default=None, description="Confidential mode for the boot disk."
    )
    max_pods_per_node: Annotated[int, Range(8, 512)] | None = Field(
        default=None, description="The most pods on a node. Unset, 15."
    )
    auto_repair: Flag | None = Field(
        default=None, description="GKE's node auto-repair. Unset, on. Always off on flex-start."
    )
    auto_upgrade: Flag | None = Field(
        default=None,
        description="GKE's node auto-upgrade. Unset, a pool is kept from upgrades when created or"
        " adopted, and not changed later.",
    )
    workload_policy: Annotated[str, deferrable(_workload_policy)] | None = Field(
        default=None,
        description="A multi-host set's workload or compact placement policy, not"
        " `PROVISION_ONLY`. Unset, tpu7x gets `tpu-pools-FLEET-TOPOLOGY`. May be an Output.",
    )
    location_hint: _LabelValue | None = Field(
        default=None, description="The node label `cloud.google.com/gke-location-hint`."
    )
    ici_resiliency: Flag | None = Field(
        default=None, description="The node label `cloud.google.com/gke-tpu-ici-resiliency`."
    )
    smart_repair: Flag = Field(
        default=False, description="The node label `cloud.google.com/gke-tpu-auto-restart`."
    )
    node_pool: Annotated[dict[str, Any], BeforeValidator(_node_pool)] = Field(
        default_factory=dict, description="Raw fields of GKE's `NodePool`, merged last."
    )

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            accelerator: str | None = None,
            topology: str | None = None,
            machine_type: str | None = None,
            zone: str | None = None,
            capacity: "_Entry | Sequence[_Entry]",
            scaling: ScalingPolicy | Mapping[str, object],
            slices_per_pool: int = 1,
            priority: int = 0,
            preemption: Preemption | Mapping[str, object] | None = None,
            return_to_preferred: bool = False,
            ttl_after_finished: str | float | timedelta = "5m",
            max_ttl: str | float | timedelta | None = None,
            lease_only: bool = False,
            replace_unready_after: str | float | timedelta | None = None,
            max_unavailable: int = 1,
            max_surge: int = 0,
            drain_after: str | float | timedelta | None = None,
            deletion_policy: DeletionPolicy = "delete",
            job: Job | Mapping[str, object] | None = None,
            adopt: Sequence[str] = (),
            labels: Mapping[str, str | int] | None = None,
            taints: Sequence[Taint | str | Mapping[str, str]] = (),
            resource_labels: Mapping[str, str | int] | None = None,
            service_account: str | Deferred | None = None,
            oauth_scopes: Sequence[str] | None = None,
            disk_type: str | None = None,
            disk_size_gb: int | None = None,
            boot_disk_kms_key: str | Deferred | None = None,
            confidential_storage: bool | None = None,
            max_pods_per_node: int | None = None,
            auto_repair: bool | None = None,
            auto_upgrade: bool | None = None,
            workload_policy: str | Deferred | None = None,
            location_hint: str | None = None,
            ici_resiliency: bool | None = None,
            smart_repair: bool = False,
            node_pool: Mapping[str, object] | None = None,
        ) -> None: ...

    @property
    def shape(self) -> Shape:
        return resolve_shape(self.accelerator, self.topology, self.machine_type)

    @property
    def version(self) -> str:
        """The GKE version that the set names for its pools. Empty if it names none."""
        return str(self.node_pool.get("version", ""))

    @property
    def surge(self) -> int:
        """How many pools the set may have beyond its maximum."""
        return max(self.max_surge, self.return_to_preferred and len(self.capacity) > 1)

    def at(self, now: float) -> "PoolSet":
        """The set with the bounds that its schedule gives it at that time."""
        scaling = self.scaling.at(now)
        return self if scaling is self.scaling else self.model_copy(update={"scaling": scaling})

    def unready_limit(self, capacity: str) -> float:
        """`replaceUnreadyAfter` for a pool on that kind of capacity."""
        given = "replace_unready_after" in self.model_fields_set
        return self.replace_unready_after if given else _default_unready_limit([capacity])

    def to_wire(self) -> dict[str, Any]:
        wire = super().to_wire()
        entries = [e["type"] if e.keys() == {"type"} else e for e in wire["capacity"]]
        return wire | {"capacity": entries[0] if len(entries) == 1 else entries}

    def _check(self, stored: bool) -> Iterable[Problem]:
        return set_problems(self)


_Entry = str | Capacity | Mapping[str, object]
