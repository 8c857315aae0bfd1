"""Reading jobs from a table, as spreadsheets and schedulers save one, or from `history --json`."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from difflib import get_close_matches
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit

from tpu_pools.errors import SpecError
from tpu_pools.replay import cells
from tpu_pools.replay.from_history import jobs_in_history
from tpu_pools.replay.job import Job
from tpu_pools.spec.fields import MAX_POOLS
from tpu_pools.spec.values import clipped, read_all, show, suggest

_MOST_BYTES, _MOST_JOBS, _MOST_TITLE_ROWS, _MOST_CELLS = 50_000_000, 200_000, 20, 10_000_000
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]
_SEPARATORS = ",;\t|"
_REQUIRED = ("submit", "duration", "slices")
_COLUMNS = (*_REQUIRED, "set", "priority", "team")
_A_MONDAY = datetime(2024, 1, 1, tzinfo=UTC).timestamp()
"""Where a trace in plain seconds starts. It matters only to schedules."""
_NOT_SECONDS = (
    ("submit", 40_000, 55_000, "a spreadsheet's date", "2026-12-01 08:00"),
    ("submit", 20_000_000, 21_000_000, "a date", "2026-12-01 08:00"),
    ("duration", 0, 1, "a spreadsheet's share of a day", "1:30:00"),
)
"""Ranges that suggest another unit, if a whole column of bare numbers lies within one."""
_Row = Mapping[str, str]


def read_jobs(path: Path, columns: Iterable[str] = ()) -> list[Job]:
    """The jobs in a CSV file, or in the output of `history --json` (see `jobs_in_history`).

    The file may have up to 200,000 rows, 10 million cells and 50 MB, in UTF-8, UTF-16 or
    Windows-1252, separated by commas, semicolons, tabs or bars. Its columns are:

    submit: Seconds, an offset such as `90m`, or a time such as `2026-12-01 08:00`, in UTC unless it
        names an offset. For schedules, seconds count from a Monday at 00:00 UTC.
    duration: `5400`, `90m`, `1:30:00` or, with days, `1-02:00:00`.
    slices: How many, all at once.
    set, priority, team: Optional, but a fleet of several sets needs `set`.

    Each of `columns`, such as `duration=Elapsed`, names the file's column for one of these. Letter
    case, spaces, empty rows, other columns, the order of rows and a title above the header do not
    matter. The rows that Slurm's `sacct` adds for a job's steps are left out by their `JobID`.

    A value that could be misread raises `SpecError` with its row: `5,400`, or `1/2/2026` unless
    another date shows whether the day comes first. So does a column of bare numbers that all look
    like a spreadsheet's dates (40,000 to 55,000), like `20261201`, or like shares of a day (under
    1). If they really are seconds, write one with its unit, as in `46357s`.
    """
    names = _names(columns)
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise SpecError.at(str(path), f"cannot be read: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise SpecError.at(str(path), f"is over {_MOST_BYTES:,} bytes; replay a part of it")
    text = UnicodeDammit(data, user_encodings=_ENCODINGS).unicode_markup or ""
    if "\0" in text:
        raise SpecError.at(str(path), "is not text; save it as CSV in UTF-8")
    try:
        is_json = text.lstrip()[:1] == "{"
        jobs = [*jobs_in_history(text, path)] if is_json else _from_table(text, path, names)
    except csv.Error as error:
        raise SpecError.at(str(path), f"is not CSV ({error}); save it as CSV in UTF-8") from None
    if not jobs:
        raise SpecError.at(str(path), "has no jobs; add a row for each")
    return jobs


def _names(columns: Iterable[str]) -> dict[str, str]:
    names = {}
    for text in columns:
        ours, _, theirs = (part.strip().lower() for part in text.partition("="))
        if not theirs or ours in names:
            fix = "name each column once, as in duration=Elapsed"
            raise SpecError.at("--column", f"{show(text)} cannot be used; {fix}")
        if ours not in _COLUMNS:
            raise SpecError.at("--column", f"jobs have no {show(ours)}; {suggest(ours, _COLUMNS)}")
        names[ours] = theirs
    return names


def _from_table(text: str, path: Path, names: Mapping[str, str]) -> list[Job]:
    if max(map(text.count, _SEPARATORS)) > _MOST_CELLS:
        raise SpecError.at(str(path), f"has over {_MOST_CELLS:,} cells; keep the columns of jobs")
    separator, first, header = _header(text, path, names)
    at = {key: header.index(it) for key in _COLUMNS if (it := names.get(key, key)) in header}
    marks = ("jobid", "jobidraw", *["jobname"] * (separator == "|"))
    at |= next(({it: header.index(it)} for it in marks if it in header), {})
    rows: dict[str, _Row] = {}
    # An empty row is added, which only an open quote can swallow.
    lines = islice(_rows(text.rstrip("\r\n") + "\n\n", separator), first, None)
    row: list[str] = []
    for number, row in enumerate(lines, first + 1):
        if number > first + _MOST_JOBS + 1:
            raise SpecError.at(str(path), f"has over {_MOST_JOBS:,} rows; replay a part of it")
        place, padded = f"{path}, row {number}", row + [""] * (len(header) - len(row))
        if any(cell for i, cell in enumerate(row) if i >= len(header) or not header[i]):
            fix = "name the column, or quote a cell's commas"
            raise SpecError.at(place, f"has a cell under no column; {fix}")
        if any(row):
            rows[place] = {key: padded[i] for key, i in at.items() if padded[i]}
    if row:
        raise SpecError.at(place, "has an open quote; close it")
    return _jobs(dict(_without_steps(rows)), decimal_comma=separator == ";")


def _without_steps(rows: Mapping[str, _Row]) -> Iterator[tuple[str, _Row]]:
    """The rows without Slurm's job steps: `sacct` follows job 7 with 7.batch, 7.0 and so on."""
    ids = {place: it.get("jobid") or it.get("jobidraw", "") for place, it in rows.items()}
    known = set(ids.values())
    for place, row in rows.items():
        if row.get("jobname") in ("batch", "extern"):
            raise SpecError.at(place, "may be a step of a job; add the column JobID, which tells")
        job, is_step, _ = ids[place].partition(".")
        if not (is_step and job in known):
            yield place, {key: cell for key, cell in row.items() if key in _COLUMNS}


