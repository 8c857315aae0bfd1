"""A program's own check of its fleets against the stack's policy, which needs no flag."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import pulumi

from tpu_policies.reading import declared
from tpu_policies.subjects import Fleet, whole_stack
from tpu_pools.errors import PolicyViolation
from tpu_pools.report.plan_data import Review, Violation
from tpu_pools.resources import side_channel
from tpu_pools.resources.outputs import masked, resolved
from tpu_pools.resources.policy_files import PolicyFiles
from tpu_pools.resources.props import Props
from tpu_pools.resources.stack_file import policy_file_of, project_above
from tpu_pools.spec.deferred import has_unknowns
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.values import without_markup

if TYPE_CHECKING:
    from tpu_policies.policy import Policy, Verdict

_OnReview = Callable[[Review], None]
_PATIENCE = 60.0
"""Seconds that a fleet waits for the rest of its stack, which may be waiting for that fleet."""


class _Check:
    """The policy check of one run of a program. Fleets are keyed by order of declaration."""

    def __init__(self, files: PolicyFiles, on_review: _OnReview | None) -> None:
        self._files, self._on_review = files, on_review
        self._fleets: dict[int, Fleet] = {}
        self._unresolved: set[int] = set()
        """The fleets that wait for Outputs. Until then they count only in the stack's sum."""
        self._verdicts: dict[int, Verdict] = {}
        self._warned: set[str] = set()

    def admit(self, spec: FleetSpec) -> Awaitable[None]:
        index, wire = len(self._fleets), spec.to_wire()
        if has_unknowns(wire):
            self._unresolved.add(index)
            spec = FleetSpec.parse(masked(wire))
        self._fleets[index] = declared(spec)
        return self._judge(index, wire, asyncio.current_task(asyncio.get_event_loop()))

    @cached_property
    def _policy(self) -> "Policy":
        policy = self._files.load()
        if not policy.served:
            pack = os.path.relpath(self._files.pack)
            self._warn([f"{pack} does not call `serve`, so only --policy-pack runs its policies"])
        return policy

    async def _judge(self, index: int, wire: Props, program: "asyncio.Task[Any] | None") -> None:
        """Raise PolicyViolation if any fleet that is known by now breaks a rule."""
        if index in self._unresolved:
            self._fleets[index] = declared(FleetSpec.parse(await resolved(wire)))
            self._unresolved.remove(index)
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                # A blocking invoke lets this run while the program has fleets yet to declare.
                while _is_running(program) or self._stack_has_to_wait():  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
        verdicts = [*self._fleet_verdicts(), self._stack_verdict(self._fleets)]
        if verdicts[-1].put_off and self._unresolved:
            verdicts.append(self._stack_verdict(self._fleets.keys() - self._unresolved))
        self._warn(warning for verdict in verdicts for warning in verdict.warnings)
        violations = dict.fromkeys(it for verdict in verdicts for it in verdict.violations)
        if self._on_review:
            advice = (Violation(r, "advisory", why) for it in verdicts for r, why in it.advice)
            refusals = (Violation(rule, "mandatory", why) for rule, why in violations)
            self._on_review(Review(violations=(*refusals, *advice)))
        # A `FleetStack` refuses a preview itself, once it has the plan as well.
        if violations and not (self._on_review and pulumi.runtime.is_dry_run()):
            raise refusing(violations)

    def _stack_has_to_wait(self) -> bool:
        """Whether the verdict on the whole stack depends on Outputs that are yet to resolve."""
        verdict = self._stack_verdict(self._fleets) if self._unresolved else None
        return bool(verdict and verdict.put_off and not verdict.violations)

    def _fleet_verdicts(self) -> "list[Verdict]":
        for index in sorted(self._fleets.keys() - self._unresolved - self._verdicts.keys()):
            self._verdicts[index] = self._policy.judge(self._fleets[index], "set", "fleet")
        return list(self._verdicts.values())

    def _stack_verdict(self, indexes: Iterable[int]) -> "Verdict":
        return self._policy.judge(whole_stack([self._fleets[i] for i in indexes]), "stack")

    def _warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                pulumi.log.warn(without_markup(warning))


_checks: "WeakKeyDictionary[Any, _Check | None]" = WeakKeyDictionary()
"""By the root resource of each running program, since a script can run several at once."""


def use(files: PolicyFiles | None, why_none: str, on_review: _OnReview | None = None) -> None:
    """Choose the running program's policy. Call this before it declares a fleet."""
    if side_channel.is_open() and not on_review:
        on_review = _log_review
    _checks[pulumi.runtime.get_root_resource()] = _Check(files, on_review) if files else None
    if files:
        pulumi.log.info(f"Applying the policy in {os.path.relpath(files.config or files.pack)}.")
    else:
        pulumi.log.info(f"No policy applies: {why_none}.")


def admit(spec: FleetSpec) -> Awaitable[None]:
    """Add a fleet to the running program's check. The result raises if the policy refuses."""
    if (root := pulumi.runtime.get_root_resource()) not in _checks:
        # Older engines do not name the project's directory, and run the program in or below it.
        if project := project_above(Path(pulumi.get_root_directory() or "")):
            file = policy_file_of(project, pulumi.get_stack())
            files = PolicyFiles.in_project(project.parent, file)
            use(files, f"there is no {os.path.relpath(file)}")
        else:
            use(None, "the program is in no project")
    check = _checks[root]
    return check.admit(spec) if check else asyncio.sleep(0)


def refusing(violations: Collection[tuple[str, str]]) -> PolicyViolation:
    lines = (f"  {rule}: {message}" for rule, message in violations)
    return PolicyViolation("\n".join(["the policies refuse this change:", *lines]), violations)


def _log_review(review: Review) -> None:
    """Send a review to the `FleetStack` through the log: the engine may split printed lines."""
    pulumi.log.info(side_channel.line_for({"review": review}))


def _is_running(task: "asyncio.Task[Any] | None") -> bool:
    return bool(task and getattr(task.get_coro(), "cr_running", False))
