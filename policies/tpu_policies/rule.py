"""A rule: a pure function that yields one sentence for each violation, with its name and level."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from inspect import cleandoc
from typing import Any, Literal, TypeVar

from tpu_policies.settings import Settings
from tpu_policies.subjects import Fleet, Pools, Unknown, Unreadable

S = TypeVar("S", bound=Settings)
Level = Literal["mandatory", "advisory"]
Scope = Literal["set", "fleet", "stack"]


@dataclass
class Evaluation:
    """What one rule found."""

    violations: list[str] = field(default_factory=list)
    unknown: str | None = None
    """A value that put part of the rule off until the update."""


@dataclass(frozen=True)
class Rule:
    """A check with its name, level and settings, as one of the decorators below makes it."""

    name: str
    description: str
    scope: Scope
    level: Level
    settings: type[Settings]
    check: Callable[[Any, Any], Iterable[str]]

    def evaluate(self, fleet: Fleet, settings: Settings) -> Evaluation:
        """Apply the rule. Each set is judged apart, so one's unknown value excuses no other."""
        evaluation = Evaluation(unknown=fleet.unknown)
        if self.scope != "set" and (fleet.unknown or not fleet.members):
            return evaluation
        subjects: Sequence[Pools | Fleet] = fleet.members if self.scope == "set" else [fleet]
        for subject in subjects:
            try:
                for sentence in self.check(subject, settings):
                    evaluation.violations.append(f"{subject.label}: {sentence}")
            except Unknown as unknown:
                evaluation.unknown = str(unknown)
            except Unreadable as error:
                evaluation.violations.append(f"{subject.label}: {error}")
            except Exception as error:
                evaluation.violations.append(f"{subject.label}: the rule failed with {error!r}")
        return evaluation


def set_rule(
    settings: type[S], level: Level = "mandatory"
) -> Callable[[Callable[[Pools, S], Iterable[str]]], Rule]:
    """Makes a rule for each set and hand-written pool, named and described as the function is."""
    return lambda check: _rule(check, "set", level, settings)


def fleet_rule(
    settings: type[S], level: Level = "mandatory"
) -> Callable[[Callable[[Fleet, S], Iterable[str]]], Rule]:
    """Makes a rule for all the pools of one resource. It blocks before any of them changes."""
    return lambda check: _rule(check, "fleet", level, settings)


def stack_rule(
    settings: type[S], level: Level = "mandatory"
) -> Callable[[Callable[[Fleet, S], Iterable[str]]], Rule]:
    """Makes a rule for all the pools of a stack."""
    return lambda check: _rule(check, "stack", level, settings)


def _rule(
    check: Callable[[Any, Any], Iterable[str]], scope: Scope, level: Level, settings: type[Settings]
) -> Rule:
    name = check.__name__.replace("_", "-")
    return Rule(name, cleandoc(check.__doc__ or name), scope, level, settings, check)


def listed(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"
