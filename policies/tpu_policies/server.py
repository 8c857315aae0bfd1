"""Rules as Pulumi policies."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial, wraps
from inspect import unwrap
from typing import Any

import grpc  # type: ignore[import-untyped]
import pulumi_policy
from google.protobuf.json_format import MessageToDict
from pulumi_policy import (
    EnforcementLevel,
    PolicyConfigSchema,
    PolicyPack,
    PolicyResource,
    ResourceValidationArgs,
    ResourceValidationPolicy,
    StackValidationArgs,
    StackValidationPolicy,
)
from pulumi_policy.proxy import UnknownValueError

from tpu_policies.config import check_config
from tpu_policies.reading import CLUSTER, TYPES, read
from tpu_policies.rule import Evaluation, Rule
from tpu_policies.subjects import Fleet, Unreadable, whole_stack
from tpu_pools.errors import SpecError
from tpu_pools.spec.deferred import UNKNOWN
from tpu_pools.spec.values import plain_data, without_markup

_Report = Callable[[str, str | None], None]
_Resource = ResourceValidationArgs | PolicyResource


class RulePack(PolicyPack):
    """A pack of rules. Like any pack, its constructor starts a server and never returns."""

    def __init__(self, name: str, rules: Mapping[str, Rule]) -> None:
        self.rules = rules
        _refuse_bad_config(rules)
        super().__init__(name, policies(rules.values()))


def policies(rules: Iterable[Rule]) -> list[pulumi_policy.Policy]:
    """The rules as policies for one `PolicyPack`, which may hold others too."""
    validator = _Validator()
    made: list[pulumi_policy.Policy] = []
    for rule in rules:
        level, schema = EnforcementLevel(rule.level), PolicyConfigSchema(rule.settings.properties())
        if rule.scope == "stack":
            validate = partial(validator.stack, rule)
            made.append(StackValidationPolicy(rule.name, rule.description, validate, level, schema))
        else:
            validate = partial(validator.resource, rule)
            made.append(
                ResourceValidationPolicy(rule.name, rule.description, validate, level, schema)
            )
    return made


class _Validator:
    def __init__(self) -> None:
        self._seen: dict[str, tuple[object, Fleet]] = {}
        """By URN, each resource's inputs and what they declare. A fleet is slow to parse."""

    def resource(self, rule: Rule, args: ResourceValidationArgs, report: _Report) -> None:
        if args.resource_type in TYPES:
            _apply(rule, lambda: self._read(args), args.get_config(), report)

    def stack(self, rule: Rule, args: StackValidationArgs, report: _Report) -> None:
        _apply(rule, lambda: self._read_stack(args.resources), args.get_config(), report)

    def _read(self, resource: _Resource) -> Fleet:
        props = _plain(resource.props), _plain(resource.provider.props if resource.provider else {})
        seen = self._seen.get(resource.urn)
        if seen is None or seen[0] != props:
            fleet = read(resource.resource_type, resource.name, *props)
            seen = self._seen[resource.urn] = props, fleet
        return seen[1]

    def _read_stack(self, resources: Iterable[PolicyResource]) -> Fleet:
        """The whole stack, read from the inputs that resource rules saw, where they saw them.

        A stack policy is given only outputs. A node pool's are largely unknown in a preview, and
        a cluster's list every pool in it, which would count those pools twice.
        """
        fleets = [
            self._seen[resource.urn][1] if resource.urn in self._seen else self._read(resource)
            for resource in resources
            if resource.urn in self._seen or resource.resource_type in {*TYPES} - {CLUSTER}
        ]
        return whole_stack(fleets)


def _apply(
    rule: Rule, subject: Callable[[], Fleet], config: Mapping[str, Any], report: _Report
) -> None:
    try:
        evaluation = rule.evaluate(subject(), rule.settings.parse(config))
    except Unreadable as error:
        evaluation = Evaluation([f"the fleet cannot be read, so it cannot be judged: {error}"])
    for violation in evaluation.violations:
        report(without_markup(violation), None)
    if evaluation.unknown:
        # Becomes an advisory, beside what was reported. The update runs the rule again.
        raise UnknownValueError(UNKNOWN, [evaluation.unknown])


def _plain(value: Any) -> Any:
    """A copy of the SDK's proxy, which raises on any unknown value, with UNKNOWN in their place."""
    return plain_data(value, _item)


def _item(container: Any, key: str | int) -> Any:
    try:
        return container[key]
    except UnknownValueError:
        return UNKNOWN


def _refuse_bad_config(rules: Mapping[str, Rule]) -> None:
    """Make the pack refuse misspelt rules and keys, which the SDK would silently drop.

    The SDK shows a policy only its own settings, so only its private servicer sees them all.
    """
    servicer: Any = pulumi_policy.policy._PolicyAnalyzerServicer
    configure = unwrap(servicer.Configure)  # A script loads a pack for each of its commands.

    @wraps(configure)
    def checked(self: object, request: Any, context: grpc.ServicerContext) -> Any:
        config = {name: MessageToDict(it.properties) for name, it in request.policyConfig.items()}
        try:
            check_config(config, rules)
        except SpecError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"in the policy file, {error}")
        return configure(self, request, context)

    servicer.Configure = checked
