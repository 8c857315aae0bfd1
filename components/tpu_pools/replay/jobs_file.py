"""Reading jobs from a table, as spreadsheets and scripts save one, or from `history --json`."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from difflib import get_close_matches
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from tpu_pools.errors import SpecError
from tpu_pools.model.stored.entry import ENDS
from tpu_pools.replay.job import Job
from tpu_pools.spec.durations import seconds
from tpu_pools.spec.fields import MAX_POOLS
from tpu_pools.spec.names import DEFAULT_TEAM
from tpu_pools.spec.values import read_all, show, whole

_MOST_BYTES, _MOST_JOBS, _MOST_TITLE_ROWS = 50_000_000, 200_000, 20
_REQUIRED = ("submit", "duration", "slices")
_A_MONDAY = datetime(2024, 1, 1, tzinfo=UTC).timestamp()
"""Where a trace in plain seconds starts. It matters only to schedules."""
_EARLIEST, _LATEST = 1e9, 4e9
"""Between these, a number is seconds since 1970."""
_NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?")
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y")
"""Only those in which the day cannot be taken for the month."""
_NOT_SECONDS = (
    ("submit", 40_000, 55_000, "a spreadsheet's date", "2026-12-01 08:00"),
    ("submit", 20_000_000, 21_000_000, "a date", "2026-12-01 08:00"),
    ("duration", 0, 1, "a spreadsheet's share of a day", "1:30:00"),
)
"""A column of bare numbers that all lie between two of these may be in another unit."""


def read_jobs(path: Path) -> list[Job]:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise SpecError.at(str(path), f"is over {_MOST_BYTES:,} bytes; replay a part of it")
        text = data.decode("utf-8-sig")
        jobs = _from_history(text, path) if text.lstrip()[:1] == "{" else _from_table(text, path)
    except OSError as error:
        raise SpecError.at(str(path), f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SpecError.at(str(path), "is not UTF-8 text; save it as CSV in UTF-8") from None
    except csv.Error as error:
        raise SpecError.at(str(path), f"is not CSV ({error}); save it as CSV in UTF-8") from None
    if not jobs:
        raise SpecError.at(str(path), "has no jobs; add a row for each")
    return jobs


def _from_table(text: str, path: Path) -> list[Job]:
    separator, first, header = _header(text, path)
    # An empty row is added, which only an open quote can swallow.
    lines = _rows(text.rstrip("\r\n") + "\n\n", separator)
    rows = list(islice(lines, first, first + _MOST_JOBS + 2))
    if len(rows) > _MOST_JOBS + 1:
        raise SpecError.at(str(path), f"has over {_MOST_JOBS:,} rows; replay a part of it")
    if rows and rows[-1]:
        raise SpecError.at(f"{path}, row {first + len(rows)}", "has an open quote; close it")
    places = {f"{path}, row {first + 1 + i}": row for i, row in enumerate(rows) if any(row)}
    read = partial(_job, header=header, decimal_comma=separator == ";")
    jobs = read_all((place, partial(read, place), row) for place, row in places.items())
    _check_units(places, header)
    relative = [job for job in jobs if job.submit < _EARLIEST]
    if relative and (dated := next((job for job in jobs if job.submit >= _EARLIEST), None)):
        raise SpecError.at(
            dated.place, f"has a date, and {relative[0].place} seconds; use one kind"
        )
    return [replace(job, submit=job.submit + _A_MONDAY) for job in relative] or jobs


def _rows(text: str, separator: str) -> Iterator[list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    return ([cell.strip() for cell in row] for row in reader)


def _header(text: str, path: Path) -> tuple[str, int, list[str]]:
    """The separator, the number of the header's row, and its names."""
    for separator in ",;\t|":
        for number, row in enumerate(islice(_rows(text, separator), _MOST_TITLE_ROWS), 1):
            names = [cell.lower() for cell in row]
            if set(_REQUIRED) <= set(names):
                _check_header(names, f"{path}, row {number}")
                return separator, number, names
    wanted = "the columns submit, duration and slices"
    raise SpecError.at(
        str(path), f"has no header in its first {_MOST_TITLE_ROWS} rows; give {wanted}"
    )


def _check_header(names: Sequence[str], place: str) -> None:
    """Other columns are ignored, unless they look like a slip."""
    for name in names:
        if name in _READERS and names.count(name) > 1:
            raise SpecError.at(place, f"has two columns {show(name)}; keep one")
        near = get_close_matches(name[:80], _READERS.keys() - set(names), n=1, cutoff=0.8)
        if name not in _READERS and near:
            raise SpecError.at(place, f"has a column {show(name)}; did you mean {near[0]}?")


def _check_units(rows: Mapping[str, Sequence[str]], header: Sequence[str]) -> None:
    for key, least, most, what, example in _NOT_SECONDS:
        cells = [row[header.index(key)].replace(",", ".") for row in rows.values()]
        if cells and all(_NUMBER.fullmatch(it) and least < float(it) < most for it in cells):
            fix = f"save the column in the form {example}, or write {cells[0]}s for seconds"
            raise SpecError.at(next(iter(rows)), f"in {key}, {show(cells[0])} may be {what}; {fix}")


