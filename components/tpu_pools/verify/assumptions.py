"""The assumptions that a trial tests, and its findings."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Literal


class Assumption(Enum):
    """A claim about GKE, in the order of testing. The manual says what rests on each."""

    DEFAULTS = "GKE takes the defaults for this machine type"
    NO_RESERVATION = "An on-demand TPU pool may ask for NO_RESERVATION"
    INSTANCE_GROUP = "A direct read shows the pool, with an instance group"
    CREATE_INSTANCE = "A VM that is added to that group joins as a node of the same name"
    NODE_LABELS = "The nodes name their pool and their fleet, and offer their chips"
    CLOCK = "The Date header agrees with the times that Kubernetes stores"
    ADMISSION = "GKE admits a pod with a lease's selector, affinity and tolerations"
    POD_RUNS = "That pod runs, beside GKE's own"
    UPDATE = "An update needs no nodeVersion and no imageType"
    LABEL_UPDATE = "A label update keeps the nodes"
    TAINT_ECHO = "An update may send back GKE's own taint"
    TAINT_UPDATE = "A taint update keeps the nodes"
    USER_TAINTS = "GKE leaves users' taints on its nodes"
    PROVISIONING_REQUEST = "The cluster leaves a ProvisioningRequest of a class like ours alone"
    DELETE_INSTANCE = "A VM that is deleted through its group is not made again"
    DELETE = "A direct read denies a pool once it is deleted"

    @property
    def key(self) -> str:
        return self.name.lower().replace("_", "-")


@dataclass(frozen=True)
class Outcome:
    """The verdict on one assumption, with the evidence if it is broken."""

    assumption: str
    claim: str
    status: Literal["held", "broken", "not tried"]
    detail: str


@dataclass
class Findings:
    """What a trial has found so far."""

    seconds: dict[str, float] = field(default_factory=dict)
    """How long each step took."""
    stopped: str | None = None
    """Why the trial ended early, if it did."""
    _evidence_against: dict[Assumption, str | None] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return not self.stopped and not any(self._evidence_against.values())

    def note(self, assumption: Assumption, evidence_against: str | None = None) -> None:
        self._evidence_against[assumption] = evidence_against

    def outcomes(self) -> list[Outcome]:
        return list(map(self._outcome, Assumption))

    def _outcome(self, it: Assumption) -> Outcome:
        if it not in self._evidence_against:
            return Outcome(it.key, it.value, "not tried", "")
        evidence = self._evidence_against[it]
        return Outcome(it.key, it.value, "broken" if evidence else "held", evidence or "")
