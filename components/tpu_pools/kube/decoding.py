"""Decoding whatever the API server may hold. Go accepts more than Python does."""

import re
from datetime import UTC, datetime
from typing import TypeVar

import msgspec

Shape = TypeVar("Shape")

_DEEPEST = 100
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"|([\[{])|([]}])')


def decoded(text: bytes | msgspec.Raw, shape: type[Shape]) -> Shape:
    """Decode JSON of any depth. `managedFields` can nest 10,000 levels, too deep even to skip."""
    try:
        return msgspec.json.decode(text, type=shape)
    except RecursionError:
        return msgspec.json.decode(_shallow(bytes(text)), type=shape)


def timestamp(time: str | None) -> float:
    """Seconds since 1970. Zero for no time, and for one outside the years 1 to 9999."""
    try:
        return datetime.fromisoformat(time or "").timestamp()
    except ValueError:
        return 0.0


def rfc3339(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _shallow(text: bytes) -> bytes:
    """The JSON with each list and object of the level `_DEEPEST` emptied."""
    kept, start, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(text):
        opens, closes = token.groups()
        depth += bool(opens)
        if opens and depth == _DEEPEST:
            kept.append(text[start : token.end()])
        if closes and depth == _DEEPEST:
            start = token.start()
        depth -= bool(closes)
    return b"".join([*kept, text[start:]])
