"""Resource properties as a provider receives them."""

from functools import reduce
from operator import getitem
from typing import Any

import pulumi

from tpu_pools.spec.deferred import UNKNOWN
from tpu_pools.spec.values import plain_data

Props = dict[str, Any]

STACK, SIGN_IN = "stack", "signInAsStack"
"""Keys for the stack's name. `SIGN_IN` is set only if its config says whom to sign in as."""
SECRETS = "secretPaths"
"""The key for the paths of a Batch's secrets, which a provider receives unmarked."""


def without_secrets(data: Any, *batches: Props) -> Any:
    """Plain data, with each secret of these Batches masked in its text."""
    found = (
        reduce(getitem, path, plain(it["fleet"]))
        for it in batches
        for path in plain(it.get(SECRETS, []))
    )
    secrets = sorted(filter(None, map(str, found)), key=len, reverse=True)

    def mask(container: Any, key: Any) -> Any:
        value = container[key]
        for secret in secrets if isinstance(value, str) else ():
            value = value.replace(secret, "[secret]")
        return value

    return plain_data(data, mask) if secrets else data


def plain(value: Any) -> Any:
    """Plain data, with ints for the engine's whole floats and `UNKNOWN` for its unknowns."""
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
