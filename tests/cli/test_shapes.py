import json

import pytest

from tests.support.command import run
from tpu_pools.cli.shapes import look_up, shape_keys
from tpu_pools.spec.pool_set import PoolSet


def found(*words):
    return [(s["name"], s["hosts"]) for s in json.loads(run("shapes", "--json", *words).out)]


def test_a_name_is_explained_and_priced():
    status, out, _ = run("shapes", "V5P-128", "--zone", "us-east5-a")
    assert status == 0
    for fact in ("64 (the name counts cores", "4x4x4", "16 of ct5p-hightpu-4t", "$268.80", "spot"):
        assert fact in out


def test_a_topology_lists_all_its_meanings_and_more_words_narrow_them():
    assert found("2X4") == [("v5litepod-8", 2), ("v5litepod-8", 1), ("v6e-8", 2), ("v6e-8", 1)]
    assert found("v6e", "2x4") == [("v6e-8", 2), ("v6e-8", 1)]
    assert found("ct6e-standard-8t") == [("v6e-8", 1)]


def test_with_no_word_the_generations_are_listed():
    out = run("shapes").out
    assert all(f"\n{name} " in out for name in ("v4", "v5e", "v5p", "v6e", "tpu7x"))


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        (["v5p-100"], "the nearest are"),
        (["3x3"], "use one of 1x1"),
        (["8x4x4"], "GKE spells it 4x4x8"),
        (["v5p", "ct6e-standard-4t"], "is not a v5p machine"),
        (["v5p", "v6e"], "one at a time"),
        (["[/bold]"], "'[/bold]' is not a known accelerator"),
    ],
)
def test_an_unknown_shape_gets_the_fix(words, fix):
    status, _, err = run("shapes", *words)
    assert status == 2
    assert fix in err


def test_the_keys_shown_declare_that_very_shape():
    for shape in (*look_up([]), *look_up(["4x4x16"]), *look_up(["v5p", "20x20x20"])):
        rest = {"capacity": "spot", "scaling": {"policy": "fixed", "size": 1}}
        assert PoolSet.parse(shape_keys(shape) | rest).shape == shape
