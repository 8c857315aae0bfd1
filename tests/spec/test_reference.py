"""The shipped stacks, their JSON Schema and the config reference all agree with the specs."""

import json
import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from tests.spec.builders import a_set, config
from tpu_pools import Preemption, Team, Window
from tpu_pools.errors import SpecError
from tpu_pools.spec import foundation
from tpu_pools.spec.capacity import Capacity, Reservation
from tpu_pools.spec.cluster import Cluster
from tpu_pools.spec.durations import seconds
from tpu_pools.spec.fleet import Limits
from tpu_pools.spec.pool_set import Job, PoolSet
from tpu_pools.spec.prices import PRICES_AS_OF
from tpu_pools.spec.scaling import BUILT_IN, Load
from tpu_pools.spec.stack import StackConfig, json_schema, parse_stack_config

ROOT = Path(__file__).parents[2]
PAGE = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("config", "sharing"))
SCHEMA = json.loads((ROOT / "stacks/stack.schema.json").read_text())
EDITOR = Draft202012Validator(SCHEMA)
REGENERATE = (
    "python -c 'import json; from tpu_pools.spec.stack import json_schema;"
    " print(json.dumps(json_schema(), indent=2))' > stacks/stack.schema.json"
)


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def section(heading):
    return PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def rows(heading):
    lines = re.findall(r"^\| (`.*) \|$", section(heading), re.MULTILINE)
    return [[cell.strip(" `") for cell in line.split("|")] for line in lines]


def read_stack_file(text):
    document = yaml.safe_load(text)
    keys = {key.removeprefix("tpu-pools:"): value for key, value in document["config"].items()}
    fleet, _ = parse_stack_config(keys)
    EDITOR.validate(document)
    return fleet


def test_the_shipped_schema_is_current():
    Draft202012Validator.check_schema(SCHEMA)
    assert json_schema() == SCHEMA, f"Run: {REGENERATE}"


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


@pytest.mark.parametrize(
    ("heading", "spec"),
    [
        ("Fleet", StackConfig),
        ("Cluster", Cluster),
        ("Sets", PoolSet),
        ("Capacity", Capacity),
        ("Reservations", Reservation),
        ("Job", Job),
        ("Limits", Limits),
        ("Teams", Team),
        ("Preemption", Preemption),
        ("Schedules", Window),
        ("Foundation", foundation.FoundationSpec),
    ],
)
def test_the_reference_has_every_key_with_its_default(heading, spec):
    documented = {row[0]: row[1] for row in rows(heading) if len(row) == 3}
    assert documented.keys() == {field.alias for field in spec.model_fields.values()}
    defaults = spec.model_construct()
    for name, field in spec.model_fields.items():
        cell = documented[field.alias]
        assert (cell == "required") == field.is_required(), name
        default = getattr(defaults, name, None)
        if name == "replace_unready_after":
            assert re.findall(r"\d+m", cell) == ["10m", "90m"]
        elif isinstance(default, float):
            assert seconds(cell) == default, name
        elif isinstance(default, str | int) and (spec, name) != (Capacity, "type"):
            assert cell.lower() == str(default).lower(), name


def test_the_reference_names_the_keys_of_policies_and_foundation_parts():
    assert [row[0] for row in rows("Scaling")] == list(BUILT_IN)
    parts = {"Scaling": BUILT_IN.values(), "Foundation": foundation.Part.__subclasses__()}
    for heading, specs in parts.items():
        for field in (field for spec in specs for field in spec.model_fields.values()):
            assert f"`{field.alias}`" in section(heading)
    assert PRICES_AS_OF in section("Prices")


@pytest.mark.parametrize("example", blocks("yaml"), ids=lambda _: "example")
def test_the_references_examples_are_valid(example):
    assert read_stack_file(example).cluster.region == "us-east5"


def test_the_references_shapes_are_right():
    assert rows("Shapes")
    for written, *expected in rows("Shapes"):
        keys = a_set(accelerator=None) | yaml.safe_load(f"{{{written}}}")
        shape = PoolSet.parse(keys).shape
        assert [shape.machine_type, shape.topology, str(shape.hosts)] == expected


def test_the_references_error_is_the_real_one():
    with pytest.raises(SpecError) as caught:
        parse_stack_config(config(sets={"sweeps": a_set(zone="us-west1-a", lables={})}))
    assert [f"{caught.value}\n"] == blocks("text")


def test_the_references_policy_works():
    (source,) = blocks("python")
    scope = {}
    exec(source, scope)
    assert scope["Double"](max=5).ask(Load(pending=2)) == 4
