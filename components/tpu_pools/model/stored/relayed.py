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
    """Both are empty if it was made again from a fence, after its request had gone."""
    workload: str | None = None
    workload_uid: str | None = None
    reserved_at: str | None = None
    """Of the quota that the request stood on. A Workload with later quota may run elsewhere."""
    job: str | None = None
    """The name of the Workload's JobSet, Job or the like."""
    pod_sets: tuple[PodSet, ...]
    slices: int

    @property
    def names(self) -> set[str]:
        """What a user may call it."""
        return {f"{self.namespace}/{it}" for it in (self.request, self.workload, self.job) if it}
