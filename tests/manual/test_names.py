"""The names that the manual shows exist. Other tests run its examples and check its tables."""

import inspect
import pkgutil
import re
from collections import defaultdict
from importlib import import_module

import pytest
import typer
import yaml
from jsonschema import Draft202012Validator

from tests.manual.pages import PAGES
from tests.support.project import ROOT
from tpu_pools.cli.app import app
from tpu_pools.spec.stack import json_schema

MANUAL = [it for it in PAGES if it.name not in ("CHANGELOG.md", "CONTRIBUTING.md")]
ABOUT_COMMANDS = ("cli.md", "explain-waits-and-costs.md", "tune-with-a-replay.md")
"""On other pages, a flag that stands alone may be Pulumi's or XPK's."""
MODULES = (
    *("tpu_pools", "tpu_pools.automation", "tpu_policies.config", "tpu_policies.rule"),
    *("tpu_sandbox.sandbox", "tpu_sandbox.gke.live", "tpu_sandbox.kube.cluster"),
)
COMMAND, SCHEMA = typer.main.get_command(app), json_schema()
KEYS = SCHEMA["properties"]["config"]["properties"]


def flags_of(command):
    own = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    return own.union(["--help"], *map(flags_of, getattr(command, "commands", {}).values()))


def unknown_commands(code):
    for line in re.findall(r"(?:^|[ /])tpu-pools ([a-z-].*)", code.replace("\\\n", ""), re.M):
        command, words = COMMAND, re.split(r" (?:--|[#|&;>]+)(?: |$)", line)[0].split()
        while words and words[0].isalpha() and hasattr(command, "commands"):
            if (command := command.commands.get(name := words.pop(0))) is None:
                yield name
        if command:
            yield from set(re.findall(r"(?<!\S)--[\w-]+", " ".join(words))) - flags_of(command)


def unknown_imports(code):
    paths = re.findall(r"^(tpu_(?:pools|policies|sandbox)(?:\.\w+)+)(?:\(|$)", code)
    for module, names in re.findall(r"^from (tpu_[\w.]+) import ([\w, ]+)", code, re.M):
        paths += [f"{module}.{name}" for name in names.split(", ")]
    for path in set(paths) - {"tpu_pools.scaling_policies"}:  # That is a group of entry points.
        try:
            pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            yield path


def signatures():
    """Every public function, class and method, by its bare name, with its parameters."""
    found = defaultdict(list)
    for module in map(import_module, MODULES):
        for name, value in inspect.getmembers(module, callable):
            methods = inspect.getmembers(value, inspect.isroutine) if inspect.isclass(value) else ()
            for label, each in ((name, value), *methods):
                if str(getattr(each, "__module__", "")).startswith("tpu_"):
                    function = each.__init__ if inspect.isclass(each) else each
                    parameters = inspect.signature(function).parameters
                    found[label].append({*parameters, *getattr(each, "model_fields", ())})
    return found


SIGNATURES = signatures()


def unknown_calls(span):
    if call := re.fullmatch(r"(?!time\.|help\()(?:\w+\.)*(\w+)\((.*)\)", span):
        keywords = set(re.findall(r"(?:^|, )(\w+)=", call[2]))
        if not any(keywords <= parameters for parameters in SIGNATURES[call[1]]):
            yield span


def has_key(schema, path):
    if "$ref" in schema:
        schema = SCHEMA["$defs"][schema["$ref"].rpartition("/")[2]]
    inner = schema.get("properties", {}).get(path[0])
    here = inner is not None and (len(path) == 1 or has_key(inner, path[1:]))
    return here or any(has_key(form, path) for form in schema.get("anyOf", ()))


def unknown_keys(code):
    """In a path such as `limits.settle`, or in a piece of a stack file."""
    if path := re.fullmatch(r"(limits|cluster|foundation)\.([a-zA-Z.]+)(: .*)?", code):
        if not has_key(KEYS[f"tpu-pools:{path[1]}"], path[2].split(".")):
            yield code
    elif re.match(r"\s*(config:\n|tpu-pools:\w+:\s)", code):
        document = yaml.safe_load(code)
        errors = Draft202012Validator(SCHEMA).iter_errors({"config": document} | document)
        yield from (it.message for it in errors if it.validator != "required")


def unknown_names(text, about_commands):
    blocks = re.findall(r"```\w*\n(.*?)```", text, re.S)
    prose = re.sub(r"```.*?```", "", text, flags=re.S)
    spans = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose)]
    for code in (*blocks, *spans):
        for check in (unknown_commands, unknown_imports, unknown_calls, unknown_keys):
            yield from check(code)
    for span in spans if about_commands else ():
        if span.split()[0] in COMMAND.commands:
            yield from unknown_commands(f"tpu-pools {span}")
        yield from set(re.findall(r"^--[\w-]+", span)) - flags_of(COMMAND)


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_name_on_the_page_exists(page):
    assert list(unknown_names(page.read_text(), page.name in ABOUT_COMMANDS)) == []


@pytest.mark.parametrize(
    "text",
    [
        "`tpu-pools lease steal`",
        "```sh\ntpu-pools status \\\n  --slices 2\n```",
        "`pin SET --slices 2`",
        "`--slowly`",
        "```python\nfrom tpu_pools import Fixed, Fleet\n```",
        "`tpu_pools.automation.Stack`",
        "`fleet.steal(pool)`",
        "`acquire(set, hurry=True)`",
        "`limits.endurance`",
        "```yaml\ntpu-pools:sets:\n  a: {lables: {}}\n```",
    ],
)
def test_a_name_that_does_not_exist_is_found(text):
    assert len(list(unknown_names(text, about_commands=True))) == 1
