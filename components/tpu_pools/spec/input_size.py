"""Limits on the size of input, which is measured before anything else looks at it.

A few YAML aliases, or a Python list that holds another many times, can stand for more data than
any machine has. So the limits apply to the data as written out, and measuring stops at the first.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import BinaryIO

from tpu_pools.errors import SpecError
from tpu_pools.spec.values import segment, show

_MOST_TEXT = 2_000_000
_MOST_VALUES = 100_000
_DEEPEST = 64
TOO_DEEP = f"is nested over {_DEEPEST} levels deep; flatten it"


@dataclass
class _Size:
    values: int = 0
    characters: int = 0
    depth: int = 0

    def add(self, part: "_Size", level: int) -> None:
        self.values += part.values
        self.characters += part.characters
        self.depth = max(self.depth, level + part.depth)

    def check(self, place: str) -> None:
        if self.depth > _DEEPEST:
            raise SpecError.at(place, TOO_DEEP)
        if self.values > _MOST_VALUES or self.characters > _MOST_TEXT:
            what = f"{_MOST_VALUES:,} keys and values"
            what = what if self.values > _MOST_VALUES else f"{_MOST_TEXT:,} characters"
            raise SpecError.at(place, f"has over {what}, with its repeats written out; shorten it")


def read_limited(file: BinaryIO, place: str) -> bytes:
    if len(content := file.read(_MOST_TEXT + 1)) > _MOST_TEXT:
        raise SpecError.at(place, f"has over {_MOST_TEXT:,} bytes; shorten it")
    return content


def check_data(data: object) -> None:
    """Refuse data that is too large, naming the top-level key in which a limit was passed."""
    total = _Size()

    def measure(value: object, level: int, place: str) -> None:
        total.add(_Size(1, len(value) if isinstance(value, str) else 0), level)
        total.check(place)
        if isinstance(value, Mapping):
            for key, item in value.items():
                measure(key, level + 1, place)
                measure(item, level + 1, place or segment(key))
        elif isinstance(value, list | tuple):
            for item in value:
                measure(item, level + 1, place)

    measure(data, 0, "")


def check_yaml(content: bytes, path: str) -> None:
    """Refuse a YAML file whose first document is too large. Bad syntax raises PyYAML's error."""
    import yaml

    total = _Size()
    anchored: dict[str | None, _Size] = {}
    unclosed: list[tuple[str | None, _Size]] = []
    for event in yaml.parse(content, yaml.SafeLoader):
        place = f"{path}, line {event.start_mark.line + 1}" if event.start_mark else path
        if isinstance(event, yaml.DocumentEndEvent):
            return
        if isinstance(event, yaml.CollectionStartEvent):
            total.add(_Size(1), len(unclosed))
            unclosed.append((event.anchor, _Size(1)))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, size = unclosed.pop()
            anchored[anchor] = size
            if unclosed:
                unclosed[-1][1].add(size, 1)
        elif isinstance(event, yaml.NodeEvent):
            if isinstance(event, yaml.ScalarEvent):
                size = anchored[event.anchor] = _Size(1, len(event.value))
            elif any(anchor == event.anchor for anchor, _ in unclosed):
                raise SpecError.at(
                    place, f"the alias {show(event.anchor)} contains itself; remove it"
                )
            else:
                size = anchored.get(event.anchor, _Size())  # The loader reports an unknown one.
            total.add(size, len(unclosed))
            if unclosed:
                unclosed[-1][1].add(size, 1)
        total.check(place)
