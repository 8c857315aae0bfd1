"""The reference, the shipped stacks and their JSON Schema all agree with the code."""

import json
import re

import pytest
import yaml
from jsonschema import Draft202012Validator

from docs import make_reference
from tests.manual.pages import PAGES, blocks, fenced, page, stack_keys
from tests.spec.builders import a_set, config
from tests.support.project import ROOT
from tpu_policies.families import select
from tpu_pools.errors import SpecError
from tpu_pools.spec.pool_set import PoolSet
from tpu_pools.spec.prices import PRICES_AS_OF
from tpu_pools.spec.stack import parse_stack_config

CONFIG = page("reference/config").read_text()
SCHEMA = json.loads((ROOT / "stacks/stack.schema.json").read_text())
EDITOR = Draft202012Validator(SCHEMA)


def read_stack_file(text):
    document = yaml.safe_load(text)
    fleet, _ = parse_stack_config(stack_keys(text))
    EDITOR.validate(document)
    return fleet


def test_what_is_generated_is_current():
    Draft202012Validator.check_schema(SCHEMA)
    stale = [path.name for path, text in make_reference.files().items() if path.read_text() != text]
    assert stale == [], "run `make reference`"


@pytest.mark.parametrize("name", ["local", "dev", "staging", "prod"])
def test_a_shipped_stack_is_valid_and_points_to_the_schema(name):
    text = (ROOT / f"stacks/Pulumi.{name}.yaml").read_text()
    assert text.startswith("# yaml-language-server: $schema=./stack.schema.json\n")
    assert read_stack_file(text).fleet == name


@pytest.mark.parametrize(
    ("keys", "valid"),
    [
        ({"wait": "yes", "timeout": 300, "foundation": {"namespace": True}}, True),
        ({"sets": {"a": a_set(scaling={"policy": "mine", "min": 0, "max": 2, "x": 1})}}, True),
        ({"sets": {"a": a_set(scaling={"policy": "fixed", "size": "4"})}}, True),
        ({"wiat": True}, False),
        ({"timeout": "1d"}, False),
        ({"sets": {"a": a_set(lables={})}}, False),
        ({"sets": {"a": a_set(capacity="sopt")}}, False),
        ({"sets": {"a": a_set(scaling={"policy": "fixed", "max": 2})}}, False),
        ({"sets": {"a": a_set(scaling={"policy": "fixed", "size": 2001})}}, False),
    ],
)
def test_the_schema_tells_an_editor_right_from_wrong(keys, valid):
    ours = {f"tpu-pools:{key}": value for key, value in config(**keys).items()}
    assert EDITOR.is_valid({"config": {"gcp:project": "p", **ours}}) == valid


def test_every_key_and_rule_is_in_the_reference():
    keys = {key for spec in SCHEMA["$defs"].values() for key in spec["properties"]}
    assert [key for key in keys if f"\n- `{key}`" not in CONFIG] == []
    assert "- `settle` (`5s`): " in CONFIG
    assert "- `capacity` (required): " in CONFIG
    rules = page("reference/rules").read_text()
    assert re.findall(r"^- `(.*?)`", rules, re.MULTILINE) == list(select())
    assert PRICES_AS_OF in CONFIG


# That page's set needs its policy installed, as in test_scaling_pages.py.
@pytest.mark.parametrize(
    "path", sorted({*PAGES} - {page("tasks/write-a-scaling-policy")}), ids=lambda path: path.stem
)
def test_a_pages_pieces_of_config_are_valid(path):
    pieces = (text for _, text in fenced(path) if re.match(r"config:|tpu-pools:\w+:", text))
    for keys in map(stack_keys, pieces):
        fleet, _ = parse_stack_config(config(sets={}) | keys)
        assert fleet.cluster.region == "us-east5"


def test_the_references_shapes_are_right():
    rows = re.findall(r"^\| `(.*: .*)` \| `(.*)` \| `(.*)` \| (\d+) \|$", CONFIG, re.MULTILINE)
    assert rows
    for written, *expected in rows:
        shape = PoolSet.parse(a_set(accelerator=None) | yaml.safe_load(f"{{{written}}}")).shape
        assert [shape.machine_type, shape.topology, str(shape.hosts)] == expected


def test_the_references_error_is_the_real_one():
    with pytest.raises(SpecError) as caught:
        parse_stack_config(config(sets={"sweeps": a_set(capacity="sopt", lables={})}))
    assert [f"{caught.value}\n"] == blocks("reference/config", "text")
