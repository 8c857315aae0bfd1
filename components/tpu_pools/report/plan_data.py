"""A plan as data, for programs that judge it."""

from dataclasses import dataclass

_DESTRUCTIVE = ("delete", "roll", "repair")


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

    @property
    def deletes(self) -> bool:
        """Whether the pool goes now, even if another is to take its place."""
        return self.verb in _DESTRUCTIVE


@dataclass(frozen=True)
class Change:
    """Costs are in USD an hour, and count all of a reservation, used or not."""

    chips_before: int = 0
    chips_after: int = 0
    cost_before: float = 0.0
    cost_after: float = 0.0

    @property
    def chips_change(self) -> int:
        return self.chips_after - self.chips_before

    @property
    def cost_change(self) -> float:
        return round(self.cost_after - self.cost_before, 2)

    def __add__(self, other: "Change") -> "Change":
        return Change(*(value + getattr(other, name) for name, value in vars(self).items()))
