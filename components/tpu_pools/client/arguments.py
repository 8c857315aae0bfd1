"""Checking what callers pass, before anything changes."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

from tpu_pools.errors import SpecError
from tpu_pools.model.stored.ask_lease import LONGEST_DURATION
from tpu_pools.model.stored.freeze import LONGEST_REASON
from tpu_pools.model.stored.record import Record
from tpu_pools.report.usage import KEYS, By
from tpu_pools.spec.durations import seconds
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import DEFAULT_TEAM, is_relayed
from tpu_pools.spec.pool_set import PoolSet
from tpu_pools.spec.values import show, suggest

Duration = str | float | timedelta
"""Go's form (`"1h30m"`), seconds, or a timedelta."""
Since = datetime | timedelta

_LONGEST_HOLDER = 253


def duration(name: str, value: Duration | None) -> float:
    try:
        return seconds(value)
    except ValueError as error:
        raise SpecError.at(name, str(error)) from None


def optional_duration(name: str, value: Duration | None) -> float | None:
    return None if value is None else duration(name, value)


def lifetime(name: str, value: Duration | None) -> float:
    """A Lease's duration. At least 2 s, since the server's clock is read only to the second."""
    if not 2 <= (length := duration(name, value)) <= LONGEST_DURATION:
        raise SpecError.at(name, f"{show(value)} is out of range; give 2s to 168h, such as '60s'")
    return length


def holder(value: str) -> str:
    if not (isinstance(value, str) and value.isprintable() and 0 < len(value) <= _LONGEST_HOLDER):
        fix = f"give 1 to {_LONGEST_HOLDER} printable characters, such as the job's name"
        raise SpecError.at("holder", f"{show(value)} cannot be used; {fix}")
    if is_relayed(value):
        fix = "its slices come free once it is deleted, or its Workload ends or is deactivated"
        raise SpecError.at("holder", f"{show(value)} stands for a ProvisioningRequest; {fix}")
    return value


def switch(name: str, value: bool) -> bool:
    """A real boolean. Text is refused, since even "false" is true to Python."""
    if isinstance(value, str) or value not in (True, False):
        raise SpecError.at(name, f"{show(value)} is not a switch; give True or False")
    return bool(value)


def name_of(what: str, value: object) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= _LONGEST_HOLDER:
        raise SpecError.at(what, f"{show(value)} is not a name; give the {what}'s, as text")
    return value


def known_set(value: str | None, record: Record, *, optional: bool = False) -> None:
    """Check that the fleet has the set. A removed set counts for as long as it has pools."""
    if not (value is None and optional) and not record.knows(name := name_of("set", value)):
        record.live_set(name)


def among(what: str, value: str | Iterable[str], known: Sequence[str]) -> list[str]:
    """The names in `value`, which must all be `known`."""
    chosen = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    for name in chosen:
        if name not in known:
            fix = f"choose among {', '.join(known)}" if known else "it has none"
            raise SpecError.at(what, f"{show(name)} is not a pool of this lease; {fix}")
    return chosen


def reason(value: str) -> str:
    is_text = isinstance(value, str) and value.strip() and value.isprintable()
    if not (is_text and len(value.encode()) <= LONGEST_REASON):
        fix = f"say why on one line, in up to {LONGEST_REASON} bytes"
        raise SpecError.at("reason", f"{show(value)} cannot be used; {fix}")
    return value


def optional_reason(value: str | None) -> None:
    if value is not None:
        reason(value)


def owner(value: str | None) -> None:
    is_name = isinstance(value, str) and value.isprintable() and 0 < len(value.encode()) <= 63
    if not (value is None or is_name):
        fix = "give 1 to 63 printable characters, such as the script's name"
        raise SpecError.at("owner", f"{show(value)} cannot be used; {fix}")


def _days_ago(value: object) -> timedelta | None:
    """Parse a number of days such as `30d`, a unit that Go's durations lack."""
    found = isinstance(value, str) and re.fullmatch(r"([0-9]{1,5})d", value.strip())
    return timedelta(days=int(found[1])) if found else None


def since(name: str, value: Duration | date) -> Since:
    """A time, or how long ago. Text without an offset is in UTC."""
    if isinstance(value, date):
        return value if isinstance(value, datetime) else datetime.combine(value, time(), UTC)
    with suppress(ValueError):
        if isinstance(value, str) and "-" in value:
            moment = datetime.fromisoformat(value.strip())
            return moment.replace(tzinfo=moment.tzinfo or UTC)
        return timedelta(seconds=seconds(value)) if (ago := _days_ago(value)) is None else ago
    fix = "write how long ago, as in 12h or 30d, or a time, as in 2026-12-01 or 2026-12-01T08:00"
    raise SpecError.at(name, f"{show(value)} cannot be used; {fix}")


def days(
    first: date | str | None, last: date | str | None
) -> tuple[date | timedelta | None, date | None]:
    """The `since` and `until` of `usage`."""
    start, end = _days_ago(first) or _day("since", first), _day("until", last)
    if isinstance(start, date) and end and start > end:
        raise SpecError.at("since", f"{start} is after until, {end}; swap them")
    return start, end


def usage_keys(by: By | Sequence[By]) -> list[By]:
    keys: Any = list(by) if isinstance(by, list | tuple) else [by]
    if not keys or any(key not in KEYS for key in keys):
        raise SpecError.at("by", f"{show(by)} cannot be used; give any of {', '.join(KEYS)}")
    return list(dict.fromkeys(keys))


def _day(name: str, value: date | str | None) -> date | None:
    if value is None or isinstance(value, date):
        return value.date() if isinstance(value, datetime) else value
    try:
        return date.fromisoformat(value.strip())
    except (ValueError, AttributeError):
        raise SpecError.at(name, f"{show(value)} is not a date; write it as 2026-12-01") from None


def priority(value: int) -> int:
    if abs(whole("priority", value)) >= 2**63:
        raise SpecError.at("priority", "is out of range; give a number that fits 64 bits")
    return value


def whole(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise SpecError.at(name, f"{show(value)} is not a whole number; give one, such as 4")
    return value


def team(value: str | None, fleet: FleetSpec) -> str:
    if value in (None, DEFAULT_TEAM):
        return DEFAULT_TEAM
    if (name := name_of("team", value)) not in fleet.teams:
        fix = suggest(name, fleet.teams) if fleet.teams else "declare it under `teams`"
        raise SpecError.at("team", f"fleet {fleet.fleet} has no team {show(name)}; {fix}")
    return name


def within_cap(name: str, slices: int, spec: PoolSet, team: str, fleet: FleetSpec) -> None:
    """Check that `slices` fit under the team's maximum."""
    chips, generation = slices * spec.shape.chips, spec.shape.generation
    if (cap := fleet.cap(team, generation)) is not None and chips > cap:
        what = f"{slices} is {chips} {generation} chips, and team {team} has a max of {cap}"
        raise SpecError.at(name, f"{what}; ask for fewer, or raise it through Pulumi")


def within(name: str, value: int, set_name: str, spec: PoolSet, least: int | None = None) -> None:
    """Check a size against the set's bounds. `least` stands in for the set's minimum."""
    low, high = spec.scaling.bounds[0] if least is None else least, spec.scaling.largest[1]
    if least is not None and least > high:
        raise SpecError.at(name, f"set {set_name} has a maximum of {high}; raise it through Pulumi")
    if not low <= whole(name, value) <= high:
        what = f"{value} is outside the bounds of set {set_name}, {low} to {high}"
        raise SpecError.at(name, f"{what}. Bounds change only through Pulumi.")
