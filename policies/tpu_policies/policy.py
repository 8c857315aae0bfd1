"""A policy: a pack's rules at a file's levels and settings, applied as Pulumi's engine would."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from tpu_policies.config import EVERY_RULE, LEVEL_KEY, check_config, mistakes_in, read_file
from tpu_policies.families import select
from tpu_policies.packs import rules_of
from tpu_policies.rule import Rule, Scope
from tpu_policies.settings import Settings
from tpu_policies.subjects import Fleet
from tpu_pools.spec.values import read_all


@dataclass
class Verdict:
    """What a policy's rules found in a fleet or a stack."""

    violations: list[tuple[str, str]] = field(default_factory=list)
    """Violations of mandatory rules, as (rule, message)."""
    advice: list[tuple[str, str]] = field(default_factory=list)
    """Violations of advisory rules, which are among the warnings too."""
    warnings: list[str] = field(default_factory=list)
    put_off: bool = False
    """Whether a rule needs a value that is unknown."""


@dataclass(frozen=True)
class Policy:
    """A pack's rules, configured by a policy file."""

    rules: list[tuple[Rule, str, Settings]]
    """The rules that are not disabled, each with its level and its settings."""
    served: bool
    """False if the pack is not made by `serve`. The rules that ship then stand in for it."""

    @classmethod
    def load(cls, pack: Path, file: Path | None) -> Self:
        served = rules_of(pack)
        rules = served or select()
        with mistakes_in(file or pack):
            config = read_file(file) if file else {}
            if not served and isinstance(config, dict):
                config = {name: config[name] for name in (EVERY_RULE, *rules) if name in config}
            return cls(_configured(rules, check_config(config, rules)), served=bool(served))

    @property
    def may_judge_the_stack(self) -> bool:
        """Whether a stack rule may apply. The built-in ones do nothing without settings."""
        built_in = select()
        return not self.served or any(
            rule.scope == "stack" and (rule.name not in built_in or settings.model_fields_set)
            for rule, _, settings in self.rules
        )

    def judge(self, fleet: Fleet, *scopes: Scope) -> Verdict:
        """Apply the rules of the given scopes."""
        verdict = Verdict()
        for rule, level, settings in self.rules:
            if rule.scope not in scopes:
                continue
            found = rule.evaluate(fleet, settings)
            if level == "advisory":
                verdict.advice += ((rule.name, each) for each in found.violations)
                verdict.warnings += (f"{rule.name}: {each}" for each in found.violations)
            else:
                verdict.violations += ((rule.name, each) for each in found.violations)
            if found.unknown:
                verdict.put_off = True
                later = f"waits for the update, which will know {found.unknown}"
                verdict.warnings.append(f"{rule.name}: {later}")
        return verdict


def _configured(
    rules: Mapping[str, Rule], config: Mapping[str, Any]
) -> list[tuple[Rule, str, Settings]]:
    def entry(name: str) -> dict[str, Any]:
        given = config.get(name, {})
        return given if isinstance(given, dict) else {LEVEL_KEY: given}

    chosen: list[tuple[Rule, str, Settings]] = []
    for name, rule in rules.items():
        keys = {LEVEL_KEY: rule.level} | entry(EVERY_RULE) | entry(name)
        if (level := keys.pop(LEVEL_KEY)) != "disabled":
            [settings] = read_all([(name, rule.settings.parse, keys)])
            chosen.append((rule, level, settings))
    return chosen
