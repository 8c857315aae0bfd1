"""Input of any size or depth gets a short refusal. A test here that fails may also never end."""

import json

import pytest

from tests.spec.builders import CLUSTER, a_set
from tests.support.command import run
from tpu_policies.config import check_policy_file
from tpu_pools import Cluster, FleetClient, PoolSet, SpecError
from tpu_pools.kube.transport import HttpTransport
from tpu_pools.resources.pulumi_yaml import read_yaml, to_yaml
from tpu_pools.spec.durations import seconds
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.stack import parse_stack_config

LONG = 200_000


def aliases(first, form, levels=12, width=9):
    lines = [f"a0: &a0 {first}"]
    for level in range(1, levels):
        lines.append(f"a{level}: &a{level} " + form.format(",".join([f"*a{level - 1}"] * width)))
    return "\n".join(lines) + f"\nconfig:\n  tpu-pools:sets: *a{levels - 1}\n"


FILES = {
    "lists": (aliases("[x]", "[{}]"), "100,000 keys and values"),
    "merges": (aliases("{k: v}", "{{<<: [{}]}}"), "100,000 keys and values"),
    "text": (aliases("x" * 10_000, "[{}]", levels=4), "2,000,000 characters"),
    "chain": (aliases("[]", "[{}]", levels=200, width=1), "64 levels"),
    "brackets": ("a: " + "[" * 5000, "64 levels"),
    "itself": ("config:\n  tpu-pools:sets: &a {b: *a}\n", "contains itself"),
    "bytes": ("#" * 2_000_001, "2,000,000 bytes"),
}


def refusal(call, *args, **keys):
    with pytest.raises(SpecError) as error:
        call(*args, **keys)
    assert len(str(error.value)) < 8_000
    return str(error.value)


@pytest.mark.parametrize("kind", FILES)
def test_a_yaml_file_is_measured_with_its_aliases_written_out(kind, tmp_path):
    text, limit = FILES[kind]
    (tmp_path / "Pulumi.yaml").write_text("name: ours\nruntime: python\n")
    (file := tmp_path / "Pulumi.dev.yaml").write_text(text)

    status, _, said = run("status", "--stack", "dev", "--cwd", tmp_path)
    assert (status, said.count("\n")) == (2, 1)
    assert str(file) in said
    assert limit in said
    assert limit in refusal(HttpTransport.from_kubeconfig, str(file), None)


def test_a_value_from_python_is_measured_likewise():
    itself, wide, deep = {}, ["x"], []
    itself["next"] = itself
    for _ in range(12):
        wide = [wide] * 9
    for _ in range(5000):
        deep = [deep]
    for value, limit in ((itself, "64 levels"), (wide, "100,000"), (deep, "64 levels")):
        raw = {"config": {"gvnic": value}}
        said = refusal(PoolSet, accelerator="v6e-8", capacity="spot", node_pool=raw)
        assert said.startswith("node_pool: ")
        assert limit in said
        assert limit in refusal(Cluster.parse, CLUSTER | {"name": value})
        assert limit in refusal(FleetClient, "a", cluster=CLUSTER | {"name": value})
    with pytest.raises(ValueError, match=r"^a list is not a duration"):
        seconds(wide)


def test_so_are_config_in_json_and_a_policy_file(tmp_path):
    file = tmp_path / "policy.json"
    for depth in (100, 100_000):
        text = "[" * depth + "]" * depth
        assert "64 levels" in refusal(parse_stack_config, {"sets": text})
        file.write_text(f'{{"all": {text}}}')
        assert "64 levels" in refusal(check_policy_file, file)
    file.write_text(" " * 2_000_001)
    assert "2,000,000 bytes" in refusal(check_policy_file, file)


@pytest.mark.parametrize("letter", "x9")
def test_a_message_quotes_only_part_of_a_long_value_or_key(letter):
    text = letter * LONG
    for field in PoolSet.model_fields.values():
        for value in (text, {text: text}):
            sets = {"a": a_set(**{field.alias: value}), "b": a_set(wrong=1)}
            refusal(FleetSpec.parse, {"fleet": "a", "cluster": CLUSTER, "sets": sets})
    for spec in (FleetSpec, Cluster):
        for field in spec.model_fields.values():
            refusal(spec.parse, {field.alias: text, text: 1})


def test_a_message_lists_only_the_first_of_very_many_mistakes():
    said = refusal(Cluster.parse, CLUSTER | {f"k{number}": 1 for number in range(1000)})
    assert said.startswith("1000 problems:")
    assert said.endswith("and 950 more")


def test_a_large_fleet_that_shares_its_settings_is_read(tmp_path):
    shared = a_set(resourceLabels={f"key-{number}": "v" * 63 for number in range(59)})
    config = {"fleet": "a", "cluster": CLUSTER, "sets": {f"s{n}": shared for n in range(200)}}
    (file := tmp_path / "stack.yaml").write_text(to_yaml(config))
    assert "*id001" in file.read_text()
    assert json.dumps(read_yaml(file)) == json.dumps(config)
    assert len(FleetSpec.parse(config).sets) == 200
