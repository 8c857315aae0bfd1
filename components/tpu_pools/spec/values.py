"""Readers for the small values in a spec: forgiving of spelling, exact about meaning.

A reader takes whatever the user wrote and returns the clean value. It raises ValueError with the
value and the fix, or ReadError when there are several mistakes or they lie further in.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, TypeVar

from tpu_pools.errors import Problem, SpecError
from tpu_pools.spec.deferred import is_deferred

T = TypeVar("T")
Reader = Callable[[Any], T]

FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SHOWN = 80


class ReadError(SpecError, ValueError):
    """Mistakes inside a value. A ValueError, so that pydantic gathers it with other fields'."""


def show(value: object) -> str:
    """A value as a message quotes it: short, on one line, with control characters escaped."""
    if is_deferred(value):
        return "a Pulumi Output"
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return clipped(repr(plain_number(value)))


def clipped(text: str, most: int = _SHOWN) -> str:
    return text if len(text) <= most else f"{text[:most]}…"


def without_markup(line: str) -> str:
    """Text in which Pulumi's engine finds none of its colour directives."""
    return line.replace("<{%", "<{ %")


def counted(number: int, noun: str = "pool") -> str:
    """A number with its noun, as in `1 pool` or `1,024 chips`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def squash(word: str) -> str:
    """A word without the case and separators that its spellings differ in."""
    return re.sub(r"[-_ ]", "", word).lower()


def suggest(word: str, known: Iterable[str]) -> str:
    """The fix for an unknown word: the nearest known one, or else all of them."""
    by_letters = {squash(name): name for name in known}
    if near := get_close_matches(squash(word[:_SHOWN]), by_letters, n=1, cutoff=0.65):
        return f"did you mean {by_letters[near[0]]}?"
    return f"use one of {', '.join(by_letters.values())}" if by_letters else "remove it"


def segment(key: object) -> str:
    """A user's key as one step of a path."""
    is_plain = isinstance(key, str) and 0 < len(key) <= _SHOWN and key.isprintable()
    return str(key) if is_plain else show(key)


def within(path: str, problems: Iterable[Problem]) -> list[Problem]:
    """The problems, with `path` put before their own."""
    return [
        Problem(f"{path}{'.' if path and p.path and p.path[0] != '[' else ''}{p.path}", p.message)
        for p in problems
    ]


def read_all(readings: Iterable[tuple[str, Reader[T], object]]) -> list[T]:
    """Apply each reader to its value, and raise every mistake together, each under its path."""
    results: list[T] = []
    problems: list[Problem] = []
    for path, read, value in readings:
        try:
            results.append(read(value))
        except SpecError as error:
            problems += within(path, error.problems)
        except ValueError as error:
            problems.append(Problem(path, str(error)))
    if problems:
        raise ReadError(problems)
    return results


def list_of(read: Reader[T]) -> Reader[tuple[T, ...]]:
    """A reader of lists, where a single item may stand without brackets."""

    def read_list(value: object) -> tuple[T, ...]:
        if not isinstance(value, list | tuple):
            return (read(value),)
        return tuple(read_all((f"[{i}]", read, item) for i, item in enumerate(value)))

    return read_list


def map_of(read_key: Reader[str], read_value: Reader[T]) -> Reader[dict[str, T]]:
    """A reader of mappings, which refuses two keys that read as the same."""

    def read_map(value: object) -> dict[str, T]:
        result: dict[str, T] = {}

        def add(pair: tuple[object, object]) -> None:
            readings: list[tuple[str, Reader[Any], object]]
            readings = [("", read_key, pair[0]), ("", read_value, pair[1])]
            both: list[Any] = read_all(readings)
            key, item = both
            if key in result:
                raise ValueError(f"{key} is given twice; keep one")
            result[key] = item

        read_all((segment(pair[0]), add, pair) for pair in mapping(value).items())
        return result

    return read_map


def mapping(value: object) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{show(value)} is not a mapping; write key: value pairs")
    return value


def plain_number(value: object) -> object:
    """Undo Pulumi's turning of whole numbers into floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def plain_data(value: object, item: Callable[[Any, Any], object]) -> Any:
    """A copy of what Pulumi handed over, in dicts, lists and whole numbers.

    `item(container, key)` fetches each part, since each SDK marks unknown values in its own way.
    """
    if isinstance(value, Mapping):
        return {key: plain_data(item(value, key), item) for key in value}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [plain_data(item(value, index), item) for index in range(len(value))]
    return plain_number(value)


def whole(least: int, most: int) -> Reader[int]:
    """A reader of whole numbers within limits, quoted or not."""

    def read_whole(value: object) -> int:
        number = plain_number(value)
        if isinstance(number, str) and re.fullmatch(r"[+-]?[0-9]{1,20}", number.strip()):
            number = int(number)
        if not isinstance(number, int) or isinstance(number, bool):
            raise ValueError(f"{show(value)} is not a whole number; write one such as 4")
        if not least <= number <= most:
            raise ValueError(f"{show(number)} is out of range; use {least:,} to {most:,}")
        return number

    return read_whole


def flag(value: object) -> bool:
    if isinstance(value, bool | str) and (word := str(value).strip().lower()) in FLAGS:
        return FLAGS[word]
    raise ValueError(f"{show(value)} is not a switch; write true or false")


def text(value: object) -> str:
    """Text, including what YAML took for a whole number or a boolean."""
    if is_deferred(value):
        raise ValueError("cannot be a Pulumi Output, as a preview needs it; pass a plain value")
    value = plain_number(value)
    if isinstance(value, str):
        return value
    if isinstance(value, int):
        return str(value).lower()
    if isinstance(value, float):
        raise ValueError(f"{value} was read as a number, which loses trailing zeros; quote it")
    raise ValueError(f"{show(value)} is not text; write a single value, in quotes")


def matching(pattern: str, what: str, fix: str, *, lower: bool = False) -> Reader[str]:
    """A reader of text that fits a pattern. `what` and `fix` make up its error."""

    def read_matching(value: object) -> str:
        word = text(value).strip()
        word = word.lower() if lower else word
        if not re.fullmatch(pattern, word, re.ASCII):
            raise ValueError(f"{show(value)} is not {what}; {fix}")
        return word

    return read_matching


def dns_name(what: str, longest: int) -> Reader[str]:
    """A reader of names that suit Google Cloud, a Kubernetes object and a label value alike."""

    def read_name(value: object) -> str:
        name = text(value)
        if len(name) > longest:
            raise ValueError(f"{show(name)} has {len(name)} characters; use at most {longest}")
        if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name):
            raise ValueError(
                f"{show(value)} is not {what}; use lower-case letters, digits and hyphens,"
                " with a letter first and no hyphen last"
            )
        return name

    return read_name


def one_of(what: str, choices: Iterable[str]) -> Reader[str]:
    """A reader of one of some words, in any case and with any separators."""
    by_letters = {squash(choice): choice for choice in choices}

    def read_choice(value: object) -> str:
        word = text(value)
        if squash(word) not in by_letters:
            raise ValueError(f"{show(value)} is not {what}; {suggest(word, by_letters.values())}")
        return by_letters[squash(word)]

    return read_choice