def _jobs(rows: Mapping[str, _Row], decimal_comma: bool) -> list[Job]:
    day_first = cells.has_day_first({place: it.get("submit", "") for place, it in rows.items()})
    readers: Mapping[str, Callable[[str], Any]] = {
        "submit": partial(cells.submit_time, day_first=day_first),
        "duration": cells.duration,
        "slices": cells.count(1, MAX_POOLS),
        "priority": cells.count(-(2**32), 2**32),
    }

    def job(place: str, row: Any) -> Job:
        if missing := [key for key in _REQUIRED if key not in row]:
            raise ValueError(f"has no {missing[0]}; fill it in, or remove the row")
        values = {}
        for key, cell in row.items():
            try:
                text = cells.plain_number(cell, decimal_comma) if key in _REQUIRED else cell
                values[key] = readers.get(key, str.lower)(text)
            except ValueError as error:
                raise ValueError(f"in {key}, {error}") from None
        return Job(place=place, **values)

    jobs = read_all((place, partial(job, place), row) for place, row in rows.items())
    _check_units(rows)
    relative = [it for it in jobs if it.submit < cells.EARLIEST]
    if relative and (dated := next((it for it in jobs if it.submit >= cells.EARLIEST), None)):
        why = f"has a date, and {relative[0].place} seconds; use one kind"
        raise SpecError.at(dated.place, why)
    return [replace(it, submit=it.submit + _A_MONDAY) for it in relative] or jobs


def _rows(text: str, separator: str) -> Iterator[list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    return ([cell.strip() for cell in row] for row in reader)


def _header(text: str, path: Path, names: Mapping[str, str]) -> tuple[str, int, list[str]]:
    """The separator, the number of the header's row, and its names."""
    wanted = {key: key for key in _REQUIRED} | dict(names)
    rows = [
        (separator, number, row)
        for separator in _SEPARATORS
        for number, row in enumerate(islice(_rows(text[:100_000], separator), _MOST_TITLE_ROWS), 1)
        if any(row)
    ]
    if not rows:
        raise SpecError.at(str(path), "has no header; give the columns submit, duration and slices")

    def likeness(row: Sequence[str]) -> tuple[int, int]:
        """How much a row looks like the header. Rows with every name tie, so the first wins."""
        found = len({*map(str.lower, row)} & {*wanted.values()})
        return found, sum(map(bool, row)) * (found < len({*wanted.values()}))

    separator, number, row = max(rows, key=lambda it: likeness(it[2]))
    header, place = [cell.lower() for cell in row], f"{path}, row {number}"
    if missing := [key for key, name in wanted.items() if name not in header]:
        found = clipped(", ".join(filter(None, row)), 400)
        lacks, fix = " or ".join(wanted[key] for key in missing), f"--column {missing[0]}=NAME"
        raise SpecError.at(
            place, f"has the columns {found}, and no {lacks}; say which is which, as in {fix}"
        )
    _check_header(header, place, {key: names.get(key, key) for key in _COLUMNS})
    return separator, number, header


def _check_header(header: Sequence[str], place: str, names: Mapping[str, str]) -> None:
    """Refuse a repeated column, or one that looks like a misspelling of ours."""
    absent = [name for name in names.values() if name not in header]
    for name in header:
        if name in names.values() and header.count(name) > 1:
            raise SpecError.at(place, f"has two columns {show(name)}; keep one")
        if name not in names.values() and (near := get_close_matches(name[:80], absent, 1, 0.8)):
            raise SpecError.at(place, f"has a column {show(name)}; did you mean {near[0]}?")


def _check_units(rows: Mapping[str, _Row]) -> None:
    for key, least, most, what, example in _NOT_SECONDS:
        found = [row[key].replace(",", ".") for row in rows.values()]
        if found and all(cells.NUMBER.fullmatch(it) and least < float(it) < most for it in found):
            fix = f"save the column in the form {example}, or write {found[0]}s for seconds"
            raise SpecError.at(next(iter(rows)), f"in {key}, {show(found[0])} may be {what}; {fix}")
