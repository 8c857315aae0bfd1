"""A plan as data, for programs that judge it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class Action:
    """One thing that `up` would do to one pool.

    verb: One of create, delete, roll, repair, update, adopt, abandon, keep, outdated and wait.
    pool: None for a create with no name yet: a shared pool's slice, or one that awaits a delete.
    reason, kind: Why, in words, and the kind of that reason if it has one.
    deletes: Whether the pool goes, now or once it is free (its verb is then `keep`), even if
        another takes its place. False for one that only waits out its TTL, as it would anyway.
    """

    verb: str
    set: str
    pool: str | None
    reason: str
    kind: str | None = None
    deletes: bool = False


@dataclass(frozen=True)
class Totals:
    """Chips, and cost in USD an hour, before a change and once it has run its course.

    Both costs are at today's prices, so new prices cannot hide new pools. `repricing` is what a
    change of `prices` adds to `cost_after`. `chips_change` and `cost_change` are the differences.
    """

    chips_before: int = 0
    chips_after: int = 0
    cost_before: float = 0.0
    cost_after: float = 0.0
    repricing: float = 0.0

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
    """The `Totals` of the fleet's pools. "Before" is what `status` shows now.

    Costs count all of a reservation, used or not. `bills_on` is the part of `cost_after` for
    abandoned pools and for reserved chips that the fleet gives up, which Google goes on billing.
    """

    bills_on: float = 0.0


@dataclass(frozen=True)
class Setting:
    """A changed key of the config. A value is None if unset, and `[secret]` if it is a secret."""

    path: str
    before: Any
    after: Any


@dataclass(frozen=True)
class Violation:
    """A policy `rule` that the change breaks. Its `level` is `mandatory` or `advisory`."""

    rule: str
    level: str
    message: str


@dataclass(frozen=True, kw_only=True)
class Review:
    """What a change of the config would do to a stack's `fleets`.

    worst_case: The totals with every set at its maximum, surge included, on its dearest capacity.
    plan_is_known: False if the cluster was out of reach, or is yet to be made. Check it before you
        trust `actions` or `change`.
    """

    fleets: tuple[str, ...] = ()
    actions: tuple[Action, ...] = ()
    change: Change = field(default_factory=Change)
    worst_case: Totals = field(default_factory=Totals)
    settings: tuple[Setting, ...] = ()
    violations: tuple[Violation, ...] = ()
    plan_is_known: bool = True


def combined(reviews: Iterable[Review]) -> Review:
    """One review from those of a program's fleets and policies."""
    parts = list(reviews)
    return Review(
        fleets=tuple(it for part in parts for it in part.fleets),
        actions=tuple(it for part in parts for it in part.actions),
        change=sum((part.change for part in parts), Change()),
        worst_case=sum((part.worst_case for part in parts), Totals()),
        settings=tuple(it for part in parts for it in part.settings),
        violations=tuple(dict.fromkeys(it for part in parts for it in part.violations)),
        plan_is_known=all(part.plan_is_known for part in parts),
    )
