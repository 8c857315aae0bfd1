"""Checking what callers pass, before anything changes."""

from datetime import timedelta

from tpu_pools.errors import SpecError
from tpu_pools.spec.durations import seconds
from tpu_pools.spec.pool_set import PoolSet

Duration = str | float | timedelta
"""Go's form (`"1h30m"`), seconds, or a timedelta."""

_LONGEST_HOLDER = 253
_LONGEST_LEASE = 2**31 - 1


def duration(name: str, value: Duration) -> float:
    try:
        return seconds(value)
    except ValueError as error:
        raise SpecError.at(name, str(error)) from None


def optional_duration(name: str, value: Duration | None) -> float | None:
    return None if value is None else duration(name, value)


def lifetime(name: str, value: Duration) -> float:
    """How long a Lease lasts. Kubernetes counts whole seconds, and its clock is read to one."""
    if not 2 <= (length := duration(name, value)) <= _LONGEST_LEASE:
        raise SpecError.at(name, f"{value!r} is out of range; give 2s or more, such as '60s'")
    return length


def holder(value: str) -> str:
    if not (isinstance(value, str) and value.isprintable() and 0 < len(value) <= _LONGEST_HOLDER):
        fix = f"give 1 to {_LONGEST_HOLDER} printable characters, such as the job's name"
        raise SpecError.at("holder", f"{value!r} cannot be used; {fix}")
    return value


def whole(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise SpecError.at(name, f"{value!r} is not a whole number; give one, such as 4")
    return value


def within(name: str, value: int, set_name: str, spec: PoolSet, least: int | None = None) -> int:
    low, high = spec.scaling.bounds
    if least is not None and least > high:
        raise SpecError.at(name, f"set {set_name} has a maximum of {high}; raise it through Pulumi")
    if not (low if least is None else least) <= whole(name, value) <= high:
        raise SpecError.at(
            name,
            f"{value} is outside the bounds of set {set_name}, {low if least is None else least} "
            f"to {high}. Bounds change only through Pulumi.",
        )
    return value
