"""What a stack's commands report: while they run, and when they are done."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from tpu_pools.report.plan_data import Review

EventKind = Literal["progress", "warning", "waiting", "recovered"]


@dataclass(frozen=True)
class Event:
    """One message from a running command. `waiting` and `recovered` are about the stack's lock."""

    kind: EventKind
    message: str
    set: str | None = None
    pool: str | None = None
    reason: str | None = None
    """The kind of its reason, such as `backing-off`."""
    counts: Mapping[str, int] | None = field(default=None, hash=False)
    """Numbers of pools: `running`, `target`, `creating`, `deleting` and `updating`."""

    def __str__(self) -> str:
        return self.message if self.kind == "progress" else f"{self.kind}: {self.message}"


@dataclass(frozen=True, kw_only=True)
class SetResult:
    """A set's entry in the stack output `sets`."""

    target: int
    running: int
    pools: list[str]
    retained: dict[str, str]
    """Pools that are to be deleted but are in use, each with its holder."""
    chips: int
    node_selector: dict[str, str]

    @classmethod
    def from_output(cls, output: Mapping[str, Any]) -> Self:
        return cls(
            target=int(output["target"]),
            running=int(output["running"]),
            pools=list(output["pools"]),
            retained=dict(output["retained"]),
            chips=int(output["chips"]),
            node_selector=dict(output["nodeSelector"]),
        )


@dataclass(frozen=True, kw_only=True)
class StackResult(Review):
    """The result of `preview`, `up` or `destroy`."""

    sets: Mapping[str, SetResult]
    """Empty after `preview` and `destroy`."""
    changes: Mapping[str, int]
    """Pulumi's resources, counted by `create`, `update`, `delete` and so on. Not pools."""
    plan: tuple[str, ...]
    """The plan for the pools, line by line."""
    warnings: tuple[str, ...]
    output: str
    """All that Pulumi printed."""

    @property
    def changed(self) -> bool:
        return bool(self.changes)
