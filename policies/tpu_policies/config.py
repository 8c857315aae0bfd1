"""Policy files: read as the engine reads them, and refused wherever it would ignore a mistake."""

import codecs
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from tpu_policies.families import select
from tpu_policies.rule import Rule
from tpu_policies.settings import Settings
from tpu_pools.errors import Problem, SpecError
from tpu_pools.spec.input_size import TOO_DEEP, check_data, read_limited
from tpu_pools.spec.values import Reader, read_all, segment, show, suggest

_LEVELS = ("mandatory", "advisory", "disabled", "remediate")
LEVEL_KEY = "enforcementLevel"
EVERY_RULE = "all"


def check_policy_file(path: str | os.PathLike[str], *chosen: str | Rule) -> None:
    """Raise one SpecError with all of the file's mistakes. `chosen` is as for `serve`."""
    rules = select(*chosen)
    with mistakes_in(Path(path)):
        check_config(read_file(Path(path)), rules)


def read_file(path: Path) -> object:
    with path.open("rb") as file:
        return _decode(read_limited(file, ""))


@contextmanager
def mistakes_in(path: Path) -> Iterator[None]:
    """Put the file's name before each problem raised within."""
    try:
        yield
    except OSError as error:
        raise SpecError.at(str(path), f"cannot be read: {error.strerror}") from None
    except SpecError as error:
        raise SpecError(
            Problem(f"{path}: {each.path}" if each.path else str(path), each.message)
            for each in error.problems
        ) from None


def check_config(config: object, rules: Mapping[str, Rule]) -> dict[str, Any]:
    """The contents of a policy file, if they suit the rules. Otherwise one SpecError."""
    check_data(config)
    if not isinstance(config, dict):
        raise SpecError.at("", f'holds {show(config)}; write an object, as in {{"RULE": {{...}}}}')
    read_all(
        (segment(name), partial(_check_entry, name, rules), entry) for name, entry in config.items()
    )
    return config


def _check_entry(name: str, rules: Mapping[str, Rule], entry: object) -> None:
    if name != EVERY_RULE and name not in rules:
        raise ValueError(f"is not a rule of this pack; {suggest(name, [*rules, EVERY_RULE])}")
    if not isinstance(entry, dict):
        _check_level(entry)
        return
    keys = dict(entry)
    level = keys.pop(LEVEL_KEY, _LEVELS[0])
    settings = rules[name].settings if name in rules else Settings
    readings: list[tuple[str, Reader[None], object]]
    readings = [(LEVEL_KEY, _check_level, level), ("", partial(_check_keys, settings), keys)]
    read_all(readings)


def _check_level(level: object) -> None:
    if not isinstance(level, str):
        raise ValueError(
            f"{show(level)} is not a level; write one of {', '.join(_LEVELS[:3])},"
            " or for settings, an object"
        )
    if level not in _LEVELS:
        raise ValueError(f"{show(level)} is not a level; {suggest(level, _LEVELS)}")


def _check_keys(settings: type[Settings], keys: dict[str, object]) -> None:
    known = [*(field.alias or name for name, field in settings.model_fields.items()), LEVEL_KEY]
    problems = []
    for key, value in keys.items():
        if key not in known:
            problems.append(Problem(segment(key), f"unknown key; {suggest(key, known)}"))
        elif value is None:
            problems.append(Problem(key, "is null; give a value, or remove the key"))
    try:
        settings.parse({key: keys[key] for key in known if key in keys})
    except SpecError as error:
        problems += error.problems
    if problems:
        raise SpecError(problems)


def _decode(data: bytes) -> object:
    """Parse a policy file as the engine does, so the last of a repeated key counts."""
    if not data.strip():  # A failed write leaves such a file, and the engine lifts every limit.
        _refuse("is empty; write {} for the defaults")
    if data.startswith(codecs.BOM_UTF8):
        _refuse("starts with a byte order mark, which Pulumi refuses; save it as UTF-8 without one")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data[:4]:
        _refuse("is UTF-16 or UTF-32, which Pulumi refuses; save it as UTF-8")
    try:
        return json.loads(data.decode(errors="replace"), parse_constant=_no_constant)
    except json.JSONDecodeError as error:
        _refuse(f"line {error.lineno}, column {error.colno}: {_cause(error)}")
    except RecursionError:
        _refuse(TOO_DEEP)
    except ValueError:
        _refuse("has a number that is too long; mend it")


def _cause(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments; remove this one"
    if "trailing comma" in error.msg or (before.endswith(",") and rest.startswith(("}", "]"))):
        return "JSON allows no comma after the last item; remove it"
    if not rest.strip():
        return "the file ends too soon; close its brackets"
    if rest[0] in "'\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}":
        return f'JSON takes only straight double quotes; replace {rest[0]} with "'
    return f"not JSON at {show(rest[:20])} ({error.msg.removesuffix(' at').lower()})"


def _no_constant(word: str) -> NoReturn:
    _refuse(f"{word} is not JSON; for no limit, remove the key")


def _refuse(message: str) -> NoReturn:
    raise SpecError.at("", message) from None


def is_pack(folder: Path) -> bool:
    return (folder / "PulumiPolicy.yaml").is_file()
