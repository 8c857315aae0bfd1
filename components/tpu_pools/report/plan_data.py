"""A plan as data, for programs that judge it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class Action:
    verb: str
    """`create`, `delete`, `roll`, `repair`, `update`, `adopt`, `abandon`, `keep`, `outdated` or
    `wait`."""
    set: str
    pool: str | None
    """None for a create that waits for a delete to make room."""
    reason: str
    kind: str | None = None
    """Of the reason."""
    deletes: bool = False
    """Whether the pool goes, now or once it is free, even if another is to take its place."""


@dataclass(frozen=True)
class Totals:
    """Costs are in USD an hour, at the prices that the fleet has now."""

    chips_before: int = 0
    chips_after: int = 0
    cost_before: float = 0.0
    cost_after: float = 0.0
    repricing: float = 0.0
    """What new `prices` add to `cost_after`."""

    @property
    def chips_change(self) -> int:
        return self.chips_after - self.chips_before

    @property
    def cost_change(self) -> float:
        return round(self.cost_after - self.cost_before, 2)

    def __add__(self, other: Self) -> Self:
        return type(self)(*(round(it + getattr(other, key), 2) for key, it in vars(self).items()))


@dataclass(frozen=True)
class Change(Totals):
    """Costs count all of a reservation, used or not."""

    bills_on: float = 0.0
    """The part of `cost_after` for abandoned pools, and reserved chips that the fleet gives up."""


@dataclass(frozen=True)
class Setting:
    """A key of the config that changes. A value is None where the key is not set."""

    path: str
    before: Any
    after: Any


@dataclass(frozen=True)
class Violation:
    rule: str
    level: str
    """`mandatory` or `advisory`."""
    message: str


@dataclass(frozen=True, kw_only=True)
class Review:
    """What a reviewer of a change needs."""

    fleets: tuple[str, ...] = ()
    actions: tuple[Action, ...] = ()
    change: Change = field(default_factory=Change)
    worst_case: Totals = field(default_factory=Totals)
    """With every set at its maximum, on its dearest capacity."""
    settings: tuple[Setting, ...] = ()
    violations: tuple[Violation, ...] = ()
    plan_is_known: bool = True
    """False if the cluster was out of reach, or is yet to be made. The rest then says nothing."""


def combined(reviews: Iterable[Review]) -> Review:
    """Of a program's fleets, and of its policies."""
    parts = list(reviews)
    return Review(
        fleets=tuple(it for each in parts for it in each.fleets),
        actions=tuple(it for each in parts for it in each.actions),
        change=sum((each.change for each in parts), Change()),
        worst_case=sum((each.worst_case for each in parts), Totals()),
        settings=tuple(it for each in parts for it in each.settings),
        violations=tuple(dict.fromkeys(it for each in parts for it in each.violations)),
        plan_is_known=all(each.plan_is_known for each in parts),
    )
