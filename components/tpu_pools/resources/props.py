"""Resource properties as a provider receives them."""

from typing import Any

from pulumi.output import Unknown

from tpu_pools.spec.deferred import UNKNOWN
from tpu_pools.spec.values import plain_number

Props = dict[str, Any]


def plain(value: Any) -> Any:
    """Whole numbers arrive as floats, and values unknown in a preview as objects."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return UNKNOWN if isinstance(value, Unknown) else plain_number(value)


def differs(old: Any, new: Any) -> bool:
    """Whether two plain values are known to differ."""
    if new == UNKNOWN:
        return False
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() != new.keys() or any(differs(old[key], new[key]) for key in new)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) != len(new) or any(map(differs, old, new))
    return bool(old != new)
