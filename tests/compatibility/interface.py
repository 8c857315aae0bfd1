"""The public interface, as one line for each name.

`python -m tests.compatibility.interface` prints that of the checkout that it runs in: what
`__all__` exports, and whatever else the manual names. At a release, keep it as `released.txt`.
"""

import ast
import dataclasses
import inspect
import json
import os
import re
from importlib import import_module, resources
from pathlib import Path
from typing import Protocol
from unittest.mock import Mock

import pydantic
import typer

import tpu_pools
from tests.support import specs
from tests.support.fleet import Fleet
from tpu_policies import families
from tpu_pools.cli.app import app
from tpu_pools.spec.values import FLAGS
from tpu_sandbox import GkeModel, KubeError, Sandbox

EXPORTING = ("tpu_pools", "tpu_pools.automation", "tpu_pools.cli", "tpu_policies", "tpu_sandbox")
# The other modules that the manual names. None stands for all that the module defines.
DOCUMENTED = {
    "tpu_pools.resources.providers": ("OwnerProvider", "BatchProvider"),
    "tpu_pools.spec.scaling": ("Load", "ScalingPolicy"),
    "tpu_policies.config": ("check_policy_file",),
    "tpu_policies.rule": ("set_rule", "fleet_rule", "stack_rule"),
    "tpu_policies.settings": ("Settings",),
    "tpu_policies.subjects": ("Pools", "Fleet"),
    "tpu_policies.totals": None,
}
# Only the library calls these classes' constructors.
_MADE_FOR_USERS = re.compile(r"tpu_pools\.((Async)?(Lease|Request)|automation\.\w*FleetStack)")
# The manual has these words, but not as the attributes that happen to share them.
_COINCIDENCES = re.compile(
    r"python (sandbox\.gke\.(close|cluster\.(ca_certificate|endpoint))"
    r"|sandbox\.kube\.(close|status|watch)|.*\.over|.*Provider\.\w+)"
)
_OURS = ("tpu_pools", "tpu_policies", "tpu_sandbox")
_PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__"}


def interface(fleet, words):
    """Each name, with its signature or default. An attribute is listed if `words` has it."""
    found = {}
    for part in (_python(fleet, words), _commands(), _config(), _rules(), _variables(words)):
        found.update(part)
    found.update((f"output sets.*.{key}", "") for key in tpu_pools.TpuNodePoolSet.summary(Mock()))
    return {name: detail for name, detail in found.items() if not _COINCIDENCES.fullmatch(name)}


def _python(fleet, words):
    modules = {name: import_module(name).__all__ for name in EXPORTING} | DOCUMENTED
    for path, names in modules.items():
        module = import_module(path)
        for name in names or [n for n, it in vars(module).items() if _defined_in(it, path)]:
            value, label = getattr(module, name), f"{path}.{name}"
            yield f"python {label}", "" if _MADE_FOR_USERS.fullmatch(label) else _signature(value)
            if inspect.isclass(value):
                yield from _members(label, value, words)
                for place, field in enumerate(getattr(value, "positional", ()), 1):
                    yield f"python {label} <argument {place}>", field
                bases = (base.__name__ for base in value.__mro__[1:])
                yield from ((f"subclass {label} of {b}", "") for b in bases if b in names)

    # Some attributes exist only on an instance.
    sandbox, client = fleet.sandbox, fleet.client()
    sandbox.gke.add_reservation("big", specs.ZONE, "ct6e-standard-4t", chips=8)
    fleet.up({"a": specs.demand(1, 1, capacity={"reservation": "big"})})
    with (
        client.acquire("a", holder="job") as lease,
        client.request("a", holder="next", scaling=tpu_pools.Fixed(1)) as request,
    ):
        instances = {
            "sandbox": sandbox,
            "sandbox.gke": sandbox.gke,
            "sandbox.gke.cluster": sandbox.gke.cluster,
            "sandbox.kube": sandbox.kube,
            "tpu_sandbox.GkeModel": GkeModel(clock=lambda: 0.0),
            "tpu_sandbox.KubeError": KubeError(404, ""),
            "tpu_pools.Lease": lease,
            "tpu_pools.AsyncLease": lease._inner,
            "tpu_pools.Request": request,
            "tpu_pools.SpecError": tpu_pools.SpecError([]),
            "tpu_pools.SpecError.problems[]": tpu_pools.SpecError.at("", "").problems[0],
            "tpu_pools.NodePoolError": tpu_pools.NodePoolError("", {}),
            "tpu_pools.StackBusy": tpu_pools.StackBusy(""),
            "tpu_pools.PolicyViolation": tpu_pools.PolicyViolation(""),
        }
        for label, instance in instances.items():
            yield from _members(label, instance, words)
        yield from _fields("status ", json.loads(json.dumps(client.status().to_json())))


def _defined_in(value, module):
    return inspect.isfunction(value) and value.__module__ == module and value.__name__[0] != "_"


