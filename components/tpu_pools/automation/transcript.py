"""Reading one Pulumi command's result from the engine's events."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from pulumi import automation as auto

from tpu_pools.automation.failures import failure
from tpu_pools.automation.results import Event, SetResult, StackResult
from tpu_pools.errors import PolicyViolation, TpuPoolsError
from tpu_pools.report.plan_data import Review, Violation, combined
from tpu_pools.resources import side_channel
from tpu_pools.resources.policy_check import refusing

_WARNING = "warning: "


class Transcript:
    """What one Pulumi command has reported: its output, plan, warnings and errors."""

    def __init__(self, notify: Callable[[Event], None]) -> None:
        self._notify = notify
        self.output: list[str] = []
        self.raised: TpuPoolsError | None = None
        """An inline program's own error, which need not be read back from text."""
        self._plan: list[str] = []
        self._warnings: list[str] = []
        self._errors: list[str] = []
        self.changes: dict[str, int] = {}
        self._outputs: Mapping[str, Any] = {}
        self.reviews: list[Review] = []
        """One for each fleet of the program, and for each policy's verdict."""
        self._fields: dict[str, Any] = {}
        """`Event` fields from the side channel, for the next printed line."""

    def on_event(self, event: auto.EngineEvent) -> None:
        if diagnostic := event.diagnostic_event:
            self._on_diagnostic(diagnostic.severity, diagnostic.message.rstrip())
        elif policy := event.policy_event:
            self._on_policy(policy)
        elif summary := event.summary_event:
            counts = {auto.OpType(op).value: n for op, n in summary.resource_changes.items()}
            self.changes = {op: count for op, count in counts.items() if op != "same"}
        elif (done := event.res_outputs_event) and done.metadata.type == "pulumi:pulumi:Stack":
            self._outputs = (done.metadata.new and done.metadata.new.outputs) or {}

    def warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.append(message)
            self._notify(Event("warning", message))

    def add_plan(self, fleet: str, lines: Iterable[str], review: Review) -> None:
        self.reviews.append(review)
        for line in (f"Plan for fleet {fleet}:", *(f"  {it}" for it in lines)):
            self._on_line(line)

    def result(self, *, with_sets: bool) -> StackResult:
        return StackResult(
            sets=self._sets() if with_sets else {},
            changes=self.changes,
            plan=tuple(self._plan),
            warnings=tuple(self._warnings),
            output="\n".join(line for line in self.output if side_channel.MARK not in line),
            **vars(combined(self.reviews)),
        )

    def refusal(self) -> PolicyViolation | None:
        violations = combined(self.reviews).violations
        refused = [(it.rule, it.message) for it in violations if it.level != "advisory"]
        if not refused:
            return None
        error = refusing(refused)
        error.result = self.result(with_sets=False)
        return error

    def error(self, command: str, stderr: str) -> TpuPoolsError:
        messages = list(filter(None, [*self._errors, stderr.strip()]))
        return self.raised or self.refusal() or failure(command, messages)

    def _on_diagnostic(self, severity: str, message: str) -> None:
        if severity == "error":
            self._errors.append(message)
        elif severity == "warning":
            self.warn(message)
        elif severity != "debug":
            for line in filter(str.strip, message.splitlines()):
                self._on_line(line)

    def _on_line(self, line: str) -> None:
        fields, self._fields = self._fields, {}
        if (data := side_channel.data_in(line)) is not None:
            if "review" in data:
                self.reviews.append(msgspec.convert(data.pop("review"), Review))
            self._fields = data
            return
        if line.lstrip().startswith(_WARNING):
            self.warn(line.lstrip().removeprefix(_WARNING))
            return
        in_plan = bool(self._plan) and line.startswith("  ")
        if in_plan or line.startswith("Plan for fleet "):
            self._plan.append(line)
        self._notify(Event("progress", line, **fields))

    def _on_policy(self, policy: auto.PolicyEvent) -> None:
        # The first line is the rule's description, which is the same for every violation.
        description, _, message = policy.message.strip().partition("\n")
        rule, message = policy.policy_name, message or description
        level = "advisory" if policy.enforcement_level == "advisory" else "mandatory"
        if level == "advisory":
            self.warn(f"{rule}: {message}")
        self.reviews.append(Review(violations=(Violation(rule, level, message),)))

    def _sets(self) -> dict[str, SetResult]:
        # A program of the user's own may export something else under this name.
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            return {name: SetResult.from_output(it) for name, it in self._outputs["sets"].items()}
        return {}
