"""What the objects that a fleet keeps in Kubernetes have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

TICK = 1e-3
"""The step by which a stored time is advanced when it has to rise and the clock has not."""


@dataclass(frozen=True, slots=True)
class Origin:
    """The object that a value was read from.

    Writing the value back is a compare-and-swap on `uid` and `version`, and keeps whatever else
    `raw` holds, so that fields from a later release survive an earlier one.
    """

    uid: str
    version: str
    raw: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(cls, raw: Mapping[str, Any]) -> "Origin":
        return cls(raw["metadata"]["uid"], raw["metadata"]["resourceVersion"], raw)


@dataclass(frozen=True, slots=True, kw_only=True)
class Stored:
    """A value that is kept in Kubernetes. `origin` is None until it has been written."""

    KIND: ClassVar[str]
    NEWEST_FORMAT: ClassVar[int]
    """The format that is written. A reader stops at a newer one, and migrates an older one."""

    origin: Origin | None = field(default=None, compare=False, repr=False)
    damage: str | None = field(default=None, repr=False)
    """What was wrong with the object, if this value is only what could be saved of it."""
