"""Input at the edges of pydantic's pass and of the pass across fields."""

import pytest

from tests.spec.builders import a_set, config
from tpu_pools import PoolSet, ScalingPolicy, SpecError, Window
from tpu_pools.spec import scaling
from tpu_pools.spec.fleet import FleetSpec


class Even(ScalingPolicy):
    policy = "even"
    n: int
    hours: list[Window] | None = None

    def __init__(self, n=2, **others):
        super().__init__(n=n, **others)

    @property
    def bounds(self):
        if self.n % 2:
            raise ValueError("n must be even")
        return 0, self.n


@pytest.fixture(autouse=True)
def _installed(monkeypatch):
    monkeypatch.setattr(scaling, "_installed", {"even": Even})


def problems(**keys):
    with pytest.raises(SpecError) as caught:
        FleetSpec.parse(config(**keys))
    return [(it.path, it.message) for it in caught.value.problems]


def test_a_policy_with_its_own_constructor_is_stored_and_read_back():
    wire = PoolSet.parse(a_set(scaling=Even(4))).to_wire()
    assert PoolSet.parse(wire, stored=True).scaling.bounds == (0, 4)


def test_a_policys_own_error_is_reported_once():
    sets = {"a": a_set(scaling={"policy": "even", "n": 3})}
    assert problems(sets=sets) == [("sets.a.scaling", "n must be even")]


def test_specs_in_a_list_are_checked():
    with pytest.raises(SpecError, match="hours"):
        Even(hours=[{"from": "08:00", "to": "08:00", "min": 1}])


def test_two_keys_that_read_as_one_name_are_refused():
    [(_, message)] = problems(reservations={"r": {"name": "a"}, " r": {"name": "b"}})
    assert message == "r is given twice; keep one"


def test_entries_that_name_no_capacity_do_not_also_repeat():
    found = problems(sets={"a": a_set(capacity=[{"max": 1}, {"max": 2}])})
    assert [path for path, _ in found] == ["sets.a.capacity[0]", "sets.a.capacity[1]"]


def test_a_key_that_yaml_made_a_switch_is_shown_as_one():
    [(path, _)] = problems(sets={"a": a_set() | {False: 1}})
    assert path == "sets.a.false"
