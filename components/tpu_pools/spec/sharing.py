"""Who gets scarce slices: teams' quotas, and the terms of preemption."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from tpu_pools.errors import Problem
from tpu_pools.spec.catalogue import generation_name
from tpu_pools.spec.fields import STRING, Duration, one_or_more
from tpu_pools.spec.model import Spec
from tpu_pools.spec.names import DEFAULT_TEAM
from tpu_pools.spec.values import dns_name, list_of, map_of, matching, show, whole

_namespace_name = matching(
    r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?",
    "a namespace",
    "use up to 63 lower-case letters, digits and hyphens",
)
_subject = matching(
    r"(user|group):\S+|serviceAccount:[a-z0-9-]+/[a-z0-9.-]+",
    "an RBAC subject",
    "write user:NAME, group:NAME or serviceAccount:NAMESPACE/NAME",
)
Subjects = Annotated[tuple[str, ...], BeforeValidator(list_of(_subject)), one_or_more(STRING)]


def _namespace(value: object) -> str:
    if type(value) in (int, float):  # Pulumi hands over 007 as 7, and 1e3 as 1000.
        raise ValueError(f"{show(value)} was read as a number, which may change it; quote it")
    return _namespace_name(value)


def _chips(value: object) -> dict[str, int]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{show(value)} names no generation; write chips as in {{v5p: 512}}")
    return map_of(generation_name, whole(0, 10**9))(value)


_Chips = Annotated[
    dict[str, int],
    BeforeValidator(_chips),
    WithJsonSchema({"type": "object", "additionalProperties": {"type": ["integer", "string"]}}),
]


def team_name(value: object) -> str:
    if (name := dns_name("a team's name", 63)(value)) == DEFAULT_TEAM:
        raise ValueError(f"{name} stands for everyone without a team; choose another name")
    return name


class Team(Spec):
    """A team's share of the fleet, in chips by generation."""

    namespaces: Annotated[
        tuple[str, ...], BeforeValidator(list_of(_namespace)), one_or_more(STRING)
    ] = Field(
        default=(),
        description="The namespaces whose pods are the team's. Each has one team. Quote one that"
        " looks like a number or date.",
    )
    members: Subjects = Field(
        default=(),
        description="The RBAC subjects that may ask in the team's name. Unset, anyone. Needs"
        " `foundation.roles`.",
    )
    guaranteed: _Chips = Field(
        default_factory=dict,
        description="Chips, by generation, for which the team is served first.",
    )
    max: _Chips = Field(
        default_factory=dict,
        description="The most chips that the team may have, by generation. One left out has no"
        " cap.",
    )

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            namespaces: Sequence[str] = (),
            members: Sequence[str] = (),
            guaranteed: Mapping[str, int] | None = None,
            max: Mapping[str, int] | None = None,
        ) -> None: ...

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, data: object) -> object:
        return {} if data is None else data

    def _check(self, stored: bool) -> Iterator[Problem]:
        for generation, chips in self.guaranteed.items():
            if chips > (cap := self.max.get(generation, chips)):
                fix = "lower the one or raise the other"
                yield Problem(f"guaranteed.{generation}", f"{chips} is above max, {cap}; {fix}")


class Preemption(Spec):
    """The operator's standing order that a set's leases may be ended for more urgent work."""

    grace: Duration = Field(
        default=300.0, description="The time from the notice to the end of the lease."
    )
    min_runtime: Duration = Field(
        default=0.0, description="A lease younger than this gets no notice."
    )

    if TYPE_CHECKING:

        def __init__(
            self, *, grace: str | float | timedelta = "5m", min_runtime: str | float | timedelta = 0
        ) -> None: ...

    @model_validator(mode="before")
    @classmethod
    def _not_a_switch(cls, data: object) -> object:
        if isinstance(data, bool | str):
            fix = "write {grace: 5m} to turn it on, or leave it out"
            raise ValueError(f"is not a switch, and cannot be {show(data)}; {fix}")
        return data
