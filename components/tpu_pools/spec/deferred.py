"""Values that Pulumi has yet to resolve: an Output in a program, a marker in a preview.

An Output answers every attribute and cannot be printed or iterated, so only its type is examined.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

UNKNOWN = "04da6b54-80e4-46f7-96ec-b56ff0331ba9"


class Deferred(Protocol):
    """A Pulumi Output, described without importing Pulumi."""

    def apply(self, func: Callable[[Any], Any], /) -> Any: ...


def is_deferred(value: object) -> bool:
    return value == UNKNOWN if isinstance(value, str) else hasattr(type(value), "apply")


def or_unknown(value: str) -> str:
    """The value, with the marker standing in for an Output, so that it is safe to use as text."""
    return UNKNOWN if is_deferred(value) else value


def has_unknowns(wire: object) -> bool:
    """Whether anything in this plain data is still to be resolved."""
    if isinstance(wire, Mapping):
        return any(map(has_unknowns, wire.values()))
    if isinstance(wire, list | tuple):
        return any(map(has_unknowns, wire))
    return is_deferred(wire)
