"""Resource properties as a provider receives them."""

from typing import Any

import pulumi

from tpu_pools.spec.deferred import UNKNOWN
from tpu_pools.spec.values import plain_data

Props = dict[str, Any]

STACK, SIGN_IN = "stack", "signInAsStack"
"""Both name the stack. The second is there only if its config says whom to sign in as."""


def plain(value: Any) -> Any:
    """Whole numbers arrive as floats, and values unknown in a preview as objects."""
    return plain_data(_marked(value), lambda container, key: _marked(container[key]))


def _marked(value: object) -> object:
    return UNKNOWN if isinstance(value, type(pulumi.UNKNOWN)) else value


def differs(old: Any, new: Any) -> bool:
    """Whether two plain values are known to differ."""
    if new == UNKNOWN:
        return False
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() != new.keys() or any(differs(old[key], new[key]) for key in new)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) != len(new) or any(map(differs, old, new))
    return bool(old != new)
