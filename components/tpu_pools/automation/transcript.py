"""Following one Pulumi command through the engine's events."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pulumi import automation as auto

from tpu_pools.automation.failures import failure
from tpu_pools.automation.results import Event, SetResult, StackResult
from tpu_pools.errors import TpuPoolsError
from tpu_pools.report.plan_data import Action, Change
from tpu_pools.resources import side_channel

_WARNING = "warning: "


class Transcript:
    def __init__(self, tell: Callable[[Event], None]) -> None:
        self._tell = tell
        self.output: list[str] = []
        self.raised: TpuPoolsError | None = None
        """An inline program's own error, which need not be read back from text."""
        self._plan: list[str] = []
        self._warnings: list[str] = []
        self._errors: list[str] = []
        self._violations: list[tuple[str, str]] = []
        self._changes: dict[str, int] = {}
        self._outputs: Mapping[str, Any] = {}
        self._plans: list[dict[str, Any]] = []
        """One for each fleet of the program."""
        self._fields: dict[str, Any] = {}
        """Those of the next line."""

    def on_event(self, event: auto.EngineEvent) -> None:
        if diagnostic := event.diagnostic_event:
            self._diagnosed(diagnostic.severity, diagnostic.message.rstrip())
        elif policy := event.policy_event:
            self._judged(policy)
        elif summary := event.summary_event:
            counts = {auto.OpType(op).value: n for op, n in summary.resource_changes.items()}
            self._changes = {op: count for op, count in counts.items() if op != "same"}
        elif (done := event.res_outputs_event) and done.metadata.type == "pulumi:pulumi:Stack":
            self._outputs = (done.metadata.new and done.metadata.new.outputs) or {}

    def warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.append(message)
            self._tell(Event("warning", message))

    def result(self, *, with_sets: bool) -> StackResult:
        return StackResult(
            sets=self._sets() if with_sets else {},
            changes=self._changes,
            plan=tuple(self._plan),
            warnings=tuple(self._warnings),
            output="\n".join(line for line in self.output if side_channel.MARK not in line),
            actions=tuple(Action(**it) for plan in self._plans for it in plan["actions"] or ()),
            change=sum((Change(**plan.get("change", {})) for plan in self._plans), Change()),
            plan_is_known=all(plan["actions"] is not None for plan in self._plans),
        )

    def error(self, command: str, stderr: str) -> TpuPoolsError:
        messages = list(filter(None, [*self._errors, stderr.strip()]))
        return self.raised or failure(command, messages, self._violations)

    def _diagnosed(self, severity: str, message: str) -> None:
        if severity == "error":
            self._errors.append(message)
        elif severity == "warning":
            self.warn(message)
        elif severity != "debug":
            for line in filter(str.strip, message.splitlines()):
                self._printed(line)

    def _printed(self, line: str) -> None:
        fields, self._fields = self._fields, {}
        if (data := side_channel.data_in(line)) is not None:
            self._plans += [data.pop("plan")] if "plan" in data else []
            self._fields = data
            return
        if line.lstrip().startswith(_WARNING):
            self.warn(line.lstrip().removeprefix(_WARNING))
            return
        in_plan = bool(self._plan) and line.startswith("  ")
        if in_plan or line.startswith("Plan for fleet "):
            self._plan.append(line)
        self._tell(Event("progress", line, **fields))

    def _judged(self, policy: auto.PolicyEvent) -> None:
        # The first line is the rule's description, which is the same for every violation.
        description, _, message = policy.message.strip().partition("\n")
        rule, message = policy.policy_name, message or description
        if policy.enforcement_level == "advisory":
            self.warn(f"{rule}: {message}")
        else:
            self._violations.append((rule, message))

    def _sets(self) -> dict[str, SetResult]:
        # A program of the user's own may export something else under this name.
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            return {name: SetResult.from_output(it) for name, it in self._outputs["sets"].items()}
        return {}
