"""Getting our errors back from Pulumi, which passes on only their class's name and their text."""

import re
from collections.abc import Sequence

from tpu_pools import errors
from tpu_pools.errors import (
    NodePoolError,
    Problem,
    SpecError,
    StackError,
    TpuPoolsError,
)

_CLASSES = {
    name: value
    for name, value in vars(errors).items()
    if isinstance(value, type) and issubclass(value, TpuPoolsError)
}
_FROM_PROVIDER = re.compile(rf"\b({'|'.join(_CLASSES)}): (.*)", re.DOTALL)
_FROM_CONFIG = re.compile(r"in the config of stack \S+, (.*)", re.DOTALL)
_PROBLEM = re.compile(r'((?:[^\s"]|"[^"]*")+): (.*)', re.DOTALL)


def failure(command: str, messages: Sequence[str]) -> TpuPoolsError:
    """The error behind a failed command, from Pulumi's error messages."""
    for message in messages:
        if found := _FROM_CONFIG.search(message):
            return _rebuilt(SpecError, found[1].strip())
        if found := _FROM_PROVIDER.search(message):
            return _rebuilt(_CLASSES[found[1]], found[2].strip())
    return StackError("\n".join([f"`pulumi {command}` failed:", *messages]))


def _rebuilt(kind: type[TpuPoolsError], text: str) -> TpuPoolsError:
    """The inverse of `str(error)`."""
    # An item starts with exactly two spaces; any other line goes on with the item before it.
    head, *items = re.split(r"\n  (?=\S)", text)
    if issubclass(kind, NodePoolError):
        groups = (item.partition(": ") for item in items)
        return kind(head, {name: why for names, _, why in groups for name in names.split(", ")})
    if kind is SpecError:
        several = re.fullmatch(r"\d+ problems:", head)
        return SpecError(map(_problem, items if several else [text]))
    return kind(text)


def _problem(text: str) -> Problem:
    found = _PROBLEM.fullmatch(text)
    return Problem(found[1], found[2]) if found else Problem("", text)
