"""YAML as Pulumi reads it.

PyYAML follows YAML 1.1, where `no` is false and `1:30` is 90. Pulumi's Go library reads both as
text, but `1e3` and `089` as numbers. A command must see the fleet that `pulumi up` would.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from tpu_pools.errors import SpecError
from tpu_pools.spec.input_size import check_yaml, read_limited
from tpu_pools.spec.values import plain_number, show

_TAG = "tag:yaml.org,2002:"
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_HINTS = {
    "\t": "indent with spaces, not tabs",
    "\N{NO-BREAK SPACE}": "replace the no-break space on or above that line with a plain one",
    "```": "remove the Markdown fence",
}
_OCTAL = re.compile(r"[-+]?0[0-7]+")
_WHOLE = re.compile(r"[-+]?(0x[0-9a-f]+|0o[0-7]+|0b[01]+|0|[1-9][0-9]{0,18})", re.IGNORECASE)
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


def scalar_text(value: object) -> str:
    """A scalar as Pulumi writes it where it needs a string: a key, or a top-level config value."""
    value = plain_number(value)
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _unquoted(text: str) -> object:
    if text in _WORDS:
        return _WORDS[text]
    digits = text if text.startswith("_") else text.replace("_", "")
    if _OCTAL.fullmatch(digits):
        return int(digits, 8)
    if _WHOLE.fullmatch(digits):
        return int(digits, 0)
    if _FLOAT.fullmatch(digits) and abs(number := float(digits)) != float("inf"):
        return plain_number(number)
    return text


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"the key {show(key.value)} is given twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        self.flatten_mapping(node)
        return {scalar_text(key): value for key, value in self.construct_pairs(node, deep)}


_Loader.yaml_implicit_resolvers = {}
_Loader.add_implicit_resolver(f"{_TAG}merge", re.compile(r"<<\Z"), ["<"])
_Loader.add_implicit_resolver("!unquoted", re.compile(""), None)
_Loader.add_constructor("!unquoted", lambda _, node: _unquoted(node.value))


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a file's first document."""
    try:
        with path.open("rb") as file:
            content = read_limited(file, str(path))
        check_yaml(content, str(path))
        document = next(yaml.load_all(content, _Loader), None)
    except OSError as error:
        raise SpecError.at(str(path), f"cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        near = b"\n".join(content.splitlines()[max(0, line - 1) : line + 1])
        hints = "".join(f"; {hint}" for sign, hint in _HINTS.items() if sign.encode() in near)
        message = f"is not valid YAML: {error.problem}{hints}"
        raise SpecError.at(f"{path}, line {line + 1}", message) from None
    except yaml.reader.ReaderError as error:
        fix = "save it as UTF-8, without control characters"
        raise SpecError.at(f"{path}, byte {error.position}", f"is not text; {fix}") from None
    except ValueError as error:
        raise SpecError.at(str(path), f"is not valid YAML: {error}") from None
    if not isinstance(document, dict | None):
        raise SpecError.at(str(path), "is not a mapping; write key: value pairs")
    return document or {}


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        quotes = None if _unquoted(data) == data else "'"
        return self.represent_scalar(f"{_TAG}str", data, quotes)


_Dumper.add_representer(str, _Dumper.represent_str)


def to_yaml(document: dict[str, Any]) -> str:
    """Text that reads back the same in Pulumi and in YAML 1.1: a label `1e3` is quoted."""
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=100)
