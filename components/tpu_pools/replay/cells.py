"""The values in a table of jobs, as people and spreadsheets write them."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal

from dateutil import parser

from tpu_pools.errors import SpecError
from tpu_pools.spec.durations import seconds
from tpu_pools.spec.values import show, whole

EARLIEST, _LATEST = 1e9, 4e9
"""A number between these is read as seconds since 1970."""
NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?")
_DAY_OR_MONTH = re.compile(r"(?<![0-9:])([0-9]{1,2})([-/.]) ?([0-9]{1,2})\2 ?([0-9]{2,4})")
_NO_DATE = datetime(1, 1, 1)  # noqa: DTZ001


def plain_number(cell: str, decimal_comma: bool) -> str:
    """A number without its spreadsheet's formatting, or else the cell unchanged."""
    if re.fullmatch(r"[1-9][0-9]{0,2}[.,][0-9]{3}", cell) and (decimal_comma or "," in cell):
        raise ValueError(f"{show(cell)} may have a thousands separator; save it without one")
    grouped = re.fullmatch(
        r"[1-9][0-9]{0,2}([\s.,'])[0-9]{3}(\1[0-9]{3})*((?!\1)[.,][0-9]+)?", cell
    )
    if grouped and not NUMBER.fullmatch(cell):
        cell = cell.replace(grouped[1], "")
    if not re.fullmatch(r"[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]{1,2})?", cell):
        return cell
    number = Decimal(cell.replace(",", "."))
    if number >= EARLIEST and len(number.as_tuple().digits) <= number.adjusted():
        raise ValueError(f"{show(cell)} has lost its last digits; save it with all of them")
    return f"{number:f}"


def has_day_first(cells: Mapping[str, str]) -> bool:
    """Whether dates such as 13/12/2026 start with the day. One of them has to show the order."""
    dates = {place: it for place, cell in cells.items() if (it := _DAY_OR_MONTH.search(cell))}
    day_first = next((at for at, it in dates.items() if int(it[1]) > 12), None)
    month_first = next((at for at, it in dates.items() if int(it[3]) > 12), None)
    fix = "save the column in the form 2026-12-01 08:00"
    for place, it in dates.items():
        if len(it[4]) < 4 and (it[2] == "-" or int(it[4]) < 10):
            raise SpecError.at(place, f"in submit, {show(it.string)} may start with a year; {fix}")
    if day_first and month_first:
        raise SpecError.at(day_first, f"has the day first, and {month_first} the month; {fix}")
    for place, it in () if day_first or month_first else dates.items():
        if it[2] != "." and int(it[1]) != int(it[3]):  # With dots, the day comes first.
            why = "no date in the column shows whether the day or the month comes first"
            raise SpecError.at(place, f"in submit, {show(it.string)} is ambiguous: {why}; {fix}")
    return not month_first


def submit_time(cell: str, day_first: bool) -> float:
    """A `submit` cell, in seconds: since 1970 for a date, or else since the trace's start."""
    try:
        if NUMBER.fullmatch(cell) or re.search(r"[0-9] ?[smh]$", cell, re.IGNORECASE):
            time = float(cell) if NUMBER.fullmatch(cell) else duration(cell)
        else:
            # To dateutil, the sign in UTC+2 is POSIX's, which is the opposite.
            text, swaps = re.sub(r"(UTC|GMT) *(?=[-+])", "", cell), _DAY_OR_MONTH.search(cell)
            when = parser.parse(
                text, default=_NO_DATE, dayfirst=day_first and bool(swaps), tzinfos=_offset
            )
            time = when.replace(tzinfo=when.tzinfo or UTC).timestamp()
            if time < EARLIEST:
                raise ValueError
    except (ValueError, ArithmeticError):
        fix = "write seconds, or 2026-12-01 08:00, in UTC or with an offset such as +01:00"
        raise ValueError(f"{show(cell)} is not a time; {fix}") from None
    if not 0 <= time < _LATEST:
        raise ValueError(f"{show(cell)} is out of range; write seconds, not milliseconds")
    return time


def _offset(name: str | None, offset: int | None) -> int:
    if name not in (None, "UTC", "GMT"):  # A name such as CST stands for several zones.
        raise ValueError(name)
    return offset or 0


def duration(cell: str) -> float:
    """A `duration` cell, in seconds."""
    days = r"(?:([0-9]{1,4})(?:-| days?,? ))?"  # As Slurm, pandas and Python write them.
    if clock := re.fullmatch(days + r"([0-9]{1,5}):([0-5][0-9]):([0-5][0-9](?:\.[0-9]+)?)", cell):
        parts = zip(clock.groups("0"), (86_400, 3600, 60, 1), strict=True)
        return sum(float(amount) * unit for amount, unit in parts)
    with suppress(ValueError):
        return seconds(re.sub(r" (?=[a-z])|(?<=[a-z]) ", "", cell.lower()))
    return seconds(cell)  # For a message that quotes the cell as it is.


def count(least: int, most: int) -> Callable[[str], int]:
    return lambda cell: whole(least, most)(re.sub(r"\.0+$", "", cell))
