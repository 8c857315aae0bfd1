"""Go's durations (`90s`, `1h30m`), held as float seconds."""

import re
from datetime import timedelta
from decimal import Decimal

from tpu_pools.spec.values import show

_SECOND = 10**9
_NANOSECONDS = {
    "ns": 1,
    "us": 10**3,
    "\N{MICRO SIGN}s": 10**3,
    "\N{GREEK SMALL LETTER MU}s": 10**3,
    "ms": 10**6,
    "s": _SECOND,
    "m": 60 * _SECOND,
    "h": 3600 * _SECOND,
}
_LONGEST = 2**63 - 1
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_TERM = re.compile(rf"({_NUMBER})({'|'.join(_NANOSECONDS)})")
_DURATION = re.compile(rf"[+-]?(?:0|(?:{_TERM.pattern})+)")
_BARE = re.compile(rf"[+-]?{_NUMBER}")


def parse_go_duration(text: str) -> float:
    """Read what Go's `time.ParseDuration` reads, and nothing else."""
    if not _DURATION.fullmatch(text):
        raise ValueError(f"{show(text)} is not a duration; {_advice(text)}")
    total = sum(_term(number, unit) for number, unit in _TERM.findall(text))
    negative = text.startswith("-")
    if total > _LONGEST + negative:
        raise ValueError(f"{show(text)} is too long; the most is about 292 years")
    return (-total if negative else total) / _SECOND


def _term(number: str, unit: str) -> int:
    whole, _, fraction = number.partition(".")
    # As Go does: only the digits that fit in 63 bits, scaled as a float. That makes
    # 0.3333333333333333333h exactly 20m.
    digits, scale = 0, 1.0
    for digit in fraction:
        if (more := digits * 10 + int(digit)) > _LONGEST + 1:
            break
        digits, scale = more, scale * 10
    size = _NANOSECONDS[unit]
    return int(Decimal(whole or 0)) * size + int(digits * (size / scale))


def _advice(text: str) -> str:
    if len(text) < 20 and _BARE.fullmatch(text):
        return f"add a unit, as in {text}s"
    if days := re.fullmatch(r"([0-9]{1,6})d", text):
        return f"the largest unit is the hour, so write {int(days[1]) * 24}h"
    return "write numbers with the units h, m, s or ms and no spaces, as in 90s or 1h30m"


def seconds(value: object) -> float:
    """Read a length of time from config or a caller. A bare number is seconds."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, str):
        text = value.strip()
        amount = float(text) if _BARE.fullmatch(text) else parse_go_duration(text)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        amount = value
    else:
        raise ValueError(f"{show(value)} is not a duration; write one such as 90s or 1h30m")
    if amount < 0:
        raise ValueError(f"{show(value)} is negative; write 0 or a duration such as 90s")
    if not amount <= _LONGEST / _SECOND:
        raise ValueError(f"{show(value)} is out of range; write a duration under 292 years")
    return round(float(amount), 9)


def format_duration(seconds: float) -> str:
    """The shortest ordinary spelling that reads back as the same length: `1h30m`, `45s`."""
    rest = Decimal(repr(round(abs(seconds), 9)))
    hours, rest = divmod(rest, 3600)
    minutes, rest = divmod(rest, 60)
    terms = zip((hours, minutes, rest), "hms", strict=True)
    text = "".join(f"{amount.normalize():f}{unit}" for amount, unit in terms if amount)
    return f"-{text}" if text and seconds < 0 else text or "0s"


def roughly(seconds: float) -> str:
    """A duration for people: to the second, or from ten minutes on, to the minute."""
    return format_duration(round(seconds) if seconds < 600 else seconds // 60 * 60)