def _job(place: str, row: Sequence[str], header: Sequence[str], decimal_comma: bool) -> Job:
    named = dict(zip(header, row, strict=False))
    if any(row[len(header) :]) or named.get(""):
        raise ValueError("has a cell under no column; name the column, or quote a cell's commas")
    cells = {key: named[key] for key in _READERS if named.get(key)}
    if missing := [key for key in _REQUIRED if key not in cells]:
        raise ValueError(f"has no {missing[0]}; fill it in, or remove the row")
    values = {}
    for key, cell in cells.items():
        try:
            values[key] = _READERS[key](_plain(cell, decimal_comma) if key in _REQUIRED else cell)
        except ValueError as error:
            raise ValueError(f"in {key}, {error}") from None
    return Job(place=place, **values)


def _plain(cell: str, decimal_comma: bool) -> str:
    """A number without its spreadsheet's formatting. Anything else stays as it is."""
    if re.fullmatch(r"[1-9][0-9]{0,2}([.,][0-9]{3})+", cell) and (decimal_comma or "," in cell):
        raise ValueError(f"{show(cell)} may have a thousands separator; save it without one")
    if re.fullmatch(r"[1-9][0-9]{0,2}(\s[0-9]{3})+([.,][0-9]+)?", cell):
        cell = "".join(cell.split())
    if not re.fullmatch(r"[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]{1,2})?", cell):
        return cell
    number = Decimal(cell.replace(",", "."))
    if number >= _EARLIEST and len(number.as_tuple().digits) <= number.adjusted():
        raise ValueError(f"{show(cell)} has lost its last digits; save it with all of them")
    return f"{number:f}"


def _moment(cell: str) -> float:
    try:
        time = float(cell) if _NUMBER.fullmatch(cell) else _offset_or_date(cell)
    except ValueError:
        raise ValueError(
            f"{show(cell)} is not a time; write seconds, or 2026-12-01 08:00"
        ) from None
    if not 0 <= time < _LATEST:
        raise ValueError(f"{show(cell)} is out of range; write seconds, not milliseconds")
    return time


def _offset_or_date(cell: str) -> float:
    if cell.endswith(("s", "m", "h")):
        return _length(cell)
    day, *clock = re.split(r"[ T](?=[0-9]{1,2}:)", cell.removesuffix(" UTC"), maxsplit=1)
    parts = [_iso_date(day.strip()), *(re.sub(r"^(?=[0-9]:)", "0", it) for it in clock)]
    moment = datetime.fromisoformat(" ".join(parts))
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


@lru_cache(maxsize=1024)
def _iso_date(day: str) -> str:
    for form in _DATES:
        with suppress(ValueError):
            return datetime.strptime(day, form).date().isoformat()  # noqa: DTZ007
    return day


def _length(cell: str) -> float:
    days = r"(?:([0-9]{1,4})(?:-| days?,? ))?"  # As Slurm, pandas and Python write them.
    if clock := re.fullmatch(days + r"([0-9]{1,5}):([0-5][0-9]):([0-5][0-9](?:\.[0-9]+)?)", cell):
        return (
            86_400 * int(clock[1] or 0)
            + 3600 * int(clock[2])
            + 60 * int(clock[3])
            + float(clock[4])
        )
    with suppress(ValueError):
        return seconds(re.sub(r" (?=[a-z])|(?<=[a-z]) ", "", cell.lower()))
    return seconds(cell)  # For a message that quotes the cell as it is.


def _count(least: int, most: int) -> Callable[[str], int]:
    return lambda cell: whole(least, most)(re.sub(r"\.0+$", "", cell))


_READERS: Mapping[str, Callable[[str], Any]] = {
    "submit": _moment,
    "duration": _length,
    "slices": _count(1, MAX_POOLS),
    "set": str.lower,
    "priority": _count(-(10**9), 10**9),
    "team": str.lower,
}


class _Event(msgspec.Struct):
    """What a replay needs of a `HistoryEvent`, which msgspec would read only from an array."""

    time: float
    kind: str
    set: str | None = None
    pool: str | None = None
    holder: str | None = None
    team: str | None = None


class _History(msgspec.Struct):
    events: list[_Event]


def _from_history(text: str, path: Path) -> list[Job]:
    """A job runs from a holder's first pool until it has none. The history has no waits."""
    try:
        events = sorted(msgspec.json.decode(text, type=_History).events, key=lambda it: it.time)
    except (msgspec.DecodeError, RecursionError) as error:
        raise SpecError.at(str(path), f"is not the output of `history --json`: {error}") from None
    jobs: list[Job] = []
    running: dict[tuple[str, str], Job] = {}
    pools: dict[tuple[str, str], set[str | None]] = defaultdict(set)
    for event in events:
        key = event.set or "", event.holder or ""
        if event.kind == "leased":
            pools[key].add(event.pool)
            place, team = f"{path}, holder {show(event.holder)}", event.team or DEFAULT_TEAM
            new = Job(place=place, submit=event.time, duration=0, slices=1, set=key[0], team=team)
            job = running.get(key, new)
            running[key] = replace(job, slices=max(job.slices, len(pools[key])))
        elif event.kind in ENDS and key in running:
            pools[key].discard(event.pool)
            if not pools[key]:
                job = running.pop(key)
                jobs.append(replace(job, duration=event.time - job.submit))
    return jobs + [replace(job, duration=events[-1].time - job.submit) for job in running.values()]
