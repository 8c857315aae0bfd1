import sys

import pytest

from tests.spec.builders import problems, through_pulumi
from tpu_pools.spec import scaling
from tpu_pools.spec.scaling import (
    Demand,
    Elastic,
    Fixed,
    Load,
    Noop,
    Resize,
    UnloadedPolicy,
    parse_policy,
)

PLUGIN = """
from tpu_pools.spec.scaling import ScalingPolicy

class Half(ScalingPolicy):
    policy = "half"
    min: int = 1
    max: int
    round_up: bool = False

    def ask(self, load):
        return (self.max + self.round_up) // 2
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    (tmp_path / "half_policy.py").write_text(PLUGIN)
    info = tmp_path / "half_policy-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: half-policy\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        f"[{scaling.ENTRY_POINT_GROUP}]\n"
        "half = half_policy:Half\nbroken = half_policy:Gone\nmisnamed = half_policy:Half\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(scaling, "_installed", {})
    yield
    sys.modules.pop("half_policy", None)


@pytest.mark.parametrize(
    ("policy", "granted", "running", "waited", "decision"),
    [
        (Elastic(4, 64), 0, 0, 0, Noop()),
        (Elastic(4, 64), 3, 0, 0, Noop()),
        (Elastic(4, 64), 4, 0, 0, Resize(4)),
        (Elastic(4, 64), 99, 0, 0, Resize(64)),
        (Elastic(0, 4), 0, 0, 0, Noop()),
        (Elastic(0, 4), 1, 0, 0, Resize(1)),
        (Elastic(0, 4), 0, 2, 3600, Noop()),
        (Elastic(4, 64, interval=0), 4, 4, 0, Noop()),
        (Elastic(4, 64, interval=0), 3, 4, 0, Noop()),
        (Elastic(4, 64, interval=0), 64, 4, 0, Resize(64)),
        (Elastic(4, 64), 63, 4, 30, Noop()),
        (Elastic(4, 64), 63, 4, 60, Resize(63)),
        (Elastic(4, 64), 5, 8, 60, Resize(5)),
        (Elastic(4, 64, interval="5m"), 63, 4, 299, Noop()),
        (Fixed(4), 3, 0, 0, Noop()),
        (Fixed(4), 5, 0, 0, Resize(4)),
        (Fixed(4), 4, 2, 3600, Noop()),
        (Fixed(0), 1, 0, 0, Noop()),
        (Demand(max=8), 2, 0, 0, Resize(2)),
    ],
)
def test_decides_from_grant_size_and_time(policy, granted, running, waited, decision):
    assert policy.decide(granted, running, waited) == decision


@pytest.mark.parametrize(
    ("policy", "load", "slices"),
    [
        (Fixed(3), Load(9, 9, 9), 3),
        (Elastic(2, 8), Load(), 8),
        (Demand(max=8), Load(), 0),
        (Demand(min=2, max=8), Load(pending=1), 2),
        (Demand(max=20, spare=1), Load(requested=2, held=4, pending=8), 15),
        (Demand(max=8, spare=1), Load(requested=8), 8),
    ],
)
def test_asks_within_its_bounds(policy, load, slices):
    assert policy.ask(load) == slices
    assert policy.follows_demand == isinstance(policy, Demand)


def test_bad_bounds_are_spec_errors():
    assert "above max" in problems(Elastic, 5, 2)["min"]
    assert "0 to 2,000" in problems(Fixed, -1)["size"]
    assert "whole number" in problems(Fixed, True)["size"]
    assert "required" in problems(Demand)["max"]
    with pytest.raises(TypeError, match="positional"):
        Fixed(1, 2)


@pytest.mark.parametrize("policy", [Fixed(4), Elastic(1, 2, "90s"), Demand(max=3, spare=1)])
def test_a_policy_survives_the_wire(policy):
    assert parse_policy(through_pulumi(policy.to_wire())) == policy


def test_a_users_policy_is_found_by_its_entry_point(plugin):
    policy = parse_policy({"policy": "half", "max": 7.0, "roundUp": "yes"})
    assert (policy.bounds, policy.ask(Load())) == ((1, 7), 4)
    assert policy.to_wire() == {"policy": "half", "min": 1, "max": 7, "roundUp": True}
    assert "valid integer" in problems(parse_policy, {"policy": "half", "max": "x"})["max"]
    assert "0 to 2,000" in problems(parse_policy, {"policy": "half", "max": 9999})[""]


@pytest.mark.parametrize(
    ("name", "fix"), [("hlaf", "did you mean half"), ("broken", "Gone"), ("misnamed", "subclass")]
)
def test_a_policy_that_cannot_load_is_refused_unless_stored(plugin, name, fix):
    wire = {"policy": name, "min": 1, "max": 7, "roundUp": True}
    assert fix in problems(parse_policy, wire)["policy"]
    stand_in = parse_policy(wire, stored=True)
    assert isinstance(stand_in, UnloadedPolicy)
    assert (stand_in.name, stand_in.bounds, stand_in.to_wire()) == (name, (1, 7), wire)
