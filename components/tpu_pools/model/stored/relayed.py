"""What an ask keeps of the ProvisioningRequest that it stands for, which may vanish."""

from dataclasses import dataclass

from tpu_pools.model.pods import Pod, Requirement, Toleration


@dataclass(frozen=True, slots=True, kw_only=True)
class PodSet:
    """Pods that each take a host."""

    count: int
    chips: int
    terms: tuple[tuple[Requirement, ...], ...]
    tolerations: tuple[Toleration, ...]

    @property
    def pod(self) -> Pod:
        return Pod("", chips=self.chips, terms=self.terms, tolerations=self.tolerations)


@dataclass(frozen=True, slots=True, kw_only=True)
class Relayed:
    namespace: str
    request: str = ""
    request_uid: str = ""
    """This and `request` are empty if the ask was rebuilt from a fence after the request went."""
    workload: str | None = None
    workload_uid: str | None = None
    reserved_at: str | None = None
    """When Kueue reserved the request's quota. A Workload with later quota may run elsewhere."""
    job: str | None = None
    """The name of the Workload's JobSet, Job or the like."""
    pod_sets: tuple[PodSet, ...]
    slices: int

    @property
    def names(self) -> set[str]:
        """The names by which a user may ask about it."""
        return {f"{self.namespace}/{it}" for it in (self.request, self.workload, self.job) if it}
