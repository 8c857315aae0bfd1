"""A schedule's windows: the hours of the week in which a set has other bounds."""

import re
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, ClassVar
from zoneinfo import ZoneInfo, available_timezones

from pydantic import BeforeValidator, Field

from tpu_pools.errors import Problem
from tpu_pools.spec.fields import STRING, PoolCount, one_or_more
from tpu_pools.spec.model import Spec
from tpu_pools.spec.values import list_of, show, text

_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAYS = tuple(name[:3] for name in _NAMES)
_DAYS_FIX = "write days such as mon-fri or [sat, sun]"


def _day(word: str) -> int:
    for number, name in enumerate(_NAMES):
        if len(word) >= len(_DAYS[number]) and name.startswith(word):
            return number
    raise ValueError(f"{show(word)} is not a day; {_DAYS_FIX}")


def _days(value: object) -> tuple[str, ...]:
    chosen: set[int] = set()
    written = " ".join(" ".join(list_of(text)(value)).lower().split())
    written = re.sub(r" ?[-\N{EN DASH}] ?| to ", "-", written)
    if not (parts := re.findall(r"[^ ,;]+", written)):
        raise ValueError(f"is empty; {_DAYS_FIX}, or leave it out for every day")
    for part in parts:
        first, dash, last = part.partition("-")
        start, end = _day(first), _day(last if dash else first)
        chosen.update((start + step) % 7 for step in range((end - start) % 7 + 1))
    return tuple(_DAYS[number] for number in sorted(chosen))


def _time(value: object) -> str:
    clock = r"([0-9]{1,2}):([0-5][0-9])(?::00)?"
    found = isinstance(value, str) and re.fullmatch(clock, value.strip())
    if not found or (time := f"{found[1]:0>2}:{found[2]}") > "24:00":
        raise ValueError(
            f'{show(value)} is not a time of day; write one such as "08:00" or "18:30", in quotes'
        )
    return time


@cache
def _zones() -> dict[str, str]:
    return {name.lower(): name for name in sorted(available_timezones() - {"localtime"})}


def _zone(value: object) -> str:
    if (name := _zones().get(text(value).strip().lower().replace(" ", "_"))) is None:
        raise ValueError(f"{show(value)} is not a time zone; write one such as Europe/Paris or UTC")
    return name


_Time = Annotated[str, BeforeValidator(_time)]


class Window(Spec):
    """Other bounds for some hours of the week. In Python `from` and `to` are `start` and `end`."""

    key_hints: ClassVar[Mapping[str, str]] = {
        "start": "write from",
        "end": "write to",
        # Between braces, YAML ends a value at its first comma.
        **{
            day: "put the days in brackets, as in days: [sat, sun]"
            for name in (*_DAYS, *_NAMES)
            for day in (name, name.title())
        },
    }

    days: Annotated[tuple[str, ...], BeforeValidator(_days), one_or_more(STRING)] = Field(
        default=_DAYS,
        description="The days on which the window opens, as in `mon-fri` or `[sat, sun]`. Unset,"
        " every day.",
    )
    start: _Time = Field(default="00:00", alias="from", description="When the window opens.")
    end: _Time = Field(
        default="24:00",
        alias="to",
        description="When the window closes: the next day, if before `from`. A time ending in"
        " `:59` includes that minute.",
    )
    timezone: Annotated[str, BeforeValidator(_zone)] = Field(
        default="UTC", description="An IANA name, such as `Europe/Paris`."
    )
    min: PoolCount | None = Field(default=None, description="The policy's `min` during the window.")
    max: PoolCount | None = Field(default=None, description="The policy's `max` during the window.")
    spare: PoolCount | None = Field(
        default=None, description="The policy's `spare` during the window."
    )
    size: PoolCount | None = Field(
        default=None, description="The policy's `size` during the window."
    )

    if TYPE_CHECKING:

        def __init__(self, **values: Any) -> None: ...

    @property
    def overrides(self) -> dict[str, int]:
        given = {key: getattr(self, key) for key in ("min", "max", "spare", "size")}
        return {key: value for key, value in given.items() if value is not None}

    def spans(self, now: float) -> Iterator[tuple[float, float]]:
        """The times at which the window opens and closes, from yesterday to a week ahead.

        A time that the clocks skip counts as an hour later, and one that they repeat as the first.
        """
        local = datetime.fromtimestamp(now, ZoneInfo(self.timezone))
        today = local.replace(hour=0, minute=0, second=0, microsecond=0, fold=0)
        overnight = timedelta(days=self.end < self.start)
        last_minute = 60 * self.end.endswith(":59")  # Whoever writes 23:59 means all of the day.
        for day in (today + timedelta(days=ahead) for ahead in range(-1, 8)):
            if _DAYS[day.weekday()] in self.days:
                yield _on(day, self.start), _on(day + overnight, self.end) + last_minute

    def is_open(self, now: float) -> bool:
        return any(start <= now < end for start, end in self.spans(now))

    def _check(self, stored: bool) -> Iterator[Problem]:
        if self.start == self.end:
            yield Problem("to", f"{self.end} is also its start; leave both out for the whole day")
        if not self.overrides:
            yield Problem("", "changes nothing; give it min, max, spare or size")


def _on(midnight: datetime, time: str) -> float:
    return (midnight + timedelta(hours=int(time[:2]), minutes=int(time[3:]))).timestamp()