def _members(label, owner, words):
    """Attributes of our own classes, not those that they inherit from a library."""
    kind = owner if inspect.isclass(owner) else type(owner)
    ours = [each for each in kind.__mro__ if each.__module__.startswith(_OURS)]
    fields = set(getattr(kind, "model_fields", ()) or getattr(kind, "_fields", ()))
    if dataclasses.is_dataclass(kind):
        fields = {field.name for field in dataclasses.fields(kind)}
    elif Protocol in kind.__bases__:
        fields = set(vars(kind))
    names = {name for each in ours for name in (*vars(each), *inspect.get_annotations(each))}
    if owner is not kind:
        names |= {word for word in words - set(dir(kind)) if hasattr(owner, word)}
    for name in names & (words | _PROTOCOLS) | fields:
        if name in _PROTOCOLS or not name.startswith("_"):
            is_method = name not in _PROTOCOLS and inspect.isroutine(getattr(kind, name, None))
            method = getattr(kind if owner is kind else owner, name) if is_method else None
            yield f"python {label}.{name}", _signature(method)


def _signature(value):
    """As in a `def`, without annotations. A default that is no literal is written `...`."""
    if inspect.isclass(value) and issubclass(value, pydantic.BaseModel):
        parameters = _spec_parameters(value)
    elif inspect.isclass(value) and not inspect.isfunction(value.__init__) and not _is_tuple(value):
        return ""
    elif callable(value):
        parameters = inspect.signature(value).parameters.values()
    else:
        return ""
    bare = [
        each.replace(annotation=each.empty, default=_literal(each.default))
        for each in parameters
        if each.name != "self"
    ]
    return str(inspect.Signature(bare)).replace("Ellipsis", "...")


def _is_tuple(kind):
    return issubclass(kind, tuple)


def _spec_parameters(spec):
    for name, field in spec.model_fields.items():
        default = inspect.Parameter.empty if field.is_required() else field.default
        yield inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)


def _literal(default):
    if default is inspect.Parameter.empty:
        return default
    try:
        return ast.literal_eval(repr(default))
    except (ValueError, SyntaxError):
        return ...


def _fields(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _fields(f"{path[:-1]}[].", item)
    elif isinstance(value, dict):
        by_name = path in ("status sets.", "status reservations.")
        for key, item in value.items():
            step = "*" if by_name else key
            yield path + step, ""
            yield from _fields(f"{path}{step}.", item)


def _commands(command=None, path="tpu-pools"):
    command = command or typer.main.get_command(app)
    yield f"command {path}", ""
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        default = "required" if each.required else f"default {_shown(each.default)}"
        if each in arguments:
            yield f"command {path} <argument {arguments.index(each) + 1}>", default
        else:
            for flag in (*each.opts, *each.secondary_opts):
                yield f"command {path} {flag}", default
            if each.envvar:
                yield f"variable {each.envvar}", ""
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{path} {name}")


def _shown(default):
    return json.dumps(default, default=str)


def _config():
    file = resources.files("tpu_pools.cli") / "template/stacks/stack.schema.json"
    schema = json.loads(file.read_text())
    return _keys("config ", schema["properties"]["config"], schema["$defs"])


def _rules():
    for name, rule in families.select().items():
        yield f"rule {name}", rule.level
        yield from _keys(f"rule {name}.", {"properties": rule.settings.properties()}, {})


def _keys(path, schema, definitions):
    if "$ref" in schema:
        yield from _keys(path, definitions[schema["$ref"].rpartition("/")[2]], definitions)
    for word in schema.get("enum", [schema["const"]] if "const" in schema else ()):
        if word not in FLAGS:  # Every switch has the same spellings.
            yield f"{path[:-1]}: {word}", ""
    for form in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        yield from _keys(path, form, definitions)
    if isinstance(values := schema.get("additionalProperties"), dict):
        yield from _keys(f"{path}*.", values, definitions)
    for key, item in schema.get("properties", {}).items():
        yield path + key, f"default {_shown(item['default'])}" if "default" in item else ""
        yield from _keys(f"{path}{key}.", item, definitions)


def _variables(words):
    """Those that the code reads or sets by name. The command line's are found with its flags."""
    for package in _OURS:
        for file in Path(import_module(package).__file__).parent.rglob("*.py"):
            for name in re.findall(r'"((?:TPU|GOOGLE|PULUMI)_[A-Z_]+)"', file.read_text()):
                if name in words:
                    yield f"variable {name}", ""


def words_in(text):
    return set(re.findall(r"\w+", text))


def main():
    code = [example.read_text() for example in Path("examples").rglob("*.py")]
    for page in (Path("README.md"), *Path("docs").glob("*.md")):
        code += re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL)
    with Sandbox() as sandbox:
        os.environ.update(sandbox.env)
        fleet = Fleet(sandbox)
        found = interface(fleet, words_in(" ".join(code)))
        fleet.close()
    for name, detail in sorted(found.items()):
        print(f"{name}  {detail}".rstrip())


if __name__ == "__main__":
    main()
