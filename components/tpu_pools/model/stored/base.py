"""What the objects that a fleet keeps in Kubernetes have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

FORMAT = 1
"""The version of every stored format. Adding a field that old readers may ignore keeps it."""


@dataclass(frozen=True, slots=True)
class Origin:
    """The object that a value was read from.

    Writing the value back is a compare-and-swap on `uid` and `version`, and keeps whatever else
    `raw` holds, so that fields from a later release survive an earlier one.
    """

    uid: str
    version: str
    raw: Mapping[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Stored:
    """A value with a home in Kubernetes. `origin` is None until it has been written."""

    origin: Origin | None = field(default=None, compare=False, repr=False)
