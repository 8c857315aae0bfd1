"""Every error that the package raises on purpose.

TpuPoolsError
├── SpecError                   bad input; nothing was changed
├── FleetError                  the fleet is missing, another stack's, or refuses the change
├── CloudError                  Google Cloud or Kubernetes failed a call
│   ├── Unavailable             worth trying again
│   ├── PermissionDenied
│   └── ClusterNotFound
├── NodePoolError               a batch fell short; what succeeded is kept
│   ├── NodePoolCreationError
│   └── NodePoolDeletionError
├── LeaseError
│   ├── LeaseTimeout
│   ├── LeaseCancelled
│   └── LeaseLost
└── StackError                  a Pulumi command failed
    ├── StackBusy
    └── PolicyViolation
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpu_pools.automation.results import StackResult

_LONGEST_PROBLEM, _MOST_PROBLEMS = 1000, 50


class TpuPoolsError(Exception):
    """The base of all our errors, whose text is written for the person who has to act."""


@dataclass(frozen=True)
class Problem:
    """One mistake in the input: where it is, and a sentence with the value and the fix."""

    path: str
    message: str

    def __str__(self) -> str:
        line = f"{self.path}: {self.message}" if self.path else self.message
        # The place comes first and the fix last, so an overlong value is in the middle.
        half = _LONGEST_PROBLEM // 2
        return line if len(line) <= _LONGEST_PROBLEM else f"{line[:half]}…{line[-half:]}"


class SpecError(TpuPoolsError):
    """Bad input, with each mistake found in `problems`."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__(self.problems)

    @classmethod
    def at(cls, path: str, message: str) -> "SpecError":
        return cls([Problem(path, message)])

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return str(self.problems[0])
        lines = [f"  {problem}" for problem in self.problems[:_MOST_PROBLEMS]]
        if more := len(self.problems) - len(lines):
            lines.append(f"  and {more} more")
        return "\n".join([f"{len(self.problems)} problems:", *lines])


class FleetError(TpuPoolsError):
    """The fleet is missing, belongs to another stack, or refuses the change."""


class CloudError(TpuPoolsError):
    """Google Cloud or Kubernetes failed a call."""


class Unavailable(CloudError):
    """The service is down, busy or throttling. The same call may work later."""


class PermissionDenied(CloudError):
    """The credentials are missing, expired or lack a right."""


class ClusterNotFound(CloudError):
    """The GKE cluster does not exist."""


class NodePoolError(TpuPoolsError):
    """A batch fell short. `causes` maps each pool, or set, to what stood in its way."""

    def __init__(self, summary: str, causes: Mapping[str, str]) -> None:
        super().__init__(summary, dict(causes))
        self.summary = summary
        self.causes = dict(causes)

    def __str__(self) -> str:
        names_by_cause: dict[str, list[str]] = {}
        for name, cause in self.causes.items():
            names_by_cause.setdefault(cause, []).append(name)
        lines = (f"  {', '.join(names)}: {cause}" for cause, names in names_by_cause.items())
        return "\n".join([self.summary, *lines])


class NodePoolCreationError(NodePoolError):
    """Some pools could not be created."""


class NodePoolDeletionError(NodePoolError):
    """Some pools could not be deleted."""


class LeaseError(TpuPoolsError):
    """A lease could not be acquired or kept."""


class LeaseTimeout(LeaseError):
    """The slices were not granted in time, and no new one is held. `reasons` are from `why`."""

    def __init__(self, message: str, reasons: Iterable[Any] = ()) -> None:
        super().__init__(message)
        self.reasons = tuple(reasons)


class LeaseCancelled(LeaseError):
    """Someone other than the caller ended the wait; the text says why."""


class LeaseLost(LeaseError):
    """The lease has expired or was taken away."""


class StackError(TpuPoolsError):
    """A Pulumi command failed."""


class StackBusy(StackError):
    """Another process holds the stack's lock. `age` is in seconds."""

    def __init__(self, message: str, holder: str | None = None, age: float | None = None) -> None:
        super().__init__(message)
        self.holder = holder
        self.age = age


class PolicyViolation(StackError):
    """The policies refused the change. `violations` holds (rule, message) pairs."""

    result: "StackResult | None" = None
    """The result of the `FleetStack` command. A preview's still has the whole plan."""

    def __init__(self, message: str, violations: Iterable[tuple[str, str]] = ()) -> None:
        super().__init__(message)
        self.violations = tuple(violations)


def needs(package: str | None, extra: str | None) -> str:
    """The message for a package that the light install lacks."""
    light = f"tpu-pools-light with its extra [{extra}], or " if extra else ""
    return f"needs {package}, which is missing; install {light}tpu-pools in full"
