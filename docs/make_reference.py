"""Writes the generated parts of docs/reference/, and the stack files' JSON Schema.

A part is the text between `<!-- generated: NAME -->` and `<!-- end -->`. `make reference` runs
this, and a test fails while any part is out of date.
"""

import inspect
import json
import re
from collections import defaultdict
from functools import partial
from itertools import chain
from pathlib import Path

import typer

import tpu_pools
from tpu_policies.families import select
from tpu_pools import automation, errors
from tpu_pools.cli.app import app
from tpu_pools.client.monitor import Monitor
from tpu_pools.spec.durations import format_duration
from tpu_pools.spec.stack import json_schema

ROOT = Path(__file__).parents[1]
SCHEMA = json_schema()
COMMAND = typer.main.get_command(app)
PART = re.compile(r"(<!-- generated: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def paragraphs(text):
    """Each on one line, or one line for each item of a list."""
    return [re.sub(r"\s*\n(?!- )\s*", " ", it) for it in inspect.cleandoc(text or "").split("\n\n")]


def item(name, meaning, note=None):
    note = "" if note is None else f" ({note})"
    return f"- {name}{note}: {meaning}" if meaning else f"- {name}{note}"


def keys(*names):
    """The keys of these definitions in the schema, or of the whole file."""
    root = SCHEMA["properties"]["config"]
    for schema in [SCHEMA["$defs"][name] for name in names] or [root]:
        for key, field in schema["properties"].items():
            note = "required" if key in schema.get("required", ()) else _default(field)
            yield item(f"`{key.removeprefix('tpu-pools:')}`", field["description"], note)


def _default(field):
    default = field.get("default")
    if default in (None, "") or default is False or default not in field.get("enum", [default]):
        return None
    text = format_duration(default) if isinstance(default, float) else json.dumps(default)
    return f"`{text.strip(chr(34))}`"


def scaling():
    forms = SCHEMA["$defs"]["PoolSet"]["properties"]["scaling"]["anyOf"]
    policies_of = defaultdict(list)
    for form in forms:
        fields = dict(form["properties"])
        if policy := fields.pop("policy").get("const"):
            for key, field in fields.items():
                note = "required" if key in form["required"] else _default(field)
                policies_of[key, field["description"], note].append(policy)
    for (key, meaning, note), policies in policies_of.items():
        of = "" if len(policies) == len(forms) - 1 else f", of {' and '.join(policies)}"
        yield item(f"`{key}`{of}", meaning, note)


def commands(group=COMMAND, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{name} ")
            continue
        arguments = [it for it in command.params if it.param_type_name == "argument"]
        own = [it for it in command.params if it not in arguments and not _is_shared(it)]
        yield f"\n## {prefix}{name}\n"
        yield "\n\n".join(paragraphs(command.help))
        yield ""
        yield from (item(f"`{_metavar(it)}`", it.help) for it in arguments)
        yield from map(_option, own)


def shared_options():
    return map(_option, filter(_is_shared, COMMAND.commands["status"].params))


def _is_shared(option):
    status = COMMAND.commands["status"].params
    shared = (it for it in status if it.rich_help_panel or "--json" in it.opts)
    return any((option.opts, option.help) == (it.opts, it.help) for it in shared)


def _metavar(parameter):
    return parameter.metavar or parameter.name.upper()


def _option(option):
    flag = "/".join([option.opts[0], *option.secondary_opts])
    usage = flag if option.is_flag else f"{flag} {_metavar(option)}"
    default = option.default if type(option.default) in (str, int, float) else None
    is_telling = default and "/" not in str(default)
    note = "required" if option.required else f"`{default}`" if is_telling else None
    return item(f"`{usage}`", option.help, note)


def rules():
    for name, rule in select().items():
        settings = ", ".join(f"`{key}`" for key in rule.settings.properties())
        warning = "Warning: " * (rule.level == "advisory")
        yield item(f"`{name}`", warning + paragraphs(rule.description)[0], settings or None)
        for key, field in rule.settings.properties().items():
            if field.get("type") == "object" or key == "shapes":
                yield "  " + item(f"`{key}`", field["description"])


def metrics():
    monitor = Monitor()
    labelled = [*monitor.collect(), *vars(monitor).values()]
    labels = {
        getattr(it, "name", None) or it._name: it._labelnames
        for it in labelled
        if hasattr(it, "_labelnames")
    }
    served = monitor.respond("/metrics")[2].decode()
    for name, meaning in sorted(re.findall(r"^# HELP (\w+) (.*)", served, re.MULTILINE)):
        yield item(f"`{name}`", meaning, ", ".join(labels[name.removesuffix("_total")]) or None)


def members(*names):
    """The public methods and properties of these classes."""
    owners = [getattr(tpu_pools, name, None) or getattr(automation, name) for name in names]
    for name, member in ((name, getattr(it, name)) for it in owners for name in vars(it)):
        if name[0] != "_":
            usage = name + _parameters(member) if callable(member) else name
            yield item(f"`{usage}`", paragraphs(inspect.getdoc(member))[0])


def classes(*names):
    for name in names:
        each = getattr(tpu_pools, name)
        yield item(f"`{name}{_parameters(each)}`", paragraphs(each.__doc__)[0])


def _parameters(call):
    signature = inspect.signature(call)
    parameters = [it for it in signature.parameters.values() if it.name != "self"]
    bare = inspect.Signature([it.replace(annotation=it.empty) for it in parameters])
    return str(bare).replace("'", '"')


def exceptions(base=errors.TpuPoolsError, indent=""):
    for each in base.__subclasses__():
        if each.__module__ == errors.__name__:
            yield indent + item(f"`{each.__name__}`", paragraphs(each.__doc__)[0])
            yield from exceptions(each, indent + "  ")


GENERATORS = (keys, scaling, commands, shared_options, rules, metrics, members, classes, exceptions)


def _filled(generators, part):
    name, *arguments = part[2].split()
    text = re.sub(r"\n{3,}", "\n\n", "\n".join(generators[name](*arguments)))
    return f"{part[1]}{text.strip()}\n{part[3]}"


def files():
    """Each file's path, with the text that it should have."""
    fill = partial(_filled, {it.__name__: it for it in GENERATORS})
    pages = ((it, PART.sub(fill, it.read_text())) for it in ROOT.glob("docs/reference/*.md"))
    schema = ROOT / "stacks/stack.schema.json", json.dumps(SCHEMA, indent=2) + "\n"
    return dict(chain(pages, [schema]))


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
